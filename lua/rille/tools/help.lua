--- `help(x)`: what the annotations say about a value or a name. Loading this module reads them, and loads all of Rille.
local check = require("rille.base.check")
local json = require("rille.base.json")
local names = require("rille.tools.help.names")
local pages = require("rille.tools.help.pages")
local public = require("rille.tools.help.public")
local sources = require("rille.tools.help.sources")

local help = {}

--- `object[key]`, or nil if its metatable refuses that.
---@param object any
---@param key string
---@return any
local function member(object, key)
  return select(
    2,
    xpcall(function()
      return object[key]
    end, function() end)
  )
end

--- Whether the object has all of a class's methods, and one at least is the very function that the class defines.
---@param object table
---@param class rille.help.Topic
---@return boolean
local function has_methods_of(object, class)
  local is_same = false
  for _, method in ipairs(class.functions) do
    local fn = member(object, method.key)
    if type(fn) ~= "function" then
      return false
    end
    is_same = is_same or sources.above(fn) == method.comment
  end
  return is_same
end

--- Of the classes that fit, the one with the most methods. A class without any goes by the metatable's `__name`.
---@param object any
---@return rille.help.Topic?
local function class_of(object)
  if type(object) ~= "table" or type(getmetatable(object)) ~= "table" then
    return nil
  end
  local best, name = nil, getmetatable(object).__name
  for _, class in ipairs(public.topics) do
    local fits = not class.functions[1] and class.title:lower() == name or has_methods_of(object, class)
    if fits and not class.value and not (best and #best.functions >= #class.functions) then
      best = class
    end
  end
  return best
end

--- The sorted names in any table, and in those that it inherits from, less those that start with "_".
---@param value any
---@return string[]
local function keys_of(value)
  local found, seen = {}, {}
  while value ~= nil and not seen[value] do
    for key in pairs(type(value) == "table" and value or {}) do
      found[key] = type(key) == "string" and key:find("^%a[%w_]*$") or nil
    end
    local metatable = getmetatable(value)
    seen[value], value = true, type(metatable) == "table" and rawget(metatable, "__index") or nil
  end
  return json.keys(found)
end

--- A function that is not public: a user's, or one of Rille's own.
---@param fn function
---@return string
local function of_other_function(fn)
  local info = debug.getinfo(fn, "S")
  if info.what == "C" then
    return "A function of LuaJIT or of C, which has no annotations."
  end
  local comment = sources.of_function(fn)
  local name = comment and (comment.code:match("function%s+([%w_.:]+)") or comment.code:match("([%w_.]+)%s*="))
  local described = sources.describe(name or "function", comment, fn)
  local path, line = comment and comment.file.path or info.short_src, comment and comment.line or info.linedefined
  local warning = path:find("^lua/rille") and info.source:find("^=") and " It is private, and may change." or ""
  return pages.join(pages.of_function(described), ("Defined at %s:%d.%s"):format(path, line, warning))
end

---@param value table
---@return string
local function of_other_table(value)
  local functions, fields = {}, {}
  for _, key in ipairs(keys_of(value)) do
    local held = member(value, key)
    if type(held) == "function" then
      table.insert(functions, sources.describe(key, sources.of_function(held), held))
    else
      table.insert(fields, { key, check.describe(held) })
    end
  end
  return pages.join(
    check.describe(value):gsub("^a", "A") .. (#value > 0 and (", with a list of %d."):format(#value) or "."),
    pages.columns("Fields", fields),
    pages.columns("Functions", pages.function_rows(functions))
  )
end

--- Describes a function, a module, an object or a kernel; a string is taken as a name, and nil gives an overview.
---@param x any
---@return string
function help.text(x)
  if type(x) == "nil" or x == "" then
    return pages.overview()
  elseif type(x) == "string" then
    return names.look_up(x)
  elseif type(x) == "function" then
    return names.page_of(x) or names.page_of(sources.of_function(x)) or of_other_function(x)
  end
  local class = class_of(x)
  return names.page_of(x)
    or class and (class.name == "rille.Kernel" and pages.of_kernel(x) or pages.of_topic(class))
    or type(x) == "table" and of_other_table(x)
    or ("A %s."):format(type(x))
end

--- For completion: the public names of a module, the methods of an object, or the keys of any other table.
---@param x any
---@return string[] names sorted
---@return string[] fields of an object, sorted
function help.members(x)
  local topic, members, fields = class_of(x), {}, {}
  for _, module in ipairs(public.modules) do
    topic = rawequal(module.value, x) and module or topic
    local key = rawequal(x, public.modules[1].value) and module.name:match("%.(.*)")
    members[#members + 1] = key and rawequal(x[key], module.value) and key or nil
  end
  if not topic then
    return type(x) ~= "number" and keys_of(x) or {}, fields
  end
  for _, fn in ipairs(topic.functions) do
    table.insert(members, fn.key)
  end
  for _, field in ipairs(topic.fields) do
    local list = topic.value and members or fields
    list[#list + 1] = member(x, field.name) ~= nil and field.name or nil
  end
  table.sort(members)
  table.sort(fields)
  return members, fields
end

return help
