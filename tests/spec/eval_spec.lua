local command = require("support.command")
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local machines = require("support.machines")
local recipes = require("support.recipes")

local LLAMA, QWEN = fixtures.path("llama"), fixtures.with_tokenizer("qwen2")
local HELD_OUT = files.write("test.csv", "prompt,answer\nsix,a\nseven,b\neight,c\nnine,d\n")
local LETTERS = recipes.reward(recipes.LETTERS)

local function attempt(...)
  local out = files.folder() .. "/eval"
  local child = command.run({ "eval", "--out", out, "--threads", "1", ... })
  child.out = out
  return child
end

-- The summary, the samples and the child of an evaluation that must succeed.
local function evaluate(...)
  local child = attempt(...)
  assert(child.status == 0, child.stderr)
  return json.read(child.out .. "/summary.json"), recipes.lines(child.out .. "/samples.jsonl"), child
end

-- A reward that gives each call the next of these values.
local function scripted(name, values)
  return files.write(
    name .. ".lua",
    ("local all, n = { %s }, 0 return function() n = n + 1 return all[n] end"):format(values)
  )
end

describe("rille eval", function()
  local TEMPLATE = files.write("t.jinja", "{% for m in messages %}{{ m.content }}{{ mood }}<|im_end|>{% endfor %}")
  local EPISODE = files.write(
    "episode.lua",
    [[return function(episode)
      episode:generate({ max_new_tokens = 3 })
      episode:add_message({ role = "user", content = "again " .. episode.key })
      episode:generate()
    end]]
  )

  for name, flags in pairs({
    ["its own prompts"] = {
      system = "Be brief.",
      template = "Q: {prompt}",
      dtype = "f32",
      ["chat-template"] = TEMPLATE,
      ["chat-kwargs"] = '{"mood": "!"}',
    },
    ["LoRA on int8"] = { lora = 4, quantize = "int8", lr = 0.05 },
    ["an episode"] = { episode = EPISODE },
  }) do
    it("gives the scores and answers that training has logged, for a run with " .. name, function()
      flags["eval-data"], flags.reward = HELD_OUT, LETTERS
      local run = recipes.complete("grpo", flags).out
      local logged = recipes.lines(run .. "/metrics.jsonl", "eval_reward")
      local by_flags = { "--data", HELD_OUT, "--reward", LETTERS, flags.episode and "--episode", flags.episode }
      for _, task in ipairs({ by_flags, { "--config", run .. "/config.json" } }) do
        local summary, samples = evaluate(LLAMA, run, unpack(task))
        assert.equal(logged[1].eval_reward, summary.models[1].reward.mean)
        assert.equal(logged[2].eval_reward, summary.models[2].reward.mean)
        for i, sample in ipairs(recipes.lines(run .. "/samples.jsonl", "evaluation")) do
          assert.same(sample.tokens, samples[i].tokens)
        end
      end
    end)
  end

  it("has the means, pairs, passes and counts that are worked by hand", function()
    -- Two samples of four rows for the first model, and then for the second.
    local right = scripted("right", "1,1, 1,0, 0,0, nil,nil,   1,0, 1,1, 1,nil, 0,0")
    local tidy = scripted("tidy", "0,0, 0,0, 0,0, nil,nil,   0,0, 0,0, 1,nil, 0,0")
    local summary, samples, child = evaluate(
      LLAMA,
      QWEN,
      "--data",
      HELD_OUT,
      "--samples",
      "2",
      "--max-new-tokens",
      "2",
      "--ignore-eos",
      "--reward",
      right,
      "--reward",
      tidy,
      "--reward-weights",
      "1,0.5",
      "--reward-concurrency",
      "1"
    )
    local first, second = unpack(summary.models)
    local function brief(estimate)
      return { estimate.mean, estimate.rows, estimate.unscored }
    end
    assert.same({ 1.5 / 3, 3, 2 }, brief(first.rewards.right))
    assert.same({ 2.5 / 4, 4, 1 }, brief(second.rewards.right))
    assert.same({ 1 / 3, 3 }, brief(second.rewards.right.difference))
    assert.same({ 3 / 4, 4, 1 }, brief(second.reward))
    assert.same({ 2.5 / 4, 4 }, brief(second.pass_at["1"]))
    assert.same({ 2 / 3, 3 }, brief(second.pass_at["2"]))
    assert.same({ 0, 2 }, brief(second.pass_at["2"].difference))
    local changed = second.changed
    assert.same({ 2, 1, 0 }, { #changed.better, #changed.worse, changed.same })
    assert.same(
      { "eight", "seven", "six" },
      { changed.better[1].prompt, changed.better[2].prompt, changed.worse[1].prompt }
    )
    assert.same({ 16, QWEN, 2, 8 }, { #samples, samples[16].model, samples[16].sample, second.cut_off })
    assert.matches("\nreward right +0%.500 %[.-%] on 3 rows +0%.625 %[.-\n  difference +%+0%.333 %[", child.stdout)
    assert.matches("\nunscored +2 of 8 +1 of 8\ncut off +8 of 8 +8 of 8\n", child.stdout)
    assert.matches("is better %(2 of 2 rows%).*is worse %(1 of 1 rows%):\n[^\n]*test.csv:2", child.stdout)
    assert.matches("passes if the reward right gives it 1 or more", child.stdout)
  end)

  it("gives every model a row's own random streams, whatever other rows there are", function()
    local task = { "--data", HELD_OUT, "--reward", LETTERS, "--samples", "3", "--max-new-tokens", "6" }
    local summary, all = evaluate(LLAMA, LLAMA, unpack(task))
    assert.same({ better = {}, worse = {}, same = 4 }, summary.models[2].changed)
    assert.not_same(all[1].tokens, all[2].tokens)
    local _, some = evaluate(LLAMA, "--where", "answer=c", unpack(task))
    assert.same({ all[7], all[8], all[9] }, some)
    assert.not_same(some, (select(2, evaluate(LLAMA, "--where", "answer=c", "--seed", "2", unpack(task)))))
  end)

  it("leaves out for all models a row that is too long for one", function()
    local short = fixtures.copy("llama", {
      ["config.json"] = function(config)
        config.max_position_embeddings = 60
      end,
    })
    local data = files.write("long.csv", ("prompt,answer\none,a\n%s,b\nthree,c\n"):format(("x"):rep(80)))
    local summary, samples = evaluate(LLAMA, short, "--data", data, "--skip-long-prompts", "--max-new-tokens", "4")
    assert.same({ 2, "three", "three" }, { summary.rows, samples[2].prompt, samples[4].prompt })
  end)

  it("finds a fault in the last model before it runs the first", function()
    local no_weights = fixtures.copy("llama")
    fs.remove(no_weights .. "/model.safetensors")
    for name, message in pairs({ ["./nowhere"] = "nowhere", [no_weights] = "safetensors" }) do
      local child = attempt(LLAMA, name, "--data", HELD_OUT)
      assert.equal(1, child.status)
      assert.matches("rille: [^\n]*" .. message, child.stderr)
      assert.not_matches("parameters", child.stderr)
      assert.is_nil(fs.kind(child.out))
    end
  end)

  it("holds one model at a time", function()
    local model = machines.model()
    local function peak(...)
      local call = "require('rille.tools.eval').run(rille.json.decode(%q)) print(rille.memory().peak)"
      local arguments = json.encode({ "--data", HELD_OUT, "--max-new-tokens", "2", ... })
      return tonumber(command.run({ "-e", call:format(arguments) }).stdout:match("(%d+)\n$"))
    end
    assert.is_true(peak(model, model, model) - peak(model) < fs.size(model .. "/model.safetensors") / 100)
  end)

  it("takes a config file's held-out rows, and never its training rows", function()
    local text = "return { data = %q, eval_data = %s, max_new_tokens = 2, temperature = 0.7, lr = 1 }"
    local both = files.write("both.lua", text:format(recipes.DATA, ("%q"):format(HELD_OUT)))
    local summary = evaluate(LLAMA, "--config", both)
    assert.same({ HELD_OUT, 0, 2 }, { summary.data, summary.temperature, summary.models[1].options.max_new_tokens })
    local child = attempt(LLAMA, "--config", files.write("one.lua", text:format(recipes.DATA, "nil")))
    assert.matches("names only the rows to train on", child.stderr)
  end)

  it("refuses what would mislead or overwrite, and fails if nothing is scored", function()
    assert.matches("eval needs --data", attempt(LLAMA).stderr, 1, true)
    assert.matches(
      "would all be the same",
      attempt(LLAMA, "--data", HELD_OUT, "--samples", "2", "--temperature", "0").stderr
    )
    local child = attempt(LLAMA, "--data", HELD_OUT, "--max-new-tokens", "2", "--reward", scripted("mute", ""))
    assert.equal(1, child.status)
    assert.matches("reward mute +none\n", child.stdout)
    assert.matches("no answer of .* was scored", child.stderr)
    local before = files.contents(child.out)
    assert.matches("choose another --out", attempt(LLAMA, "--data", HELD_OUT, "--out", child.out).stderr, 1, true)
    assert.same(before, files.contents(child.out))
  end)
end)
