--- What `--reward` names: built-in rewards, functions in `rille.app`, users' Lua files and URLs.
local app = require("rille.app")
local built_in = require("rille.rl.rewards.built_in")
local check = require("rille.check")
local errors = require("rille.errors")
local fs = require("rille.fs")
local url = require("rille.rl.rewards.url")
local user_code = require("rille.rl.user_code")

local rewards = { scorer = require("rille.rl.rewards.scorer").new }

--- What a scorer reads.
---@type rille.Option[]
rewards.OPTIONS = {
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
---@field reward? number nil if it is not scored
---@field failure? string why it is not scored, unless the rewards chose so
---@field advantage? number

--- What a reward is given: text, tokens and finish, or else a picture.
---@class rille.RewardInput
---@field text? string
---@field tokens? integer[]
---@field finish? string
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

---@class rille.Reward
---@field name string
---@field score? fun(sample: rille.RewardInput): number?, rille.RewardFailure?
---@field score_all? fun(samples: table[]): number[] in its place, for a built-in reward that is faster in batches
---@field expected? fun(row: table): any what a built-in reward compares with; raises if the row lacks it

--- The rewards that go by name.
---@class rille.BuiltInRewards
---@field names string as messages list them
---@field makers table<string, fun(rows: rille.Rows, answer: string): rille.Reward>

---@type rille.BuiltInRewards
local FOR_TEXT = { names = "exact, number, episode", makers = built_in }

---@param name string
---@param score function
---@return rille.Reward
local function from_function(name, score)
  return {
    name = name,
    score = function(sample)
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
  return from_function(path, score)
end

---@param name string
---@param number? integer its place among several rewards
---@param known string
---@return rille.Reward
local function from_outside(name, number, known)
  if app[name] ~= nil then
    return from_function(name, check.type(app[name], "function", "the reward rille.app." .. name))
  elseif fs.kind(name) then
    return from_file(name)
  elseif not name:find("[:@?]") then
    errors.usage('--reward "%s" is not %s, a URL or a Lua file that exists', name, known)
  end
  return url.reward(name, number)
end

--- A function that gives the rewards for a data set. Files are run now, and once only.
---@param names string[]
---@param answer string the column that built-in rewards compare with
---@param known? rille.BuiltInRewards those for text by default
---@return fun(rows: rille.Rows): rille.Reward[]
function rewards.load(names, answer, known)
  known = known or FOR_TEXT
  if #names == 0 then
    errors.usage("there is no reward; give --reward %s, a Lua file or a URL", known.names)
  end
  local outside = {}
  for i, name in ipairs(names) do
    outside[i] = (app[name] ~= nil or not known.makers[name])
      and from_outside(name, #names > 1 and i or nil, known.names)
  end
  return function(rows)
    local list = {}
    for i, name in ipairs(names) do
      list[i] = outside[i] or known.makers[name](rows, answer)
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
