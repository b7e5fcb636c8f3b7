--- An episode that is played in Python, which may die, or hang as a whole. Any episode with a call under way may be the
--- cause, so each of those starts over, one at a time. One that then loses Python again is left unscored.
local Episode = require("rille.engine.episode")
local Slots = require("rille.train.rewards.slots")
local Worker = require("rille.train.python.worker")
local async = require("rille.base.async")
local errors = require("rille.base.errors")

---@class rille.PythonAttempt
---@field package worker rille.PythonWorker
---@field package is_suspect? boolean
---@field package failure? string
---@field package last_call? rille.PythonCall
local Attempt = {}
Attempt.__index = Attempt

--- As many as the engine runs sequences. An agent is a thread or a task in Python, with a connection.
local MOST_AT_ONCE = 256

---@param self rille.PythonAttempt
---@param reply rille.PythonReply
local function start_over(self, reply)
  if self.is_suspect and reply.was_alone then
    self.failure = ("the episode did not finish, as %s"):format(reply.lost)
  end
  self.is_suspect = true
  error(Episode.AGAIN, 0)
end

--- As `worker:call`, but the episode starts over if the call is lost. It gives nil if it could not be sent, since the
--- process that the request asks for has ended.
---@param request rille.PythonRequest
---@return rille.PythonReply?
function Attempt:call(request)
  self.last_call = nil
  local reply = self.worker:call(request, function(call)
    self.last_call = call
  end)
  if reply.lost and self.last_call then
    start_over(self, reply)
  end
  return not reply.lost and reply or nil
end

--- An episode whose time has run out may only have been blocked by another.
---@param self rille.PythonAttempt
local function judge_timeout(self)
  local call = self.last_call
  if call and call.is_given_up and not async.is_cancelled() then
    while not (call.reply or call.is_alive) do
      async._wait_in(call.waiters)
    end
    if not call.is_alive and call.reply.lost and not call.reply.was_alone then
      start_over(self, call.reply)
    end
  end
end

--- Plays an episode, whose number counts through the samples of all the prompts.
---@alias rille.PythonPlay fun(episode: rille.Episode, attempt: rille.PythonAttempt, number: integer): any

--- A function that plays the prompts' episodes, and gives what `run` does.
---@param worker rille.PythonWorker
---@param run rille.EpisodeRunner
---@return fun(engine: rille.Engine, prompts: rille.Prompt[], settings: table, play: rille.PythonPlay): ...
function Attempt.runner(worker, run)
  local places, alone = Slots.new(MOST_AT_ONCE), Slots.new(1)
  return function(engine, prompts, settings, play)
    local attempts = {}
    local samples, starts = run(engine, prompts, settings, function(episode, position)
      local number = (position - 1) * settings.n + episode.member
      local self = attempts[number] or setmetatable({ worker = worker }, Attempt)
      attempts[number], self.last_call = self, nil
      if self.failure then
        episode:generate({ max_new_tokens = 1 }) -- a sample is never empty
        return nil
      end
      local slots = self.is_suspect and alone or places
      Worker.off_the_clock(slots.acquire, slots)
      episode:defer(function()
        errors.finally(function()
          slots:release()
        end, judge_timeout, self)
      end)
      return play(episode, self, number)
    end)
    for number, attempt in pairs(attempts) do
      if attempt.failure then
        samples[number].finish, samples[number].timed_out = "timeout", attempt.failure
      end
    end
    return samples, starts
  end
end

return Attempt
