--- Copies the caller's variables into template values. The template sees only the copy, and so only data.
local check = require("rille.base.check")
local json = require("rille.base.json")
local json_number = require("rille.base.json.number")
local limits = require("rille.formats.jinja.limits")
local values = require("rille.formats.jinja.values")

local inputs = {}

local PATH_STEPS_SHOWN = 8

---@param path any[] the variable's name, then the keys that lead to the value
---@param problem string
---@return any nothing
local function refuse(path, problem)
  local place = tostring(path[1])
  for i = 2, math.min(#path, PATH_STEPS_SHOWN) do
    place = ("%s[%s]"):format(place, check.describe(path[i]))
  end
  return limits.fail("the variable %s%s %s", place, #path > PATH_STEPS_SHOWN and "..." or "", problem)
end

--- The copy of `owner[key]`. The owner is needed because it knows how its numbers were written.
---@param owner table
---@param key any
---@param path any[] of the owner
---@return rille.template.Value
local function copy(owner, key, path)
  local value = rawget(owner, key)
  if type(value) == "string" or type(value) == "boolean" then
    return value
  elseif rawequal(value, json.null) then
    return values.none
  elseif type(value) == "number" then
    if not json.is_float(owner, key) and math.abs(value) < 2 ^ 53 then
      return values.int(value)
    end
    local digits = (json_number.text(owner, key) or ""):match("^%-?%d+$")
    return digits and { kind = "long", digits = digits } or values.float(value)
  end
  path[#path + 1] = key
  if type(value) ~= "table" then
    refuse(path, ("is %s; a template takes only what JSON can hold"):format(check.describe(value)))
  elseif #path > limits.NESTING then
    refuse(path, ("contains itself, or is nested more than %d levels deep"):format(limits.NESTING))
  end
  local keys, result = json.keys(value), json.is_array(value) and values.list({}) or values.dict()
  limits.items(#keys + 1)
  for i, item_key in ipairs(keys) do
    if result.kind == "list" and item_key == i then
      result[i] = copy(value, i, path)
    elseif result.kind == "dict" and type(item_key) == "string" then
      values.store(result, item_key, copy(value, item_key, path))
    else
      refuse(path, "is neither a list without gaps nor a table with string keys; use json.null for a gap")
    end
  end
  path[#path] = nil
  return result
end

--- A scope that holds the variables.
---@param variables table<string, any>
---@param outer rille.template.Scope
---@return rille.template.Scope
function inputs.scope(variables, outer)
  local scope, path = { outer }, {}
  for _, name in ipairs(json.keys(variables)) do
    if type(name) ~= "string" then
      limits.fail("the variables must be a table of names, as in { messages = ... }")
    end
    scope[name] = copy(variables, name, path)
  end
  return scope
end

return inputs
