-- Reward models that Rille has trained, and the scores of `--reward model:`, against transformers and PEFT.
local classifiers = require("support.classifiers")
local files = require("support.files")
local json = require("rille.base.json")
local merged = require("support.merged")
local models = require("support.models")
local numbers = require("support.numbers")
local recipes = require("support.recipes")
local rille = require("rille")
local tables = require("rille.base.tables")
local trl_losses = require("support.trl_losses")

local PYTHON = os.getenv("RILLE_PYTHON") or "python3"
local SEQUENCES = classifiers.EXPECTED.sequences
local TOLERANCE = 2e-5

-- The `final` folder of a run that starts from the causal Llama.
local function trained(flags)
  local common = { data = trl_losses.data("messages"), dtype = "f32", reward = false, ["max-new-tokens"] = false }
  return recipes.complete("reward_model", merged(common, { steps = 3 }, flags)).out .. "/final"
end

-- Rille's scores, and the request for transformers'.
local function scored(folder, sequences)
  local own = models.load(folder, "f32"):scores(sequences):totable()
  return { own = own, request = { folder = folder, inputs = sequences } }
end

-- As in SmolLM2. A text is then scored before its end token.
local function padded_by_end()
  local model = models.copy("llama", {
    ["tokenizer_config.json"] = function(config)
      config.pad_token = config.eos_token
    end,
  })
  return scored(trained({ model = model }), { { 5, 6, 7, 2 }, { 5, 2, 7, 8, 9, 2, 2 }, { 9, 2, 0 } })
end

-- What a GRPO run logs as its rewards, and the request for transformers' scores of those samples.
local function rewarded(folder, rows, flags)
  local common = { data = trl_losses.data(rows), reward = "model:" .. folder, dtype = "f32", ["group-size"] = 3 }
  local run = recipes.complete("grpo", merged(common, { ["max-new-tokens"] = 12 }, flags))
  local samples = recipes.lines(run.out .. "/samples.jsonl")
  local inputs = tables.map(samples, function(sample)
    local row = trl_losses.ROWS[rows][tonumber(sample.place:match("%d+$"))]
    return { prompt = row.prompt, tokens = sample.tokens }
  end)
  return { own = tables.pluck(samples, "reward"), request = { folder = folder, inputs = inputs } }
end

describe("#slow transformers has Rille's scores for", function()
  local cases = {}

  -- One process answers for all, since it takes seconds to start.
  setup(function()
    local adapted = trained({ lora = 4 })
    local templated = trained({ ["chat-template"] = "tests/fixtures/sft/chat_template.jinja" })
    local base, adapter = models.path("llama"), adapted .. "/adapter"
    cases.full = scored(trained({}), SEQUENCES)
    cases.merged = scored(adapted, SEQUENCES)
    cases.adapter = { own = cases.merged.own, request = { folder = base, adapter = adapter, inputs = SEQUENCES } }
    cases.padded_by_end = padded_by_end()
    cases.conversations = rewarded(templated, "message prompts", {})
    cases.texts = rewarded(classifiers.folder("llama"), "text prompts", { chat = "off" })

    local names = json.keys(cases)
    local requests = tables.map(names, function(name)
      return cases[name].request
    end)
    local path = files.write("requests.json", json.encode(requests))
    local child = rille.async.exec({ PYTHON, "tests/python/transformers_scores.py", path })
    assert(child.status == 0, child.stderr)
    for i, scores in ipairs(json.decode(child.stdout)) do
      cases[names[i]].expected = scores
    end
  end)

  for name, what in pairs({
    full = "a reward model with every weight trained",
    merged = "one with LoRA merged in",
    adapter = "that adapter, through PEFT",
    padded_by_end = "one whose padding token is its end token",
    conversations = "GRPO's conversations, in the reward model's own chat template",
    texts = "GRPO's plain texts",
  }) do
    it(what, function()
      numbers.close(cases[name].expected, cases[name].own, TOLERANCE)
    end)
  end
end)
