local command = require("support.command")
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local numbers = require("support.numbers")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")

local rl = rille.rl

local function metrics(child)
  return recipes.lines(child.out .. "/metrics.jsonl", "samples")
end

local function with(flags, changes)
  local all = {}
  for _, some in ipairs({ flags, changes or {} }) do
    for name, value in pairs(some) do
      all[name] = value
    end
  end
  return all
end

describe("PPO on the oracle's samples", function()
  local fixture = rille.json.read("tests/fixtures/ppo_updates.json")

  local function within_rounding(expected)
    return 2e-5 * math.max(1, math.abs(expected))
  end

  -- What a user would do with final/: the saved head on the saved model's states.
  local function saved_values(out, case)
    local model = rille.models.load(out .. (case.flags.critic and "/final/critic" or "/final"), { dtype = "f32" })
    local head, sample = rille.safetensors.load(out .. "/final/critic/value_head.safetensors"), fixture.samples[1]
    local states = model:completion_states({ { prompt = sample.prompt, completions = { sample.tokens } } })
    return rille.ops.linear(states, head.weight, head.bias)
  end

  local function assert_replays(case, changes)
    local child = recipes.complete("tests/support/replayed_ppo.lua", with(with(case.flags, { dtype = "f32" }), changes))
    local seen, lines = rille.json.read(child.out .. "/seen.json"), metrics(child)
    for step, expected in ipairs(case.steps) do
      for _, key in ipairs({ "rewards", "advantages", "returns" }) do
        numbers.close(expected[key], seen.steps[step][key], within_rounding, key .. " of step " .. step)
      end
      for key, value in pairs(expected.metrics) do
        numbers.close(value, lines[step][key], within_rounding, key .. " of step " .. step)
      end
      assert.same({ 0, 1 }, { lines[step].logprob_mismatch, lines[step].unscored })
      assert.equal(expected.metrics.updates < 4, lines[step].stopped_early)
    end
    for name, weight in pairs(case.weights) do
      local file = name:match("^model%.") and "optimizer" or "critic"
      local state = rille.safetensors.open(("%s/checkpoints/step-3/%s.safetensors"):format(child.out, file))
      numbers.close(weight, state:read("weight." .. name), 2e-6, name)
      numbers.close(case.last_gradients[name], seen.last_gradients[name], within_rounding, "the gradient of " .. name)
    end
    numbers.close(case.final_values, saved_values(child.out, case), within_rounding, "the saved critic")
  end

  for _, name in ipairs(rille.json.keys(fixture.cases)) do
    it("computes what PyTorch does in the case " .. name, function()
      assert_replays(fixture.cases[name])
    end)
  end

  it("makes the same updates with one sample to a micro-batch, and with recomputation", function()
    assert_replays(fixture.cases.head, { ["micro-tokens"] = 1 })
    assert_replays(fixture.cases.separate, { ["micro-tokens"] = 30, recompute = true })
  end)

  it("has cases in which every bound is at work", function()
    for _, name in ipairs({ "head", "separate" }) do
      for _, key in ipairs({ "clip_fraction", "dual_clip_fraction", "value_clip_fraction" }) do
        local share = fixture.cases[name].steps[2].metrics[key]
        assert.is_true(share > 0 and share < 0.9, name .. " " .. key)
      end
    end
    assert.is_true(fixture.cases["early stop"].steps[1].metrics.updates < 4)
  end)
end)

