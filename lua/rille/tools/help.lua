--- `help(x)`, and the names that Tab completes. `make` prepares a page for each public name (see scripts/api); this
--- module finds the page of a name or a value, and describes other values by looking at them.
local check = require("rille.base.check")
local fs = require("rille.base.fs")
local host = require("rille.host")
local json = require("rille.base.json")
local kernels = require("rille.tensor.kernels")
local native = require("rille.base.native")
local tables = require("rille.base.tables")

local help = {}

--- A recipe, a module, a type, a function or a field.
---@class rille.help.Entry
---@field name string
---@field page string
---@field is_recipe? boolean
---@field path? string[] the keys that lead from `package.loaded` to its value, if any do
---@field place? string of a function's text, as `place_of` gives it
---@field members? string[] a module's public names, or a class's methods; sorted
---@field fields? string[] of a class; sorted
---@field places? table<string, string> of a class's methods, by name

local prepared

--- Where several entries fit equally well, the first is meant.
---@return { overview: string, entries: rille.help.Entry[] }
local function index()
  prepared = prepared or json.read(native.plugin_path("share/help.json"))
  return prepared
end

--- `object[key]`, or nil if it cannot be indexed or its metatable refuses the key.
---@param object any
---@param key string
---@return any
local function member(object, key)
  local ok, value = pcall(function()
    return object[key]
  end)
  if ok then
    return value
  end
end

---@param fn function
---@return string
local function place_of(fn)
  local info = debug.getinfo(fn, "S")
  return info.source .. ":" .. info.linedefined
end

--- The entry of a public function or table. No module needs loading for this: whoever holds its value has loaded it.
---@param x any
---@return rille.help.Entry?
local function entry_of(x)
  local place = type(x) == "function" and place_of(x)
  for _, entry in ipairs(index().entries) do
    local value = entry.path and package.loaded ---@type any
    for _, key in ipairs(entry.path or {}) do
      value = type(value) == "table" and rawget(value, key) or nil
    end
    if value and rawequal(value, x) or place and entry.place == place then
      return entry
    end
  end
end

--- Whether the object has all of a class's methods, and one at least is the very function that the class defines. A
--- class without methods goes by the metatable's `__name`.
---@param object table
---@param class rille.help.Entry
---@return boolean
local function is_instance(object, class)
  local is_same = #class.members == 0 and class.name:lower() == getmetatable(object).__name
  for _, name in ipairs(class.members) do
    local method = member(object, name)
    if type(method) ~= "function" then
      return false
    end
    is_same = is_same or place_of(method) == class.places[name]
  end
  return is_same
end

