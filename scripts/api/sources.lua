--- Finds the comment of a value or a type, in the Lua that is compiled into the library.
local comments = require("api.comments")
local host = require("rille.host")
local json = require("rille.base.json")
local rille = require("rille")

local sources = {}

--- A function as its callers see it.
---@class rille.help.Function
---@field name string in full
---@field key string its last part
---@field text string
---@field params rille.help.Slot[] without `self`
---@field returns rille.help.Slot[]
---@field is_method boolean
---@field comment? rille.help.Comment

--- A class with all its parts, or an alias.
---@class rille.help.Type
---@field name string
---@field text string
---@field path string of the file that says most about it
---@field type? string
---@field parent? string
---@field fields rille.help.Slot[]
---@field methods table<string, rille.help.Comment> and its other functions

---@type table<string, rille.help.File> by path
local files = {}
---@type table<string, rille.help.Type> by name
sources.types = {}

---@param file rille.help.File
---@param part rille.help.Declaration
local function add_part(file, part)
  local whole = sources.types[part.name] or { name = part.name, text = "", path = file.path, fields = {}, methods = {} }
  sources.types[part.name], whole.type, whole.parent = whole, whole.type or part.type, whole.parent or part.parent
  local is_main = #part.fields > #whole.fields
  whole.text, whole.path = whole.text ~= "" and whole.text or part.text, is_main and file.path or whole.path
  for i, field in ipairs(part.fields) do
    table.insert(whole.fields, is_main and i or #whole.fields + 1, field)
  end
  for name, comment in pairs(part.variable and file.named or {}) do
    local key = name:match("^" .. part.variable .. "[.:]([%w_]+)$")
    if key then
      whole.methods[key] = comment
    end
  end
end

for _, path in ipairs(json.keys(host.files)) do
  if path:find("^lua/") then
    files[path] = comments.parse(path, host.files[path])
    for _, part in ipairs(files[path].declarations) do
      add_part(files[path], part)
    end
  end
end

--- The name under which a public module is loaded: "rille.nn.ops" for "rille.ops".
---@param module string
---@return string
function sources.private_name(module)
  local path = rille._MODULES[module:match("^rille%.(.*)")]
  return path and "rille." .. path or module
end

---@param name string as `require` takes it
---@return rille.help.File?
function sources.file_at(name)
  local stem = "lua/" .. name:gsub("%.", "/")
  return files[stem .. ".lua"] or files[stem .. "/init.lua"]
end

---@param module string such as "rille.ops"
---@return rille.help.File?
function sources.file_of(module)
  return sources.file_at(sources.private_name(module))
end

--- The comment right above a function's own text. A wrapper has none.
---@param fn function
---@return rille.help.Comment?
function sources.above(fn)
  local info = debug.getinfo(fn, "S")
  local file = files[info.source:match("^=%[rille%] (.*)")]
  return file and file.at[info.linedefined]
end

--- The comment on `TABLE.key`, or on `key` in a table's constructor.
---@param file? rille.help.File
---@param key string
---@return rille.help.Comment?
local function comment_on(file, key)
  for _, name in ipairs(json.keys(file and file.named or {})) do
    local comment = assert(file).named[name]
    local is_field = name:match("%.([%w_]+)$") == key or name == key and comment.code:find("^%s")
    if is_field and (comment.text ~= "" or comment.type or comment.code:find("= [%w_]+%(")) then
      return comment
    end
  end
end

--- The comment at the place where one of Rille's modules, or a class in it, was given this value.
---@param value any
---@return rille.help.Comment?
local function where_assigned(value)
  for _, name in ipairs(json.keys(package.loaded)) do
    local module, file = package.loaded[name], sources.file_at(name)
    for key, held in pairs(file and type(module) == "table" and module or {}) do
      local class = sources.types["rille." .. tostring(key)]
      local comment = rawequal(held, value) and comment_on(file, key)
      for method, fn in pairs(class and type(held) == "table" and held or {}) do
        comment = comment or rawequal(fn, value) and class.methods[method]
      end
      if comment then
        return comment
      end
    end
  end
end

--- The comment on a function, which may be a wrapper around what was written.
---@param fn function
---@return rille.help.Comment?
function sources.of_function(fn)
  return sources.above(fn) or where_assigned(fn)
end

--- The comment on a module's value that is no function.
---@param module string
---@param key string
---@param value any
---@return rille.help.Comment?
function sources.of_value(module, key, value)
  return comment_on(sources.file_of(module), key) or type(value) ~= "string" and where_assigned(value) or nil
end

--- The type of a wrapper: its own annotation, or else what the function that made it says that it returns.
---@param comment rille.help.Comment
---@return string
local function wrapper_type(comment)
  local maker = comment.file.named[comment.code:match("= ([%w_]+)%(")]
  local type_text = comment.type or maker and maker.returns[1] and maker.returns[1].type or ""
  return sources.types[type_text] and sources.types[type_text].type or type_text
end

---@param fn function
---@return string[]
local function parameter_names(fn)
  local info, names = debug.getinfo(fn, "u"), {}
  for i = 1, info.nparams do
    names[i] = debug.getlocal(fn, i)
  end
  names[#names + 1] = info.isvararg and "..." or nil
  return names
end

--- The parameters that the code has, with what the comment says of each.
---@param comment? rille.help.Comment
---@param fn? function
---@return rille.help.Slot[]
local function written_params(comment, fn)
  local written, params = comment and comment.code:match("function[%s%w_.:]*%((.-)%)"), {}
  for name in (written or fn and table.concat(parameter_names(fn), " ") or ""):gmatch("[%w_.]+") do
    local slot = { name = name, text = "" }
    for _, param in ipairs(comment and comment.params or {}) do
      slot = param.name == name and param or slot
    end
    params[#params + 1] = slot
  end
  return params
end

---@param name string
---@param comment? rille.help.Comment
---@param fn? function
---@return rille.help.Function
function sources.describe(name, comment, fn)
  local params, returns = comments.function_type(comment and wrapper_type(comment) or "")
  if not params then
    params, returns = written_params(comment, fn), comment and comment.returns or {}
  end
  local has_self = params[1] and params[1].name == "self" and table.remove(params, 1)
  return {
    name = name,
    key = name:match("[^.:]*$"),
    text = comment and comment.text or "",
    params = params,
    returns = returns,
    is_method = (has_self or comment and comment.code:find("^%s*function%s+[%w_.]+:")) ~= nil,
    comment = comment,
  }
end

return sources
