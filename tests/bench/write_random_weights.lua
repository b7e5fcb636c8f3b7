-- Usage: rille run write_random_weights.lua FOLDER
-- Writes model.safetensors for the config.json of a Qwen2 model with tied embeddings.
local rille = require("rille")

local file = assert(io.open(arg[1] .. "/config.json"))
local config = rille.json.decode(file:read("*a"))
file:close()

local width, inner = config.hidden_size, config.intermediate_size
local kv_width = width / config.num_attention_heads * config.num_key_value_heads
local weights = {}

---@param name string
---@param shape integer[]
local function add_random(name, shape)
  weights[name] = rille.scope(function()
    return (rille.randn(shape) * 0.02):to("bf16")
  end)
end

---@param name string
local function add_norm(name)
  weights[name .. ".weight"] = rille.ones({ width }, { dtype = "bf16" })
end

add_random("model.embed_tokens.weight", { config.vocab_size, width })
add_norm("model.norm")
for layer = 0, config.num_hidden_layers - 1 do
  local prefix = ("model.layers.%d."):format(layer)
  add_norm(prefix .. "input_layernorm")
  add_norm(prefix .. "post_attention_layernorm")
  for _, name in ipairs({ "q_proj", "k_proj", "v_proj" }) do
    local outputs = name == "q_proj" and width or kv_width
    add_random(prefix .. "self_attn." .. name .. ".weight", { outputs, width })
    add_random(prefix .. "self_attn." .. name .. ".bias", { outputs })
  end
  add_random(prefix .. "self_attn.o_proj.weight", { width, width })
  add_random(prefix .. "mlp.gate_proj.weight", { inner, width })
  add_random(prefix .. "mlp.up_proj.weight", { inner, width })
  add_random(prefix .. "mlp.down_proj.weight", { width, inner })
end
rille.safetensors.save(arg[1] .. "/model.safetensors", weights)
