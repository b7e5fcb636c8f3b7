-- Tiny models of every family that llama.cpp can run, and tokenizers of every kind, for export.
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local models = require("support.models")
local rille = require("rille")
local tables = require("rille.base.tables")
local tokenizers = require("support.tokenizers")

local gguf_models = {}

local FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

local function rope(kind, more)
  return tables.overlay({ rope_type = kind, rope_theta = 500 }, more)
end

local function yarn(more)
  return rope("yarn", tables.overlay({ factor = 8, original_max_position_embeddings = 32 }, more))
end

local function layers(...)
  return { num_hidden_layers = select("#", ...), layer_types = { ... } }
end

local GEMMA3 = layers(SLIDING, SLIDING, SLIDING, SLIDING, SLIDING, FULL, SLIDING)
local QWEN3_5 = tables.overlay(layers(LINEAR, LINEAR, LINEAR, FULL), { linear_value_head_dim = 8, rms_norm_eps = 1e-6 })
local MINISTRAL = { mscale = 1, mscale_all_dim = 1, llama_4_scaling_beta = 0.3 }

-- A fixture, and keys of its text model to change, in which case it gets new weights. All are bf16, so export
-- rounds none. Windows that llama.cpp lacks only shorten the context, so they are off here.
gguf_models.CASES = {
  gemma3 = { "gemma3", GEMMA3 },
  gemma3_period = { "gemma3_text" },
  gemma4 = { "gemma4" },
  gemma4_experts = { "gemma4_text" },
  gpt2 = { "gpt2", {} },
  lfm2 = { "lfm2", { conv_bias = false } },
  lfm3 = { "lfm3" },
  llama = { "llama", {} },
  llama3 = { "llama3" },
  llama_biases = { "llama", { attention_bias = true, mlp_bias = true } },
  llama_yarn = { "llama", { head_dim = 16, rope_parameters = yarn() } },
  ministral3 = { "mistral3", { rope_parameters = yarn(MINISTRAL) } },
  ministral3_mscale = { "mistral3" },
  mistral = { "mistral", { sliding_window = json.null } },
  phi3 = { "phi3" },
  phi3_long = { "phi3_long", { sliding_window = json.null } },
  qwen2 = { "qwen2" },
  qwen2_linear = { "qwen2", { rope_parameters = rope("linear", { factor = 4 }) } },
  qwen2_yarn = { "qwen2", { rope_parameters = yarn() } },
  qwen3_linear = { "qwen3", { rope_parameters = rope("linear", { factor = 4 }) } },
  qwen3 = { "qwen3", {} },
  qwen3_5 = { "qwen3_5", QWEN3_5 },
  qwen3_moe = { "qwen3_moe", { mlp_only_layers = json.array() } },
  qwen3_yarn = { "qwen3", { rope_parameters = yarn() } },
  smollm3 = {
    "smollm3",
    tables.overlay(layers(FULL, FULL, FULL, FULL), { no_rope_layers = { 1, 1, 1, 0 }, use_sliding_window = false }),
  },
}

-- The usual start, with norms of 1 and biases of 0, would hide most faults.
local function randomize(model)
  local seed = 0
  local has_offset = model.config.model_type:find("gemma3") or model.config.model_type:find("qwen3_5")
  for name, weight in model:parameters() do
    seed = seed + 1
    local is_scale = name:find("norm") and not (has_offset and not name:find("linear_attn"))
    local middle = name:find("A_log") and -2.5 or is_scale and 1 or 0
    rille.no_grad(weight.copy_, weight, (rille.rand(weight:shape(), { seed = seed }) - 0.5) * 0.75 + middle)
  end
end

-- A folder with that fixture, or with new weights for its config with these keys.
function gguf_models.variant(fixture, keys)
  if not keys then
    return models.with_tokenizer(fixture)
  end
  local config, folder = json.read(models.path(fixture) .. "/config.json"), files.folder()
  tables.overlay(config.text_config or config, keys)
  local model = rille.models.new(config)
  randomize(model)
  rille.tokenizer.load(models.path("llama")):save(folder)
  model:save(folder)
  return folder
end

function gguf_models.model(case)
  return gguf_models.variant(unpack(gguf_models.CASES[case]))
end

-- A Llama whose rows are all whole blocks of q8_0. Its embedding has rows of every size down to zero, past both ends of
-- the normal f16 scales, and rows of halves, which are ties.
function gguf_models.blocks()
  local folder = gguf_models.variant("llama", { intermediate_size = 64 })
  local weights = rille.safetensors.load(folder .. "/model.safetensors")
  local rows = weights["model.embed_tokens.weight"]:totable()
  for i, row in ipairs(rows) do
    for j = 1, #row do
      row[j] = i <= 120 and row[j] * 2 ^ (24 - i) or i <= 130 and 0 or j == 1 and 127 or math.floor(row[j] * 300) + 0.5
    end
  end
  weights["model.embed_tokens.weight"] = rille.tensor(rows):to("bf16")
  rille.safetensors.save(folder .. "/model.safetensors", weights)
  return folder
