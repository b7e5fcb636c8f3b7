local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local numbers = require("support.numbers")
local plain_rounding = require("support.rounding")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")

local gap = fixtures.gap

local ADAPTERS = "tests/fixtures/adapters/"
local SEQUENCES = { { 1, 20, 21, 22, 23, 24, 25 }, { 1, 20, 21, 90, 2 } }
local PROMPTS, SAMPLING = { { 20, 21, 22 }, { 40 } }, { n = 3, max_new_tokens = 9, ignore_eos = true }
local F32_TOLERANCE = 1e-4

local function load(name, dtype)
  return rille.models.load(fixtures.path(name), { dtype = dtype })
end

local function train(model, optimizer)
  model:logprobs(SEQUENCES):sum():backward()
  optimizer:step()
end

local function trained(name, dtype, lr)
  local model = load(name, dtype)
  model:add_lora({ rank = 3, alpha = 5 })
  local optimizer = rille.optim.adamw(model, { lr = lr or 0.02 })
  train(model, optimizer)
  train(model, optimizer)
  return model, optimizer
end

-- Samples as groups, and the log-probs with which they were drawn.
local function sample(engine)
  local groups, logprobs = {}, {}
  for i, drawn in ipairs(engine:generate(PROMPTS, SAMPLING)) do
    groups[i] = { prompt = PROMPTS[math.ceil(i / SAMPLING.n)], completions = { drawn.tokens } }
    logprobs[i] = drawn.logprobs
  end
  return groups, logprobs
end

describe("an adapter that PEFT wrote", function()
  for _, name in ipairs({ "llama", "gpt2", "qwen2-subset", "qwen3-patterns", "qwen3_moe", "gemma4-all" }) do
    local base = name:match("^[^-]+")
    local case = rille.json.read(fixtures.path(base) .. "/expected.json")
    local expected = rille.safetensors.load(ADAPTERS .. name .. "/expected.safetensors")

    for _, recompute in ipairs({ false, true }) do
      it(("gives PEFT's log-probs and gradients in %s, recompute %s"):format(name, recompute), function()
        local model = load(base, "f32")
        model:load_adapter(ADAPTERS .. name)
        local logprobs = model:logprobs(case.sequences, { temperature = case.temperature, recompute = recompute })
        assert.is_true(gap(logprobs, expected.logprobs) < F32_TOLERANCE)
        logprobs:backward(expected.weights)
        fixtures.assert_gradients(model, expected, F32_TOLERANCE)
      end)
    end

    it("can be switched off in " .. name, function()
      local model = load(base, "f32")
      local before = model:logprobs(SEQUENCES)
      model:load_adapter(ADAPTERS .. name)
      numbers.close(before, (model:logprobs(SEQUENCES, { adapter = false })), 0)
    end)

    it("is written back with PEFT's tensors, and merged, in " .. name, function()
      local model, folder = load(base, "f32"), files.folder()
      model:load_adapter(ADAPTERS .. name)
      model:save(folder)
      model:save_adapter(folder .. "/adapter")
      local theirs = rille.safetensors.load(ADAPTERS .. name .. "/adapter_model.safetensors")
      local ours = rille.safetensors.load(folder .. "/adapter/adapter_model.safetensors")
      assert.same(rille.json.keys(theirs), rille.json.keys(ours))
      local again = load(base, "f32")
      again:load_adapter(folder .. "/adapter")
      numbers.close(model:logprobs(SEQUENCES), (again:logprobs(SEQUENCES)), 0)
      local merged = rille.models.load(folder, { dtype = "f32" })
      local logprobs = merged:logprobs(case.sequences, { temperature = case.temperature })
      assert.is_true(gap(logprobs, expected.logprobs) < F32_TOLERANCE)
    end)
  end

  local function edited(edit_config, edit_tensors)
    local folder = files.folder()
    local config = rille.json.read(ADAPTERS .. "llama/adapter_config.json")
    local tensors = rille.safetensors.load(ADAPTERS .. "llama/adapter_model.safetensors")
    for key, value in pairs(edit_config) do
      config[key] = value
    end
    for key, value in pairs(edit_tensors or {}) do
      tensors["base_model.model." .. key] = value or nil
    end
    fs.write(folder .. "/adapter_config.json", rille.json.encode(config))
    rille.safetensors.save(folder .. "/adapter_model.safetensors", tensors)
    return folder
  end

  it("is refused by name where it is more than plain LoRA, and the model stays as it was", function()
    local model, query = load("llama"), "model.layers.1.self_attn.q_proj.lora_B.weight"
    for key, value in pairs({
      peft_type = "IA3",
      task_type = "SEQ_CLS",
      use_dora = true,
      modules_to_save = { "lm_head" },
      bias = "all",
      lora_bias = true,
      init_lora_weights = "pissa",
      next_years_variant = { on = true },
    }) do
      local text = ("%s = %s is not supported"):format(key, rille.json.encode(value))
      refuses(text, model.load_adapter, model, edited({ [key] = value }))
    end
    refuses(
      'the pattern "(q|k)_proj" is not',
      model.load_adapter,
      model,
      edited({ rank_pattern = { ["(q|k)_proj"] = 2 } })
    )
    local head = { ["lm_head.lora_A.weight"] = rille.zeros({ 4, 32 }) }
    refuses("holds base_model.model.lm_head.lora_A.weight", model.load_adapter, model, edited({}, head))
    refuses("lacks base_model.model." .. query, model.load_adapter, model, edited({}, { [query] = false }))
    refuses("holds NaN", model.load_adapter, model, edited({}, { [query] = rille.full({ 32, 4 }, 0 / 0) }))
    refuses("made for another model?", model.load_adapter, model, edited({ r = 8 }))
    refuses("no LoRA matrix of a linear layer", model.load_adapter, model, ADAPTERS .. "gpt2")
    refuses("has no adapter_config.json", model.load_adapter, model, fixtures.path("llama"))
    assert.is_nil(model.lora)
    for name, weight in model:parameters() do
      assert.is_true(weight:requires_grad(), name)
    end
  end)
end)

