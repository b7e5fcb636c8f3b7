--- The copies of a Gymnasium environment, which live in the user's Python. An episode's state is its seed and its
--- actions, which are taken again to bring it back. Pickling would not do: MuJoCo's and Box2D's leave their state out.
local Worker = require("rille.train.python.worker")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local time_limit = require("rille.base.async.time_limit")
local terminal = require("rille.base.terminal")

---@alias rille.GymEpisode { copy: integer, seed: integer, actions: any[] }

---@class rille.GymCopies: rille.EnvCopies
---@field package id string as `gymnasium.make` takes it
---@field package size integer of an observation
---@field package timeout number
---@field package randoms rille.EnvRandom[]
---@field package number integer by which Python knows them
---@field package worker rille.PythonWorker
---@field package let_go fun()
---@field package process? rille.PythonProcess that has them
---@field package episodes rille.GymEpisode[]
---@field package observations number[][] the latest of each
local GymCopies = {}
GymCopies.__index = GymCopies

--- For an environment that is registered without a limit. A greedy policy might never end its episode.
local DEFAULT_MAX_STEPS = 10000
local DEFAULT_TIMEOUT = 300

local count = 0

--- Calls a function of python/rille_worker/gym.py. Gives its result; or nil and why Python did not answer.
---@param self rille.GymCopies
---@param handler string
---@param arguments table
---@return any
---@return string?
local function call(self, handler, arguments)
  arguments.number = self.number
  local outcome = time_limit(self.timeout, function()
    return self.worker:call({ handler = "gym." .. handler, arguments = arguments, process = self.process })
  end)
  if not outcome then
    return nil, ("%s took over %g s (--env-timeout)"):format(handler, self.timeout)
  elseif not outcome[1] then
    error(outcome[2], 0)
  elseif outcome[2].error then
    errors.raise("%s: %s", handler, outcome[2].error)
  end
  return outcome[2].result, outcome[2].lost
end

--- Makes the copies in the running process, and brings back their episodes.
---@param self rille.GymCopies
---@return boolean is_exact
---@return string? cause why Python did not answer
local function rebuild(self)
  self.process = self.worker:process()
  local created, cause = call(self, "create", { name = self.id, count = #self.randoms })
  if not created then
    return false, cause
  end
  local observations, failure = call(self, "reset", { episodes = self.episodes })
  return observations ~= nil and json.encode(observations) == json.encode(self.observations), failure
end

--- As `call`. If Python hangs or dies, a new one gets one more try.
---@param self rille.GymCopies
---@param handler string
---@param arguments table
---@return any
local function exchange(self, handler, arguments)
  local result, cause = call(self, handler, arguments)
  if result then
    return result
  end
  assert(self.process):kill("was killed")
  if rebuild(self) then
    result, cause = call(self, handler, arguments)
  end
  return result or errors.raise("%s", cause)
end

---@param id string
---@param size integer
---@param randoms rille.EnvRandom[]
---@param timeout? number
---@return rille.GymCopies
local function new(id, size, randoms, timeout)
  count = count + 1
  local self = setmetatable({ id = id, size = size, randoms = randoms, number = count }, GymCopies)
  self.timeout = timeout or DEFAULT_TIMEOUT
  self.episodes, self.observations = json.array(), json.array()
  self.worker = Worker.get()
  local _, cause = rebuild(self)
  if cause then
    errors.raise("%s", cause)
  end
  self.let_go = self.worker:hold()
  return self
end

--- An environment's fields, and a way to make copies of it.
---@param id string
---@return table
---@return fun(randoms: rille.EnvRandom[], timeout: number?): rille.EnvCopies
function GymCopies.read(id)
  local reply = Worker.get():call({ handler = "gym.describe", arguments = { name = id } })
  local fields = reply.result or errors.raise("%s", reply.error or reply.lost)
  if not fields.max_steps then
    local text =
      "note: %s has no max_episode_steps, so episodes end after %d; --eval-episodes shortens a slow evaluation"
    terminal.say(text, id, DEFAULT_MAX_STEPS)
    fields.max_steps = DEFAULT_MAX_STEPS
  end
  return fields, function(randoms, timeout)
    return new(id, fields.observation_size, randoms, timeout)
  end
end

---@param self rille.GymCopies
---@param copy integer
---@param observation number[]
---@param to any the elements of all copies' observations
local function store(self, copy, observation, to)
  if #observation ~= self.size then
    errors.raise("copy %d: the observation has %d numbers, but its space has %d", copy, #observation, self.size)
  end
  self.observations[copy] = observation
  for i, number in ipairs(observation) do
    to[(copy - 1) * self.size + i - 1] = number
  end
end

---@param which integer[]
---@param observations rille.Tensor
function GymCopies:reset(which, observations)
  local episodes = {}
  for i, copy in ipairs(which) do
    episodes[i] = { copy = copy, seed = self.randoms[copy]:integer(0, 2 ^ 31 - 1), actions = json.array() }
  end
  for i, observation in ipairs(exchange(self, "reset", { episodes = episodes })) do
    self.episodes[which[i]] = episodes[i]
    store(self, which[i], observation, handle.pointer(observations))
  end
end

---@param actions rille.Tensor
---@param into rille.EnvStep
function GymCopies:step(actions, into)
  local list = actions:totable()
  local results = exchange(self, "step", { actions = list })
  local observations, rewards = handle.pointer(into.observations), handle.pointer(into.rewards)
  local terminated, truncated = handle.pointer(into.terminated), handle.pointer(into.truncated)
  for copy, result in ipairs(results) do
    table.insert(self.episodes[copy].actions, list[copy])
    store(self, copy, result[1], observations)
    rewards[copy - 1] = result[2]
    terminated[copy - 1], truncated[copy - 1] = result[3] and 1 or 0, result[4] and 1 or 0
  end
end

---@return string
function GymCopies:save()
  return json.encode({ episodes = self.episodes, observations = self.observations })
end

---@param bytes string
---@return boolean is_exact
function GymCopies:load(bytes)
  local saved = json.decode(bytes, "its saved state")
  local observations = exchange(self, "reset", { episodes = saved.episodes })
  local is_exact = json.encode(observations) == json.encode(saved.observations)
  self.episodes = is_exact and saved.episodes or json.array()
  self.observations = is_exact and observations or json.array()
  return is_exact
end

function GymCopies:close()
  errors.finally(self.let_go, function()
    if not assert(self.process).has_ended then
      call(self, "close", {})
    end
  end)
end

return GymCopies
