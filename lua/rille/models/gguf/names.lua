--- What llama.cpp calls each weight, without ".weight" or ".bias". An architecture may have names of its own.
local names = {}

--- By the name after the model's prefix.
local OUTER = {
  embed_tokens = "token_embd",
  norm = "output_norm",
  embedding_norm = "output_norm",
  lm_head = "output",
  -- GPT-2
  ["transformer.wte"] = "token_embd",
  ["transformer.wpe"] = "position_embd",
  ["transformer.ln_f"] = "output_norm",
  -- Gemma 4
  embed_tokens_per_layer = "per_layer_token_embd",
  per_layer_model_projection = "per_layer_model_proj",
  per_layer_projection_norm = "per_layer_proj_norm",
}

--- By the name within a layer. A weight that has neither ending gets its whole name here.
local INNER = {
  input_layernorm = "attn_norm",
  ["self_attn.q_proj"] = "attn_q",
  ["self_attn.k_proj"] = "attn_k",
  ["self_attn.v_proj"] = "attn_v",
  ["self_attn.o_proj"] = "attn_output",
  ["self_attn.q_norm"] = "attn_q_norm",
  ["self_attn.k_norm"] = "attn_k_norm",
  post_attention_layernorm = "ffn_norm",
  ["mlp.gate_proj"] = "ffn_gate",
  ["mlp.up_proj"] = "ffn_up",
  ["mlp.down_proj"] = "ffn_down",
  -- GPT-2
  ln_1 = "attn_norm",
  ["attn.c_attn"] = "attn_qkv",
  ["attn.c_proj"] = "attn_output",
  ln_2 = "ffn_norm",
  ["mlp.c_fc"] = "ffn_up",
  ["mlp.c_proj"] = "ffn_down",
  -- Phi-3
  ["self_attn.qkv_proj"] = "attn_qkv",
  ["mlp.gate_up_proj"] = "ffn_up",
  -- Qwen3 with experts
  ["mlp.gate"] = "ffn_gate_inp",
  ["mlp.experts.gate_up_proj"] = "ffn_gate_up_exps.weight",
  ["mlp.experts.down_proj"] = "ffn_down_exps.weight",
  -- Qwen3.5
  ["linear_attn.in_proj_qkv"] = "attn_qkv",
  ["linear_attn.in_proj_z"] = "attn_gate",
  ["linear_attn.in_proj_a"] = "ssm_alpha",
  ["linear_attn.in_proj_b"] = "ssm_beta",
  ["linear_attn.conv1d"] = "ssm_conv1d",
  ["linear_attn.dt_bias"] = "ssm_dt.bias",
  ["linear_attn.A_log"] = "ssm_a",
  ["linear_attn.norm"] = "ssm_norm",
  ["linear_attn.out_proj"] = "ssm_out",
  -- Gemma
  pre_feedforward_layernorm = "ffn_norm",
  post_feedforward_layernorm = "post_ffw_norm",
  pre_feedforward_layernorm_2 = "pre_ffw_norm_2",
  post_feedforward_layernorm_1 = "post_ffw_norm_1",
  post_feedforward_layernorm_2 = "post_ffw_norm_2",
  ["router.proj"] = "ffn_gate_inp",
  ["router.scale"] = "ffn_gate_inp.scale",
  ["router.per_expert_scale"] = "ffn_down_exps.scale",
  ["experts.gate_up_proj"] = "ffn_gate_up_exps.weight",
  ["experts.down_proj"] = "ffn_down_exps.weight",
  per_layer_input_gate = "inp_gate",
  per_layer_projection = "proj",
  post_per_layer_input_norm = "post_norm",
  layer_scalar = "layer_output_scale.weight",
  -- LFM
  operator_norm = "attn_norm",
  post_operator_norm = "post_attention_norm",
  ["self_attn.q_layernorm"] = "attn_q_norm",
  ["self_attn.k_layernorm"] = "attn_k_norm",
  ["self_attn.g_proj"] = "attn_gate",
  ["self_attn.out_proj"] = "attn_output",
  ["conv.in_proj"] = "shortconv.in_proj",
  ["conv.conv"] = "shortconv.conv",
  ["conv.out_proj"] = "shortconv.out_proj",
  ffn_norm = "ffn_norm",
  post_ffn_norm = "post_ffw_norm",
  ["feed_forward.w1"] = "ffn_gate",
  ["feed_forward.w3"] = "ffn_up",
  ["feed_forward.w2"] = "ffn_down",
}

---@param name string a parameter's, after the model's prefix
---@param own table<string, string> names that take the place of those above
---@return string? name in GGUF, within its layer
---@return integer? layer from 1
function names.of(name, own)
  local layer, rest = name:match("%.(%d+)%.(.*)")
  rest = rest or name
  local ending = rest:match("%.weight$") or rest:match("%.bias$") or ""
  local stem = rest:sub(1, #rest - #ending)
  local known = own[stem] or (layer and INNER or OUTER)[stem]
  return known and known .. ending, layer and tonumber(layer) + 1
end

return names
