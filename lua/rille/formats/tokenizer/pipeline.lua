--- Reads tokenizer.json into a tokenizer in C. Whatever is not understood is refused by name.
local check = require("rille.base.check")
local decoders = require("rille.formats.tokenizer.decoders")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local field = require("rille.formats.tokenizer.field")
local json = require("rille.base.json")
local native = require("rille.base.native")
local regex = require("rille.formats.tokenizer.regex")
local stages = require("rille.formats.tokenizer.stages")
local utf8 = require("rille.base.utf8")

local C = native.declare("tokenizer")

local pipeline = {}

---@class rille.tokenizer.Pipeline
---@field handle ffi.cdata*
---@field added_tokens table[] as the file lists them, and not yet given to C
---@field adds_prefix_space boolean
---@field space string the character that a space becomes in the tokens' names, unless they are byte-level
---@field decoder? rille.tokenizer.Decoder nil for ByteLevel, which is in C
---@field changes? table what the tokenizer's class has put in the place of the file's stages, if they differ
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

---@type rille.tokenizer.Stages
local normalizers = {}

---@param self rille.tokenizer.Pipeline
---@param kind integer
---@param from? string
---@param to? string
local function add_normalizer(self, kind, from, to)
  local from_code, to_code = from and utf8.code(from) or 0, to and utf8.code(to) or 0
  native.check(C.rille_tokenizer_add_normalizer(native.host, self.handle, kind, from_code, to_code))
end

---@param self rille.tokenizer.Pipeline
function normalizers.NFC(self)
  add_normalizer(self, C.RILLE_NORMALIZE_NFC)
end

---@param self rille.tokenizer.Pipeline
---@param stage table
function normalizers.Prepend(self, stage)
  add_normalizer(self, C.RILLE_NORMALIZE_PREPEND, nil, field.character(stage, "prepend"))
end

---@param self rille.tokenizer.Pipeline
---@param stage table
function normalizers.Replace(self, stage)
  local from, to = stages.read_replace(stage)
  add_normalizer(self, C.RILLE_NORMALIZE_REPLACE, from, to)
  if from == self.space then
    self.space = to
  end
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
  local inverts = field.get(stage, "invert", "boolean")
  if behavior == "Isolated" then
    return ALL_PIECES
  elseif behavior == "Removed" then
    return inverts and C.RILLE_SPLIT_MATCHES or C.RILLE_SPLIT_GAPS
  elseif behavior ~= "MergedWithPrevious" or inverts then
    local text = 'unsupported Split behavior "%s"; Rille has Isolated, Removed and, without invert, MergedWithPrevious'
    errors.raise(text, behavior)
  end
  return ALL_PIECES + C.RILLE_SPLIT_MERGED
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
function pre_tokenizers.Metaspace(self, stage)
  local replacement, scheme = stages.read_metaspace(stage)
  local code = utf8.code(replacement)
  native.check(C.rille_tokenizer_add_metaspace(native.host, self.handle, code, C["RILLE_PREPEND_" .. scheme:upper()]))
  if field.get(stage, "split", "boolean", true) then
    add_split(self, ("\\x{%X}[^\\x{%X}]*"):format(code, code), ALL_PIECES)
  end
  if self.space == " " then
    self.space = replacement
  end
end

---@param self rille.tokenizer.Pipeline
---@param stage table
function pre_tokenizers.ByteLevel(self, stage)
  self.adds_prefix_space = field.need(stage, "add_prefix_space", "boolean")
  if self.adds_prefix_space then
    native.check(C.rille_tokenizer_add_metaspace(native.host, self.handle, utf8.code(" "), C.RILLE_PREPEND_ALWAYS))
  end
  if field.get(stage, "use_regex", "boolean", true) then
    add_split(self, BYTE_LEVEL_WORDS, ALL_PIECES)
  end
end

---@type rille.tokenizer.Stages
local post_processors = { ByteLevel = function() end }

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

---@param self rille.tokenizer.Pipeline
---@param model table
---@param is_byte_level boolean
local function set_model(self, model, is_byte_level)
  local options = is_byte_level and C.RILLE_BPE_BYTE_LEVEL or 0
  for _, key in ipairs({ "byte_fallback", "fuse_unk", "ignore_merges" }) do
    if field.get(model, key, "boolean") then
      options = options + C["RILLE_BPE_" .. key:upper()]
    end
  end
  if is_byte_level and model.byte_fallback == true then
    errors.raise('unsupported model option "byte_fallback" with a ByteLevel stage')
  end
  local unknown = field.get(model, "unk_token", "string")
  native.check(C.rille_tokenizer_set_model(native.host, self.handle, options, unknown, #(unknown or "")))
end

---@param text string the text of tokenizer.json
---@param changes? table stages and options of the model, to take the place of the file's
---@return rille.tokenizer.Pipeline
function pipeline.read(text, changes)
  local result = ffi.new("rille_tokenizer *[1]")
  native.check(C.rille_tokenizer_create(native.host, result, text, #text))
  local handle = ffi.gc(result[0], C.rille_tokenizer_destroy)
  local outline = json.decode(ffi.string(C.rille_tokenizer_outline(handle)), "its stages")
  ---@type rille.tokenizer.Pipeline
  local self = {
    handle = handle,
    added_tokens = field.get(outline, "added_tokens", "list", {}),
    adds_prefix_space = false,
    space = " ",
    before = {},
    after = {},
  }
  if changes and stages.change(outline, changes) then
    self.changes = changes
  end
  local prepends = stages.apply(self, outline, "normalizer", normalizers):find("Prepend")
  local types = stages.apply(self, outline, "pre_tokenizer", pre_tokenizers)
  -- The tokenizers library would count both the prepended piece and the one after it as the first.
  if prepends and types:find(" Metaspace") then
    errors.raise("unsupported: Prepend together with a Metaspace that follows another stage")
  end
  local from_byte_level = types:match("ByteLevel.*")
  -- After ByteLevel, other stages would see the spelling of the bytes instead of the text.
  if from_byte_level and from_byte_level ~= "ByteLevel" then
    errors.raise("ByteLevel must be the last stage of the pre_tokenizer")
  end
  stages.apply(self, outline, "post_processor", post_processors)
  self.decoder = decoders.read(outline, from_byte_level ~= nil)
  set_model(self, outline.model, from_byte_level ~= nil)
  return self
end

return pipeline
