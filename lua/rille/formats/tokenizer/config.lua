--- What the files beside tokenizer.json say: which token is BOS, EOS and so on, further added tokens, and the chat
--- templates. Where they overlap, the one counts that counts in transformers.
local added = require("rille.formats.tokenizer.added")
local classes = require("rille.formats.tokenizer.classes")
local errors = require("rille.base.errors")
local field = require("rille.formats.tokenizer.field")
local fs = require("rille.base.fs")
local hub = require("rille.formats.hub")
local json = require("rille.base.json")
local model_files = require("rille.formats.hub.files")
local tables = require("rille.base.tables")
local templates = require("rille.formats.tokenizer.templates")

local config = {}

---@class rille.tokenizer.Config
---@field settings table tokenizer_config.json, with what other files and the tokenizer's class add to it
---@field class? rille.tokenizer.Class if transformers builds this tokenizer's stages from code
---@field listed rille.tokenizer.AddedToken[] from "added_tokens_decoder", by id
---@field numbered rille.tokenizer.AddedToken[] from added_tokens.json, by id
---@field mentioned rille.tokenizer.AddedToken[] the special tokens, named and unnamed
---@field names table<string, string> such as eos_token = "<|im_end|>"
---@field templates rille.tokenizer.Templates

local SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
config.FILES = { SETTINGS, SPECIAL_TOKENS, "config.json", unpack(templates.FILES) }

-- Each of these, unless it is false or empty, makes transformers encode or decode otherwise than tokenizer.json says.
local UNSUPPORTED = {
  "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
  "fast_tokenizer_files",
  "gguf_file",
  "init_inputs",
  "split_special_tokens",
}

-- New tokens take their ids in this order.
local STANDARD_NAMES = { "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token" }

---@param path string
---@return table
local function read_optional(path)
  return fs.kind(path) and field.check(json.read(path), "object", path) or json.object()
end

--- The name of the class that AutoTokenizer picks, and whether that overrules the name in the files.
---@param folder string
---@param settings table
---@param model table config.json
---@return string?
---@return boolean
local function class_name(folder, settings, model)
  local named = errors.at(folder .. "/" .. SETTINGS, field.get, settings, "tokenizer_class", "string")
    or errors.at(folder .. "/config.json", field.get, model, "tokenizer_class", "string")
  return classes.choose(named, model.model_type)
end

---@param tokens rille.tokenizer.AddedToken[]
local function sort_by_id(tokens)
  table.sort(tokens, function(a, b)
    return a.id < b.id
  end)
end

---@param self rille.tokenizer.Config
local function read_listed(self)
  local by_id = field.get(self.settings, "added_tokens_decoder", "object", {})
  for i, key in ipairs(json.keys(by_id)) do
    self.listed[i] = errors.at("added_tokens_decoder", added.read, by_id[key])
    self.listed[i].id = tonumber(key:match("^%d+$")) or errors.raise('added_tokens_decoder: "%s" is not an id', key)
  end
  sort_by_id(self.listed)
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
  for _, key in ipairs({ "model_specific_special_tokens", "extra_special_tokens", "additional_special_tokens" }) do
    local is_named = field.kind(settings[key]) == "object"
    local group = is_named and settings[key] or field.get(settings, key, "list", {})
    for _, name in ipairs(json.keys(group)) do
      mention(is_named and name or key, group[name], is_named)
    end
  end
end

--- Such a token is special if the settings mention it.
---@param self rille.tokenizer.Config
---@param ids table added_tokens.json
local function read_numbered(self, ids)
  local is_special = tables.set(tables.pluck(self.mentioned, "content"))
  for i, text in ipairs(json.keys(ids)) do
    self.numbered[i] = added.read({ content = text, id = field.need(ids, text, "number") }, is_special[text])
  end
  sort_by_id(self.numbered)
end

---@param self rille.tokenizer.Config
---@param path string
local function read_settings(self, path)
  for _, key in ipairs(UNSUPPORTED) do
    local value = self.settings[key]
    if value and value ~= json.null and not (type(value) == "table" and next(value) == nil) then
      errors.raise('unsupported option "%s"', key)
    end
  end
  field.get(self.settings, "add_prefix_space", "boolean")
  read_listed(self)
  read_mentioned(self)
  self.templates = templates.from_settings(self.settings, path)
