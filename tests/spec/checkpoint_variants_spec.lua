-- Checkpoints as other programs leave them, against what tests/oracles/variant_fixtures.py got from transformers.
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local refuses = require("support.refuses")
local rille = require("rille")
local tokenizers = require("support.tokenizers")

local VARIANTS = json.read("tests/fixtures/variants.json")

local function edit_weights(folder, edit)
  local weights = rille.safetensors.load(folder .. "/model.safetensors")
  local name = weights["transformer.wte.weight"] and "transformer.wte.weight" or "model.embed_tokens.weight"
  local embedding = weights[name]
  if edit == "other_file" then
    weights[name] = embedding * 0.5
    rille.safetensors.save(folder .. "/other.safetensors", weights)
    fs.write(folder .. "/other.safetensors.index.json", json.encode({ weight_map = { [name] = "other.safetensors" } }))
    return
  end
  weights["lm_head.weight"] = embedding * 1
  if edit == "own_head" then
    weights["lm_head.weight"][embedding:size(1)][embedding:size(2)] = 9
  elseif edit == "head_only" then
    weights[name] = nil
  end
  rille.safetensors.save(folder .. "/model.safetensors", weights)
end

local function edited(base, changes, weights)
  local folder = fixtures.copy(base, {
    ["config.json"] = function(config)
      for key, value in pairs(changes) do
        if value == "-" then
          value = nil
        end
        config[key] = value
      end
    end,
  })
  if type(weights) == "string" then
    edit_weights(folder, weights)
  end
  return folder
end

local function load_f32(folder)
  return rille.models.load(folder, { dtype = "f32" })
end

local function saved(model)
  local folder = files.folder()
  model:save(folder)
  return folder
end

local function assert_logprobs(case, model)
  assert.is_true(fixtures.gap(model:logprobs({ VARIANTS.ids }), rille.tensor({ unpack(case.logprobs) })) < 1e-4)
end

describe("a model is what transformers loads, also once saved, with", function()
  for _, name in ipairs(json.keys(VARIANTS.models)) do
    it(name, function()
      local case = VARIANTS.models[name]
      local model = load_f32(edited(case.base, case.config, case.weights))
      assert_logprobs(case, model)

      local folder = saved(model)
      local config = json.read(folder .. "/config.json")
      assert_logprobs(case, load_f32(folder))
      assert.same({ case.class }, { unpack(config.architectures) })
      assert.equal(case.tied, config.tie_word_embeddings)
      assert.equal(case.tied, rille.safetensors.open(folder .. "/model.safetensors").entries["lm_head.weight"] == nil)
      assert.is_nil(config.transformers_weights)

      -- As transformers 4 and Ollama see it.
      config.rope_parameters, config.original_max_position_embeddings = nil, nil
      fs.write(folder .. "/config.json", json.encode(config))
      assert_logprobs(case, load_f32(folder))
    end)
  end
end)

describe("a model's config", function()
  for expected, changes in pairs({
    ["is_causal = false is not supported"] = { is_causal = false },
    ["has no gone.safetensors, which config.json names"] = { transformers_weights = "gone.safetensors" },
    ['or index in the folder, got "../model.safetensors"'] = { transformers_weights = "../model.safetensors" },
    ['or index in the folder, got "adapter_model.bin"'] = { transformers_weights = "adapter_model.bin" },
    ['sliding_attention; got "linear_attention"'] = { layer_types = { "full_attention", "linear_attention" } },
    ["rope_parameters: full_attention = "] = { rope_parameters = { full_attention = { rope_theta = 500 } } },
    ['"FSDPQwen2ForTokenClassification"'] = { architectures = { "FSDPQwen2ForTokenClassification" } },
  }) do
    it("is refused with: " .. expected, function()
      refuses(expected, rille.models.load, edited("qwen2", changes))
    end)
  end

  it("slides Qwen's window in the layers that have it", function()
    local function logprobs(changes, first)
      local model = rille.models.load(edited("qwen2", changes))
      return model:logprobs({ { first, 2, 3, 4, 5, 6, 7, 8, 9 } }):totable()
    end
    local changes = { use_sliding_window = true, sliding_window = 4, max_window_layers = 0, layer_types = "-" }
    -- Through two layers, the first token reaches the seventh.
    assert.not_equal(logprobs(changes, 1)[7], logprobs(changes, 50)[7])
    assert.equal(logprobs(changes, 1)[8], logprobs(changes, 50)[8])
    changes.max_window_layers = 1
    assert.not_equal(logprobs(changes, 1)[8], logprobs(changes, 50)[8])
  end)

  it("allows no sequence that is longer than a window which only transformers' cache obeys", function()
    for _, base in ipairs({ "llama", "gpt2" }) do
      local model = rille.models.load(edited(base, { sliding_window = 4 }))
      assert.equal(4, model.max_length)
      refuses("the model takes at most 4", model.logprobs, model, { { 1, 2, 3, 4, 5 } })
    end
  end)
end)

describe("saving a model", function()
  it("leaves no shard, index or end token of the model that was there", function()
    local folder, other = fixtures.copy("llama3"), fixtures.copy("qwen2")
    fs.remove(other .. "/generation_config.json")
    rille.models.load(other):save(folder)
    assert.same({ "config.json", "expected.json", "expected.safetensors", "model.safetensors" }, fs.list(folder))
  end)

  it("names no code that it did not save", function()
    local model = rille.models.load(edited("llama", { auto_map = { AutoModelForCausalLM = "mine.Model" } }))
    assert.is_nil(json.read(saved(model) .. "/config.json").auto_map)
  end)
end)

describe("a tokenizer is what transformers loads, also once saved, with", function()
  for _, name in ipairs(json.keys(VARIANTS.tokenizers)) do
    it(name, function()
      local case = VARIANTS.tokenizers[name]
      local folder, by_tokenizer = tokenizers.copy(case.base, case.files), files.folder()
      rille.tokenizer.load(folder):save(by_tokenizer)
      local all = { folder, by_tokenizer }
      if not case.files["config.json"] then
        for _, file in ipairs({ "config.json", "model.safetensors" }) do
          fs.write(folder .. "/" .. file, fs.read(fixtures.path("llama") .. "/" .. file))
        end
        table.insert(all, saved(rille.models.load(folder)))
      end
      for _, place in ipairs(all) do
        local tok = rille.tokenizer.load(place)
        assert.same({ unpack(case.ids) }, tok:encode(case.text))
        assert.equal(case.plain, tok:decode(case.ids, { skip_special_tokens = true }))
        assert.equal(case.eos_id, tok.eos_id or json.null)
        if case.chat_ids then
          assert.same({ unpack(case.chat_ids) }, tok:encode_chat({ { role = "user", content = "Hi" } }))
        end
      end

      -- Ollama takes its vocabulary from tokenizer.json alone.
      fs.remove(by_tokenizer .. "/tokenizer_config.json")
      assert.same({ unpack(case.ids) }, rille.tokenizer.load(by_tokenizer):encode(case.text))
    end)
  end
end)
