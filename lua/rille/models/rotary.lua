--- The cos and sin of rotary position embeddings (RoPE), from either spelling of a config.
local Config = require("rille.models.config")
local json = require("rille.base.json")
local tensors = require("rille.tensor")

local rotary = {}

--- How each rope type changes a frequency.
---@type table<string, fun(frequency: number, rope: rille.ModelConfig): number>
local SCALINGS = {
  default = function(frequency)
    return frequency
  end,
  linear = function(frequency, rope)
    return frequency / rope:number("factor")
  end,
  -- Slow waves are stretched by the factor, fast ones stay, and those between are blended.
  llama3 = function(frequency, rope)
    local low, high = rope:number("low_freq_factor"), rope:number("high_freq_factor")
    local turns = rope:size("original_max_position_embeddings") * frequency / (2 * math.pi)
    local kept = math.max(0, math.min(1, (turns - low) / (high - low)))
    return frequency * (kept + (1 - kept) / rope:number("factor"))
  end,
}

--- How many positions the model was trained on.
---@param config rille.ModelConfig
---@return integer
function rotary.positions(config)
  return config:size("max_position_embeddings", config:get("model_type") == "llama" and 2048 or 32768)
end

--- The `rope_parameters` that transformers makes of a config's keys, old and new.
---@param config rille.ModelConfig
---@return rille.ModelConfig
local function parameters_of(config)
  local given = config:section("rope_scaling")
  if not given or next(given.values) == nil then
    given = config:section("rope_parameters") or Config.new(json.object(), config.place)
  end
  local key = given:get("rope_type") and "rope_type" or "type"
  given:expect(key, "default", "linear", "llama3")
  given:expect("full_attention") -- parameters for each type of layer
  given:expect("partial_rotary_factor", 1)
  config:expect("partial_rotary_factor", 1)
  local values = json.decode(json.encode(given.values))
  values.rope_type = given:get(key, "default")
  values.rope_theta = given:number("rope_theta", config:number("rope_theta", 10000))
  if values.rope_type == "llama3" then
    local original = "original_max_position_embeddings"
    values[original] = config:size(original, given:size(original, rotary.positions(config)))
  end
  return Config.new(values, given.place)
end

--- The keys for a saved config. transformers 4 and Ollama read only the old ones, and would take a theta of 10000.
---@param config rille.ModelConfig
---@return table
function rotary.in_both_spellings(config)
  local rope = parameters_of(config).values
  local keys = { rope_theta = rope.rope_theta, rope_scaling = json.null }
  if config:get("rope_parameters") then
    keys.rope_parameters = rope
  end
  if rope.rope_type ~= "default" then
    keys.rope_scaling = json.decode(json.encode(rope))
    keys.rope_scaling.type = rope.rope_type
    keys.rope_scaling.rope_theta = nil
  end
  return keys
end

--- A function from positions [N] to the cos and sin, each [N, head_dim / 2], that `ops.rope` takes.
---@param config rille.ModelConfig
---@param head_dim integer
---@param device rille.Device
---@return fun(positions: rille.Tensor): rille.Tensor, rille.Tensor
function rotary.cos_sin(config, head_dim, device)
  local rope = parameters_of(config)
  local theta = rope:number("rope_theta")
  local scaling = SCALINGS[rope:get("rope_type")]
  config:require_multiple("head_dim", head_dim, "a pair", 2)
  local values = {}
  for i = 1, head_dim / 2 do
    values[i] = scaling(theta ^ (-2 * (i - 1) / head_dim), rope)
  end
  local frequencies = tensors.tensor(values, { device = device }):keep()
  return function(positions)
    local angles = positions:unsqueeze(2) * frequencies
    return angles:cos(), angles:sin()
  end
end

return rotary
