--- Plays a policy in a batch of environments for a fixed number of steps, and cuts what happened into traces.
--- T is that horizon, and N the number of copies.
local async = require("rille.base.async")
local capture = require("rille.tasks.control.capture")
local ffi = require("ffi")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local saved = require("rille.tensor.saved")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local spaces = require("rille.tasks.control.env.spaces")
local streams = require("rille.tasks.control.streams")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")
local terminal = require("rille.base.terminal")
local transfer = require("rille.tensor.transfer")
local user_code = require("rille.train.user_code")

--- Views of the buffers for one step.
---@alias rille.Move { time: rille.NamedTensors, into: rille.EnvStep, observations: rille.Tensor, seen: rille.Tensor }

--- What `rille.ops.gae` needs. A trace is one copy's steps within one episode and one rollout.
---@class rille.Traces
---@field rewards rille.Tensor
---@field observations rille.Tensor one more than rewards in each trace: the last is what its last action led to
---@field cu_seqlens integer[]
---@field bootstrap boolean[] false where the episode terminated

--- Plays a policy in the copies of an environment.
---@class rille.ControlRollouts
---@field package env rille.Env
---@field package policy rille.Policy
---@field package horizon integer
---@field package seed integer
---@field package buffers table<string, rille.Tensor> [T, N, ...], but observations are [2 T + 1, N, size]: the T that
---  were acted on, the one that follows, and then T for episodes' last. The environments' are on the CPU; `seen` is the
---  observations on the policy's device, which may be the same memory
---@field package moves rille.Move[]
---@field package act fun(time: rille.NamedTensors): rille.Tensor
---@field package recent number[][] the reward and length of the latest episodes
---@field package episodes integer
---@field package has_started? boolean
---@field package is_playing? boolean it stays set if an environment fails
local Rollouts = { __name = "rollouts" }
Rollouts.__index = Rollouts

local RECENT_EPISODES = 100

local scatter = kernels.get("scatter")

--- `buffer[time] = rows`, where the time is in a tensor, so that one recording serves every step.
---@param buffer rille.Tensor
---@param time rille.Tensor
---@param rows rille.Tensor
local function put(buffer, time, rows)
  local width = rows._count
  local index = handle.view(time, { 1, 1, width }, { 0, 0, 0 })
  scatter(handle.view(buffer, { 1, buffer._shape[1], width }), index, raw.reshaped(rows, { 1, 1, width }), "set")
end

--- `buffer[t]`, which no scope frees.
---@param buffer rille.Tensor
---@param t integer
---@return rille.Tensor
local function row(buffer, t)
  return handle.view(buffer, shapes.without(buffer._shape, 1), nil, (t - 1) * buffer._strides[1]):keep()
end

