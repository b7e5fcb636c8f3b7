--- `--episode FILE.py` with a function: an agent, which calls the policy at its episode's endpoint.
local Attempt = require("rille.tasks.text.rollout.python_attempt")
local Worker = require("rille.train.python.worker")
local errors = require("rille.base.errors")
local json = require("rille.base.json")

---@class rille.PythonAgent: rille.PythonEpisodes
---@field package worker rille.PythonWorker
---@field package target rille.PythonTarget
---@field package run function
local Agent = {}
Agent.__index = Agent

---@param worker rille.PythonWorker
---@param target rille.PythonTarget
---@param run rille.EpisodeRunner
---@return rille.PythonAgent
function Agent.new(worker, target, run)
  return setmetatable({ worker = worker, target = target, run = Attempt.runner(worker, run), is_agent = true }, Agent)
end

--- Waits for a process in which no agent that has timed out is still running.
---@param self rille.PythonAgent
local function await_clean_process(self)
  local process = self.worker:process(self.target)
  while process.is_spoiled do
    Worker.off_the_clock(process.await_end, process)
    process = self.worker:process(self.target)
  end
end

---@param sample rille.Sample
---@return string
local function first_question(sample)
  for _, turn in ipairs(sample.turns) do
    if turn.role == "user" then
      return turn.text
    end
  end
  return ""
end

---@param engine rille.Engine
---@param prompts rille.Prompt[]
---@param settings rille.GenerateOptions
---@return rille.Sample[]
---@return integer[][] starts
function Agent:sample(engine, prompts, settings)
  local samples, starts = self.run(engine, prompts, settings, function(episode, attempt, number)
    local row, reply = prompts[math.ceil(number / settings.n)].row, nil
    local base_url, api_key = episode:endpoint()
    while not reply do
      await_clean_process(self)
      reply = attempt:call({
        handler = "agents.play",
        arguments = { key = self.target.key, row = row, base_url = base_url, api_key = api_key },
        lane = self.target.is_async and "loop" or "thread",
        target = self.target,
      })
    end
    if reply.error then
      errors.repeat_here(reply.error)
    end
    return reply.result ~= json.null and reply.result or nil
  end)
  for i, prompt in ipairs(prompts) do
    if prompt.text == "" then -- the row has none, so logs show what the agent first asked
      prompt.text = first_question(samples[(i - 1) * settings.n + 1])
    end
  end
  return samples, starts
end

return Agent