describe("LoRA", function()
  for _, name in ipairs({ "llama", "qwen2", "qwen3", "gpt2" }) do
    it("starts as the base model, and gives its bits whenever it is switched off, in " .. name, function()
      local base, fresh, model = load(name):logprobs(SEQUENCES), load(name), trained(name)
      fresh:add_lora({ rank = 2 })
      numbers.close(base, (fresh:logprobs(SEQUENCES)), 0)
      for _, recompute in ipairs({ false, true }) do
        numbers.close(base, (model:logprobs(SEQUENCES, { adapter = false, recompute = recompute })), 0)
        assert.is_true(gap(base, (model:logprobs(SEQUENCES, { recompute = recompute }))) > 0.1)
      end
    end)

    it("samples with the bits that it trains with, in " .. name, function()
      local model, optimizer = trained(name)
      for _, use_graph_capture in ipairs({ false, true }) do
        local engine = rille.rollout.new(model, nil, { use_graph_capture = use_graph_capture, keep_activations = 99 })
        for _ = 1, 2 do
          local groups, sampled = sample(engine)
          local before, gradients = engine:stats().reused_tokens, {}
          for i, options in ipairs({ {}, { activations = engine.activations } }) do
            local logprobs = model:completion_logprobs(groups, options)
            numbers.close(sampled, logprobs, 0)
            logprobs:sum():backward()
            gradients[i] = fixtures.take_gradients(model)
          end
          assert.is_true(engine:stats().reused_tokens > before)
          for parameter, gradient in pairs(gradients[1]) do
            numbers.close(gradient, gradients[2][parameter], 0)
          end
          local off = model:completion_logprobs(groups, { adapter = false, activations = engine.activations })
          numbers.close(load(name):completion_logprobs(groups), off, 0)
          train(model, optimizer)
        end
      end
    end)
  end

  it("stays off when backward recomputes a pass", function()
    local model = trained("llama")
    model:logprobs(SEQUENCES, { adapter = false, recompute = true }):sum():backward()
    assert.same({}, fixtures.take_gradients(model))
  end)

  it("is off for one call only, while another task's pass runs in the middle of it", function()
    local model = trained("llama")
    local expected, blocks, meanwhile = model:logprobs(SEQUENCES), model._network.blocks, nil
    local second = blocks[2]
    blocks[2] = function(...)
      blocks[2] = second
      meanwhile = rille.async.spawn(model.logprobs, model, SEQUENCES):await():totable()
      return second(...)
    end
    numbers.close(load("llama"):logprobs(SEQUENCES), (model:logprobs(SEQUENCES, { adapter = false })), 0)
    numbers.close(expected, meanwhile, 0)
  end)

  it("trains and checkpoints two matrices for each linear layer of the blocks, and nothing else", function()
    for name, layers in pairs({ llama = 2 * 7, gpt2 = 2 * 4 }) do
      local count = 0
      for key in pairs(select(2, trained(name)):state()) do
        assert.is_truthy(key == "steps" or key:match("%.lora_[AB]%.weight$"), key)
        count = count + (key:match("^mean%.") and 1 or 0)
      end
      assert.equal(2 * layers, count)
    end
  end)

  it("draws A from the seed, and takes twice the rank for alpha", function()
    local function first_a(seed)
      local model = load("gpt2")
      model:add_lora({ rank = 4, seed = seed })
      assert.same({ rank = 4, alpha = 8 }, model.lora)
      for name, weight in model:parameters() do
        if name:find("lora_A") then
          return weight
        end
      end
    end
    assert.equal(0, gap(first_a(1), first_a(1)))
    assert.is_true(gap(first_a(1), first_a(2)) > 0)
  end)

  it("works in an engine that is older than the adapters", function()
    local model = load("llama")
    local plain = rille.rollout.new(model, nil, { keep_activations = 99 })
    local recorded = rille.rollout.new(model, nil, { use_graph_capture = true })
    local old_groups = sample(plain)
    sample(recorded)
    model:load_adapter(ADAPTERS .. "llama")
    local kept = model:completion_logprobs(old_groups, { activations = plain.activations })
    numbers.close(model:completion_logprobs(old_groups), kept, 0)
    for _, engine in ipairs({ plain, recorded }) do
      local groups, sampled = sample(engine)
      numbers.close(sampled, (model:completion_logprobs(groups)), 0)
    end
  end)

  it("is refused by an optimizer that is older than the adapters", function()
    local model = load("llama")
    local optimizer = rille.optim.adamw(model)
    model:add_lora({ rank = 2 })
    refuses("before the model had adapters; make a new one", train, model, optimizer)
  end)

  it("keeps in the merged bf16 model a change that rounding to nearest would lose", function()
    local model, folder = trained("qwen2", "bf16", 1e-4), files.folder()
    model:save(folder)
    local merged, weights = rille.safetensors.load(folder .. "/model.safetensors"), {}
    for key, weight in model:parameters() do
      weights[key] = weight:detach():to("f32")
    end
    local whole, kept, nearest = 0, 0, 0
    for name in pairs(model._linears) do
      local base, stored = weights[name .. ".weight"], merged[name .. ".weight"]
      local change = weights[name .. ".lora_B.weight"]:matmul(weights[name .. ".lora_A.weight"]) * (5 / 3)
      assert.equal("bf16", stored:dtype())
      numbers.close(plain_rounding(base + change, name .. ".weight"), stored, 0, name)
      whole = whole + change:square():sum():item()
      kept = kept + ((stored - base) * change):sum():item()
      nearest = nearest + (((base + change):to("bf16") - base) * change):sum():item()
    end
    assert.near(1, kept / whole, 0.1)
    assert.is_true(nearest / whole < 0.5)
    assert.equal("bfloat16", rille.json.read(folder .. "/config.json").dtype)
  end)

  it("tells PEFT what it needs to rebuild the adapter", function()
    local folder = files.folder()
    trained("gpt2"):save_adapter(folder)
    local config = rille.json.read(folder .. "/adapter_config.json")
    assert.same({ "LORA", 3, 5, true }, { config.peft_type, config.r, config.lora_alpha, config.fan_in_fan_out })
    assert.same({ "c_attn", "c_fc", "c_proj" }, { unpack(config.target_modules) })
    assert.equal("file", fs.kind(config.base_model_name_or_path .. "/model.safetensors"))
  end)

  it("refuses misuse", function()
    local model = load("llama")
    refuses("add_lora: rank must be", model.add_lora, model, { rank = 0 })
    refuses("add_lora: alpha must be", model.add_lora, model, { rank = 2, alpha = 0 })
    refuses("dropout", model.add_lora, model, { rank = 2, dropout = 0.1 })
    refuses("has no adapters", model.save_adapter, model, files.folder())
    model:add_lora({ rank = 2 })
    refuses("has adapters already", model.add_lora, model, { rank = 2 })
    refuses("has adapters already", model.load_adapter, model, ADAPTERS .. "llama")
  end)
end)

