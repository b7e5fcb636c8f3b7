-- What the families need beyond a forward pass. models_spec.lua compares each with transformers.
local async = require("rille.base.async")
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local memory = require("support.memory")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")

local IDS = { { 5, 9, 200, 31, 7, 7, 120, 64, 3, 18, 250, 44, 90 } }

-- A window with keys that layers share, a convolution, a recurrence, and experts.
local KINDS = { "gemma4", "lfm3", "qwen3_5", "qwen3_moe" }

local function ids(count)
  local list = {}
  for i = 1, count do
    list[i] = i * 37 % 251 + 3
  end
  return list
end

local function stored(folder)
  return rille.safetensors.load(folder .. "/model.safetensors")
end

local function assert_same_weights(expected, got)
  assert.same(json.keys(expected), json.keys(got))
  for name, tensor in pairs(expected) do
    assert.same({ tensor:dtype(), tensor:totable() }, { got[name]:dtype(), got[name]:totable() }, name)
  end
end

for _, name in ipairs(fixtures.FAMILIES) do
  describe("the " .. name .. " model", function()
    it("saves the very tensors that transformers saved", function()
      local folder = files.folder()
      fixtures.load(fixtures.path(name)):save(folder)
      assert_same_weights(stored(fixtures.path(name)), stored(folder))
    end)

    it("samples episodes on policy, with each token computed once", function()
      local model = fixtures.load(fixtures.path(name))
      local engine, prompt = rille.rollout.new(model, nil, { use_graph_capture = true }), ids(125)
      local samples = engine:episodes({ prompt }, function(episode)
        episode:generate({ max_new_tokens = 4 * episode.member })
        episode:append(ids(7))
        episode:generate({ max_new_tokens = 9 })
      end, { n = 3, ignore_eos = true })
      for _, sample in ipairs(samples) do
        local group = { prompt = prompt, completions = { sample.tokens }, inserts = { sample.inserts } }
        assert.same(sample.logprobs, model:completion_logprobs({ group }):totable())
      end
      assert.equal(125 + 3 * (7 + 1), engine:stats().prefill_tokens)
    end)

    it("draws the same bits from cached prefixes, in chunks and after preemption", function()
      local model = fixtures.load(fixtures.path(name))
      local tight = { keep_prefixes = true, prefill_tokens = 50, cache_tokens = 700, use_graph_capture = true }
      local engine, prompt = rille.rollout.new(model, nil, tight), ids(140)
      for _, length in ipairs({ 2, 2, 100 }) do
        local options = { n = length == 2 and 1 or 8, max_new_tokens = length, ignore_eos = true }
        local before = engine:stats().prefill_tokens
        local samples = engine:generate({ prompt }, options)
        assert.same(rille.rollout.new(model):generate({ prompt }, options), samples)
        assert.is_true(length > 2 or before == 0 or engine:stats().prefill_tokens - before == 1 + 3)
        table.move({ samples[1].tokens[1], samples[1].tokens[2], 3, 4, 5 }, 1, 5, #prompt + 1, prompt)
      end
    end)

    it("trains an adapter, which loads again and merges", function()
      local model, adapter, merged = fixtures.load(fixtures.path(name), "f32"), files.folder(), files.folder()
      local before = model:logprobs(IDS)
      model:add_lora({ rank = 2 })
      model:logprobs(IDS, { recompute = true }):sum():backward()
      rille.optim.adamw(model, { lr = 0.01 }):step()
      local after = model:logprobs(IDS)
      assert.is_true(after:sum():item() < before:sum():item())
      model:save_adapter(adapter)
      model:save(merged)
      assert.same(after:totable(), fixtures.load(adapter, "f32"):logprobs(IDS):totable())
      assert.is_true(fixtures.gap(after, fixtures.load(merged, "f32"):logprobs(IDS)) < 1e-4)
    end)

    it("tells the memory plan what a token leaves on the tape", function()
      local model = fixtures.load(fixtures.path(name), "f32")
      local function live(count)
        return rille.scope(function()
          local before = memory.live()
          local states = model:completion_states({ { prompt = ids(count), completions = { {} } } })
          return memory.live() - before, states
        end)
      end
      live(17) -- which packs the weights
      local network = model._network
      local measured = (live(113) - live(49)) / 64 / 4 - network.hidden_size
      assert.near(1, network.saved_per_token * #network.blocks / measured, 0.15)
    end)

    it("can be made from its config alone", function()
      local config, folder = json.read(fixtures.path(name) .. "/config.json"), files.folder()
      local model = rille.models.new(config, { max_length = 500 })
      model:save(folder)
      assert.same(model:logprobs(IDS):totable(), fixtures.load(folder):logprobs(IDS):totable())
    end)
  end)
end

for _, name in ipairs(KINDS) do
  describe("a run on " .. name, function()
    local folder = fixtures.with_tokenizer(name, {
      ["config.json"] = function(config)
        if name == "gemma4" then
          config.text_config.final_logit_softcapping = 30 -- the fixture's 3 leaves little gradient
        end
      end,
    })

    it("raises the reward on policy, and its checkpoint loads as final/ does", function()
      local child = recipes.complete("grpo", { model = folder, steps = 40, ["keep-activations"] = 0 })
      local steps = recipes.lines(child.out .. "/metrics.jsonl", "reward")
      assert.is_true(steps[40].reward > steps[1].reward + 0.3)
      for _, line in ipairs(steps) do
        assert.equal(0, line.logprob_mismatch)
      end
      local kept = recipes.complete("grpo", { model = folder, steps = 40, ["keep-activations"] = 300 })
      assert.same(steps, recipes.lines(kept.out .. "/metrics.jsonl", "reward"))
      local exported = files.folder()
      rille.models.load(child.out .. "/checkpoints/step-40"):save(exported)
      assert_same_weights(stored(child.out .. "/final"), stored(exported))
    end)

    it("gives each token the log-prob of the weights that drew it, when they change in mid-sample", function()
      local old, model = fixtures.load(folder), fixtures.load(folder)
      local engine, prompt = rille.rollout.new(model), ids(140)
      local sequences = engine:_submit({ prompt }, { n = 3, max_new_tokens = 12, ignore_eos = true })
      local next_token = sequences[1]:stream()
      for _ = 1, 4 do
        next_token()
      end
      model:hold_weights(function()
        model:logprobs(IDS):sum():backward()
      end)
      rille.optim.adamw(model, { lr = 0.01 }):step()
      for _, sample in ipairs(async.spawn(sequences[1].await_all, sequences):await()) do
        local group = { { prompt = prompt, completions = { sample.tokens } } }
        local by_version = { old:completion_logprobs(group):totable(), model:completion_logprobs(group):totable() }
        assert.same({ 0, 1 }, { sample.versions[1], sample.versions[12] })
        for i, version in ipairs(sample.versions) do
          assert.equal(by_version[version + 1][i], sample.logprobs[i])
        end
      end
    end)
  end)
end

describe("the cache", function()
  it("holds no more than the window of a sliding layer, however long a sample grows", function()
    local engine = rille.rollout.new(fixtures.load(fixtures.path("mistral")))
    engine:generate({ ids(5) }, { max_new_tokens = 900, ignore_eos = true })
    assert.equal(256, engine.runner.cache.layers[1].keys:size(2) - 1)
    assert.equal(0, engine._driver.scheduler.cache.windows.pages.pinned)
  end)

  it("counts recurrent states against its limit, and frees them", function()
    local model = fixtures.load(fixtures.path("qwen3_5"))
    local function states(cache_tokens)
      local engine = rille.rollout.new(model, nil, { cache_tokens = cache_tokens })
      engine:generate({ { 3 }, { 4 }, { 5 }, { 6 } }, { n = 4, max_new_tokens = 3, ignore_eos = true })
      assert.equal(0, engine._driver.scheduler.cache.states.pages.pinned)
      return engine.runner.cache.capacity.state
    end
    assert.equal(4 * (4 + 1), states(nil))
    assert.is_true(states(4 * 5 * 16) <= 2 * (4 + 1)) -- which is enough for all their keys
  end)
end)

describe("longrope", function()
  it("stays within the original context unless it is told of longer sequences", function()
    local folder = fixtures.path("phi3")
    assert.equal(512, rille.models.load(folder).max_length)
    assert.equal(1024, rille.models.load(folder, { max_length = 513 }).max_length)
  end)

  it("says where it ends episodes", function()
    local episode = files.write("episode.lua", "return function(episode) episode:generate() end")
    local child = recipes.complete("grpo", { model = fixtures.with_tokenizer("phi3"), episode = episode, steps = 1 })
    assert.matches("episodes end at 512 tokens", child.stdout .. child.stderr)
  end)

  it("is told by a run, for its reference model too", function()
    local child = recipes.complete("grpo", { model = fixtures.with_tokenizer("phi3_long"), beta = 0.1, steps = 1 })
    assert.equal(0, recipes.lines(child.out .. "/metrics.jsonl", "kl")[1].kl)
  end)
end)

describe("a checkpoint of a family", function()
  local function logprobs(folder)
    return fixtures.load(folder):logprobs(IDS):totable()
  end

  local function with_config(name, edit)
    return fixtures.copy(name, { ["config.json"] = edit })
  end

  it("may have its chat template in the processor's file alone, and is saved with it", function()
    local folder, saved = fixtures.with_tokenizer("mistral3"), files.folder()
    local settings = json.read(folder .. "/tokenizer_config.json")
    settings.chat_template = nil
    fs.write(folder .. "/tokenizer_config.json", json.encode(settings))
    fs.remove(folder .. "/chat_template.jinja")
    fs.write(folder .. "/chat_template.json", json.encode({ chat_template = "<{{ messages[0].content }}>" }))
    assert.is_true(rille.tokenizer.load(folder):has_chat_template())
    fixtures.load(folder):save(saved)
    assert.equal("<{{ messages[0].content }}>", fs.read(saved .. "/chat_template.jinja"))
  end)

  it("is not changed by overwriting its file, once it is loaded", function()
    local folder, saved = fixtures.copy("gemma4"), files.folder()
    local path, tensors = folder .. "/model.safetensors", stored(folder)
    tensors["model.vision_tower.large"] = rille.rand({ 300, 300 })
    rille.safetensors.save(path, tensors)
    local model, zeros = fixtures.load(folder), ("\0"):rep(fs.size(path))
    local file = assert(io.open(path, "r+b"))
    file:write(zeros)
    file:close()
    model:save(saved)
    assert_same_weights(tensors, stored(saved))
  end)

  it("takes an adapter that also lies on its vision tower, unless that part was trained", function()
    local folder = files.folder()
    local model = fixtures.load(fixtures.path("gemma3"))
    model:add_lora({ rank = 2 })
    model:save_adapter(folder)
    local path = folder .. "/adapter_model.safetensors"
    local tensors, tower = rille.safetensors.load(path), "base_model.model.model.vision_tower.q_proj"
    tensors[tower .. ".lora_A.weight"] = rille.ones({ 2, 4 })
    tensors[tower .. ".lora_B.weight"] = rille.zeros({ 4, 2 })
    rille.safetensors.save(path, tensors)
    assert.same(logprobs(fixtures.path("gemma3")), logprobs(folder))
    tensors[tower .. ".lora_B.weight"] = rille.ones({ 4, 2 })
    rille.safetensors.save(path, tensors)
    refuses("which is no LoRA matrix of a linear layer", logprobs, folder)
  end)

  it("is decided by the model that has its untrained weights too, if it is a run's", function()
    local base = fixtures.with_tokenizer("gemma4")
    local child = recipes.complete("grpo", { model = base, steps = 1 })
    local listed = require("rille.models.source").files(child.out .. "/checkpoints/step-1")
    assert.truthy(table.concat(listed, "\n"):find(fs.real_path(base) .. "/model.safetensors", 1, true))
  end)

  it("may have Gemma 3's rope and layers in the old keys", function()
    local old = with_config("gemma3_text", function(config)
      config.rope_parameters, config.layer_types, config.sliding_window_pattern = nil, nil, 2
      config.rope_theta, config.rope_local_base_freq = 500, 50
      config.rope_scaling = { rope_type = "linear", factor = 8 }
    end)
    assert.same(logprobs(fixtures.path("gemma3_text")), logprobs(old))
  end)

  it("may have Gemma 4's global heads in the old keys", function()
    local old = with_config("gemma4_text", function(config)
      config.per_layer_config, config.global_head_dim, config.num_global_key_value_heads = nil, 16, 1
    end)
    assert.same(logprobs(fixtures.path("gemma4_text")), logprobs(old))
  end)

  it("may have its weights under their parameters' names", function()
    for _, name in ipairs({ "qwen3_moe", "gemma3", "lfm3" }) do
      local folder, weights = fixtures.copy(name), {}
      for key, weight in fixtures.load(folder):parameters() do
        weights[key] = weight
      end
      rille.safetensors.save(folder .. "/model.safetensors", weights)
      assert.same(logprobs(fixtures.path(name)), logprobs(folder))
    end
  end)

  it("keeps a wrapper's processor, and its towers when the files are replaced", function()
    local folder = fixtures.copy("qwen3_5")
    fs.write(folder .. "/preprocessor_config.json", '{"patch_size": 2}')
    local model, saved = fixtures.load(folder), files.folder()
    fs.remove(folder)
    fs.make_folder(folder)
    model:save(saved)
    assert_same_weights(stored(fixtures.path("qwen3_5")), stored(saved))
    assert.equal(2, json.read(saved .. "/preprocessor_config.json").patch_size)
  end)

  it("is refused by name before its weights are looked for", function()
    for expected, case in pairs({
      ["attn_logit_softcapping = 50"] = { "gemma3_text", attn_logit_softcapping = 50 },
      ['use_bidirectional_attention = "all"'] = { "gemma4_text", use_bidirectional_attention = "all" },
      ["intermediate_size = 9"] = { "gemma4_text", per_layer_config = { ["1"] = { intermediate_size = 9 } } },
      ["layer_types has 1 entries, but needs 3"] = { "lfm2", layer_types = { "conv" } },
      ["a token cannot have 6 of 5 experts"] = { "qwen3_moe", num_experts_per_tok = 6 },
      ['model_type = "mixtral"'] = { "mistral3", text_config = { model_type = "mixtral" } },
    }) do
      local folder = with_config(case[1], function(config)
        for key, value in pairs(case) do
          config[key] = type(key) == "string" and value or nil
        end
      end)
      fs.remove(folder .. "/model.safetensors")
      refuses(expected, rille.models.load, folder)
    end
  end)
end)
