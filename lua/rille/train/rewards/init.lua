--- What `--reward` names: built-in rewards, functions in `rille.app`, users' Lua and Python files, and URLs.
local address = require("rille.base.http.address")
local app = require("rille.base.app")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local tables = require("rille.base.tables")
local url = require("rille.train.rewards.url")
local user_code = require("rille.train.user_code")

local rewards = { scorer = require("rille.train.rewards.scorer").new }

--- The rewards' weights, and what a scorer reads.
---@type rille.Option[]
rewards.OPTIONS = {
  { "reward-weights", "numbers", nil, "Such as 1,0.5: a factor for each --reward, in their order [1 for each]" },
  { "reward-concurrency", "integer", 64, "Samples that are scored at once", min = 1 },
  { "reward-timeout", "number", 60, "Seconds that one try of a reward may wait; 0: no limit", min = 0, max = 1e6 },
  { "reward-retries", "integer", 3, "Further tries after a timeout or a server's failure", min = 0, max = 1000 },
  { "reward-failures", "integer", nil, "Stop when this many samples in a row fail [two steps' worth]", min = 1 },
}

---@class rille.ScoredSample: rille.Sample
---@field text string
---@field prompt string
---@field row table
---@field place string of the row
---@field starts_in_reasoning? boolean the prompt opened the reasoning
---@field reward? number the weighted sum of the rewards; nil if it is not scored
---@field rewards? table<string, number|false> each reward's own value, by its label; false if it gave none
---@field failure? string why it is not scored, unless the rewards chose so
---@field advantage? number
---@field metrics? table<string, number> what Python rewards gave to `log_metric` for its batch
---@field extra? table<string, any> what they gave to `log_extra` for it

--- What a reward is given: text, tokens and finish, or else a picture.
---@class rille.RewardInput
---@field text? string
---@field tokens? integer[]
---@field finish? string
---@field starts_in_reasoning? boolean
---@field tools? table[]
---@field picture? rille.Tensor
---@field prompt string
---@field row table
---@field turns? rille.Turn[]
---@field result? any

--- Why a reward gave no answer.
---@class rille.RewardFailure
---@field kind string one of a few; each gets one warning
---@field cause string follows the reward's name in a message
---@field is_final? boolean trying again would not help
---@field suggests_wrong_url? boolean
---@field retry_after? number seconds that the server asks to be left alone

---@class rille.Reward
---@field name? string in messages; a built-in one has that under which it is listed
---@field label? string in metrics and samples.jsonl; `rewards.load` gives each reward one that no other has
---@field weight? number set by `rewards.load`
---@field score? fun(sample: rille.RewardInput): number?, rille.RewardFailure?
---@field score_all? fun(samples: table[], groups: table[]): table<integer, number> at once; `score` does the rest
---@field score_batch? fun(batch: rille.RewardBatch): table<table, rille.BatchOutcome> by sample, in place of `score`
---@field is_async? boolean its `score_batch` may run beside others
---@field outline? any of the model that it runs
---@field throttle? rille.Throttle of a reward that may give `retry_after`
---@field expected? fun(row: table): any what a built-in reward compares with; raises if the row lacks it

--- Makes a built-in reward for a data set, whose answers are in the column of --answer if that is given.
---@alias rille.RewardMaker fun(rows: rille.Rows, answer: string?): rille.Reward

--- The rewards that go by name.
---@class rille.BuiltInRewards
---@field names string as messages list them
---@field makers table<string, rille.RewardMaker>
---@field of_model? fun(name: string): rille.Reward for "model:NAME"

---@param name string
---@param label string
---@param score function
---@return rille.Reward
local function from_function(name, label, score)
  return {
    name = name,
    label = label,
    score = function(sample)
      if not user_code.written_in_c[score] then
        sample.row = user_code.own_row(sample.row)
        sample.result = tables.deep_copy(sample.result)
        sample.tools = tables.deep_copy(sample.tools)
      end
      return (score(sample)) -- a second result, such as gsub's count, is no failure
    end,
  }
end

--- Runs a reward file, and returns its reward.
---@param path string
---@return rille.Reward
local function from_file(path)
  local score = user_code.load("the reward", path)
  if type(score) ~= "function" then
    errors.raise(
      "the reward %s must end with `return function(sample) ... end`, but returns %s",
      path,
      check.describe(score)
    )
  end
  local stem = path:match("[^/]*$"):gsub("(.)%.[^.]*$", "%1")
  return from_function(path, stem, score)
end

---@param name string
---@param number? integer its place among several rewards
---@param known rille.BuiltInRewards
---@return rille.Reward
local function from_outside(name, number, known)
  if app[name] ~= nil then
    return from_function(name, name, check.type(app[name], "function", "the reward rille.app." .. name))
  elseif known.of_model and user_code.model_name(name) then
    return known.of_model(assert(user_code.model_name(name)))
  elseif user_code.python_file(name) then
    return require("rille.train.rewards.python").reward(name)
  elseif fs.kind(name) then
    return from_file(name)
  elseif not name:find("[:@?]") then
    local text = '--reward "%s" is not %s, a URL or a Lua file that exists; for a function in Python, import it in a '
      .. "file and give FILE.py:NAME"
    errors.usage(text, address.hide_value(name), known.names)
  end
  return url.reward(name, number)
end

--- Of rewards with one label, the second gets "_2" after it, and so on.
---@param labels string[]
---@return string[]
local function distinct(labels)
  local first_with, result = {}, {}
  for i, label in ipairs(labels) do
    first_with[label] = first_with[label] or i
  end
  for i, label in ipairs(labels) do
    local count = 1
    result[i] = label
    while (first_with[result[i]] or i) ~= i do
      count = count + 1
      result[i] = ("%s_%d"):format(label, count)
    end
    first_with[result[i]] = i
  end
  return result
end

--- A function that gives the rewards for a data set. Files are run now, and once only.
---@param known rille.BuiltInRewards
---@param names string[]
---@param answer? string the column that built-in rewards compare with
---@param weights? number[] one for each name, or none
---@return fun(rows: rille.Rows): rille.Reward[]
function rewards.load(known, names, answer, weights)
  weights = weights or {}
  if #names == 0 then
    errors.usage("there is no reward; give --reward %s, a Python or Lua file, or a URL", known.names)
  elseif #weights > 0 and #weights ~= #names then
    local text = "--reward-weights needs one number for each --reward, which makes %d, but has %d: %s"
    errors.usage(text, #names, #weights, table.concat(weights, ", "))
  end
  local outside, labels = {}, {}
  for i, name in ipairs(names) do
    if app[name] ~= nil or not known.makers[name] then
      outside[i] = from_outside(name, #names > 1 and i or nil, known)
    end
    labels[i] = outside[i] and outside[i].label or name
  end
  labels = distinct(labels)
  return function(rows)
    local list = {}
    for i, name in ipairs(names) do
      list[i] = outside[i] or known.makers[name](rows, answer)
      list[i].name = list[i].name or name
      list[i].label = labels[i]
      list[i].weight = weights[i] or 1
    end
    return list
  end
end

--- Raises if the row lacks what a built-in reward compares with.
---@param list rille.Reward[]
---@param row table
function rewards.check_row(list, row)
  for _, reward in ipairs(list) do
    if reward.expected then
      reward.expected(row)
    end
  end
end

return rewards
