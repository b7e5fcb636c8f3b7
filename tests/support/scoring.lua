-- Scores samples with no model.
local app = require("rille.base.app")
local data = require("rille.formats.data")
local rewards = require("rille.train.rewards")
local text_rewards = require("rille.tasks.text.rewards")
local terminal = require("rille.base.terminal")

local scoring = {}

-- A sample for each text.
function scoring.samples(...)
  local samples = {}
  for i, text in ipairs({ ... }) do
    samples[i] = { text = text }
  end
  return samples
end

-- `given` holds what --reward takes, or functions. The scorer's `score(samples, ...)` takes a list for each group,
-- fills in what the samples lack and returns the first list. Its `warnings` are those of the calls that ran alone.
function scoring.new(given, changes, row)
  local options = { reward_concurrency = 64, reward_timeout = 0, reward_retries = 0, reward_failures = 1000 }
  for key, value in pairs(changes or {}) do
    options[key] = value
  end
  row = row or { answer = "a" }
  local names, scorer, say = {}, rewards.scorer(options), terminal.alert
  for i, each in ipairs(given) do
    names[i] = each
    if type(each) == "function" then
      names[i] = "function" .. i
      app[names[i]] = each
    end
  end
  local list = rewards.load(text_rewards, names, "answer", options.reward_weights)(data.from_list({ row }, "list"))
  for i in ipairs(given) do
    app["function" .. i] = nil
  end

  local function score(self, samples, ...)
    local groups = {}
    for i, members in ipairs({ samples, ... }) do
      groups[i] = { samples = members }
      for _, sample in ipairs(members) do
        sample.text, sample.tokens, sample.row = sample.text or "", sample.tokens or { 1 }, sample.row or row
        sample.prompt, sample.finish, sample.place = "Q", sample.finish or "stop", "train.csv:14"
      end
    end
    terminal.alert = function(format, ...)
      table.insert(self.warnings, format:format(...))
    end
    local ok, err = pcall(scorer.score, scorer, list, groups)
    terminal.alert = say
    return ok and samples or error(err, 0)
  end
  return { score = score, warnings = {} }
end

return scoring
