--- A named set of built-in functions (the filters, the tests, a type's methods) with Python's way of passing arguments.
local check = require("rille.base.check")
local limits = require("rille.formats.jinja.limits")

local library = {}

---@alias rille.template.Call fun(arguments: rille.template.Value[], keywords?: rille.template.Dict): any

---@class rille.template.Library
---@field noun string what messages call a member
---@field calls table<string, rille.template.Call>
local Library = {}
Library.__index = Library

---@param noun string
---@return rille.template.Library
function library.new(noun)
  return setmetatable({ noun = noun, calls = {} }, Library)
end

--- Moves keyword arguments to their places in `arguments`.
---@param what string
---@param positions table<string, integer> of the parameters, by name
---@param arguments rille.template.Value[]
---@param keywords rille.template.Dict
function library.place_keywords(what, positions, arguments, keywords)
  for _, name in ipairs(keywords.keys) do
    local position = positions[name] or limits.fail('%s has no parameter "%s"', what, name)
    if arguments[position] ~= nil then
      limits.fail('%s got two values for "%s"', what, name)
    end
    arguments[position] = keywords.map[name]
  end
end

---@param what string
---@param parameter_list string
---@param run function
---@return rille.template.Call
local function with_parameters(what, parameter_list, run)
  local names, positions, required = {}, {}, 0
  for name, optional in parameter_list:gmatch("([%w_]+)(%??)") do
    names[#names + 1] = name
    positions[name] = #names
    required = optional == "" and #names or required
  end
  return function(arguments, keywords)
    if #arguments > #names then
      limits.fail("too many arguments for %s", what)
    elseif keywords then
      library.place_keywords(what, positions, arguments, keywords)
    end
    for i = 1, required do
      if arguments[i] == nil then
        limits.fail('%s needs a value for "%s"', what, names[i])
      end
    end
    return run(arguments[1], arguments[2], arguments[3], arguments[4], arguments[5])
  end
end

--- Adds a function under each name in its signature, as in "default d(value, fallback?, boolean?)". It gets up to
--- five arguments, nil for an optional one left out. With the parameters "(...)" it gets the list and the keywords.
---@param signature string
---@param run function
function Library:define(signature, run)
  local names, parameter_list = signature:match("^(.-)%((.*)%)$")
  for name in names:gmatch("%S+") do
    local what = ('the %s "%s"'):format(self.noun, name)
    self.calls[name] = parameter_list == "..." and run or with_parameters(what, parameter_list, run)
  end
end

---@param name string
---@return rille.template.Call
function Library:need(name)
  return self.calls[name] or limits.fail("the %s %s is not supported", self.noun, check.describe(name))
end

return library
