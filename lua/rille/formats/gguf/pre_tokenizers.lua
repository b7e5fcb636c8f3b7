--- llama.cpp reads no stages from a GGUF file, only a name for one of those that it has in its code. This finds the
--- name from what a tokenizer's stages do.
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local stages = require("rille.formats.tokenizer.stages")

local pre_tokenizers = {}

local GPT2 = [['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+]]
local SUFFIX, LEAD = [[(?i:'s|'t|'re|'ve|'m|'ll|'d)]], [[[^\r\n\p{L}\p{N}]?]]
local UPPER, LOWER = [=[[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]]=], [=[[\p{Ll}\p{Lm}\p{Lo}\p{M}]]=]
local DIGIT, DIGITS, SPACES = [[\p{N}]], [[\p{N}{1,3}]], [[\s*[\r\n]+|\s+(?!\S)|\s+]]

---@param ... string
---@return string
local function any(...)
  return table.concat({ ... }, "|")
end

---@param digits string
---@return string
local function words(digits)
  return any(SUFFIX, LEAD .. [[\p{L}+]], digits, [[ ?[^\s\p{L}\p{N}]+[\r\n]*]], SPACES)
end

--- A capital after a small letter starts another word.
---@param suffix string
---@param digits string
---@return string
local function cased_words(suffix, digits)
  local small, capital = ("%s%s*%s+"):format(LEAD, UPPER, LOWER), ("%s%s+%s*"):format(LEAD, UPPER, LOWER)
  return any(small .. suffix, capital .. suffix, digits, [[ ?[^\s\p{L}\p{N}]+[\r\n/]*]], SPACES)
end

local WORDS_WITH_MARKS = any(SUFFIX, LEAD .. [[[\p{L}\p{M}]+]], DIGIT, [[ ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*]], SPACES)

--- The byte-level ones: the patterns that cut a text, and whether a word that is a token is taken whole.
local BYTE_LEVEL = {
  { name = "gpt-2", patterns = { GPT2 } },
  { name = "smollm", patterns = { DIGIT, GPT2 } },
  { name = "llama-bpe", patterns = { words(DIGITS) }, ignore_merges = true },
  { name = "dbrx", patterns = { words(DIGITS) } },
  { name = "qwen2", patterns = { words(DIGIT) } },
  { name = "qwen35", patterns = { WORDS_WITH_MARKS } },
  { name = "tekken", patterns = { cased_words("", DIGIT) }, ignore_merges = true },
  { name = "gpt-4o", patterns = { cased_words(SUFFIX .. "?", DIGITS) } },
}

--- What a tokenizer does to a text before it merges.
---@class rille.PreTokenizer
---@field name? string llama.cpp's, if it is byte-level. Else it writes a space as U+2581, as SentencePiece does
---@field prepends? string a space: "first" to the text, or "always", which is also after each added token
---@field is_nfc? boolean
---@field package patterns string[]
---@field package is_byte_level? boolean
---@field package marks_spaces? boolean

---@param stage table
local function refuse(stage)
  errors.raise("llama.cpp has nothing like %s", json.encode(stage))
end

---@type table<string, fun(found: rille.PreTokenizer, stage: table)>
local STAGES = {}

function STAGES.NFC(found)
  found.is_nfc = true
end

function STAGES.Prepend(found, stage)
  if stage.prepend ~= "▁" or found.prepends then
    refuse(stage)
  end
  found.prepends = "always"
end

function STAGES.Replace(found, stage)
  local from, to = stages.read_replace(stage)
  if from ~= " " or to ~= "▁" then
    refuse(stage)
  end
  found.marks_spaces = true
end

function STAGES.Metaspace(found, stage)
  local replacement, scheme = stages.read_metaspace(stage)
  if replacement ~= "▁" or stage.split ~= false then
    refuse(stage)
  end
  found.marks_spaces = true
  if scheme ~= "never" then
    found.prepends = found.prepends or scheme
  end
end

function STAGES.Digits(found, stage)
  table.insert(found.patterns, stage.individual_digits == true and DIGIT or DIGIT .. "+")
end

function STAGES.Split(found, stage)
  local pattern = stage.pattern.Regex
  if stage.pattern.String == " " and found.marks_spaces and stage.behavior ~= "Removed" then
    return -- Gemma's, for which no space is left
  end
  -- Each pattern above that ends so matches all of any text, so there is nothing between its matches to remove.
  local keeps_all = stage.behavior == "Removed" and stage.invert == true and tostring(pattern):find("|\\s+", -4, true)
  if type(pattern) ~= "string" or not (stage.behavior == "Isolated" or keeps_all) then
    refuse(stage)
  end
  table.insert(found.patterns, pattern)
end

function STAGES.ByteLevel(found, stage)
  if stage.add_prefix_space then
    refuse(stage)
  elseif stage.use_regex ~= false then
    table.insert(found.patterns, GPT2)
  end
  found.is_byte_level = true
end

--- Raises if llama.cpp has none that cuts a text in the same way.
---@param file table tokenizer.json
---@return rille.PreTokenizer
function pre_tokenizers.find(file)
  local found = { patterns = {} }
  stages.apply(found, file, "normalizer", STAGES)
  stages.apply(found, file, "pre_tokenizer", STAGES)
  local patterns, ignore_merges = json.encode(json.array(found.patterns)), file.model.ignore_merges == true
  if found.is_byte_level and not (found.marks_spaces or found.prepends) then
    for _, known in ipairs(BYTE_LEVEL) do
      if json.encode(known.patterns) == patterns and (known.ignore_merges or false) == ignore_merges then
        found.name = known.name
        return found
      end
    end
  elseif found.marks_spaces and file.model.byte_fallback == true and not (found.patterns[1] or ignore_merges) then
    return found
  end
  local kind = found.is_byte_level and "byte-level" or "byte_fallback = " .. tostring(file.model.byte_fallback == true)
  local text = "llama.cpp has no pre-tokenizer with the patterns %s (%s, ignore_merges = %s)"
  return errors.raise(text, patterns, kind, ignore_merges) --[[@as any]]
end

return pre_tokenizers
