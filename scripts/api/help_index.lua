--- What lua/rille/tools/help.lua reads: a page for each public name, and the means to know its value again.
local json = require("rille.base.json")
local pages = require("api.pages")
local public = require("api.public")
local sources = require("api.sources")

local help_index = {}

--- The keys that lead from `package.loaded` to each value that one of Rille's modules, or a table in one, holds.
---@return table<any, string[]>
local function paths_by_value()
  local paths = {}
  local function visit(value, path)
    if not paths[value] or #path < #paths[value] then
      paths[value] = path
    end
    if type(value) == "table" and #path < 3 then
      local keys = {}
      for key in pairs(value) do
        if type(key) == "string" then
          table.insert(keys, key)
        end
      end
      table.sort(keys)
      for _, key in ipairs(keys) do
        local deeper = { unpack(path) }
        table.insert(deeper, key)
        if type(value[key]) == "table" or type(value[key]) == "function" then
          visit(value[key], deeper)
        end
      end
    end
  end
  for _, name in ipairs(json.keys(package.loaded)) do
    if sources.file_at(name) then
      visit(package.loaded[name], { name })
    end
  end
  return paths
end

--- The path to a public module, or to one of its keys.
---@param module rille.help.Topic
---@param key? string
---@return string[]
local function public_path(module, key)
  return { sources.private_name(module.name), key }
end

--- Where the function below a comment starts, as `debug.getinfo` tells it.
---@param comment? rille.help.Comment
---@return string?
local function place_of(comment)
  return comment and ("=[rille] %s:%d"):format(comment.file.path, comment.line)
end

---@param module rille.help.Topic
---@return rille.help.Entry
local function module_entry(module)
  local members = {}
  for _, fn in ipairs(module.functions) do
    table.insert(members, fn.key)
  end
  for _, field in ipairs(module.fields) do
    table.insert(members, field.name)
  end
  for _, other in ipairs(public.modules) do
    if other.name:match("(.*)%.") == module.name then
      table.insert(members, other.name:match("[^.]*$"))
    end
  end
  table.sort(members)
  return { name = module.title, page = pages.of_topic(module), path = public_path(module), members = members }
end

---@param class rille.help.Topic
---@return rille.help.Entry
local function type_entry(class)
  local entry = { name = class.title, page = pages.of_topic(class), members = {}, fields = {}, places = {} }
  for i, method in ipairs(class.functions) do
    entry.members[i] = method.key
    entry.places[method.key] = place_of(method.comment)
  end
  for i, field in ipairs(class.fields) do
    entry.fields[i] = field.name
  end
  table.sort(entry.fields)
  return entry
end

--- The methods that a function makes, such as `Tensor.exp`, all have their text in one place, so they need paths.
---@return table<rille.help.Comment, string[]>
local function paths_by_comment()
  local paths = {}
  for value, path in pairs(paths_by_value()) do
    local comment = type(value) == "function" and not sources.above(value) and sources.of_function(value)
    if comment then
      paths[comment] = path
    end
  end
  return paths
end

--- The recipes come first, then the modules and types with their functions, and last the fields.
---@return { overview: string, entries: rille.help.Entry[] }
function help_index.make()
  local entries, method_paths = {}, paths_by_comment()
  for _, name in ipairs(json.keys(pages.recipes)) do
    table.insert(entries, { name = name, page = pages.of_recipe(name), is_recipe = true })
  end
  for _, topic in ipairs(public.topics) do
    table.insert(entries, topic.value and module_entry(topic) or type_entry(topic))
    for _, fn in ipairs(topic.functions) do
      local path = topic.value and public_path(topic, fn.key) or method_paths[fn.comment]
      table.insert(entries, { name = fn.name, page = pages.of_function(fn), path = path, place = place_of(fn.comment) })
    end
  end
  for _, topic in ipairs(public.topics) do
    for _, field in ipairs(topic.fields) do
      local entry = { name = topic.title .. "." .. field.name, page = pages.of_field(topic, field) }
      entry.path = topic.value and public_path(topic, field.name)
      table.insert(entries, entry)
    end
  end
  return { overview = pages.overview(), entries = entries }
end

return help_index
