--- The values inside a template. Strings and booleans are Lua's, and a Lua number is a Python int. Everything else is
--- a table of ours with a `kind`; no table or function of the caller's ever gets in.
---
--- none
--- undefined                    `key` that was asked for, and the kind of its `owner`
--- float                        `value`
--- markup                       `value`: a string marked safe, which escapes whatever `+` joins to it
--- long                         `digits` of an input integer too large to compute with
--- list, tuple, range, generator, dict_keys, dict_values, dict_items: their items, from 1
--- dict, namespace              `keys` in order, and a `map` from each key's hash to its value
--- function                     `call`
--- loop                         see loop.lua
local check = require("rille.base.check")
local limits = require("rille.formats.jinja.limits")
local text = require("rille.formats.jinja.text")

local values = {}

---@alias rille.template.Value any
---@alias rille.template.Dict { kind: string, keys: rille.template.Value[], map: table<any, rille.template.Value> }

local fail = limits.fail
local LUA_KINDS = { string = "string", number = "int", boolean = "bool" }

values.none = { kind = "none" }
--- Kinds that have a length and an item at each position.
values.SEQUENCES = { list = true, tuple = true, range = true }
values.VIEWS = { dict_keys = true, dict_values = true, dict_items = true }

---@param value rille.template.Value
---@return string
local function kind(value)
  return LUA_KINDS[type(value)] or value.kind
end
values.kind = kind

---@param key? rille.template.Value the name, attribute or item that was asked for
---@param owner? rille.template.Value what lacks it
---@return rille.template.Value
function values.undefined(key, owner)
  return { kind = "undefined", key = key, owner = owner ~= nil and kind(owner) }
end

---@param number number
---@return rille.template.Value
function values.float(number)
  return { kind = "float", value = number }
end

--- Python's integers have no bound; ours are exact or refused.
---@param number number
---@return integer
function values.int(number)
  if number ~= number or math.abs(number) >= 2 ^ 53 then
    fail("integers of 2^53 and beyond are not supported")
  end
  return number == 0 and 0 or number
end

---@param items table
---@param as? string the kind; a list by default
---@return rille.template.Value items
function values.list(items, as)
  items.kind = as or "list"
  return items
end

---@param call rille.template.Call
---@return rille.template.Value
function values.callable(call)
  return { kind = "function", call = call }
end

local DESCRIPTIONS = {
  none = "none",
  undefined = "an undefined value",
  int = "an int",
  long = "an int of 2^53 or beyond",
  markup = "a string marked safe",
}

--- The value in a few words, for messages.
---@param value rille.template.Value
---@return string
function values.describe(value)
  local value_kind = kind(value)
  if value_kind == "undefined" and type(value.key) ~= "table" and value.key ~= nil then
    local place = value.owner and " in the " .. value.owner or ""
    return ("%s, which is undefined%s"):format(check.describe(value.key), place)
  end
  return DESCRIPTIONS[value_kind] or ("a " .. value_kind)
end

--- The Lua number in an int, a bool or a float.
---@param value rille.template.Value
---@return number?
local function number(value)
  if type(value) == "number" then
    return value
  elseif type(value) == "boolean" then
    return value and 1 or 0
  end
  return kind(value) == "float" and value.value or nil
end
values.number = number

--- The Lua string in a string, marked safe or not.
---@param value rille.template.Value
---@return string?
local function string_of(value)
  return type(value) == "string" and value or kind(value) == "markup" and value.value or nil
end
values.string = string_of

---@param value rille.template.Value
---@param what string
---@return string
function values.need_string(value, what)
  return string_of(value) or fail("%s must be a string, got %s", what, values.describe(value))
end

---@param value rille.template.Value
---@param what string
---@return integer
function values.need_int(value, what)
  return type(value) ~= "table" and number(value) or fail("%s must be an int, got %s", what, values.describe(value))
end

--- Whether an optional argument was given as something other than none.
---@param value rille.template.Value?
---@return boolean
function values.is_given(value)
  return value ~= nil and value ~= values.none
end

---@param value rille.template.Value? an argument left out counts as false
---@return boolean
function values.is_true(value)
  if type(value) ~= "table" then
    return value ~= nil and value ~= false and value ~= "" and value ~= 0
  end
  local value_kind = value.kind
  if value_kind == "none" or value_kind == "undefined" then
    return false
  elseif value_kind == "float" or value_kind == "markup" then
    return values.is_true(value.value)
  elseif value_kind == "dict" then
    return #value.keys > 0
  end
  return #value > 0 or not (values.SEQUENCES[value_kind] or values.VIEWS[value_kind])
end

local SINGLETONS = { none = {}, undefined = {} }

--- What a dict files this key under, so that 1, 1.0 and true are one key.
---@param key rille.template.Value
---@return any
function values.hash(key)
  local hash = string_of(key) or number(key) or SINGLETONS[key.kind]
  if not hash or hash ~= hash then
    fail("%s is not supported as a key", hash and "nan" or values.describe(key))
  end
  return hash
end

---@return rille.template.Dict
function values.dict()
  return { kind = "dict", keys = {}, map = {} }
end

---@param dict rille.template.Dict
---@param key rille.template.Value
---@param value rille.template.Value
function values.store(dict, key, value)
  local hash = values.hash(key)
  if dict.map[hash] == nil then
    dict.keys[#dict.keys + 1] = key
  end
  dict.map[hash] = value
end

--- A new list of the dict's (key, value) tuples.
---@param dict rille.template.Dict
---@return rille.template.Value[]
function values.pairs(dict)
  limits.items(#dict.keys)
  local entries = {}
  for i, key in ipairs(dict.keys) do
    entries[i] = { kind = "tuple", key, dict.map[values.hash(key)] }
  end
  return entries
end

---@param value rille.template.Value
---@return integer
function values.length(value)
  local value_kind, s = kind(value), string_of(value)
  if s then
    return text.length(s)
  elseif value_kind == "dict" then
    return #value.keys
  elseif values.SEQUENCES[value_kind] or values.VIEWS[value_kind] or value_kind == "undefined" then
    return #value
  end
  return fail("cannot take the length of %s", values.describe(value))
end

--- What a loop over the value visits. The list may be the value's own, so it must not be changed.
---@param value rille.template.Value
---@return rille.template.Value[]
function values.iterate(value)
  local value_kind, s = kind(value), string_of(value)
  if s then
    return text.characters(s)
  elseif value_kind == "dict" then
    return value.keys
  elseif value_kind == "generator" then
    if value.is_used then
      fail("using a generator twice is not supported; pass it through the filter list first")
    end
    value.is_used = true
  elseif not (values.SEQUENCES[value_kind] or values.VIEWS[value_kind] or value_kind == "undefined") then
    fail("cannot loop over %s", values.describe(value))
  end
  return value
end

--- A new list of what a loop over the value visits.
---@param value rille.template.Value
---@param change? fun(item: rille.template.Value): any gives what to keep in an item's place; nil drops it
---@return any[]
function values.collect(value, change)
  local items, result = values.iterate(value), {}
  limits.items(#items)
  for _, item in ipairs(items) do
    if change then
      item = change(item)
    end
    result[#result + 1] = item
  end
  return result
end

return values
