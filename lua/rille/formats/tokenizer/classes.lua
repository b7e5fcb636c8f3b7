--- The classes that transformers' AutoTokenizer picks from. They assume special tokens where the files name none, and
--- some have stages of their own, whatever tokenizer.json says.
local errors = require("rille.base.errors")
local json = require("rille.base.json")

local classes = {}

---@class rille.tokenizer.Class
---@field is_byte_level boolean
---@field tokens table<string, string> such as eos_token = "</s>"
---@field changes? fun(config: rille.tokenizer.Config): table what takes the place of tokenizer.json's own keys

--- The class that takes everything from the files.
classes.PLAIN = "PreTrainedTokenizerFast"

local END = "<|endoftext|>"
local QWEN_TOKENS = { eos_token = END, unk_token = END, pad_token = END }
local QWEN3_5_WORDS = [[(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|]]
  .. [[ ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+]]

---@param strips boolean the space that was prepended
---@return table
local function byte_fallback_decoder(strips)
  local list = {
    { type = "Replace", pattern = { String = "▁" }, content = " " },
    { type = "ByteFallback" },
    { type = "Fuse" },
  }
  if strips then
    table.insert(list, { type = "Strip", content = " ", start = 1, stop = 0 })
  end
  return { type = "Sequence", decoders = list }
end

---@param config rille.tokenizer.Config
---@return table
local function llama_changes(config)
  local prepends = config.settings.add_prefix_space ~= false
  local scheme = config.settings.legacy == true and "always" or "first"
  return {
    model = { byte_fallback = true, fuse_unk = true, ignore_merges = false, unk_token = json.null },
    normalizer = json.null,
    pre_tokenizer = {
      type = "Metaspace",
      replacement = "▁",
      prepend_scheme = prepends and scheme or "never",
      split = false,
    },
    decoder = byte_fallback_decoder(prepends),
  }
end

---@param config rille.tokenizer.Config
---@return table
local function gemma_changes(config)
  return {
    model = { byte_fallback = true, fuse_unk = true, ignore_merges = false, unk_token = config.names.unk_token },
    normalizer = { type = "Replace", pattern = { String = " " }, content = "▁" },
    pre_tokenizer = { type = "Split", pattern = { String = " " }, behavior = "MergedWithPrevious", invert = false },
    decoder = byte_fallback_decoder(false),
  }
end

---@param config rille.tokenizer.Config
---@return table
local function qwen3_5_changes(config)
  local prepends = config.settings.add_prefix_space == true
  local words = { type = "Split", pattern = { Regex = QWEN3_5_WORDS }, behavior = "Isolated", invert = false }
  local bytes = { type = "ByteLevel", add_prefix_space = prepends, trim_offsets = true, use_regex = false }
  return {
    model = { byte_fallback = false, ignore_merges = false, unk_token = json.null },
    normalizer = { type = "NFC" },
    pre_tokenizer = { type = "Sequence", pretokenizers = { words, bytes } },
  }
end

-- GPT2Tokenizer and Qwen2Tokenizer have stages too, but models that name them were trained with others.
---@type table<string, rille.tokenizer.Class>
local BY_NAME = {
  GPT2Tokenizer = { is_byte_level = true, tokens = { bos_token = END, eos_token = END, unk_token = END } },
  Qwen2Tokenizer = { is_byte_level = true, tokens = QWEN_TOKENS },
  Qwen3_5Tokenizer = { is_byte_level = true, tokens = QWEN_TOKENS, changes = qwen3_5_changes },
  LlamaTokenizer = {
    is_byte_level = false,
    tokens = { bos_token = "<s>", eos_token = "</s>", unk_token = "<unk>" },
    changes = llama_changes,
  },
  GemmaTokenizer = {
    is_byte_level = false,
    tokens = {
      bos_token = "<bos>",
      eos_token = "<eos>",
      unk_token = "<unk>",
      pad_token = "<pad>",
      mask_token = "<mask>",
    },
    changes = gemma_changes,
  },
}

-- By model_type: the class where the files name none, and the class whatever they name.
local DEFAULT = {
  gemma3 = "GemmaTokenizer",
  gemma3_text = "GemmaTokenizer",
  gpt2 = "GPT2Tokenizer",
  qwen2 = "Qwen2Tokenizer",
  qwen3 = "Qwen2Tokenizer",
  qwen3_5_text = "Qwen3_5Tokenizer",
  qwen3_moe = "Qwen2Tokenizer",
}
local FORCED = {
  ministral = classes.PLAIN,
  ministral3 = classes.PLAIN,
  mistral = classes.PLAIN,
  mistral3 = classes.PLAIN,
  phi3 = classes.PLAIN,
  qwen3_5 = "Qwen3_5Tokenizer",
}

--- The name of a model's class, and whether that overrules the name in its files.
---@param named? string the tokenizer_class in its files
---@param model_type any
---@return string?
---@return boolean
function classes.choose(named, model_type)
  return FORCED[model_type] or named or DEFAULT[model_type], FORCED[model_type] ~= nil
end

---@param source string the text of tokenizer.json
---@return boolean
local function is_byte_level(source)
  return source:find('"ByteLevel"', 1, true) ~= nil
end

--- Some of Mistral's byte-level files have Llama 3's pattern by mistake. This option makes transformers replace it
--- with theirs, which tells capitals from small letters.
---@param settings table tokenizer_config.json
---@param model_type any
---@param source string the text of tokenizer.json
function classes.check_mistral_regex(settings, model_type, source)
  local applies = settings.fix_mistral_regex == true and tostring(model_type):find("^mi%a*stral")
  if applies and is_byte_level(source) and not source:find("p{Lu}", 1, true) then
    errors.raise('unsupported option "fix_mistral_regex"; load the tokenizer in transformers and call save_pretrained')
  end
end

--- Nil if everything is to be taken from the files. Many byte-level tokenizers are called LlamaTokenizer.
---@param name? string
---@param source string the text of tokenizer.json
---@return rille.tokenizer.Class?
function classes.find(name, source)
  local class = name and BY_NAME[name:gsub("Fast$", "")]
  return class and class.is_byte_level == is_byte_level(source) and class or nil
end

return classes