describe("GRPO with --lora and --beta", function()
  local function run(flags)
    flags.lora, flags.beta, flags.lr, flags["keep-activations"] = 4, 0.01, 0.02, 500
    return recipes.complete("grpo", flags)
  end

  it("raises the reward, starts at no KL, and leaves the merged model and the adapter", function()
    local out = run({ steps = 30, ["keep-activations"] = 0 }).out
    local lines, first, last = recipes.lines(out .. "/metrics.jsonl", "reward"), 0, 0
    for i = 1, 5 do
      first, last = first + lines[i].reward / 5, last + lines[#lines + 1 - i].reward / 5
    end
    assert.is_true(last > first + 0.25, first .. " to " .. last)
    assert.equal(0, lines[1].kl)
    assert.is_true(lines[#lines].kl > 0.01)
    for _, line in ipairs(lines) do
      assert.equal(0, line.logprob_mismatch)
    end
    local adapted, merged = load("llama"), rille.models.load(out .. "/final")
    adapted:load_adapter(out .. "/final/adapter")
    local moved = gap(adapted:logprobs(SEQUENCES), (load("llama"):logprobs(SEQUENCES)))
    assert.is_true(gap(adapted:logprobs(SEQUENCES), (merged:logprobs(SEQUENCES))) < 0.1 * moved)
  end)

  it("resumes to the bit", function()
    local whole, out = run({ steps = 4 }).out, run({ steps = 2 }).out
    run({ steps = 4, out = out, resume = true })
    assert.same(recipes.lines(whole .. "/metrics.jsonl"), recipes.lines(out .. "/metrics.jsonl"))
    for _, file in ipairs({ "/final/model.safetensors", "/final/adapter/adapter_model.safetensors" }) do
      assert.is_true(fs.read(whole .. file) == fs.read(out .. file), file)
    end
  end)
end)
