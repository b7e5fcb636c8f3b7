--- The columns that a partitioned data set keeps in its folders' names, as in lang=en/part-0.parquet.
local json = require("rille.base.json")

local NULL = "__HIVE_DEFAULT_PARTITION__"

---@param text string
---@return string
local function unescaped(text)
  return (text:gsub("%%(%x%x)", function(code)
    return string.char(tonumber(code, 16))
  end))
end

--- Each file's values. As in pyarrow, a column is of numbers if all its values are integers.
---@param source rille.data.Source
---@return table<string, any>[]
return function(source)
  local list, is_text = {}, {}
  for i, path in ipairs(source.paths) do
    local values, keys = {}, {}
    local within = source.folder and path:sub(#source.folder + 1) or ""
    for key, value in within:gmatch("([^/=]+)=([^/]*)/") do
      key = unescaped(key)
      table.insert(keys, key)
      values[key] = value == NULL and json.null or unescaped(value)
      is_text[key] = is_text[key] or value ~= NULL and not (value:find("^%-?%d+$") and #value < 10)
    end
    list[i] = json.object(values, keys)
  end
  for _, values in ipairs(list) do
    for key, value in pairs(values) do
      values[key] = not is_text[key] and tonumber(value) or value
    end
  end
  return list
end
