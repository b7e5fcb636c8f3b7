-- Reward models: their files, and --reward model:NAME. Specs on TRL's and transformers' values are apart.
local command = require("support.command")
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")

local LLAMA = fixtures.path("llama")
local SEQUENCES = { { 5, 6, 7, 8 }, { 5, 6, 9 }, { 10 } }

-- Pairs that prefer lower-case letters.
local PAIRS = {}
for i, text in ipairs({ "abcde", "fgh", "ijkl", "mnopqr", "st", "uvwxyz" }) do
  PAIRS[i] = { prompt = i % 2 == 0 and "hello" or "wide world", chosen = text, rejected = text:upper() .. i }
end

local function train(flags)
  flags.dtype, flags["batch-size"] = "f32", 6
  return recipes.complete("reward_model", recipes.on_rows(PAIRS, flags)).out
end

local function scores(folder, sequences)
  local model = rille.models.load(folder, { dtype = "f32" })
  return rille.no_grad(model.scores, model, sequences or SEQUENCES):totable()
end

local function assert_near(expected, got, tolerance)
  assert.equal(#expected, #got)
  for i, value in ipairs(expected) do
    assert.near(value, got[i], tolerance)
  end
end

local TRAINED = train({ steps = 12 })

describe("a reward model", function()
  it("learns the pairs, and is saved as a sequence classifier with one label", function()
    assert.near(1, recipes.lines(TRAINED .. "/metrics.jsonl")[12].accuracy, 1e-9)
    local config = rille.json.read(TRAINED .. "/final/config.json")
    assert.same({ "LlamaForSequenceClassification" }, config.architectures)
    assert.same({ ["0"] = "LABEL_0" }, config.id2label)
    assert.equal(rille.tokenizer.load(LLAMA):token_id("<|endoftext|>"), config.pad_token_id)
  end)

  it("gives a sequence the same bits alone, in a batch, and with padding", function()
    local model = rille.models.load(TRAINED .. "/final")
    local together = model:scores(SEQUENCES):totable()
    for i, ids in ipairs(SEQUENCES) do
      assert.equal(together[i], model:scores({ ids }):item())
    end
    assert.equal(together[3], model:scores({ { 10, model.pad_id, model.pad_id } }):item())
    assert.same({}, model:scores({}):totable())
  end)

  it("loads from a checkpoint as from final/", function()
    assert.same(scores(TRAINED .. "/final"), scores(TRAINED .. "/checkpoints/step-12"))
  end)

  it("trains its head under LoRA, and keeps that in the adapter and in checkpoints", function()
    local out = train({ lora = 2, steps = 3 })
    local merged = scores(out .. "/final")
    assert_near(merged, scores(out .. "/final/adapter"), 1e-5)
    assert_near(merged, scores(out .. "/checkpoints/step-3"), 1e-5)
    local model = rille.models.load(LLAMA, { kind = "reward", dtype = "f32", seed = 99 })
    model:load_adapter(out .. "/final/adapter")
    assert_near(merged, model:scores(SEQUENCES):totable(), 1e-5)
    assert.equal(rille.models.load(out .. "/final").pad_id, model.pad_id)
    local function head(folder)
      return rille.safetensors.load(folder .. "/final/model.safetensors")["score.weight"]:totable()
    end
    assert.are_not.same(head(train({ lora = 2, steps = 3, lr = 0 })), head(out))
    assert_near(merged, scores(train({ model = out .. "/final/adapter", lr = 0 }) .. "/final"), 1e-5)
  end)

  it("trains on an int8 base", function()
    local lines = recipes.lines(train({ lora = 2, quantize = "int8", steps = 12 }) .. "/metrics.jsonl")
    assert.is_true(lines[12].loss < lines[1].loss / 2)
  end)

  for _, family in ipairs({ "gpt2", unpack(fixtures.FAMILIES) }) do
    it("is made of " .. family .. ", saved and loaded again", function()
      local model, folder = rille.models.load(fixtures.path(family), { kind = "reward", dtype = "f32" }), files.folder()
      model:save(folder)
      assert.same(model:scores(SEQUENCES):totable(), scores(folder))
    end)
  end

  it("is refused where a language model is needed, or with several labels", function()
    local child = recipes.run("grpo", { model = TRAINED .. "/final" })
    assert.matches("describes a reward model, where a language model is needed", child.stderr)
    local folder = fixtures.copy("llama", {
      ["config.json"] = function(config)
        config.architectures = { "LlamaForSequenceClassification" }
      end,
    })
    refuses("has 2 labels", rille.models.load, folder)
  end)
end)

describe("--reward model:NAME", function()
  local REWARD = "model:" .. TRAINED .. "/final"

  local function samples_of(flags, recipe)
    flags.dtype = "f32"
    return recipes.lines(recipes.complete(recipe or "grpo", flags).out .. "/samples.jsonl")
  end

  local function assert_scored_as(samples, folder, ids_of)
    local rewards, sequences, tokenizer = {}, {}, rille.tokenizer.load(folder)
    for i, sample in ipairs(samples) do
      rewards[i], sequences[i] = sample.rewards.model, ids_of(sample, tokenizer)
    end
    assert.same(scores(folder, sequences), rewards)
  end

  for _, recipe in ipairs({ "grpo", "ppo" }) do
    it("scores each conversation of " .. recipe .. ", with its system message", function()
      local samples = samples_of({ reward = REWARD, system = "Be brief." }, recipe)
      assert_scored_as(samples, TRAINED .. "/final", function(sample, tokenizer)
        return tokenizer:encode_chat({
          { role = "system", content = "Be brief." },
          { role = "user", content = sample.prompt },
          { role = "assistant", content = sample.completion },
        })
      end)
    end)
  end

  it("scores the turns of an episode, up to the policy's last", function()
    local episode = files.write(
      "episode.lua",
      [[return function(episode)
        episode:generate({ max_new_tokens = 3 })
        episode:add_message({ role = "user", content = "More" })
        episode:generate({ max_new_tokens = 3 })
        episode:add_message({ role = "user", content = "Well done" })
      end]]
    )
    local samples = samples_of({ reward = REWARD, episode = episode, ["max-new-tokens"] = 40, ["ignore-eos"] = true })
    assert_scored_as(samples, TRAINED .. "/final", function(sample, tokenizer)
      local messages = { { role = "user", content = sample.prompt } }
      for _, turn in ipairs(sample.turns) do
        table.insert(messages, { role = turn.role, content = turn.text })
      end
      assert.equal("Well done", table.remove(messages, 5).content)
      return tokenizer:encode_chat(messages)
    end)
  end)

  it("gives a model that was trained on plain text such text, with its end token", function()
    local folder = train({ chat = "off" }) .. "/final"
    assert_scored_as(samples_of({ reward = "model:" .. folder }), folder, function(sample, tokenizer)
      return tokenizer:encode(sample.prompt .. sample.completion .. "<|im_end|>")
    end)
  end)

  it(
    "puts back the opening of reasoning that the policy's prompt wrote, and ends a formatted prompt's reply",
    function()
      local template = fs.read(LLAMA .. "/chat_template.jinja"):gsub("assistant:", "assistant:<think>")
      local samples = samples_of({ reward = REWARD, ["chat-template"] = files.write("think.jinja", template) })
      assert_scored_as(samples, TRAINED .. "/final", function(sample, tokenizer)
        local reply = { role = "assistant", content = "<think>\n" .. sample.completion }
        return tokenizer:encode_chat({ { role = "user", content = sample.prompt }, reply })
      end)
      samples = samples_of({ reward = REWARD, template = "<|im_start|>user: {prompt}<|im_end|><|im_start|>assistant:" })
      assert_scored_as(samples, TRAINED .. "/final", function(sample, tokenizer)
        return tokenizer:encode(sample.prompt .. sample.completion .. "<|im_end|>")
      end)
    end
  )

  it("refuses a prompt of which the model would not read all", function()
    local call = { name = "look", arguments = { at = "sky" } }
    local prompt = {
      { role = "user", content = "Look" },
      { role = "assistant", content = "", tool_calls = { { type = "function", ["function"] = call } } },
      { role = "tool", content = "blue" },
    }
    local flags =
      { reward = REWARD, ["max-new-tokens"] = 4, ["chat-template"] = "tests/fixtures/sft/chat_template.jinja" }
    local child = recipes.run("grpo", recipes.on_rows({ { prompt = prompt } }, flags))
    assert.matches("rows.jsonl:1: the reward .* leaves out the call of look", child.stderr)
    flags.reward = "model:" .. train({ chat = "off" }) .. "/final"
    child = recipes.run("grpo", recipes.on_rows({ { prompt = prompt } }, flags))
    assert.matches("it reads plain text, and this is a conversation", child.stderr)
    child = recipes.run("grpo", { reward = flags.reward, system = "Be brief." })
    assert.matches("no place for the system message", child.stderr)
  end)

  it("raises the score that it gives", function()
    local out = recipes.complete("grpo", { reward = REWARD, steps = 30, ["batch-size"] = 4 }).out
    local lines = recipes.lines(out .. "/metrics.jsonl")
    assert.is_true(lines[30].reward > lines[1].reward + 1)
  end)

  it("judges in rille eval", function()
    local child = command.run({ "eval", LLAMA, "--data", recipes.DATA, "--reward", REWARD, "--max-new-tokens", "4" })
    assert.equal(0, child.status, child.stderr)
    assert.matches("%d%.%d+", child.stdout)
  end)

  it("refuses a model with no score head, and a prompt that the model has no room for", function()
    assert.matches("has no score head", recipes.run("grpo", { reward = "model:" .. LLAMA }).stderr)
    local short = files.copy(TRAINED .. "/final")
    fs.write(short .. "/config.json", (fs.read(short .. "/config.json"):gsub("1024", "24")))
    local child = recipes.run("grpo", { reward = "model:" .. short })
    assert.matches("train.csv:%d: the reward .*: the text has %d+ tokens, and it takes at most 24", child.stderr)
  end)

  it("is found again by a run that resumes in another folder, which notices a change", function()
    local home = files.folder()
    files.copy(TRAINED .. "/final", home .. "/judge")
    local flags = { reward = "model:judge", model = fs.real_path(LLAMA) }
    local out = recipes.complete("grpo", flags, { cwd = home }).out
    fs.append(home .. "/judge/config.json", "\n")
    local child = command.run({ "run", "grpo", "--resume", "--out", out, "--steps", "3" })
    assert.equal(0, child.status, child.stderr)
    assert.matches("--reward has changed since the run read it (config.json", child.stderr, 1, true)
  end)
end)
