--- Reads tokenizer.json into a tokenizer in C. Whatever is not understood is refused by name.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local field = require("rille.formats.tokenizer.field")
local json = require("rille.base.json")
local native = require("rille.base.native")
local regex = require("rille.formats.tokenizer.regex")

local C = native.declare("tokenizer")

local pipeline = {}

---@class rille.tokenizer.Pipeline
---@field handle ffi.cdata*
---@field added_tokens table[] as the file lists them, and not yet given to C
---@field adds_prefix_space boolean
---@field before integer[] the ids that the post-processor puts before a text's
---@field after integer[]

local PATTERN_BYTES, IDS_AROUND_TEXT = 2 ^ 16, 1024

local BYTE_LEVEL_WORDS = [['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+]]
-- The Digits stage goes by Rust's tables, not Oniguruma's, so it also knows the numbers of Unicode 17.
local DIGIT = [=[[\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}]]=]

local ALL_PIECES = C.RILLE_SPLIT_MATCHES + C.RILLE_SPLIT_GAPS

---@param self rille.tokenizer.Pipeline
---@param pattern string
---@param kept integer which pieces go on to the next stage
---@param is_from_file? boolean it may then take any time, unless it is metered
local function add_split(self, pattern, kept, is_from_file)
  local translated = regex.translate(pattern)
  local is_metered = is_from_file == true
  native.check(C.rille_tokenizer_add_split(native.host, self.handle, translated, #translated, kept, is_metered))
end

---@alias rille.tokenizer.Stages table<string, fun(self: rille.tokenizer.Pipeline, stage: table)>

local function no_effect() end

---@type rille.tokenizer.Stages
local normalizers = {}

---@param self rille.tokenizer.Pipeline
function normalizers.NFC(self)
  C.rille_tokenizer_use_nfc(self.handle)
end

---@type rille.tokenizer.Stages
local pre_tokenizers = {}

---@param self rille.tokenizer.Pipeline
---@param stage table
function pre_tokenizers.Digits(self, stage)
  add_split(self, DIGIT .. (field.get(stage, "individual_digits", "boolean") and "" or "+"), ALL_PIECES)
end

--- "invert" swaps the matches with the text between them, which changes nothing when both are kept.
---@param stage table a Split
---@return integer
local function kept_pieces(stage)
  local behavior = field.need(stage, "behavior", "string")
  if behavior == "Isolated" then
    return ALL_PIECES
  elseif behavior ~= "Removed" then
    errors.raise('unsupported Split behavior "%s"; Rille has Isolated and Removed', behavior)
  end
  return field.get(stage, "invert", "boolean") and C.RILLE_SPLIT_MATCHES or C.RILLE_SPLIT_GAPS
end

---@param self rille.tokenizer.Pipeline
---@param stage table
function pre_tokenizers.Split(self, stage)
  local kept = kept_pieces(stage)
  local pattern = field.need(stage, "pattern", "object")
  local literal = field.get(pattern, "String", "string")
  local source = literal or field.need(pattern, "Regex", "string")
  if #source > PATTERN_BYTES then
    errors.raise("a Split pattern has %d bytes; the limit is %d", #source, PATTERN_BYTES)
  end
  add_split(self, literal and regex.quote(literal) or source, kept, true)
end

---@param self rille.tokenizer.Pipeline
---@param stage table
function pre_tokenizers.ByteLevel(self, stage)
  self.adds_prefix_space = field.need(stage, "add_prefix_space", "boolean")
  if self.adds_prefix_space then
    native.check(C.rille_tokenizer_add_prefix_space(native.host, self.handle))
  end
  if field.get(stage, "use_regex", "boolean", true) then
    add_split(self, BYTE_LEVEL_WORDS, ALL_PIECES)
  end
end

---@type rille.tokenizer.Stages
local post_processors = { ByteLevel = no_effect }

---@param self rille.tokenizer.Pipeline
---@param stage table
function post_processors.TemplateProcessing(self, stage)
  if #self.before + #self.after > 0 then
    errors.raise("unsupported: a second TemplateProcessing")
  end
  local texts = 0
  for _, piece in ipairs(field.need(stage, "single", "list")) do
    if field.check(piece, "object", 'each part of "single"').Sequence then
      texts = texts + 1
    else
      local name = field.need(field.need(piece, "SpecialToken", "object"), "id", "string")
      local token = field.need(field.need(stage, "special_tokens", "object"), name, "object")
      local ids = field.need(token, "ids", "list")
      if #self.before + #self.after + #ids > IDS_AROUND_TEXT then
        errors.raise('"single" adds more than the limit of %d ids', IDS_AROUND_TEXT)
      end
      for _, id in ipairs(ids) do
        table.insert(texts == 0 and self.before or self.after, check.integer(id, "the id of " .. name, 0))
      end
    end
  end
  if texts ~= 1 then
    errors.raise('"single" must hold the text once, not %d times', texts)
  end
end

--- Appends the stages in `stage` to `stages`, with each Sequence opened.
---@param stages table[]
---@param stage any
---@param members string the key under which a Sequence lists its stages
---@return table[] stages
local function flatten(stages, stage, members)
  if field.need(field.check(stage, "object", "a stage"), "type", "string") ~= "Sequence" then
    stages[#stages + 1] = stage
    return stages
  end
  for _, member in ipairs(field.need(stage, members, "list")) do
    flatten(stages, member, members)
  end
  return stages
end

--- Applies the stages under one key of the file. Returns their types, as in "Digits ByteLevel".
---@param self rille.tokenizer.Pipeline
---@param outline table
---@param key string
---@param members string
---@param known rille.tokenizer.Stages
---@return string
local function apply(self, outline, key, members, known)
  local root, types = field.get(outline, key, "object"), {}
  for i, stage in ipairs(root and errors.at(key, flatten, {}, root, members) or {}) do
    if not known[stage.type] then
      errors.raise('unsupported %s "%s"; Rille has %s', key, stage.type, table.concat(json.keys(known), ", "))
    end
    errors.at(key, known[stage.type], self, stage)
    types[i] = stage.type
  end
  return table.concat(types, " ")
end

---@param text string the text of tokenizer.json
---@return rille.tokenizer.Pipeline
function pipeline.read(text)
  local result = ffi.new("rille_tokenizer *[1]")
  native.check(C.rille_tokenizer_create(native.host, result, text, #text))
  local handle = ffi.gc(result[0], C.rille_tokenizer_destroy)
  local outline = json.decode(ffi.string(C.rille_tokenizer_outline(handle)), "its stages")
  ---@type rille.tokenizer.Pipeline
  local self = {
    handle = handle,
    added_tokens = field.get(outline, "added_tokens", "list", {}),
    adds_prefix_space = false,
    before = {},
    after = {},
  }
  apply(self, outline, "normalizer", "normalizers", normalizers)
  -- After ByteLevel, other stages would see the spelling of the bytes instead of the text.
  if apply(self, outline, "pre_tokenizer", "pretokenizers", pre_tokenizers):match("ByteLevel.*") ~= "ByteLevel" then
    errors.raise("the pre_tokenizer must have one ByteLevel stage, as its last; Rille reads byte-level BPE")
  end
  apply(self, outline, "post_processor", "processors", post_processors)
  if apply(self, outline, "decoder", "decoders", { ByteLevel = no_effect }) ~= "ByteLevel" then
    errors.raise("the decoder must be ByteLevel; Rille reads byte-level BPE")
  end
  return self
end

return pipeline
