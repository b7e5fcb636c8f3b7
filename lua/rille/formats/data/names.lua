--- Finds a data set's columns by names that may differ from theirs in case and outer spaces.
local ffi = require("ffi")
local native = require("rille.base.native")

local C = native.declare("data")

---@class rille.data.Names
---@field list string[]
---@field refusals table<string, string> why a column may not be asked for
---@field package exact table<string, string[]>
---@field package loose table<string, string[]>
local Names = {}
Names.__index = Names

local CAPACITY = 1024
local folded = ffi.new("char[?]", CAPACITY)
local NONE = {}

---@param name string
---@return string
local function loosely(name)
  local size = name:find("[\128-\255]") and C.rille_data_fold(folded, CAPACITY, name, #name) or 0
  name = size > 0 and ffi.string(folded, size) or name:lower()
  local first = name:find("%S")
  return first and name:match(".*%S", first) or ""
end

--- Adds a column, unless it is there.
---@param name string
function Names:add(name)
  if not self.exact[name] then
    local key = loosely(name)
    self.exact[name] = { name }
    self.loose[key] = self.loose[key] or {}
    table.insert(self.list, name)
    table.insert(self.loose[key], name)
  end
end

--- Adds another file's columns.
---@param other rille.data.Names
function Names:merge(other)
  for _, name in ipairs(other.list) do
    self:add(name)
    self.refusals[name] = self.refusals[name] or other.refusals[name]
  end
end

--- The columns that `name` could mean: the one spelled so, or else all that are spelled nearly so.
---@param name string
---@return string[]
function Names:matching(name)
  return self.exact[name] or self.loose[loosely(name)] or NONE
end

---@return rille.data.Names
function Names.new()
  return setmetatable({ list = {}, refusals = {}, exact = {}, loose = {} }, Names)
end

return Names
