--- Where a folder keeps its chat templates: in files of their own, or else in tokenizer_config.json.
local errors = require("rille.base.errors")
local field = require("rille.formats.tokenizer.field")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local model_files = require("rille.formats.hub.files")
local uv = require("luv")

local templates = {}

---@alias rille.tokenizer.Templates table<string, { source: string, origin: string, compiled: any? }> by name

local DEFAULT, NAMED = "chat_template.jinja", "additional_chat_templates"

--- Where the processor of a model with other towers used to keep its template.
local OF_PROCESSOR = "chat_template.json"
templates.OF_PROCESSOR = OF_PROCESSOR

--- Those that Rille renders.
templates.FILES = { DEFAULT, NAMED .. "/tool_use.jinja" }

--- The folder's template files, by the templates' names.
---@param folder string
---@return table<string, string>
local function files_in(folder)
  local files = { default = fs.kind(folder .. "/" .. DEFAULT) and DEFAULT or nil }
  for _, file in ipairs(fs.list_if_there(folder .. "/" .. NAMED)) do
    local name = file:match("^(.+)%.jinja$")
    if name then
      files[name] = NAMED .. "/" .. file
    end
  end
  return files
end

---@param folder string
---@return rille.tokenizer.Templates? nil if it has no template files
local function from_files(folder)
  local found = {}
  for name, file in pairs(files_in(folder)) do
    model_files.check(folder, file)
    found[name] = { source = fs.read(folder .. "/" .. file), origin = folder .. "/" .. file }
  end
  return next(found) and found
end

---@param settings table
---@param path string of the file that they are from
---@return rille.tokenizer.Templates
function templates.from_settings(settings, path)
  if type(settings.chat_template) == "string" then
    return { default = { source = settings.chat_template, origin = path .. ": chat_template" } }
  end
  local found = {}
  for _, entry in ipairs(field.get(settings, "chat_template", "list", {})) do
    local name = field.need(field.check(entry, "object", 'each part of "chat_template"'), "name", "string")
    local origin = ('%s: chat_template "%s"'):format(path, name)
    found[name] = { source = field.need(entry, "template", "string"), origin = origin }
  end
  return found
end

--- The templates that count in a folder: those in files of their own, else the settings', else the processor's.
---@param folder string
---@param of_settings rille.tokenizer.Templates
---@return rille.tokenizer.Templates
function templates.of_folder(folder, of_settings)
  local found, path = from_files(folder) or of_settings, folder .. "/" .. OF_PROCESSOR
  if next(found) or not fs.kind(path) then
    return found
  end
  model_files.check(folder, OF_PROCESSOR)
  return errors.at(path, templates.from_settings, field.check(json.read(path), "object", path), path)
end

--- Puts the templates into the settings, where Ollama and older transformers look, and a lone one into its file too.
--- Any other template file would take their place, so it is removed.
---@param all rille.tokenizer.Templates
---@param settings table
---@param folder string
function templates.write(all, settings, folder)
  local list = {}
  for i, name in ipairs(json.keys(all)) do
    list[i] = { name = name, template = all[name].source }
  end
  local only = #list == 1 and all.default and all.default.source
  settings.chat_template = only or list[1] and list
  -- The folder of named templates may be a link to another model's.
  if uv.fs_readlink(fs.locate(folder .. "/" .. NAMED)) then
    fs.remove(folder .. "/" .. NAMED)
  end
  fs.remove(folder .. "/" .. OF_PROCESSOR)
  if only then
    fs.write(folder .. "/" .. DEFAULT, only)
  end
  for _, file in pairs(files_in(folder)) do
    if not (only and file == DEFAULT) then
      fs.remove(folder .. "/" .. file)
    end
  end
end

return templates
