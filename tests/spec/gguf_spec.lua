-- The hashes in tests/fixtures/gguf.json are of files that llama.cpp was shown to agree with Rille on. After a change
-- to what is exported, tests/oracles/compare_gguf.py --write compares them again.
local digest = require("rille.base.digest")
local export = require("rille.tools.cli.export")
local files = require("support.files")
local fs = require("rille.base.fs")
local gguf = require("rille.formats.gguf")
local gguf_models = require("support.gguf_models")
local json = require("rille.base.json")
local models = require("support.models")
local raw = require("rille.tensor.raw")
local refuses = require("support.refuses")
local rille = require("rille")
local terminal = require("rille.base.terminal")
local tokenizers = require("support.tokenizers")

local HASHES = json.read("tests/fixtures/gguf.json")

local lines

local function exported(model, ...)
  local path = files.folder() .. "/my model.gguf"
  export.run({ model, path, ... })
  return path
end

local function hash(model, ...)
  return digest.file(exported(model, "--max-length", "500", ...))
end

local function has_u32(path, key, value)
  return fs.read(path):find(key .. "\4\0\0\0" .. string.char(value % 256, math.floor(value / 256), 0, 0), 1, true)
    ~= nil
end

describe("GGUF", function()
  before_each(function()
    lines = ""
    for _, name in ipairs({ "say", "print" }) do
      stub(terminal, name, function(format, ...)
        lines = lines .. format:format(...) .. "\n"
      end)
    end
  end)

  after_each(function()
    terminal.say:revert()
    terminal.print:revert()
  end)

  for _, case in ipairs(json.keys(gguf_models.CASES)) do
    it("of " .. case .. " is the file whose log-probs llama.cpp shares", function()
      assert.equal(HASHES["families/" .. case], hash(gguf_models.model(case)))
    end)
  end

  for _, case in ipairs(json.keys(gguf_models.TOKENIZERS)) do
    it("with the tokenizer " .. case .. " is the file whose ids llama.cpp shares", function()
      assert.equal(HASHES["tokenizers/" .. case], hash(gguf_models.tokenizer(case)))
    end)
  end

  it("has a case for every family", function()
    local seen = {}
    for _, case in pairs(gguf_models.CASES) do
      local config = json.read(models.path(case[1]) .. "/config.json")
      seen[(config.text_config or config).model_type] = true
    end
    assert.same(json.keys(seen), json.keys(require("rille.models.gguf.architectures")))
    for model_type, classes in pairs(require("rille.models.text").classes()) do
      assert.is_true(seen[model_type] or classes.class:find("ConditionalGeneration") ~= nil, model_type)
    end
  end)

  it("has the q8_0 blocks of llama-quantize", function()
    assert.equal(HASHES["q8_0/blocks"], hash(gguf_models.blocks(), "--type", "q8_0"))
  end)

  it("makes a q8_0 block as worked by hand", function()
    local values = rille.zeros({ 32 })
    values[1], values[2], values[3], values[32] = -254, 3, -1, 100.9
    assert.equal("\0\64\129\2\255" .. ("\0"):rep(28) .. "\50", raw.bytes_of(gguf.encode(values, "q8_0")))
  end)

  it("keeps a matrix in bf16 whose rows are no whole blocks, and says so", function()
    local folder = gguf_models.model("llama")
    local down = rille.safetensors.load(folder .. "/model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    assert.truthy(fs.read(exported(folder, "--type", "q8_0")):find(raw.bytes_of(down), 1, true))
    assert.matches("2 matrices stay bf16", lines)
  end)

  it("rounds f32 weights as Rille does in loading them, also where it reads them in parts", function()
    local config, folder = json.read(models.path("llama") .. "/config.json"), files.folder()
    config.vocab_size = 2 ^ 17 + 9
    rille.models.new(config, { dtype = "f32" }):save(folder)
    rille.tokenizer.load(models.path("llama")):save(folder)
    local bytes, rounded = fs.read(exported(folder)), raw.bytes_of(rille.models.load(folder)._network.embedding)
    local start = assert(bytes:find(rounded:sub(1, 256), 1, true))
    assert.is_true(bytes:sub(start, start + #rounded - 1) == rounded)
  end)

  for _, case in ipairs({ "gpt2", "gemma4_experts", "qwen3_5", "qwen3_moe" }) do
    it("of an adapter on " .. case .. " is that of the merged model", function()
      local model = rille.models.load(gguf_models.model(case))
      local plain, merged, adapter = hash(model._name), files.folder(), files.folder()
      model:add_lora({ rank = 2 })
      for name, weight in model:parameters() do
        if name:find("lora_B") then
          rille.no_grad(weight.copy_, weight, rille.rand(weight:shape(), { seed = #name }) * 0.01)
        end
      end
      model:save(merged)
      model:save_adapter(adapter)
      assert.equal(hash(merged), hash(adapter))
      assert.not_equal(plain, hash(adapter))
    end)
  end

  it("ends the context at a window that llama.cpp lacks, and at longrope's short factors", function()
    assert.is_true(has_u32(exported(models.with_tokenizer("mistral")), "llama.context_length", 9))
    assert.matches("no sliding window", lines)
    assert.is_true(has_u32(exported(gguf_models.model("phi3")), "phi3.context_length", 512))
    assert.is_true(has_u32(exported(gguf_models.model("phi3"), "--max-length", "513"), "phi3.context_length", 1024))
  end)

  it("names all end tokens", function()
    local folder = gguf_models.model("llama")
    fs.write(folder .. "/generation_config.json", '{"eos_token_id": [0, 70, 71]}')
    local path = exported(folder)
    for key, id in pairs({ eos = 2, eot = 70, eom = 71 }) do -- llama.cpp knows token 0 by its name
      assert.is_true(has_u32(path, key .. "_token_id", id), key)
    end
    fs.write(folder .. "/generation_config.json", '{"eos_token_id": [70, 71, 72]}')
    refuses("cannot end at all of the tokens 2, 70, 71, 72", exported, folder)
  end)

  it("keeps a file's name from making llama.cpp strip white space", function()
    local path = files.folder() .. "/Phi-3-phi3.gguf"
    export.run({ gguf_models.model("llama"), path })
    assert.truthy(fs.read(path):find("Phi 3-phi 3", 1, true))
  end)

  local FULL, SLIDING = "full_attention", "sliding_attention"
  local LLAMA3 = json.read(models.path("llama3") .. "/config.json").rope_parameters
  for _, case in ipairs({
    { "no place for model.layers.0.conv.conv.bias", "lfm2" },
    { "no_rope_layers", "smollm3" },
    { "mlp_only_layers", "qwen3_moe" },
    { "linear_value_head_dim", "qwen3_5" },
    { "norm_topk_prob", "qwen3_moe", { mlp_only_layers = json.array(), norm_topk_prob = false } },
    { "self_attn.k_proj.bias", "qwen3", { attention_bias = true } },
    { "head_dim", "qwen2", { head_dim = 16 } },
    { "rope_type llama3", "qwen2", { rope_parameters = LLAMA3 } },
    { "beta_fast = 32", "qwen3", { rope_parameters = { rope_type = "yarn", factor = 2, beta_fast = 8 } } },
    { "layer_types to repeat", "gemma3_text", { layer_types = { FULL, SLIDING } } },
    { "use_attention_gate", "lfm3", { use_attention_gate = false } },
    {
      "num_kv_shared_layers",
      "gemma4",
      { layer_types = { FULL, SLIDING, SLIDING, FULL }, per_layer_config = json.null },
    },
  }) do
    it("is refused before any weight is read, for " .. case[1], function()
      local folder = gguf_models.variant(case[2], case[3])
      fs.remove(folder .. "/model.safetensors")
      refuses(case[1], exported, folder)
    end)
  end

  local function flagged(flag)
    return function(settings)
      settings.added_tokens_decoder["622"][flag] = true
    end
  end
  local function other_pattern(file)
    file.pre_tokenizer.pretokenizers[1].pattern.Regex = "\\S+|\\s+"
  end
  local function without_a_byte(file)
    file.model.vocab.other, file.model.vocab["<0xE2>"] = file.model.vocab["<0xE2>"], nil
  end
  local function ignoring_merges(file)
    file.model.ignore_merges = true
  end
  for _, case in ipairs({
    { 'nothing like {"type":"Replace"', "metaspace" },
    { 'nothing like {"type":"Split"', "removed" },
    { 'the patterns ["\\\\S+|\\\\s+"]', "qwen2", { ["tokenizer.json"] = other_pattern } },
    { "ignore_merges = true", "qwen2", { ["tokenizer.json"] = ignoring_merges } },
    { "no token <0xE2>", "llama2", { ["tokenizer.json"] = without_a_byte } },
    { 'would join "▁" and "▁▁"', "llama2" },
    { 'puts beside "<|im_end|>"', "smollm2", { ["tokenizer_config.json"] = flagged("rstrip") } },
    { "single_word", "smollm2", { ["tokenizer_config.json"] = flagged("single_word") } },
  }) do
    it("is refused for a tokenizer: " .. case[1], function()
      refuses(case[1], exported, gguf_models.with_tokenizer(tokenizers.copy(case[2], case[3])))
    end)
  end

  it("leaves BOS out of the Modelfile if Ollama adds it, and puts in a space that Ollama does not", function()
    local function modelfile(case)
      return fs.read((exported(gguf_models.tokenizer(case)):gsub("[^/]+$", "Modelfile")))
    end
    assert.matches('{{- else }}{{ "user: " }}', modelfile("llama3"), 1, true)
    assert.matches('TEMPLATE """{{ "" }}{{ .Prompt }}"""', modelfile("llama3_plain"), 1, true)
    assert.matches('{{- else }}{{ " <|user|>\\n" }}', modelfile("llama2"), 1, true)
  end)
end)