end

---@param name string a folder, or a name on the hub
---@param folder string which has `config.FILES`
---@param source string the text of tokenizer.json
---@return rille.tokenizer.Config
function config.read(name, folder, source)
  local path = folder .. "/" .. SETTINGS
  local settings, place = read_optional(path), path
  -- Files from before "added_tokens_decoder" keep their special and added tokens apart.
  local is_old = settings.added_tokens_decoder == nil
  if is_old then
    local map = read_optional(folder .. "/" .. SPECIAL_TOKENS)
    for _, key in ipairs(json.keys(map)) do
      settings[key], place = map[key], path .. " with " .. SPECIAL_TOKENS
    end
  end
  local model = read_optional(folder .. "/config.json")
  errors.at(path, classes.check_mistral_regex, settings, model.model_type, source)
  local class = classes.find((class_name(folder, settings, model)), source)
  for key, text in pairs(class and class.tokens or {}) do
    settings[key] = settings[key] == nil and text or settings[key]
  end

  local self = { settings = settings, class = class }
  self.listed, self.numbered, self.mentioned, self.names = {}, {}, {}, {}
  errors.at(place, read_settings, self, path)
  if is_old then
    local added_path = hub.folder(name, { ADDED_TOKENS }) .. "/" .. ADDED_TOKENS
    errors.at(added_path, read_numbered, self, read_optional(added_path))
  end
  if model.text_config then -- only a wrapper has a processor
    hub.folder(name, { templates.OF_PROCESSOR })
  end
  self.templates = templates.of_folder(folder, self.templates)
  return self
end

--- Writes the settings so that transformers 4 and Ollama make the same of them as transformers 5.
---@param settings table
---@param all rille.tokenizer.Templates
---@param folder string
local function write_settings(settings, all, folder)
  -- transformers 4 would add token_type_ids, which `generate` refuses.
  settings.model_input_names = settings.model_input_names or { "input_ids", "attention_mask" }
  -- It takes only named tokens under the newer key.
  if field.kind(settings.extra_special_tokens) == "list" then
    if settings.extra_special_tokens[1] then
      settings.additional_special_tokens = settings.extra_special_tokens
    end
    settings.extra_special_tokens = nil
  end
  -- tokenizer.json decides these, and the classes' code is not saved.
  settings.add_bos_token, settings.add_eos_token, settings.auto_map = nil, nil, nil
  templates.write(all, settings, folder)
  json._write(folder .. "/" .. SETTINGS, settings)
end

--- Copies a tokenizer's files, which may be of a kind that Rille cannot load.
---@param from string
---@param folder string
function config.copy(from, folder)
  local path, copied = from .. "/" .. SETTINGS, { SPECIAL_TOKENS, ADDED_TOKENS, "tokenizer.json" }
  for _, file in ipairs({ SETTINGS, unpack(copied) }) do
    model_files.check(from, file)
  end
  local settings = read_optional(path)
  local class, overrules = class_name(from, settings, read_optional(from .. "/config.json"))
  if overrules then
    settings.tokenizer_class = class -- an adapter's folder has no config.json to overrule it again
  end
  write_settings(settings, templates.of_folder(from, errors.at(path, templates.from_settings, settings, path)), folder)
  for _, file in ipairs(copied) do
    if fs.kind(from .. "/" .. file) then
      fs.write(folder .. "/" .. file, fs.read(from .. "/" .. file))
    else
      fs.remove(folder .. "/" .. file)
    end
  end
end

--- Writes files that give the same tokenizer without the help of a class or of any file that was read.
---@param self rille.tokenizer.Config
---@param folder string
---@param tokens rille.tokenizer.AddedToken[] all added tokens, with their ids
function config.write(self, folder, tokens)
  local settings = json.decode(json.encode(self.settings))
  -- Another class may replace the stages in tokenizer.json: GPT2Tokenizer drops a Digits stage.
  settings.tokenizer_class = classes.PLAIN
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
  write_settings(settings, self.templates, folder)
end

return config
