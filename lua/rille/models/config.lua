--- A model's config.json, read with checks whose messages name the file and the key.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local tables = require("rille.base.tables")

---@class rille.ModelConfig
---@field values table as decoded
---@field place string the file, and the key of a nested table
local Config = {}
Config.__index = Config

---@param values any
---@param place string
---@return rille.ModelConfig
function Config.new(values, place)
  if type(values) ~= "table" or values == json.null or json.is_array(values) then
    errors.raise("%s must hold a JSON object", place)
  end
  return setmetatable({ values = values, place = place }, Config)
end

--- The value, or `default` if the key is absent or null.
---@param key string
---@param default? any
---@return any
function Config:get(key, default)
  local value = self.values[key]
  if value == nil or value == json.null then
    return default
  end
  return value
end

--- Architectures loop over their layers and widths before they meet a weight that could contradict the config.
---@param key string
---@return integer
local function largest(key)
  return key:find("layer") and 2 ^ 12 or key:find("position") and 2 ^ 31 - 1 or 2 ^ 24
end

---@param self rille.ModelConfig
---@param key string
---@param default? integer
---@param lowest integer
---@return integer
local function integer(self, key, default, lowest)
  local value = check.integer(self:get(key, default), self.place .. ": " .. key, lowest, 2 ^ 31 - 1)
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
  return check.number(self:get(key, default), self.place .. ": " .. key, 0)
end

---@param key string
---@param default boolean
---@return boolean
function Config:flag(key, default)
  return check.type(self:get(key, default), "boolean", self.place .. ": " .. key)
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