--- Of the classes that fit, the one with the most methods.
---@param object any
---@return rille.help.Entry?
local function class_of(object)
  if type(object) ~= "table" or type(getmetatable(object)) ~= "table" then
    return nil
  end
  local best
  for _, entry in ipairs(index().entries) do
    if entry.places and is_instance(object, entry) and (not best or #entry.members > #best.members) then
      best = entry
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
    seen[value] = true
    if type(value) == "table" then
      for key in pairs(value) do
        if type(key) == "string" and key:find("^%a[%w_]*$") then
          found[key] = true
        end
      end
    end
    local metatable = getmetatable(value)
    value = type(metatable) == "table" and rawget(metatable, "__index") or nil
  end
  return json.keys(found)
end

--- As in "(size, scale, ...)".
---@param fn function
---@return string
local function parameters_of(fn)
  local info, names = debug.getinfo(fn, "u"), {}
  for i = 1, info.nparams do
    names[i] = debug.getlocal(fn, i)
  end
  if info.isvararg then
    table.insert(names, "...")
  end
  return "(" .. table.concat(names, ", ") .. ")"
end

--- The lines of comment right above this one, as they are written, and a blank line after them.
---@param source string
---@param number integer
---@return string
local function comment_above(source, number)
  local comment, next_line = "", source:gmatch("([^\n]*)\n")
  for _ = 1, number - 1 do
    local words = (next_line() or ""):match("^%s*(%-%-.-)%s*$")
    comment = words and comment .. words .. "\n" or ""
  end
  return comment ~= "" and comment .. "\n" or ""
end

--- A function that is not public: a user's, or one of Rille's own.
---@param fn function
---@return string
local function of_function(fn)
  local info = debug.getinfo(fn, "Su")
  if info.what == "C" then
    return "A function of LuaJIT or of C, which has no annotations."
  end
  for i = 1, info.nups do
    local name, op = debug.getupvalue(fn, i)
    if name == "op" and type(member(op, "forward")) == "function" then -- `autograd.op` made it
      return ("The op %s, whose forward is %s"):format(op.name, of_function(op.forward))
    end
  end
  local own_path = info.source:match("^=%[rille%] (.*)")
  local path = own_path or info.source:match("^@(.*)") or info.short_src
  local source = host.files[own_path] or fs.kind(path) == "file" and fs.read(path) or ""
  local comment = comment_above(source, info.linedefined)
  local warning = own_path and " It is private, and may change." or ""
  return ("function%s\n\n%sDefined at %s:%d.%s"):format(parameters_of(fn), comment, path, info.linedefined, warning)
end

---@param value table
---@return string
local function of_table(value)
  local lines =
    { check.describe(value):gsub("^a", "A") .. (#value > 0 and (", with a list of %d."):format(#value) or ".") }
  for _, key in ipairs(keys_of(value)) do
    local held = member(value, key)
    table.insert(lines, key .. (type(held) == "function" and parameters_of(held) or " = " .. check.describe(held)))
  end
  return table.concat(lines, "\n  ")
end

--- The entries whose names end in these words, with "." and ":" alike. Those that `word` spells out in full come first.
---@param word string
---@return rille.help.Entry[]? found nil if there is none
local function ending_in(word)
  local wanted = "." .. word:gsub(":", ".")
  local found, whole = {}, 0
  for _, entry in ipairs(index().entries) do
    local name = "." .. entry.name:gsub(":", ".")
    if name == wanted or ".rille" .. name == wanted and not entry.is_recipe then
      whole = whole + 1
      table.insert(found, whole, entry)
    elseif name:sub(-#wanted) == wanted then
      table.insert(found, entry)
    end
  end
  return found[1] and found
end

---@param kernel rille.Kernel
---@return string
local function of_kernel(kernel)
  local bodies = table.concat(json.keys(kernel.bodies), ", ")
  local class = assert(ending_in("Kernel"))[1]
  return ("%s\n\nSource: %s. Bodies: %s.\n\n%s"):format(tostring(kernel), kernel.source, bodies, class.page)
end

---@param word string
---@return string
local function nearest_name(word)
  local spellings, meant = {}, {}
  for _, entry in ipairs(index().entries) do
    for _, spelling in ipairs({ entry.name, (entry.name:gsub("^rille%.", "")), entry.name:match("[^.:]+$") }) do
      table.insert(spellings, spelling)
      meant[spelling] = meant[spelling] or entry.name
    end
  end
  return meant[check.nearest(word, spellings)]
end

--- The page for a name or its end. A method may be written as the docs do: "model:logprobs", or "t:narrow".
---@param word string
---@return string
local function of_name(word)
  word = word:sub(1, 100) -- it may be a whole completion, and the search for the nearest name is slow
  local found = ending_in(word)
    or ending_in((word:gsub("^%l", string.upper)))
    or ending_in(word:match("^%l[%w_]*:(.+)") or word)
  if not found then
    local is_kernel, kernel = pcall(kernels.get, word)
    if is_kernel then
      return of_kernel(kernel)
    end
    return ('There is no help for %s; did you mean "%s"?'):format(check.describe(word), nearest_name(word))
  end
  local others = table.concat(tables.pluck(found, "name"), ", ", 2)
  return found[1].page .. (found[2] and "\n\nSee also: " .. others or "")
end

--- Describes a function, a module, an object or a kernel; a string is taken as a name, and nil gives an overview.
---@param x any
---@return string
function help.text(x)
  if type(x) == "nil" or x == "" then
    return index().overview
  elseif type(x) == "string" then
    return of_name(x)
  end
  local entry = entry_of(x) or class_of(x)
  if entry then
    return entry.name == "Kernel" and of_kernel(x) or entry.page
  elseif type(x) == "function" then
    return of_function(x)
  elseif type(x) == "table" then
    return of_table(x)
  end
  return ("A %s."):format(type(x))
end

--- For completion: the public names of a module, the methods of an object, or the keys of any other table.
---@param x any
---@return string[] names sorted
---@return string[] fields of an object, sorted
function help.members(x)
  local entry, fields = entry_of(x) or class_of(x), {}
  if not (entry and entry.members) then
    return type(x) ~= "number" and keys_of(x) or {}, fields
  end
  for _, name in ipairs(entry.fields or {}) do
    if member(x, name) ~= nil then
      table.insert(fields, name)
    end
  end
  return entry.members, fields
end

return help
