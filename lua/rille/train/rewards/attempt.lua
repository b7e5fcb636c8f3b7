--- One try of one reward on one sample, within a time limit. Waiting as a server asks counts neither as a try nor
--- towards that limit.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local time_limit = require("rille.base.async.time_limit")
local user_code = require("rille.train.user_code")

--- The reward gets tables of its own, so that it cannot change what is trained on or logged. The row, the result and
--- the tools may be large, and are copied only for users' Lua.
---@param sample rille.ScoredSample|rille.FlowSample
---@return rille.RewardInput
local function input_of(sample)
  if sample.picture then
    return { picture = sample.picture:clone(), prompt = sample.prompt, row = sample.row }
  end
  local turns = sample.turns and {}
  for i, turn in ipairs(sample.turns or {}) do
    turns[i] = { role = turn.role, text = turn.text }
  end
  return {
    text = sample.text,
    tokens = table.move(sample.tokens, 1, #sample.tokens, 1, {}),
    finish = sample.finish,
    starts_in_reasoning = sample.starts_in_reasoning,
    tools = sample.tools,
    prompt = sample.prompt,
    row = sample.row,
    turns = turns,
    result = sample.result,
  }
end

--- Raises if the reward does, or if it returns something other than a finite number or nil.
---@param reward rille.Reward
---@param sample rille.ScoredSample
---@param seconds number 0 for no limit
---@return number?
---@return rille.RewardFailure?
local function call(reward, sample, seconds)
  local results = time_limit(seconds, reward.score, input_of(sample))
  if not results then
    return nil, { kind = "timeout", cause = ("gave no answer within %g s (--reward-timeout)"):format(seconds) }
  end
  local ok, value, failure = unpack(results, 1, 3)
  if not ok and errors.status(value) == 130 then
    error(value, 0)
  elseif not ok then
    errors.raise("%s: the reward %s failed: %s", sample.place, reward.name, user_code.error_text(value))
  elseif value ~= nil and (type(value) ~= "number" or not check.is_finite(value)) then
    errors.raise(
      "%s: the reward %s returned %s; it must return a finite number, or nil for not scored",
      sample.place,
      reward.name,
      value ~= value and "NaN" or check.describe(value)
    )
  end
  return value, failure
end

---@param reward rille.Reward
---@param sample rille.ScoredSample
---@param seconds number 0 for no limit
---@return number?
---@return rille.RewardFailure?
local function attempt(reward, sample, seconds)
  if reward.throttle then
    return reward.throttle:call(call, reward, sample, seconds)
  end
  return call(reward, sample, seconds)
end

return attempt
