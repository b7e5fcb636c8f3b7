local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local rille = require("rille")

local function metrics(child, key)
  return recipes.lines(child.out .. "/metrics.jsonl", key or "reward")
end

describe("GRPO on TRL's samples", function()
  local folder = "tests/fixtures/grpo_update"
  local update = rille.json.read(folder .. "/update.json")

  local function replay(flags)
    local settings = update.settings
    flags.dtype, flags.steps, flags.lr, flags.temperature =
      "f32", flags.steps or 1, settings.learning_rate, settings.temperature
    flags["max-grad-norm"], flags["max-new-tokens"] = settings.max_grad_norm, settings.max_completion_length
    return recipes.complete("tests/support/replayed_grpo.lua", flags)
  end

  for _, micro_tokens in ipairs({ 2048, 30, 1 }) do
    it(("makes TRL's update with micro-batches of %d tokens"):format(micro_tokens), function()
      local child = replay({ ["micro-tokens"] = micro_tokens })
      assert.near(update.loss, metrics(child)[1].loss, 1e-6)
      assert.near(update.grad_norm, metrics(child)[1].grad_norm, 1e-5)
      local state = rille.safetensors.load(child.out .. "/checkpoints/step-1/optimizer.safetensors")
      local ours, theirs =
        rille.safetensors.load(child.out .. "/final/model.safetensors"),
        rille.safetensors.load(folder .. "/weights.safetensors")
      for name, grad in pairs(rille.safetensors.load(folder .. "/gradients.safetensors")) do
        assert.is_true(fixtures.gap(state["mean." .. name] * 10, grad) < 1e-6, name)
        -- Adam's first step is lr g / (|g| + 1e-8), which magnifies the rounding of a gradient near 0.
        assert.is_true(fixtures.gap((ours[name] - theirs[name]) * grad:abs():gt(1e-6), 0) < 1e-6, name)
      end
    end)
  end

  local function assert_ends_as(variant, flags)
    for name, value in pairs(variant.flags) do
      flags[name] = value
    end
    local child = replay(flags)
    local line, weights = metrics(child)[1], rille.safetensors.load(child.out .. "/final/model.safetensors")
    assert.near(variant.loss, line.loss, 1e-5)
    assert.near(variant.grad_norm, line.grad_norm, 1e-4)
    assert.is_true(fixtures.gap(weights["model.norm.weight"], rille.tensor(variant.final_norm_weight)) < 1e-6)
    assert.equal(0, line.logprob_mismatch)
  end

  -- From the second update on, ratios differ from 1 and their bounds are at work.
  for _, variant in ipairs(update.variants) do
    it("ends three updates as TRL does with --loss " .. variant.flags.loss, function()
      assert_ends_as(variant, {})
    end)
  end

  it("ends two updates as PyTorch does with the decoupled loss, on stale samples with tool replies", function()
    assert_ends_as(rille.json.read(folder .. "/decoupled.json"), { ["max-staleness"] = 1, ["micro-tokens"] = 60 })
  end)

  it("compares a reward with the others of its group under rloo, and with the whole step under reinforce++", function()
    local function first_advantage(kind)
      return recipes.lines(replay({ advantage = kind }).out .. "/samples.jsonl")[1].advantage
    end
    assert.near(1 - (0 + 0.25 - 0.5) / 3, first_advantage("rloo"), 1e-12)
    local all = rille.tensor({ update.groups[1].rewards, update.groups[2].rewards, update.groups[3].rewards })
    assert.near((1 - all:mean():item()) / (all:std():item() + 1e-4), first_advantage("reinforce++"), 1e-6)
  end)

  -- With a ratio of 1, a token's loss is minus its advantage.
  it("averages per sequence with --loss grpo, and by a fixed length with dr_grpo", function()
    assert.near(0, metrics(replay({ loss = "grpo" }))[1].loss, 1e-6)
    local expected = 0
    for _, group in ipairs(update.groups) do
      for i, tokens in ipairs(group.completions) do
        expected = expected - (group.rewards[i] - rille.tensor(group.rewards):mean():item()) * #tokens / (12 * 12)
      end
    end
    assert.near(expected, metrics(replay({ loss = "dr_grpo" }))[1].loss, 1e-6)
  end)

  it("adds the KL to the starting model, at the sampling temperature", function()
    local function logprobs(model)
      local loaded = rille.models.load(model, { dtype = "f32" })
      return loaded:completion_logprobs(update.groups, { temperature = update.settings.temperature }):totable()
    end
    local start, moved, kl = logprobs(fixtures.path("llama")), logprobs(replay({ beta = 0.5 }).out .. "/final"), 0
    for i, value in ipairs(start) do
      kl = kl + (math.exp(value - moved[i]) - (value - moved[i]) - 1) / #start
    end
    local lines = metrics(replay({ beta = 0.5, steps = 2 }))
    assert.equal(0, lines[1].kl)
    assert.is_true(kl > 1e-3)
    assert.near(kl, lines[2].kl, 1e-6)
    assert.near(update.loss + 0.5 * kl, lines[2].loss, 1e-6)
  end)
end)

