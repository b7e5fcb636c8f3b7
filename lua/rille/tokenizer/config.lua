--- What the files beside tokenizer.json say: which token is BOS, EOS and so on, further added tokens, and the chat
--- templates. Where they overlap, the one counts that counts in transformers.
local added = require("rille.tokenizer.added")
local errors = require("rille.errors")
local field = require("rille.tokenizer.field")
local fs = require("rille.fs")
local json = require("rille.json")

local config = {}

---@class rille.tokenizer.Config
---@field settings table tokenizer_config.json, with what other files and the tokenizer's class add to it
---@field has_own_class boolean transformers builds this tokenizer's stages from code
---@field listed rille.tokenizer.AddedToken[] from "added_tokens_decoder", by id
---@field mentioned rille.tokenizer.AddedToken[] the special tokens, named and unnamed
---@field names table<string, string> such as eos_token = "<|im_end|>"
---@field templates table<string, { source: string, origin: string, compiled: any? }> by name

local SETTINGS = "tokenizer_config.json"
local TEMPLATE_FILES = { default = "chat_template.jinja", tool_use = "additional_chat_templates/tool_use.jinja" }
config.FILES = { SETTINGS, "special_tokens_map.json", "config.json", TEMPLATE_FILES.default, TEMPLATE_FILES.tool_use }

-- New tokens take their ids in this order.
local STANDARD_NAMES = { "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token" }

-- The tokens that transformers' classes assume where the files name none.
local END = "<|endoftext|>"
local GPT2 = { bos_token = END, eos_token = END, unk_token = END }
local QWEN2 = { eos_token = END, unk_token = END, pad_token = END }
local DEFAULTS_BY_CLASS = { GPT2Tokenizer = GPT2, Qwen2Tokenizer = QWEN2 }
local DEFAULTS_BY_MODEL = { gpt2 = GPT2, qwen2 = QWEN2, qwen3 = QWEN2 }

---@param path string
---@return table
local function read_optional(path)
  return fs.kind(path) and field.check(json.read(path), "object", path) or json.object()
end

---@param folder string
---@param settings table
---@return table<string, string>?
local function class_defaults(folder, settings)
  if type(settings.tokenizer_class) == "string" then
    return DEFAULTS_BY_CLASS[settings.tokenizer_class:gsub("Fast$", "")]
  end
  return DEFAULTS_BY_MODEL[read_optional(folder .. "/config.json").model_type]
end

---@param self rille.tokenizer.Config
local function read_listed(self)
  local by_id = field.get(self.settings, "added_tokens_decoder", "object", {})
  for i, key in ipairs(json.keys(by_id)) do
    self.listed[i] = errors.at("added_tokens_decoder", added.read, by_id[key])
    self.listed[i].id = tonumber(key:match("^%d+$")) or errors.raise('added_tokens_decoder: "%s" is not an id', key)
  end
  table.sort(self.listed, function(a, b)
    return a.id < b.id
  end)
end

---@param self rille.tokenizer.Config
local function read_mentioned(self)
  local function mention(key, value, is_named)
    if value ~= nil and value ~= json.null then
      local token = errors.at(key, added.read, value, true)
      self.mentioned[#self.mentioned + 1] = token
      self.names[key] = is_named and token.content or nil
    end
  end
  local settings = self.settings
  for _, key in ipairs(STANDARD_NAMES) do
    mention(key, settings[key], true)
  end
  for _, key in ipairs(json.keys(settings)) do
    if key:match("_token$") and type(settings[key]) == "string" then
      mention(key, settings[key], true)
    end
  end
  for _, key in ipairs({ "extra_special_tokens", "additional_special_tokens" }) do
    local is_named = field.kind(settings[key]) == "object"
    local group = is_named and settings[key] or field.get(settings, key, "list", {})
    for _, name in ipairs(json.keys(group)) do
      mention(is_named and name or key, group[name], is_named)
    end
  end
end

---@param self rille.tokenizer.Config
---@param path string
local function read_settings(self, path)
  if field.get(self.settings, "split_special_tokens", "boolean") then
    errors.raise('unsupported option "split_special_tokens"')
  end
  read_listed(self)
  read_mentioned(self)
  local templates = self.settings.chat_template
  if type(templates) == "string" then
    self.templates.default = { source = templates, origin = path .. ": chat_template" }
    return
  end
  for _, entry in ipairs(field.get(self.settings, "chat_template", "list", {})) do
    local name = field.need(field.check(entry, "object", 'each part of "chat_template"'), "name", "string")
    local origin = ('%s: chat_template "%s"'):format(path, name)
    self.templates[name] = { source = field.need(entry, "template", "string"), origin = origin }
  end
end

---@param folder string
---@return rille.tokenizer.Config
function config.read(folder)
  local path = folder .. "/" .. SETTINGS
  local settings, place = read_optional(path), path
  -- Files from before "added_tokens_decoder" keep their special tokens apart.
  if settings.added_tokens_decoder == nil then
    local map = read_optional(folder .. "/special_tokens_map.json")
    for _, key in ipairs(json.keys(map)) do
      settings[key], place = map[key], path .. " with special_tokens_map.json"
    end
  end
  local defaults = class_defaults(folder, settings)
  for key, text in pairs(defaults or {}) do
    settings[key] = settings[key] == nil and text or settings[key]
  end

  ---@type rille.tokenizer.Config
  local self =
    { settings = settings, has_own_class = defaults ~= nil, listed = {}, mentioned = {}, names = {}, templates = {} }
  errors.at(place, read_settings, self, path)

  local from_files = {}
  for name, file in pairs(TEMPLATE_FILES) do
    local origin = folder .. "/" .. file
    from_files[name] = fs.kind(origin) and { source = fs.read(origin), origin = origin } or nil
  end
  self.templates = next(from_files) and from_files or self.templates
  return self
end

--- Writes files that give the same tokenizer without the help of a class or of any file that was read.
---@param self rille.tokenizer.Config
---@param folder string
---@param tokens rille.tokenizer.AddedToken[] all added tokens, with their ids
function config.write(self, folder, tokens)
  local settings = json.decode(json.encode(self.settings))
  -- This class takes its stages from tokenizer.json. Others may replace them: GPT2Tokenizer drops a Digits stage.
  settings.tokenizer_class, settings.auto_map = "PreTrainedTokenizerFast", nil
  for key, text in pairs(self.names) do
    settings[key] = settings[key] and text
  end
  local by_id, ids = {}, {}
  for i, token in ipairs(tokens) do
    ids[i] = tostring(token.id)
    by_id[ids[i]] = added.read(token)
    by_id[ids[i]].id = nil
  end
  settings.added_tokens_decoder = json.object(by_id, ids)

  local templates = {}
  for i, name in ipairs(json.keys(self.templates)) do
    templates[i] = { name = name, template = self.templates[name].source }
  end
  local only = #templates == 1 and self.templates.default
  settings.chat_template = not only and #templates > 0 and templates or nil
  json._write(folder .. "/" .. SETTINGS, settings)

  -- A template file left by another model would take the place of ours.
  for name, file in pairs(TEMPLATE_FILES) do
    if only and name == "default" then
      fs.write(folder .. "/" .. file, only.source)
    else
      fs.remove(folder .. "/" .. file)
    end
  end
end

return config
