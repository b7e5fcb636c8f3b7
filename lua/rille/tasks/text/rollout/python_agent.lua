--- `--episode FILE.py` with a function: an agent, which calls the policy at its episode's endpoint.
local Episode = require("rille.engine.episode")
local Slots = require("rille.train.rewards.slots")
local Worker = require("rille.train.python.worker")
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local json = require("rille.base.json")

--- As many as the engine runs sequences. Each is a thread or a task in Python, with a connection.
local MOST_AT_ONCE = 256

---@class rille.PythonAgent: rille.PythonEpisodes
---@field package worker rille.PythonWorker
---@field package target rille.PythonTarget
---@field package places rille.Slots
---@field package alone rille.Slots for those that start over
local Agent = {}
Agent.__index = Agent

---@param worker rille.PythonWorker
---@param target rille.PythonTarget
---@return rille.PythonAgent
function Agent.new(worker, target)
  local self = { worker = worker, target = target, places = Slots.new(MOST_AT_ONCE), alone = Slots.new(1) }
  return setmetatable(self, Agent)
end

--- What is known of one episode through all its attempts.
---@alias rille.AgentAttempts { is_suspect: boolean?, failure: string? }

--- Python has died, or hung as a whole. Any agent in it may be the cause, so each starts over, one at a time. One
--- that then loses Python again is left unscored.
---@param attempts rille.AgentAttempts
---@param reply rille.PythonReply
local function start_over(attempts, reply)
  if attempts.is_suspect and reply.was_alone then
    attempts.failure = ("the episode did not finish, as %s"):format(reply.lost)
  end
  attempts.is_suspect = true
  error(Episode.AGAIN, 0)
end

--- Waits for a process in which no agent that has timed out is still running.
---@param self rille.PythonAgent
local function await_clean_process(self)
  local process = self.worker:process(self.target)
  if process.is_spoiled then
    Worker.off_the_clock(process.await_end, process)
    await_clean_process(self)
  end
end

---@param self rille.PythonAgent
---@param episode rille.Episode
---@param row table
---@param attempts rille.AgentAttempts
---@return any
local function attempt(self, episode, row, attempts)
  await_clean_process(self)
  local base_url, api_key = episode:endpoint()
  local sent
  episode:defer(function() -- an episode whose time ran out may only have been blocked by another
    if sent and sent.is_given_up and not async.is_cancelled() then
      while not (sent.reply or sent.is_alive) do
        async._wait_in(sent.waiters)
      end
      if not sent.is_alive and sent.reply.lost and not sent.reply.was_alone then
        start_over(attempts, sent.reply)
      end
    end
  end)
  local reply = self.worker:call({
    handler = "agents.play",
    arguments = { key = self.target.key, row = row, base_url = base_url, api_key = api_key },
    lane = self.target.is_async and "loop" or "thread",
    target = self.target,
    on_send = function(call)
      sent = call
    end,
  })
  if reply.lost then
    start_over(attempts, reply)
  elseif reply.error and not episode._has_run_out then
    errors.repeat_here(reply.error)
  end
  return reply.result ~= json.null and reply.result or nil
end

---@param engine rille.Engine
---@param prompts rille.Prompt[]
---@param settings rille.GenerateOptions
---@param run rille.EpisodeRunner
---@return rille.Sample[]
function Agent:sample(engine, prompts, settings, run)
  local count, all = settings.n or 1, {}
  local samples = run(engine, prompts, settings, function(episode, position)
    local number = (position - 1) * count + episode.member
    local attempts = all[number] or {}
    all[number] = attempts
    if attempts.failure then
      episode:generate({ max_new_tokens = 1 }) -- a sample is never empty
      return nil
    end
    local slots = attempts.is_suspect and self.alone or self.places
    Worker.off_the_clock(slots.acquire, slots)
    return errors.finally(function()
      slots:release()
    end, attempt, self, episode, prompts[position].row, attempts)
  end)
  for number, attempts in pairs(all) do
    if attempts.failure then
      samples[number].finish, samples[number].timed_out = "timeout", attempts.failure
    end
  end
  return samples
end

return Agent
