--- The query that gives a Parquet file's rows as JSON. DuckDB's `to_json` alone would not do: it renames fields that
--- differ only in case, and writes NaN, binary values and times in ways that JSON lacks or that depend on the machine.
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local quote = require("rille.formats.data.duckdb").quote

--- A row of DuckDB's `parquet_schema`.
---@class rille.data.SchemaNode
---@field name string
---@field count integer of its children
---@field type string DuckDB's; empty for a group
---@field annotation string such as LIST or MAP
---@field repeats boolean
---@field digits integer of a decimal
---@field children rille.data.SchemaNode[]

--- DuckDB gives wrong values for longer decimals.
local MOST_DIGITS = 38

local FLOAT = "CASE WHEN isfinite(@) THEN to_json(@) WHEN isinf(@) THEN to_json(if(@ > 0, '', '-') || 'Infinity') END"

--- By type, what takes the place of a value, which is written @.
local CONVERSIONS = {
  FLOAT = FLOAT,
  DOUBLE = FLOAT,
  BLOB = "if(encode(decode(@, 'ignore')) = @, decode(@, 'ignore'), "
    .. "'data:application/octet-stream;base64,' || base64(@))",
  ["TIMESTAMP WITH TIME ZONE"] = "make_timestamp(epoch_us(@))::VARCHAR || '+00:00'",
}

---@param node rille.data.SchemaNode
---@param value string
---@return string
local function leaf(node, value)
  if node.annotation == "DECIMAL" and node.digits > MOST_DIGITS then
    local text = "%s has decimals of %d digits, which is over the limit of %d; save it as text or as floats"
    errors.raise(text, json.encode(node.name), node.digits, MOST_DIGITS)
  end
  local conversion = node.type:find("^DECIMAL.*,0%)$") and "@::HUGEINT" or CONVERSIONS[node.type] or "@"
  return (conversion:gsub("@", { ["@"] = value }))
end

local converted

---@param node rille.data.SchemaNode
---@param field fun(position: integer): string
---@return string[] the arguments of `json_object`
local function members(node, field)
  local list = {}
  for position, child in ipairs(node.children) do
    list[position] = quote(child.name) .. ", " .. converted(child, field(position))
  end
  return list
end

--- The node's value, or one item of it if it repeats.
---@param node rille.data.SchemaNode
---@param value string
---@return string
local function item(node, value)
  local first = node.children[1]
  if not first then
    return leaf(node, value)
  elseif node.annotation == "MAP" and first.children[2] then
    local values = ("list_transform(map_values(%s), lambda x: %s)"):format(value, converted(first.children[2], "x"))
    return ("map(map_keys(%s), %s)"):format(value, values)
  elseif node.count == 1 and (node.annotation == "LIST" or node.repeats) then
    return converted(first, value) -- one of the groups that Parquet wraps around a list's items
  end
  local fields = members(node, function(position)
    return ("struct_extract_at(%s, %d)"):format(value, position)
  end)
  return ("CASE WHEN %s IS NOT NULL THEN json_object(%s) END"):format(value, table.concat(fields, ", "))
end

---@param node rille.data.SchemaNode
---@param value string SQL for its value
---@return string
function converted(node, value)
  return node.repeats and ("list_transform(%s, lambda x: %s)"):format(value, item(node, "x")) or item(node, value)
end

---@param root rille.data.SchemaNode
---@return string
return function(root)
  local aliases = {}
  local fields = members(root, function(position)
    aliases[position] = "c" .. position
    return aliases[position]
  end)
  local query = "SELECT json_object(%s) FROM read_parquet($1) AS t(%s)"
  return query:format(table.concat(fields, ", "), table.concat(aliases, ", "))
end
