--- `a.b`, `a[b]` and `a[b:c:d]`. The dot tries a method before a key, and brackets try them the other way round.
local check = require("rille.base.check")
local limits = require("rille.formats.jinja.limits")
local loop = require("rille.formats.jinja.loop")
local methods = require("rille.formats.jinja.methods")
local text = require("rille.formats.jinja.text")
local values = require("rille.formats.jinja.values")

local access = {}

local kind = values.kind

---@param owner rille.template.Value
---@param name string
---@return rille.template.Value
function access.attribute(owner, name)
  local owner_kind, method = kind(owner), methods.find(owner, name)
  local value
  if method then
    value = values.callable(function(arguments, keywords)
      table.insert(arguments, 1, owner)
      return method(arguments, keywords)
    end)
  elseif owner_kind == "namespace" or owner_kind == "dict" and not methods.is_changing("dict", name) then
    value = owner.map[name]
  elseif owner_kind == "loop" then
    value = loop.attribute(owner, name)
  elseif owner_kind == "undefined" then
    limits.fail("cannot read %s of %s", check.describe(name), values.describe(owner))
  end
  return value == nil and values.undefined(name, owner) or value
end

---@param s string
---@param first integer from 0
---@param stop integer
---@return string
local function substring(s, first, stop)
  return s:sub(text.offset(s, first) + 1, text.offset(s, stop))
end

---@param owner rille.template.Value
---@param key rille.template.Value
---@return rille.template.Value
function access.item(owner, key)
  local owner_kind, value = kind(owner), nil
  if owner_kind == "dict" then
    value = owner.map[values.hash(key)]
  elseif owner_kind == "undefined" or owner_kind == "markup" then
    limits.fail("cannot read an item of %s", values.describe(owner))
  elseif type(key) == "number" or type(key) == "boolean" then
    local position = values.need_int(key, "a position")
    if values.SEQUENCES[owner_kind] then
      value = owner[(position < 0 and #owner + position or position) + 1]
    elseif owner_kind == "string" then
      position = position < 0 and text.length(owner) + position or position
      value = substring(owner, position, position + 1)
      value = value ~= "" and value or nil
    end
  end
  if value ~= nil then
    return value
  elseif type(key) == "string" then
    return access.attribute(owner, key)
  end
  return values.undefined(key, owner)
end

---@param bound rille.template.Value
---@param default integer
---@param length integer
---@param lowest integer 0, or -1 going backwards
---@return integer
local function clamp(bound, default, length, lowest)
  if bound == values.none then
    return default
  end
  local position = values.need_int(bound, "the bound of a slice")
  return math.min(math.max(position < 0 and position + length or position, lowest), length + lowest)
end

---@param owner rille.template.Value
---@param start rille.template.Value none if left out, as are the others
---@param stop rille.template.Value
---@param step rille.template.Value
---@return rille.template.Value
function access.slice(owner, start, stop, step)
  local is_string = type(owner) == "string"
  if not is_string and not values.SEQUENCES[kind(owner)] then
    limits.fail("cannot slice %s", values.describe(owner))
  end
  step = step == values.none and 1 or values.need_int(step, "the step of a slice")
  if step == 0 then
    limits.fail("the step of a slice cannot be 0")
  end
  local length, lowest = values.length(owner), step < 0 and -1 or 0
  start = clamp(start, step < 0 and length - 1 or 0, length, lowest)
  stop = clamp(stop, step < 0 and -1 or length, length, lowest)
  if is_string and step == 1 then
    return substring(owner, start, stop)
  end
  local items, picked = values.iterate(owner), {}
  local count = math.max(math.ceil((stop - start) / step), 0)
  limits.items(count)
  for i = 1, count do
    picked[i] = items[start + (i - 1) * step + 1]
  end
  return is_string and table.concat(picked) or values.list(picked, owner.kind)
end

return access