describe("the PPO recipe", function()
  local SMALL = { ["batch-size"] = 4, lr = 0.003, beta = 0.05 }

  for name, flags in pairs({
    ["a value head"] = {},
    ["LoRA and a separate critic"] = { lora = 8, lr = 0.02, critic = fixtures.path("qwen3"), ["critic-lr"] = 0.003 },
  }) do
    it("raises the reward, on policy, with " .. name, function()
      local all = with({ steps = 15, lr = 0.005, ["batch-size"] = 12, ["eval-data"] = recipes.DATA }, flags)
      local child = recipes.complete("ppo", all)
      local lines, evaluations = metrics(child), recipes.lines(child.out .. "/metrics.jsonl", "eval_reward")
      assert.is_true(lines[15].reward > lines[1].reward + 0.3)
      assert.is_true(evaluations[2].eval_reward > evaluations[1].eval_reward + 0.3)
      assert.is_true(lines[1].kl == 0 and lines[15].kl > 1)
      for _, line in ipairs(lines) do
        assert.same({ 0, 4, 0.02 }, { line.logprob_mismatch, line.updates, line.beta })
      end
    end)
  end

  it("pays a sample that was cut off its score once, so that returns do not grow", function()
    local flags = { reward = recipes.reward("return 1"), steps = 6, beta = 0, lambda = 1, ["critic-lr"] = 0.01 }
    for _, line in ipairs(metrics(recipes.complete("ppo", with(flags, { ["ignore-eos"] = true })))) do
      assert.near(1, line.mean_return, 1e-5)
    end
  end)

  it("lowers beta while the KL is under its target, and raises it above", function()
    local lines =
      metrics(recipes.complete("ppo", with(SMALL, { steps = 3, ["kl-target"] = 1e-3, ["kl-horizon"] = 16 })))
    assert.is_true(lines[1].kl == 0 and lines[2].kl > 2e-3)
    numbers.close({ 0.05, 0.05 * 0.9, 0.05 * 0.9 * 1.1 }, { lines[1].beta, lines[2].beta, lines[3].beta }, 1e-15)
  end)

  for name, flags in pairs({
    ["LoRA and a value head"] = { lora = 2 },
    ["a separate critic"] = { critic = fixtures.path("gpt2") },
  }) do
    it("resumes after kill -9 to the same bits with " .. name, function()
      local trap = "if calls > 24 and os.getenv('KILL') then require('luv').kill(require('luv').os_getpid(), 9) end "
      local all = with(with(SMALL, flags), { steps = 4, ["save-every"] = 2, ["kl-target"] = 1, ["kl-horizon"] = 20 })
      all.reward = recipes.reward(trap .. recipes.LETTERS)
      local whole, killed = recipes.complete("ppo", all), recipes.run("ppo", all, { env = { KILL = "1" } })
      assert.same({ 9, 3 }, { killed.signal, #metrics(killed) })
      assert.matches("after step 2", command.run({ "run", "ppo", "--resume", "--out", killed.out }).stderr)
      assert.same(metrics(whole), metrics(killed))
      for _, file in ipairs({
        "samples.jsonl",
        "final/model.safetensors",
        "final/critic/value_head.safetensors",
        "checkpoints/step-4/critic.safetensors",
      }) do
        assert.is_true(fs.read(whole.out .. "/" .. file) == fs.read(killed.out .. "/" .. file), file)
      end
    end)
  end

  it("makes no update from a step with no score or with an infinite one, and goes on", function()
    local reward = recipes.reward("return calls > 16 and calls % 2 or calls > 8 and 1e39 or nil")
    local child = recipes.complete("ppo", with(SMALL, { steps = 3, reward = reward }))
    local lines = metrics(child)
    assert.same({ 0, 0, 4 }, { lines[1].updates, lines[2].updates, lines[3].updates })
    assert.matches("step 2: the gradient is not finite", child.stderr)
    for name, tensor in pairs(rille.safetensors.load(child.out .. "/final/critic/value_head.safetensors")) do
      assert.equal(1, tensor:isfinite():all():item(), name)
    end
  end)

  it("warns when only a separate critic's gradient is not finite", function()
    local flags = { steps = 1, critic = "tests/fixtures/models/llama", value_weight = 1e30 }
    flags.reward = recipes.reward("return calls % 2")
    assert.matches("step 1: the gradient is not finite", recipes.complete("ppo", with(SMALL, flags)).stderr)
  end)

  it("takes its default rates from --lora and --critic, and records them", function()
    local function rates(flags)
      local out = recipes.complete("ppo", with({ steps = 0, lr = false }, flags)).out
      local config = rille.json.read(out .. "/config.json")
      return { config.lr, config.critic_lr }
    end
    assert.same({ 1e-5, 3e-4 }, rates())
    assert.same({ 2e-4, 1e-5 }, rates({ lora = 2, critic = fixtures.path("gpt2") }))
  end)

  it("runs its whole schedule when there are more minibatches than samples", function()
    local lines = metrics(recipes.complete("ppo", { minibatches = 50, lr = 1e-4, ["lr-schedule"] = "linear" }))
    assert.same({ 8, 5e-5 }, { lines[1].updates, lines[2].lr })
  end)

  it("trains on stale samples with --max-staleness", function()
    local lines = metrics(recipes.complete("ppo", with(SMALL, { steps = 3, ["max-staleness"] = 1 })))
    for _, line in ipairs(lines) do
      assert.same({ 0, 4 }, { line.logprob_mismatch, line.updates })
    end
    assert.is_true(lines[2].staleness > 0)
  end)

  it("trains on episodes, without the tokens between their turns", function()
    local play = "return function(e) e:generate({ max_new_tokens = 2 }) e:append('a reply') e:generate() end"
    local flags = { episode = files.write("episode.lua", play), ["ignore-eos"] = true }
    local line = metrics(recipes.complete("ppo", with(SMALL, flags)))[2]
    assert.same({ 0, 4, 2, 6 }, { line.logprob_mismatch, line.updates, line.turns, line.completion_length })
  end)

  it("takes a step of one token, and one sample to a prompt without a warning about equal rewards", function()
    local single = recipes.complete("ppo", { ["batch-size"] = 1, ["group-size"] = 1, ["max-new-tokens"] = 1 })
    assert.same({ 2, rille.json.null }, { metrics(single)[2].updates, metrics(single)[2].explained_variance })
    assert.not_matches("equal rewards", recipes.complete("ppo", with(SMALL, { ["group-size"] = 1 })).stderr)
  end)
end)

describe("PPO's parts", function()
  local function groups_of(...)
    local groups, id = {}, 0
    for g, size in ipairs({ ... }) do
      groups[g] = { prompt = { g }, samples = {} }
      for i = 1, size do
        id = id + 1
        groups[g].samples[i] = { tokens = { id }, group = g }
      end
    end
    return groups
  end

  -- Each minibatch as the list of its samples' numbers.
  local function deal(options, step)
    local dealt, all = {}, with({ epochs = 2, seed = 1 }, options)
    for m, minibatch in ipairs(rl.minibatches(groups_of(4, 3, 4), all, step or 1)) do
      dealt[m] = {}
      for _, group in ipairs(minibatch) do
        for _, sample in ipairs(group.samples) do
          assert.same({ sample.group }, group.prompt)
          table.insert(dealt[m], sample.tokens[1])
        end
      end
    end
    return dealt
  end

  it("deal every sample once in each epoch, into minibatches of nearly one size", function()
    local dealt = deal({ minibatches = 3 })
    assert.equal(6, #dealt)
    for first = 1, 4, 3 do
      assert.same({ 4, 4, 3 }, { #dealt[first], #dealt[first + 1], #dealt[first + 2] })
      local all = numbers.flat({ unpack(dealt, first, first + 2) })
      table.sort(all)
      assert.same({ 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 }, all)
    end
    assert.equal(22, #deal({ minibatches = 50 }))
  end)

  it("deal alike for one seed and step, and otherwise anew", function()
    local dealt = deal({ minibatches = 3 })
    assert.same(dealt, deal({ minibatches = 3 }))
    assert.not_same(dealt[1], dealt[4])
    assert.not_same(dealt, deal({ minibatches = 3 }, 2))
    assert.not_same(dealt, deal({ minibatches = 3, seed = 2 }))
  end)

  it("refuse a tensor that does not fit the samples", function()
    local packed = rl.pack(rl.samples(groups_of(2)))
    refuses("x has 3 entries, but the 2 samples have 2 tokens", packed.split, packed, { x = rille.zeros({ 3 }) })
  end)

  it("refuse a critic that lacks some of the policy's token ids", function()
    local policy = rille.models.load(fixtures.path("llama"))
    policy.vocab_size = 300
    refuses("has 272 token ids and the policy 300", rl.critic, policy, fixtures.path("gpt2"))
  end)

  it("refuse a critic with another tokenizer, though it has ids enough", function()
    local policy, folder = rille.models.load(fixtures.path("llama")), fixtures.copy("llama")
    assert.is_table(rl.critic(policy, folder).model)
    local file = rille.json.read(folder .. "/tokenizer.json")
    local ids = file.model.vocab
    ids.q, ids.z = ids.z, ids.q
    fs.write(folder .. "/tokenizer.json", rille.json.encode(file))
    refuses("gives text other token ids", rl.critic, policy, folder)
  end)

  it("name the critic when a sample is too long for it", function()
    local critic = rl.critic(rille.models.load(fixtures.path("llama")), fixtures.path("gpt2"))
    local sample = { tokens = rille.full({ 256 }, 20):totable() }
    local batch = rl.micro_batches({ { prompt = { 1 }, samples = { sample } } }, 2048)[1]
    refuses("the critic " .. fixtures.path("gpt2") .. ": ", critic.forward, critic, batch, {})
  end)
end)
