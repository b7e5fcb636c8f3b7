--- Sliding window attention. Rille attends to all of a sequence, which gives the same result while it fits the window.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")

local window = {}

--- Whether any layer slides; nil if the config does not list its layers' types.
---@param config rille.ModelConfig
---@return boolean?
local function lists_sliding_layer(config)
  local types = config:get("layer_types")
  local slides = false
  if types == nil then
    return nil
  end
  for _, name in ipairs(check.list(types, config.place .. ": layer_types")) do
    if name ~= "full_attention" and name ~= "sliding_attention" then
      errors.raise("%s: layer_types has %s, which is not supported", config.place, check.describe(name))
    end
    slides = slides or name == "sliding_attention"
  end
  return slides
end

--- Qwen's window needs its switch, and by default starts after `max_window_layers`.
---@param config rille.ModelConfig
---@return integer?
local function qwen_size(config)
  local slides = lists_sliding_layer(config)
  if not config:flag("use_sliding_window", false) or config.values.sliding_window == json.null then
    return nil
  elseif slides == nil then
    slides = config:count("max_window_layers", 28) < config:size("num_hidden_layers")
  end
  return slides and config:size("sliding_window", 4096) or nil
end

--- Other architectures have no window of their own, but transformers' KV cache obeys the key when it generates.
---@param config rille.ModelConfig
---@return integer?
local function cache_size(config)
  if lists_sliding_layer(config) == false or not config:get("sliding_window") then
    return nil
  end
  return config:size("sliding_window")
end

--- The most tokens that a sequence may have: the model's positions, or the window if a layer has a shorter one.
---@param config rille.ModelConfig
---@param positions integer
---@return integer
function window.max_length(config, positions)
  local size_of = config:get("model_type"):find("^qwen") and qwen_size or cache_size
  return math.min(positions, size_of(config) or positions)
end

return window
