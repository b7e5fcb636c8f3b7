--- The "decoder" of a tokenizer that is not byte-level: steps that turn the tokens' names into text.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local field = require("rille.formats.tokenizer.field")
local stages = require("rille.formats.tokenizer.stages")
local utf8 = require("rille.base.utf8")

local decoders = {}

--- It may change the list that it is given. Nothing is stripped from the start of a part, which follows other text.
---@alias rille.tokenizer.DecoderStep fun(pieces: string[], is_part: boolean): string[]

---@class rille.tokenizer.Decoder
---@field package steps rille.tokenizer.DecoderStep[]
---@field package has_byte_fallback? boolean
---@field package is_fused? boolean
local Decoder = {}
Decoder.__index = Decoder

local STEP_LIMIT = 32
local BYTE_TOKEN = "^<0x(%x%x)>$"

---@type table<string, fun(self: rille.tokenizer.Decoder, stage: table)>
local readers = {}

function readers.ByteLevel() end

---@param self rille.tokenizer.Decoder
---@param stage table
function readers.Replace(self, stage)
  local from, to = stages.read_replace(stage)
  table.insert(self.steps, function(pieces)
    for i, piece in ipairs(pieces) do
      pieces[i] = stages.replace(piece, from, to)
    end
    return pieces
  end)
end

---@param self rille.tokenizer.Decoder
---@param stage table
function readers.Metaspace(self, stage)
  local replacement, scheme = stages.read_metaspace(stage)
  table.insert(self.steps, function(pieces, is_part)
    for i, piece in ipairs(pieces) do
      local is_prefix = i == 1 and scheme ~= "never" and not is_part
      pieces[i] = stages.replace(piece, replacement, is_prefix and "" or " ")
    end
    return pieces
  end)
end

--- Joins each run of byte tokens. As in `tokenizers`, one that is not UTF-8 gives U+FFFD for every byte.
---@type rille.tokenizer.DecoderStep
local function join_bytes(pieces)
  local joined, run = {}, {}
  for i, piece in ipairs(pieces) do
    local digits = piece:match(BYTE_TOKEN)
    if digits then
      run[#run + 1] = string.char(tonumber(digits, 16))
    end
    if run[1] and (not digits or i == #pieces) then
      local bytes = table.concat(run)
      joined[#joined + 1] = utf8.valid_length(bytes) == #bytes and bytes or ("\u{FFFD}"):rep(#bytes)
      run = {}
    end
    if not digits then
      joined[#joined + 1] = piece
    end
  end
  return joined
end

---@param self rille.tokenizer.Decoder
function readers.ByteFallback(self)
  if self.is_fused then
    errors.raise("unsupported: ByteFallback after Fuse")
  end
  self.has_byte_fallback = true
  table.insert(self.steps, join_bytes)
end

---@param self rille.tokenizer.Decoder
function readers.Fuse(self)
  self.is_fused = true
  table.insert(self.steps, function(pieces)
    return { table.concat(pieces) }
  end)
end

---@param self rille.tokenizer.Decoder
---@param stage table
function readers.Strip(self, stage)
  local content = field.character(stage, "content")
  local most = check.integer(field.need(stage, "start", "number"), '"start"', 0)
  if not self.is_fused or field.need(stage, "stop", "number") ~= 0 then
    errors.raise("unsupported Strip; Rille strips only the start of the text, after Fuse")
  end
  table.insert(self.steps, function(pieces, is_part)
    local text, count = pieces[1], 0
    while not is_part and count < most and text:sub(count * #content + 1, (count + 1) * #content) == content do
      count = count + 1
    end
    return { text:sub(count * #content + 1) }
  end)
end

---@param names string[] of tokens; the list is changed
---@param is_part boolean they go on from others
---@return string
function Decoder:text(names, is_part)
  for _, step in ipairs(self.steps) do
    names = step(names, is_part)
  end
  return table.concat(names)
end

---@param name string of a token
---@return boolean
function Decoder:is_byte(name)
  return self.has_byte_fallback == true and name:find(BYTE_TOKEN) ~= nil
end

---@param outline table tokenizer.json
---@param is_byte_level boolean whether its pre-tokenizer is
---@return rille.tokenizer.Decoder? nil for ByteLevel
function decoders.read(outline, is_byte_level)
  local self = setmetatable({ steps = {} }, Decoder)
  local types = stages.apply(self, outline, "decoder", readers)
  if is_byte_level and types ~= "ByteLevel" then
    errors.raise("the decoder must be ByteLevel, as the pre_tokenizer is")
  elseif is_byte_level then
    return nil
  elseif types:find("ByteLevel") then
    errors.raise("the decoder is ByteLevel, but the pre_tokenizer is not")
  elseif types == "" then
    errors.raise("unsupported: a tokenizer without a decoder")
  elseif #self.steps > STEP_LIMIT then
    errors.raise("decoder: too many stages; the limit is %d", STEP_LIMIT)
  end
  return self
end

return decoders
