-- The configs of real models, for runs that need their sizes and not their weights.
local merged = require("support.merged")

local shapes = {}

shapes["0.5B"] = {
  model_type = "qwen2",
  hidden_size = 896,
  intermediate_size = 4864,
  num_hidden_layers = 24,
  num_attention_heads = 14,
  num_key_value_heads = 2,
  vocab_size = 151936,
  max_position_embeddings = 32768,
  tie_word_embeddings = true,
}

shapes["7B"] = merged(shapes["0.5B"], {
  hidden_size = 3584,
  intermediate_size = 18944,
  num_hidden_layers = 28,
  num_attention_heads = 28,
  num_key_value_heads = 4,
  vocab_size = 152064,
  tie_word_embeddings = false,
})

shapes["Gemma 12B"] = merged(shapes["0.5B"], {
  model_type = "gemma3_text",
  hidden_size = 3840,
  intermediate_size = 15360,
  num_hidden_layers = 48,
  num_attention_heads = 16,
  num_key_value_heads = 8,
  head_dim = 256,
  query_pre_attn_scalar = 256,
  sliding_window = 1024,
  vocab_size = 262208,
})

return shapes
