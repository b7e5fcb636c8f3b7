--- `rille.tokenizer`: BPE tokenizers from Hugging Face's files, byte-level or with byte fallback.
local ChatFormat = require("rille.formats.chat.format")
local added = require("rille.formats.tokenizer.added")
local chat = require("rille.formats.tokenizer.chat")
local check = require("rille.base.check")
local config = require("rille.formats.tokenizer.config")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local ffi = require("ffi")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local native = require("rille.base.native")
local new_table = require("table.new")
local origin = require("rille.formats.hub.origin")
local pipeline = require("rille.formats.tokenizer.pipeline")
local stages = require("rille.formats.tokenizer.stages")
local utf8 = require("rille.base.utf8")

local C = native.declare("tokenizer")

local tokenizer = {}

--- Turns text and conversations into token ids, and ids into text.
---@class rille.Tokenizer
---@field bos_id integer? the token that the files name as the start of a text, whether or not `encode` adds it
---@field eos_id integer? the token that the files name as the end of a text or a turn
---@field package _name string
---@field package _source string the text of tokenizer.json, kept for `save`
---@field package _pipeline rille.tokenizer.Pipeline
---@field package _config rille.tokenizer.Config
---@field package _format? rille.ChatFormat
---@field _added rille.tokenizer.AddedToken[]
local Tokenizer = { __name = "tokenizer" }
Tokenizer.__index = Tokenizer

local LARGEST_ID = 2 ^ 31 - 1
local id_array = ffi.typeof("int32_t[?]")
local id_pointer = ffi.typeof("const int32_t *")

---@param self any
---@param method string
---@return ffi.cdata*
local function handle_of(self, method)
  check.self(self, Tokenizer, method)
  return self._pipeline.handle
end

---@param options any
---@param key string
---@param default boolean
---@param method string
---@return boolean
local function only_option(options, key, default, method)
  local value = check.options(options, { key }, method)[key]
  if value == nil then
    return default
  end
  return check.type(value, "boolean", method .. ": " .. key)
end