---@param env rille.Env
---@param policy rille.Policy
---@param options { horizon: integer, seed: integer, use_graph_capture: boolean }
---@return rille.ControlRollouts
function Rollouts.new(env, policy, options)
  local horizon, count, definition = options.horizon, env.count, env.definition
  local action_shape, action_dtype = spaces.actions(definition, count)
  local function buffer(device, dtype, ...)
    return tensors.zeros({ ... }, { dtype = dtype, device = device }):keep()
  end
  local buffers = {
    observations = buffer("cpu", "f32", 2 * horizon + 1, count, definition.observation_size),
    noise = buffer(policy.device, "f32", horizon, count, definition.action_count or #definition.action_low),
    actions = buffer(policy.device, action_dtype, horizon, unpack(action_shape)),
    logprobs = buffer(policy.device, "f32", horizon, count),
    rewards = buffer("cpu", "f32", horizon, count),
    terminated = buffer("cpu", "bool", horizon, count),
    truncated = buffer("cpu", "bool", horizon, count),
  }
  buffers.seen = transfer.to(buffers.observations, policy.device):keep()
  local moves, times = {}, tensors.arange(horizon, { dtype = "i32", device = policy.device })
  for t = 1, horizon do
    local into = {
      observations = row(buffers.observations, t + 1),
      last_observations = row(buffers.observations, horizon + 1 + t),
      rewards = row(buffers.rewards, t),
      terminated = row(buffers.terminated, t),
      truncated = row(buffers.truncated, t),
    }
    local observations, seen = row(buffers.observations, t), row(buffers.seen, t)
    moves[t] = { time = { time = row(times, t) }, into = into, observations = observations, seen = seen }
  end
  local act = capture.forward(function(inputs)
    local time = inputs.time
    local actions, logprobs = policy:sample(buffers.seen:index_select(1, time), buffers.noise:index_select(1, time))
    put(buffers.actions, time, actions)
    put(buffers.logprobs, time, logprobs)
    return policy:for_environment(actions)
  end, options.use_graph_capture)
  local self = { env = env, policy = policy, horizon = horizon, seed = options.seed, buffers = buffers, moves = moves }
  self.act = act
  self.recent, self.episodes = {}, 0
  return setmetatable(self, Rollouts)
end

--- The observations that the next rollout starts from.
---@param self rille.ControlRollouts
---@return rille.Tensor
local function latest(self)
  return self.moves[self.horizon].into.observations
end

---@param self rille.ControlRollouts
local function start(self)
  if not self.has_started then
    self.env:reset(latest(self))
    self.has_started = true
  end
end

---@param self rille.ControlRollouts
---@param step integer
local function play(self, step)
  start(self)
  local noise = self.buffers.noise
  local key = { seed = self.seed, stream = streams.of_actions(step) }
  noise:copy_(self.policy:noise(self.horizon * self.env.count, key):reshape(noise:shape()))
  self.buffers.observations[1]:copy_(latest(self))
  for _, move in ipairs(self.moves) do
    if move.seen._storage ~= move.observations._storage then
      transfer.copy(move.seen, move.observations)
    end
    local _, episodes = self.env:step(self.act(move.time), move.into)
    async.state().progress = move -- a rollout that is dropped at Ctrl-C takes its episodes with it
    for _, episode in ipairs(episodes) do
      -- In f32, as a checkpoint holds it.
      local reward = tonumber(ffi.new("float", episode.reward))
      self.recent[self.episodes % RECENT_EPISODES + 1] = { reward, episode.length }
      self.episodes = self.episodes + 1
    end
  end
end

---@param self rille.ControlRollouts
---@return rille.NamedTensors
---@return rille.Traces
local function cut(self)
  local buffers, horizon, count = self.buffers, self.horizon, self.env.count
  local terminated, truncated = handle.pointer(buffers.terminated), handle.pointer(buffers.truncated)
  -- Rows of the buffers, with their first two dimensions as one, in the order of the traces.
  local steps, step_rows = handle.to_fill({ horizon * count }, "i32")
  local states, state_rows = handle.to_fill({ 2 * horizon * count }, "i32")
  local offsets, bootstrap, taken = { 0 }, {}, 0
  for copy = 0, count - 1 do
    for t = 0, horizon - 1 do
      local at = t * count + copy
      step_rows[taken] = at
      state_rows[taken + #bootstrap] = at
      taken = taken + 1
      local is_over = terminated[at] ~= 0 or truncated[at] ~= 0
      if is_over or t == horizon - 1 then
        state_rows[taken + #bootstrap] = at + (is_over and horizon + 1 or 1) * count
        offsets[#offsets + 1] = taken
        bootstrap[#bootstrap + 1] = terminated[at] == 0
      end
    end
  end
  local device = self.policy.device
  steps, states = transfer.placed(steps, device), transfer.placed(states, device)
  local function picked(name, rows)
    local buffer = transfer.to(buffers[name], device)
    return buffer:reshape({ -1, unpack(buffer._shape, 3) }):index_select(1, rows)
  end
  local batch = {}
  for _, name in ipairs({ "observations", "actions", "logprobs" }) do
    batch[name] = picked(name, steps)
  end
  local observations = picked("observations", states:narrow(1, 1, taken + #bootstrap))
  return batch,
    { rewards = picked("rewards", steps), observations = observations, cu_seqlens = offsets, bootstrap = bootstrap }
end

--- Plays --horizon steps in each copy, going on from the last rollout. `step` picks the random numbers.
---@param step integer
---@return rille.NamedTensors batch `observations`, `actions` and `logprobs`, with their rows in the order of the traces
---@return rille.Traces
function Rollouts:collect(step)
  self.is_playing = true
  user_code.call(scope, play, self, step)
  self.is_playing = false
  return scope(cut, self)
end

--- The count of episodes, and the means of the last 100, which are NaN before the first.
---@return table<string, number>
function Rollouts:summary()
  local reward = tables.sum(tables.pluck(self.recent, 1))
  local length = tables.sum(tables.pluck(self.recent, 2))
  return { episodes = self.episodes, episode_return = reward / #self.recent, episode_length = length / #self.recent }
end

--- What a checkpoint holds of the copies and their episodes. After a failure, their state is of no use.
---@return table<string, rille.Tensor>
function Rollouts:state()
  if not self.is_playing then
    start(self)
  end
  local state = self.env:state({ progress_only = self.is_playing })
  state.observations = latest(self):clone()
  state.episodes = tensors.tensor(self.episodes, { dtype = "i64" })
  state.recent = tensors.tensor(self.recent)
  return state
end

--- Restores what `state` gave.
---@param source rille.Saved
function Rollouts:load_state(source)
  local function fetch(name)
    return handle.checked(saved.find(source, name), "the saved rollouts' " .. name)
  end
  self.episodes, self.recent = fetch("episodes"):item(), fetch("recent"):totable()
  self.has_started = self.env:load_state(source)
  if self.has_started then
    latest(self):copy_(fetch("observations"))
  else
    terminal.say("note: the checkpoint lacks the state of %s; new episodes start", self.env.definition.name)
  end
end

--- Closes the environment's copies.
function Rollouts:close()
  self.env:close()
end

return Rollouts
