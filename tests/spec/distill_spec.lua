-- The distill recipe, and the model's calls that it stands on. trl_losses_spec.lua compares it with TRL.
local command = require("support.command")
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")

local TEACHER = fixtures.with_tokenizer("qwen3")
local PROMPTS = files.write("prompts.csv", "prompt\nhello\nwide world\nthree\nfour more\n")
local GROUPS = {
  { prompt = { 3, 4 }, completions = { { 5, 6, 7 }, { 5, 6, 8, 9 } } },
  { prompt = { 10 }, completions = { { 11 } } },
}

local function load(name)
  return rille.models.load(fixtures.path(name), { dtype = "f32" })
end

local function gap(a, b)
  return (a - b):abs():max():item()
end

describe("a language model", function()
  it("gives the logits that its log-probs come from, with a cap too", function()
    for _, name in ipairs({ "llama", "gemma4_text" }) do
      local model = load(name)
      local ids = rille.tensor({ { 5 }, { 6 }, { 7 }, { 5 }, { 6 }, { 8 }, { 9 }, { 11 } }, { dtype = "i32" })
      local picked = model:completion_logits(GROUPS):log_softmax(2):gather(2, ids):reshape({ -1 })
      assert.is_true(gap(picked, (model:completion_logprobs(GROUPS))) < 1e-5)
    end
  end)

  it("has the divergence, and the gradient, that its logits and the teacher's give", function()
    local student, teacher = load("llama"), load("qwen3")
    local function gradient(loss)
      loss:sum():backward()
      local weight = select(2, student:parameters()())
      local grad = weight:grad():clone()
      for _, each in student:parameters() do
        each:zero_grad()
      end
      return grad
    end
    local own = (student:completion_logits(GROUPS) / 2):log_softmax(2)
    local other = (teacher:completion_logits(GROUPS):detach() / 2):log_softmax(2)
    local expected = (own:exp() * (own - other)):sum(2)
    local divergence, kl = student:completion_divergence(GROUPS, teacher, 1, { temperature = 2 })
    assert.is_true(gap(expected, divergence) < 1e-5 and gap(expected, kl) < 1e-5)
    assert.is_true(gap(gradient(expected), gradient(divergence)) < 1e-5)
    refuses("the teacher must be a language model", student.completion_divergence, student, GROUPS, "name", 1)
  end)
end)

describe("the distill recipe", function()
  local function attempt(flags)
    local all = { teacher = TEACHER, data = PROMPTS, reward = false, ["batch-size"] = 4 }
    for name, value in pairs(flags) do
      all[name] = value
    end
    return recipes.run("distill", all)
  end

  local function complete(flags)
    local child = attempt(flags)
    assert(child.status == 0, child.stderr)
    return child
  end

  for _, flags in ipairs({
    { beta = 1 },
    { beta = 0, ["teacher-quantize"] = "int8" },
    { beta = 0.5, lora = 8, quantize = "int8" },
    { ["learn-from"] = "data", data = recipes.DATA, ["max-new-tokens"] = false },
  }) do
    it("brings the student closer, with " .. table.concat(rille.json.keys(flags), " and "), function()
      flags.steps, flags["eval-data"] = 20, flags.data or PROMPTS
      local lines = recipes.lines(complete(flags).out .. "/metrics.jsonl", "eval_kl")
      assert.is_true(lines[#lines].eval_kl < 0.8 * lines[1].eval_kl)
    end)
  end

  it("needs no reward, logs none, and keeps best/ by the loss", function()
    local child = complete({ ["eval-data"] = files.write("held.csv", "prompt\nother\n"), ["ignore-eos"] = true })
    assert.is_nil((child.stdout .. child.stderr):find("reward"))
    assert.is_nil(fs.read(child.out .. "/metrics.jsonl"):gsub("time_reward", ""):find("reward"))
    assert.equal("eval_loss", rille.json.read(child.out .. "/best/written.json").metric)
    local report = command.run({ "report", child.out })
    assert.same({ 0, "" }, { report.status, report.stderr })
  end)

  it("scores only the held-out rows with a --reward, so the others need no answers", function()
    local out = complete({ ["eval-data"] = recipes.DATA, reward = "exact", answer = "answer" }).out
    assert.equal(2, #recipes.lines(out .. "/metrics.jsonl", "eval_reward"))
    assert.equal(0, #recipes.lines(out .. "/metrics.jsonl", "reward"))
  end)

  it("refuses a flag for sampling when it learns from data", function()
    local child = attempt({ ["learn-from"] = "data", data = recipes.DATA })
    assert.matches("--max-new-tokens is for sampling", child.stderr, 1, true)
  end)

  it("ends an episode where the teacher's context does", function()
    local short = fixtures.copy("llama", {
      ["config.json"] = function(config)
        config.max_position_embeddings = 64
      end,
    })
    local episode = 'return function(e) e:generate({ max_new_tokens = 2 }) e:append(("x "):rep(99)) e:generate() end'
    local out = complete({ teacher = short, episode = files.write("episode.lua", episode) }).out
    assert.equal(2, #recipes.lines(out .. "/metrics.jsonl", "kl"))
  end)

  it("has its teacher in the memory plan, at a byte a weight in int8", function()
    local large = fixtures.copy("llama", {
      ["config.json"] = function(config)
        config.intermediate_size = 2 ^ 20 -- in two layers of three matrices, 32 wide
      end,
    })
    local function megabytes(quantize)
      local plan = complete({ teacher = large, preview = true, ["teacher-quantize"] = quantize }).stderr
      return tonumber(plan:match("teacher (%d+) MB"))
    end
    assert.near(2 * 3 * 32 * 2 ^ 20 * 2 / 1e6, megabytes(false), 1)
    assert.near(2 * 3 * 32 * 2 ^ 20 / 1e6, megabytes("int8"), 1)
  end)

  it("resumes to the bit, and only with its own teacher", function()
    local whole, parts = complete({ steps = 4 }).out, complete({ steps = 2 }).out
    local child = attempt({ steps = 4, resume = true, out = parts, teacher = fixtures.path("llama") })
    assert.matches("%-%-teacher .* has changed", child.stderr)
    complete({ steps = 4, resume = true, out = parts })
    recipes.assert_same_run(whole, parts, 4)
  end)

  it("refuses a missing teacher, another tokenizer and too short a context, before any step", function()
    assert.matches("distill needs --teacher", attempt({ teacher = false }).stderr, 1, true)
    local swapped = fixtures.copy("llama", {
      ["tokenizer.json"] = function(tokenizer)
        local vocab = tokenizer.model.vocab
        vocab["{"], vocab["}"] = vocab["}"], vocab["{"]
      end,
    })
    assert.matches('different tokenizers: token %d+ is "}" in one and "{"', attempt({ teacher = swapped }).stderr)
    local short = fixtures.copy("llama", {
      ["config.json"] = function(config)
        config.max_position_embeddings = 16
      end,
    })
    assert.matches("takes at most 16 tokens", attempt({ teacher = short }).stderr)
  end)
end)