---@param self rille.Tokenizer
---@param text string
---@param adds_special boolean
---@param has_escapes boolean
---@param previous? integer
---@return integer[]
local function encode(self, text, adds_special, has_escapes, previous)
  local handle = self._pipeline.handle
  local count = native.check(C.rille_tokenizer_encode(native.host, handle, text, #text, has_escapes, previous or -1))
  local before = adds_special and self._pipeline.before or {}
  local ids = table.move(before, 1, #before, 1, new_table(#before + count, 0))
  local found = ffi.cast(id_pointer, C.rille_tokenizer_result(handle))
  for i = 1, count do
    ids[#before + i] = found[i - 1]
  end
  -- Using `self` down here also keeps the collector from freeing what `found` points to.
  local after = adds_special and self._pipeline.after or {}
  return table.move(after, 1, #after, #before + count + 1, ids)
end

--- The text's token ids, with BOS or whatever else tokenizer.json says to add. As in transformers, a special token's
--- name becomes that token wherever it stands, and what has no token or fallback is unk_token, or else dropped.
---@param text string valid UTF-8
---@param options? { add_special_tokens: boolean? } `add_special_tokens = false` leaves those out
---@return integer[]
function Tokenizer:encode(text, options)
  check.self(self, Tokenizer, "encode")
  check.type(text, "string", "encode: the text")
  return encode(self, text, only_option(options, "add_special_tokens", true, "encode"), false)
end

--- The ids of an escaped text, with none put around them.
---@param text rille.Escaped
---@param previous? integer the id that it goes on from: a space is prepended or stripped only as in the whole text
---@return integer[]
function Tokenizer:_encode_part(text, previous)
  return encode(self, text, false, escapes.are_in(text), previous)
end

--- The ids of an escaped text with exactly one BOS if the tokenizer adds it, also where the text has its own.
---@param text rille.Escaped
---@return integer[]
function Tokenizer:_encode_prompt(text)
  local ids = encode(self, text, true, escapes.are_in(text))
  if ids[2] and ids[2] == ids[1] and ids[1] == self._pipeline.before[1] then
    table.remove(ids, 1)
  end
  return ids
end

--- The tokens that `encode` puts before a text, by their names.
---@return string
function Tokenizer:_start_text()
  return self:decode(self._pipeline.before)
end

---@param self rille.Tokenizer
---@param ids ffi.cdata*
---@param count integer
---@param skips_special boolean
---@return string
local function bytes_of(self, ids, count, skips_special)
  local size = native.check(C.rille_tokenizer_decode(native.host, self._pipeline.handle, ids, count, skips_special))
  return ffi.string(C.rille_tokenizer_result(self._pipeline.handle), size)
end

---@param self rille.Tokenizer
---@param ids any
---@param skips_special boolean
---@param is_part boolean
---@return string
local function decode(self, ids, skips_special, is_part)
  if type(ids) ~= "table" or (ids[1] == nil and next(ids) ~= nil) then
    errors.raise("decode: the ids must be a list of integers, got %s", check.describe(ids))
  end
  local array = id_array(#ids)
  for i = 1, #ids do
    local id = ids[i]
    if type(id) ~= "number" or id < 0 or id % 1 ~= 0 then
      errors.raise("decode: ids[%d] must be an integer of at least 0, got %s", i, check.describe(id))
    end
    array[i - 1] = math.min(id, LARGEST_ID)
  end
  local decoder = self._pipeline.decoder
  if not decoder then
    return utf8.repair(bytes_of(self, array, #ids, skips_special))
  end
  local names, one = {}, id_array(1)
  for i = 1, #ids do
    one[0] = array[i - 1]
    local name = bytes_of(self, one, 1, skips_special)
    if name ~= "" then
      names[#names + 1] = name
    end
  end
  return decoder:text(names, is_part)
end

--- The text of these ids, as valid UTF-8: a broken character becomes U+FFFD. An id without a token gives nothing.
---@param ids integer[]
---@param options? { skip_special_tokens: boolean? } `skip_special_tokens = true` drops BOS, EOS and so on
---@return string
function Tokenizer:decode(ids, options)
  check.self(self, Tokenizer, "decode")
  return decode(self, ids, only_option(options, "skip_special_tokens", false, "decode"), false)
end

--- The text of ids that go on from others. It keeps the leading space that `decode` may strip.
---@param ids integer[]
---@return string
function Tokenizer:_decode_part(ids)
  return decode(self, ids, false, true)
end

--- Whether this is a token of byte fallback. A run of them is decoded together, so a later one can change its text.
---@param id integer
---@return boolean
function Tokenizer:_is_byte(id)
  local decoder = self._pipeline.decoder
  return decoder ~= nil and decoder:is_byte(bytes_of(self, id_array(1, id), 1, false))
end

--- The bytes that a token stands for, which may be a part of a character.
---@param id integer
---@return string
function Tokenizer:_bytes_of(id)
  local decoder, name = self._pipeline.decoder, bytes_of(self, id_array(1, id), 1, false)
  if decoder and decoder:is_byte(name) then
    return string.char(tonumber(name:sub(4, 5), 16))
  end
  return decoder and self:_decode_part({ id }) or name
end

--- The conversation as the model's chat template writes it. Every option is a variable of the template.
---@param messages table[] such as `{ { role = "user", content = "Hello" } }`
---@param options? { add_generation_prompt: boolean?, tools: table[]?, [string]: any }
---@return string
function Tokenizer:chat(messages, options)
  check.self(self, Tokenizer, "chat")
  return chat.render(self._config, self._name, messages, options)
end

--- The ids of `chat(messages, options)`, in which a control token's name in a message stays text. They start with BOS
--- only if the template writes it.
---@param messages table[]
---@param options? { add_generation_prompt: boolean?, tools: table[]?, [string]: any }
---@return integer[]
function Tokenizer:encode_chat(messages, options)
  check.self(self, Tokenizer, "encode_chat")
  options = chat.check_arguments(messages, options)
  self._format = self._format or ChatFormat.new(self)
  return self:_encode_part(self._format:render(messages, options))
end

--- Puts a file's chat template in the place of the model's own, also for `save`.
---@param path string Jinja, or JSON with a "chat_template"
function Tokenizer:_use_template(path)
  self._config.templates = { default = chat.read_template(path) }
  self._format = nil
  -- These tell transformers how to read what the old template wrote.
  local settings = self._config.settings
  settings.response_template, settings.response_schema, settings.chat_control_tokens = nil, nil, nil
end

--- Whether the name occurs anywhere in the chat template.
---@param name string
---@return boolean
function Tokenizer:_template_mentions(name)
  for _, template in pairs(self._config.templates) do
    if template.source:find(name, 1, true) then
      return true
    end
  end
  return false
end

--- Makes a token the one that `eos_id` and the saved files name.
---@param id integer of an added token
function Tokenizer:_set_eos(id)
  local name = self:decode({ id })
  self.eos_id = id
  self._config.settings.eos_token = name
  self._config.names.eos_token = name
end

--- The id of the padding token. Where the files name none, the end token becomes it.
---@return integer?
function Tokenizer:_ensure_pad()
  local names = self._config.names
  if not names.pad_token then
    names.pad_token = names.eos_token
    self._config.settings.pad_token = names.eos_token
  end
  return names.pad_token and self:token_id(names.pad_token)
end

--- tokenizer_config.json, which `save` writes with any keys that were added.
---@return table<string, any>
function Tokenizer:_settings()
  return self._config.settings
end

--- Whether the model has a chat template, which `chat` needs.
---@return boolean
function Tokenizer:has_chat_template()
  check.self(self, Tokenizer, "has_chat_template")
  return next(self._config.templates) ~= nil
end

--- The id of the one token that stands for this text, such as `"<|im_end|>"` or `" the"`; nil if there is none.
---@param text string
---@return integer?
function Tokenizer:token_id(text)
  local handle = handle_of(self, "token_id")
  check.type(text, "string", "token_id: the text")
  local id = id_array(1)
  for _, name in ipairs({ stages.replace(text, " ", self._pipeline.space), text }) do
    native.check(C.rille_tokenizer_find(native.host, id, handle, name, #name))
    if id[0] >= 0 then
      return id[0]
    end
  end
  return nil
end

--- One more than the highest id, added tokens included. A model's embedding may have more rows.
---@return integer
function Tokenizer:vocab_size()
  return C.rille_tokenizer_size(handle_of(self, "vocab_size"))
end

--- The ids that `encode` puts before a text, and those after it.
---@return integer[]
---@return integer[]
function Tokenizer:_ids_around()
  return self._pipeline.before, self._pipeline.after
end

--- The text of each chat template, by its name, and the tokens that they get as variables.
---@return table<string, string>
---@return table<string, string>
function Tokenizer:_template_sources()
  local sources = {}
  for name, template in pairs(self._config.templates) do
    sources[name] = template.source
  end
  return sources, self._config.names
end

--- tokenizer.json as it is used: with the stages of the tokenizer's class, and all added tokens.
---@return table
function Tokenizer:_decoded_file()
  local whole = json.decode(self._source)
  stages.change(whole, self._pipeline.changes or {})
  whole.added_tokens = json.array(self._added)
  return whole
end

--- The text of tokenizer.json, with the stages of the tokenizer's class and any tokens that only the other files have
--- added, since Ollama reads just this one.
---@param self rille.Tokenizer
---@return string
local function complete_source(self)
  if not self._pipeline.changes and #self._added <= #self._pipeline.added_tokens then
    return self._source
  end
  return json.encode(self:_decoded_file())
end

--- Writes the tokenizer and its chat template into a folder, from which Rille and transformers load the same.
---@param folder string made if it is missing
function Tokenizer:save(folder)
  check.self(self, Tokenizer, "save")
  fs.make_folder(check.type(folder, "string", "save: the folder"))
  fs.write(folder .. "/tokenizer.json", complete_source(self))
  config.write(self._config, folder, self._added)
end

---@return string
function Tokenizer:__tostring()
  return ("tokenizer %s (%d tokens)"):format(self._name, self:vocab_size())
end

--- Joins what tokenizer.json and the files beside it say, and checks that they agree.
---@param self rille.Tokenizer
local function combine(self)
  local file, beside = self._pipeline, self._config
  local class, asks_space = beside.class, beside.settings.add_prefix_space
  if class and not class.changes and type(asks_space) == "boolean" and asks_space ~= file.adds_prefix_space then
    errors.raise(
      "add_prefix_space is %s here and %s in tokenizer_config.json; make them agree",
      not asks_space,
      asks_space
    )
  end
  local listed, is_taken = {}, {}
  for i, token in ipairs(file.added_tokens) do
    listed[i] = errors.at("added_tokens", added.read, token)
    is_taken[listed[i].id or -1] = true
  end
  for _, token in ipairs(beside.numbered) do
    if not is_taken[token.id] then
      table.insert(listed, token)
    end
  end
  table.move(beside.listed, 1, #beside.listed, #listed + 1, listed)
  if class then
    added.make_special(listed, beside.names) -- as a class does in adding them anew
  end
  self._added = added.register(file.handle, listed, beside.mentioned)
  for _, ids in ipairs({ file.before, file.after }) do
    for _, id in ipairs(ids) do
      check.integer(id, "an id that the post_processor adds", 0, self:vocab_size() - 1)
    end
  end
  self.bos_id = beside.names.bos_token and self:token_id(beside.names.bos_token)
  self.eos_id = beside.names.eos_token and self:token_id(beside.names.eos_token)
end

--- Loads the tokenizer and the chat template of a model. An adapter or a checkpoint that has none gives its base's.
---@param name string a folder, or a name on the Hugging Face hub
---@return rille.Tokenizer
function tokenizer.load(name)
  check.type(name, "string", "tokenizer.load: the name")
  local path, owner, template = origin.tokenizer(name, config.FILES)
  if not fs.kind(path) then
    errors.raise(
      "%s has no tokenizer.json; load its tokenizer in transformers and call save_pretrained to make one",
      name
    )
  end
  local source = fs.read(path)
  local beside = config.read(owner.name, owner.folder, source)
  local changes = beside.class and beside.class.changes and beside.class.changes(beside)
  local self = setmetatable({
    _name = name,
    _source = source,
    _pipeline = errors.at(path, pipeline.read, source, changes),
    _config = beside,
  }, Tokenizer)
  errors.at(path, combine, self)
  if template then
    self:_use_template(template)
  end
  return self
end

return tokenizer
