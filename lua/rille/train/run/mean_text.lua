--- A mean reward as people read it, beside the count of the samples that are not in it: "0.280 (3 unscored)".
---@param format string of the mean
---@param mean any NaN or null if no sample was scored
---@param unscored? number
---@return string
return function(format, mean, unscored)
  local is_known = type(mean) == "number" and mean == mean
  local text = is_known and format:format(mean) or "none"
  if type(unscored) == "number" and unscored > 0 then
    return ("%s (%.0f unscored)"):format(text, unscored)
  end
  return text
end
