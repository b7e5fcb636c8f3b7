--- A model's config.json, read with checks whose messages name the file and the key.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local tables = require("rille.base.tables")

---@class rille.ModelConfig
---@field values table as decoded
---@field place string the file, and the key of a nested table
---@field package defaults table
local Config = {}
Config.__index = Config

---@param values any
---@param place string
---@return rille.ModelConfig
function Config.new(values, place)
  if type(values) ~= "table" or values == json.null or json.is_array(values) then
    errors.raise("%s must hold a JSON object", place)
  end
  return setmetatable({ values = values, place = place, defaults = {} }, Config)
end

--- The same config, in which an absent key has the value that transformers' class gives it. A null stays null.
---@param defaults table
---@return rille.ModelConfig
function Config:with_defaults(defaults)
  return setmetatable({ values = self.values, place = self.place, defaults = defaults }, Config)
end

--- The value, or `default` if the key is absent or null.
---@param key string
---@param default? any
---@return any
function Config:get(key, default)
  local value = self.values[key]
  if value == nil then
    value = self.defaults[key]
  end
  if value == nil or value == json.null then
    return default
  end
  return value
end

--- Architectures loop over their layers and widths before they meet a weight that could contradict the config.
---@param key string
---@return integer
local function largest(key)
  if key:find("layers?$") or key:find("experts$") then
    return 2 ^ 12
  end
  return key:find("position") and 2 ^ 31 - 1 or 2 ^ 24
end

---@param self rille.ModelConfig
---@param key string
---@param default? integer
---@param lowest integer
---@return integer
local function integer(self, key, default, lowest)
  local value =
    check.integer(self:get(key, default or self.defaults[key]), self.place .. ": " .. key, lowest, 2 ^ 31 - 1)
  if value > largest(key) then
    errors.raise("%s: %s is %d; the limit is %d", self.place, key, value, largest(key))
  end
  return value
end

--- A positive integer, which is required unless there is a default.
---@param key string
---@param default? integer
---@return integer
function Config:size(key, default)
  return integer(self, key, default, 1)
end

--- As `size`, where 0 will do.
---@param key string
---@param default integer
---@return integer
function Config:count(key, default)
  return integer(self, key, default, 0)
end

---@param key string
---@param default? number
---@return number
function Config:number(key, default)
  return check.number(self:get(key, default or self.defaults[key]), self.place .. ": " .. key, 0)
end

--- A positive number, if there is one.
---@param key string
---@return number?
function Config:optional_number(key)
  return self:get(key) ~= nil and check.number(self:get(key), self.place .. ": " .. key, 1e-9) or nil
end

---@param key string
---@param default boolean
---@return boolean
function Config:flag(key, default)
  return check.type(self:get(key, default), "boolean", self.place .. ": " .. key)
end

--- A list of exactly this many entries, if the key has one.
---@param key string
---@param count? integer any, by default
---@param check_entry fun(entry: any, what: string, ...): any
---@param ... any for that
---@return any[]?
function Config:list(key, count, check_entry, ...)
  local list, what = self:get(key), self.place .. ": " .. key
  if list == nil then
    return nil
  elseif #check.list(list, what) ~= (count or #list) then
    errors.raise("%s has %d entries, but needs %d", what, #list, count)
  end
  return tables.map(list, check_entry, what, ...)
end

--- The nested object, if there is one.
---@param key string
---@return rille.ModelConfig?
function Config:section(key)
  local values = self:get(key)
  return values ~= nil and Config.new(values, self.place .. ": " .. key) or nil
end

--- Refuses, by name, any value other than those given. An absent key passes.
---@param key string
---@param ... any
function Config:expect(key, ...)
  local value = self:get(key)
  local allowed = {}
  for i, supported in ipairs({ ... }) do
    if value == supported then
      return
    end
    allowed[i] = json.encode(supported)
  end
  if value ~= nil then
    local hint = allowed[1] and " (supported: " .. table.concat(allowed, ", ") .. ")" or ""
    errors.raise("%s: %s = %s is not supported%s", self.place, key, json.encode(value), hint)
  end
end

--- Lets a second name of a size take the place of the first, as in the `attribute_map` of transformers' class.
---@param alias string
---@param key string
function Config:alias(alias, key)
  if self:get(alias) ~= nil then
    self.values[key] = self:size(alias)
  end
end

--- Raises unless one size divides another.
---@param whole_key string
---@param whole integer
---@param part_key string
---@param part integer
function Config:require_multiple(whole_key, whole, part_key, part)
  if whole % part ~= 0 then
    errors.raise("%s: %s (%d) must be a multiple of %s (%d)", self.place, whole_key, whole, part_key, part)
  end
end

--- The token ids under a key that may hold one, a list or none.
---@param key string
---@return integer[]
function Config:ids(key)
  local value = self:get(key, {})
  return tables.map(type(value) == "table" and value or { value }, check.integer, self.place .. ": " .. key, 0)
end

return Config
