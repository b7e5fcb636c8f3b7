--- For families with no sliding window of their own. transformers' KV cache obeys the key all the same when it
--- generates, though its training does not. The two agree within the window, so that is the limit.
local check = require("rille.base.check")
local tables = require("rille.base.tables")

---@param config rille.ModelConfig
---@param positions integer
---@return integer max_length
return function(config, positions)
  local types = config:list("layer_types", nil, function(name, what)
    return check.one_of(name, { "full_attention", "sliding_attention" }, what)
  end)
  if types and not tables.contains(types, "sliding_attention") or not config:get("sliding_window") then
    return positions
  end
  return math.min(positions, config:size("sliding_window"))
end
