--- Parses kernel signatures, such as "x: T[N, D], eps: number -> y: T[N, D]". rille_kernel.h gives the notation.
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local tables = require("rille.base.tables")

---@class rille.Parameter
---@field name string
---@field kind "tensor"|"number"|"integer"|"boolean"|"choice"
---@field choices? string[]
---@field places? table<string, integer> of the choices, from 0
---@field dtype? string a dtype, "any", or a letter
---@field dims? (string|integer)[] letters, fixed sizes, and perhaps "..." first
---@field layout? "contiguous"|"rows"|"strided"
---@field written? boolean
---@field optional? boolean
---@field below? string the letter whose size bounds the elements

---@class rille.Signature
---@field inputs rille.Parameter[]
---@field results rille.Parameter[]

local signature = {}

local SCALARS = { number = true, integer = true, boolean = true }

---@param parameter table
---@param text string
---@return boolean understood
local function parse_tensor(parameter, text)
  local words, dtype, dims, optional, below = text:match("^(.-)(%w+)%[(.-)%](%??)%s*<?%s*(%u?)$")
  if not (dtype and (dtypes.INFO[dtype] or dtype == "any" or dtype:match("^[ETUV]$"))) then
    return false
  end
  parameter.kind, parameter.dtype, parameter.dims, parameter.layout = "tensor", dtype, {}, "contiguous"
  parameter.optional, parameter.below = optional ~= "", below ~= "" and below or nil
  for word in words:gmatch("%S+") do
    if word == "inout" then
      parameter.written = true
    elseif word == "strided" or word == "rows" then
      parameter.layout = word
    else
      return false
    end
  end
  for dim in dims:gmatch("[^%s;]+") do
    if not (dim:match("^%u$") or dim:match("^%d+$") or dim == "..." and #parameter.dims == 0) then
      return false
    end
    table.insert(parameter.dims, dim:match("^%d") and tonumber(dim) or dim)
  end
  return below == "" or dtype == "i32"
end

---@param text string
---@return rille.Parameter[]
local function parse_list(text)
  local list = {}
  local protected = text:gsub("%b[]", function(dims)
    return (dims:gsub(",", ";"))
  end)
  for item in protected:gmatch("[^,%s][^,]*") do
    local name, kind = item:match("^([%w_]+)%s*:%s*(.-)%s*$")
    local parameter = { name = name, kind = kind }
    if name and kind:match("^[%w_]+|[%w_|]+$") then
      parameter.kind, parameter.choices, parameter.places = "choice", {}, {}
      for choice in kind:gmatch("[^|]+") do
        parameter.places[choice] = #parameter.choices
        table.insert(parameter.choices, choice)
      end
    elseif name and SCALARS[kind:match("^(.*)%?$")] then
      parameter.kind, parameter.optional = kind:sub(1, -2), true
    elseif not (name and (SCALARS[kind] or parse_tensor(parameter, kind))) then
      errors.raise('cannot read "%s" in its signature', (item:gsub(";", ",")))
    end
    list[#list + 1] = parameter
  end
  return list
end

--- Raises unless required inputs fix every letter that results and bounds use.
---@param parsed rille.Signature
local function check_determined(parsed)
  local sizes, types = {}, {}
  for _, input in ipairs(parsed.inputs) do
    if input.kind == "tensor" and not input.optional then
      types[input.dtype] = input.dtype ~= "any"
      tables.overlay(sizes, tables.set(input.dims))
    end
  end
  for _, input in ipairs(parsed.inputs) do
    if input.below and not sizes[input.below] then
      errors.raise("no input in its signature gives the size %s", input.below)
    end
  end
  for _, result in ipairs(parsed.results) do
    local known = result.kind == "tensor" and (dtypes.INFO[result.dtype] or types[result.dtype])
    for _, dim in ipairs(result.dims or {}) do
      known = known and (type(dim) == "number" or sizes[dim])
    end
    if not known then
      errors.raise("the result %s must be a tensor whose dtype and shape follow from the inputs", result.name)
    end
  end
end

---@param text string
---@return rille.Signature
function signature.parse(text)
  local inputs, results = text:match("^(.-)%->(.*)$")
  local parsed = { inputs = parse_list(inputs or text), results = parse_list(results or "") }
  check_determined(parsed)
  return parsed
end

return signature