describe("the GRPO recipe", function()
  it("raises the reward, on policy, and shows answers from before and after", function()
    local child = recipes.complete(
      "grpo",
      { steps = 15, ["eval-data"] = recipes.DATA, ["eval-every"] = 10, ["keep-activations"] = 0 }
    )
    local steps, evaluations =
      recipes.lines(child.out .. "/metrics.jsonl", "reward", true), metrics(child, "eval_reward")
    assert.is_true(steps[15].reward > steps[1].reward + 0.3)
    assert.same({ 0, 10, 15 }, { evaluations[1].step, evaluations[2].step, evaluations[3].step })
    assert.is_true(evaluations[3].eval_reward > evaluations[1].eval_reward + 0.3)
    for step, line in ipairs(steps) do
      assert.same({ step, 0 }, { line.step, line.logprob_mismatch })
      for _, key in ipairs({ "loss", "grad_norm", "entropy", "completion_length", "time_step" }) do
        assert.is_number(line[key], key)
      end
    end
    assert.matches("step 15/15  reward [%d.]+  length [%d.]+  cut off %d+%%  %d+ tokens/s  0:00 left", child.stdout)
    assert.matches('"hello"\n  before  ".-\n  after   "', child.stdout)
    assert.equal(15 * 16 + 3 * 5, #recipes.lines(child.out .. "/samples.jsonl", "completion"))
    assert.is_true(rille.tokenizer.load(child.out .. "/final"):has_chat_template())
  end)

  it("repeats to the bit, and differs by seed", function()
    local function weights(seed)
      return fs.read(recipes.complete("grpo", { seed = seed }).out .. "/final/model.safetensors")
    end
    assert.is_true(weights(1) == weights(1))
    assert.is_true(weights(1) ~= weights(2))
  end)

  it("gives the same run without graph capture, and without kept activations", function()
    local plain = metrics(recipes.complete("grpo", { beta = 0.1 }))
    assert.same(plain, metrics(recipes.complete("grpo", { beta = 0.1, ["graph-capture"] = "off" })))
    assert.same(plain, metrics(recipes.complete("grpo", { beta = 0.1, ["keep-activations"] = 0 })))
  end)

  it("warns when the kept activations have too little room", function()
    assert.matches("more tokens than %-%-keep", recipes.complete("grpo", { ["keep-activations"] = 20 }).stderr)
    assert.not_matches("%-%-keep", recipes.complete("grpo", { ["keep-activations"] = 200 }).stderr)
  end)

  it("logs the seconds of each phase, and with --profile prints those of each op, replayed ones too", function()
    local child = recipes.complete("grpo", { profile = true, ["ignore-eos"] = true })
    local line, phases = recipes.lines(child.out .. "/metrics.jsonl", "reward", true)[2], 0
    for _, phase in ipairs({ "rollout", "reward", "forward", "backward", "optimizer" }) do
      phases = phases + line["time_" .. phase]
    end
    assert.is_true(phases > 0 and phases <= line.time_step)
    -- Two steps of six passes through two layers.
    assert.matches("\nrollout +attention +24 +[%d.]+ +[%d.]+%%\n", child.stdout)
    assert.matches("\nbackward +attention_backward +4 ", child.stdout)
    assert.not_matches("attention", recipes.complete("grpo").stdout)
  end)

  it("runs the default task when there is no data", function()
    local child = recipes.complete("grpo", { data = false, reward = false, steps = 1, ["eval-size"] = 3 })
    assert.is_number(metrics(child, "eval_reward")[1].eval_lenient)
    assert.matches("^Words: ", recipes.lines(child.out .. "/samples.jsonl")[1].prompt)
  end)

  it("warns when all is cut off and rewards are equal, and then makes no update", function()
    local child = recipes.complete("grpo", { reward = recipes.reward("return 0.1"), dtype = "f32", temperature = 0 })
    assert.matches("every completion was cut off at 6 tokens; raise %-%-max%-new%-tokens", child.stderr)
    assert.matches("every group has equal rewards", child.stderr)
    assert.same({ false, 0 }, { metrics(child)[2].updated, metrics(child)[2].trained_tokens })
    local start = rille.safetensors.load(fixtures.path("llama") .. "/model.safetensors")
    for name, tensor in pairs(rille.safetensors.load(child.out .. "/final/model.safetensors")) do
      assert.equal(0, fixtures.gap(tensor, start[name]))
    end
  end)

  it("skips and reports an update whose gradient is not finite", function()
    local reward = recipes.reward("return calls % 2 * (calls <= 16 and 1e39 or 1)")
    local child = recipes.complete("grpo", { reward = reward, loss = "dr_grpo" })
    assert.matches("step 1: the gradient is not finite, so the update was skipped", child.stderr)
    local lines = metrics(child)
    assert.same({ false, rille.json.null, true }, { lines[1].updated, lines[1].grad_norm, lines[2].updated })
    for name, tensor in pairs(rille.safetensors.load(child.out .. "/checkpoints/step-2/optimizer.safetensors")) do
      assert.equal(1, tensor:isfinite():all():item(), name)
    end
  end)

  it("refuses a long prompt by its row, or counts it out when asked", function()
    local data = files.write("long.csv", "prompt\nshort\n" .. ("q"):rep(2000) .. "\n")
    local refused = recipes.run("grpo", { data = data })
    assert.equal(1, refused.status)
    assert.matches("^rille: [^\n]*long.csv:3: the prompt has %d+ tokens[^\n]*\n$", refused.stderr)
    assert.is_nil(fs.kind(refused.out))
    assert.matches(
      "skipped 1 of 2 rows",
      recipes.complete("grpo", { data = data, ["skip-long-prompts"] = true }).stderr
    )
  end)

  it("names a missing answer column and those that exist", function()
    local child = recipes.run("grpo", { reward = "exact", data = files.write("train.csv", "prompt,category\na,b\n") })
    assert.equal(1, child.status)
    assert.matches(
      'train.csv:2: no column "answer"; columns are "prompt", "category" (use --answer)',
      child.stderr,
      1,
      true
    )
  end)
end)

describe("the rollout recipe", function()
  it("samples and scores every row once, in order, and trains nothing", function()
    local child = recipes.complete("rollout", { steps = false, lr = false, ["group-size"] = 3 })
    local samples, total = recipes.lines(child.out .. "/samples.jsonl"), 0
    assert.same({ 15, "hello", "five" }, { #samples, samples[1].prompt, samples[15].prompt })
    for _, sample in ipairs(samples) do
      total = total + sample.reward
    end
    assert.matches(("Mean reward %.4f over the 15 samples"):format(total / 15), child.stdout, 1, true)
    assert.equal(3, #metrics(child))
    assert.is_nil(fs.kind(child.out .. "/final"))
  end)
end)

describe("GRPO's", function()
  it("penalty for length also counts for the groups that dynamic sampling discards", function()
    local flags = { reward = recipes.reward("return 2"), ["ignore-eos"] = true, ["overlong-buffer"] = 3 }
    flags["dynamic-sampling"], flags["max-redraws"] = true, 1
    local line = recipes.lines(recipes.complete("grpo", flags).out .. "/metrics.jsonl")[1]
    assert.same({ 2, -1, 1 }, { line.discarded_groups, line["reward/overlong"], line.reward })
  end)

  it("--min-p 1 draws the likeliest token", function()
    local function drawn(flags)
      flags.steps = 1
      return recipes.lines(recipes.complete("grpo", flags).out .. "/samples.jsonl")[1].tokens
    end
    assert.same(drawn({ temperature = 0 }), drawn({ ["min-p"] = 1 }))
  end)
end)