end

local TEKKEN = [=[[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|]=]
  .. [=[[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|]=]
  .. [=[\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+]=]

-- The fixtures lack some bytes on purpose, and have one merge for a token. SentencePiece's have all of both.
local function complete(file)
  local vocab, count, merges = file.model.vocab, #json.keys(file.model.vocab), {}
  for byte = 0, 255 do
    if not vocab[("<0x%02X>"):format(byte)] then
      vocab[("<0x%02X>"):format(byte)], count = count, count + 1
    end
  end
  for _, token in ipairs(file.added_tokens) do
    if token.content:find("^\n") then -- which Gemma's vocabulary has too
      vocab[token.content], count = count, count + 1
      table.insert(file.model.merges, { token.content:sub(1, 1), token.content:sub(2) })
    end
    token.id = vocab[token.content]
  end
  for _, merge in ipairs(file.model.merges) do
    local name = type(merge) == "table" and table.concat(merge) or merge:gsub(" ", "")
    for cut = 1, #name - 1 do
      if vocab[name:sub(1, cut)] and vocab[name:sub(cut + 1)] then
        table.insert(merges, { name:sub(1, cut), name:sub(cut + 1) })
      end
    end
  end
  file.model.merges = merges
end

local function without_ids(settings)
  settings.added_tokens_decoder = json.object()
end

local function template(start, role, ending)
  local text =
    "%s{%% for m in messages %%}%s{{ m.content }}%s{%% endfor %%}{%% if add_generation_prompt %%}%s{%% endif %%}"
  return text:format(start, role:format("{{ m.role }}"), ending, role:format("assistant"))
end

local GEMMA = template("{{ bos_token }}", "<start_of_turn>%s\n", "<end_of_turn>\n")

-- A fixture, a change to its tokenizer.json, a chat template, and the case above to put it with.
gguf_models.TOKENIZERS = {
  gpt2 = { "gpt2" },
  smollm2 = { "smollm2" },
  llama3 = { "llama3", template = template("{{ bos_token }}", "%s: ", "<|endoftext|>") },
  llama3_plain = { "llama3", template = false },
  llama3_without_bos = { "llama3", template = template("", "%s: ", "<|endoftext|>") },
  llama3_merging = {
    "llama3",
    function(file)
      file.model.ignore_merges = false
    end,
    family = "lfm2",
    template = false,
  },
  qwen2 = { "qwen2", family = "qwen3" },
  qwen2_variables = { "qwen2", template = template("{{ bos_token }}{{ pad_token }}", "%s: ", "{{ eos_token }}") },
  qwen3_5 = { "qwen3_5", family = "qwen3_5" },
  phi4 = { "phi4", template = template("", "<|user|>%s:", "<|end|>") },
  tekken = {
    "llama3",
    function(file)
      file.pre_tokenizer.pretokenizers[1].pattern.Regex = TEKKEN
    end,
    family = "ministral3",
    template = false,
  },
  llama2_plain = { "llama2", complete, template = false },
  llama2 = { "llama2", complete, template = template("", "<|%s|>\n", "</s>\n") },
  mistral = { "mistral", complete, template = template("{{ bos_token }}", "[INST] %s", "</s>") },
  phi3 = { "phi3", complete, template = template("", "<|user|>\n%s ", "<|end|>\n") },
  gemma3 = { "gemma3", complete, template = GEMMA, family = "gemma3" },
  gemma4 = { "gemma3", complete, template = GEMMA, family = "gemma4_experts" },
}

-- A model's folder with this tokenizer's files, and more rows than it has tokens.
function gguf_models.with_tokenizer(source, case)
  local tokenizer, fixture, changes = rille.tokenizer.load(source), unpack(gguf_models.CASES[case or "llama"])
  local keys = { vocab_size = tokenizer:vocab_size() + 5, eos_token_id = tokenizer.eos_id or json.null }
  local folder = gguf_models.variant(fixture, tables.overlay(keys, changes))
  fs.remove(folder .. "/chat_template.jinja")
  tokenizer:save(folder)
  return folder
end

function gguf_models.tokenizer(name)
  local case = gguf_models.TOKENIZERS[name]
  local edits = { ["tokenizer.json"] = case[2], ["chat_template.jinja"] = case.template or nil }
  if case[2] or case.template == false then
    edits["tokenizer_config.json"] = function(settings)
      settings.chat_template = nil
      if case[2] == complete then
        without_ids(settings)
      end
    end
  end
  return gguf_models.with_tokenizer(tokenizers.copy(case[1], edits), case.family)
end

return gguf_models
