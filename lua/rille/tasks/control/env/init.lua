--- `rille.env`: batches of environments. Whatever language the copies are written in, Rille keeps their time
--- limits, resets them, and checks what goes in and comes out.
local Random = require("rille.tasks.control.env.random")
local async = require("rille.base.async")
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local definitions = require("rille.tasks.control.env.definition")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local raw = require("rille.tensor.raw")
local saved = require("rille.tensor.saved")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local spaces = require("rille.tasks.control.env.spaces")
local terminal = require("rille.base.terminal")
local transfer = require("rille.tensor.transfer")

local env = { NAMES = definitions.NAMES, load = definitions.load }

--- What one step of all copies gives. Each tensor has a row for each copy.
---@class rille.EnvStep
---@field observations rille.Tensor f32; where an episode is over, the first of the next
---@field last_observations rille.Tensor f32; where an episode is over, its last. Other rows are not written
---@field rewards rille.Tensor f32
---@field terminated rille.Tensor bool
---@field truncated rille.Tensor bool; may be set together with `terminated`

---@alias rille.EnvEpisode { copy: integer, reward: number, length: integer }

--- Copies of an environment that step together.
---@class rille.Env
---@field definition rille.EnvDefinition
---@field count integer
---@field package copies? rille.EnvCopies nil once closed
---@field package randoms rille.EnvRandom[]
---@field package rewards number[] of each copy's episode so far
---@field package lengths integer[] the same; empty before the first reset
---@field package specs table<string, { shape: integer[], dtype: rille.Dtype }> of a step's tensors
---@field package has_warned? boolean
local Env = { __name = "env" }
Env.__index = Env

--- Makes `count` copies of an environment. Their random numbers follow from `seed` and `stream`. Gymnasium's may take
--- `timeout` seconds for a step of all copies: 300 by default, and 0 for no limit.
---@param source string|table a name, `gym:ID`, the path of a Lua file or a library, or a table as a file returns
---@param options? { count: integer?, seed: integer?, stream: integer?, timeout: number? }
---@return rille.Env
function env.open(source, options)
  options = check.options(options, { "count", "seed", "stream", "timeout" }, "env.open")
  local count = check.integer(options.count or 1, "env.open: count", 1, 2 ^ 20)
  local seed = check.integer(options.seed or 0, "env.open: seed")
  local stream = check.integer(options.stream or 0, "env.open: stream", 0, 2 ^ 31 - 1)
  local timeout = options.timeout and check.number(options.timeout, "env.open: timeout", 0)
  local definition = env.load(source)
  local self = { definition = definition, count = count, randoms = {}, rewards = {}, lengths = {} }
  for copy = 1, count do
    self.randoms[copy] = Random.new(seed, stream, copy)
  end
  local rows = { shape = { count, definition.observation_size }, dtype = "f32" }
  local flags = { shape = { count }, dtype = "bool" }
  self.specs = { observations = rows, last_observations = rows, terminated = flags, truncated = flags }
  self.specs.rewards = { shape = { count }, dtype = "f32" }
  self.copies = errors.at(definition.name, definition.new_copies, self.randoms, timeout)
  return setmetatable(self, Env)
end

---@param self rille.Env
---@param method string
local function check_open(self, method)
  check.self(self, Env, method)
  if not self.copies then
    errors.raise("%s: %s was closed", method, self.definition.name)
  end
end

---@param tensor any
---@param shape integer[]
---@param dtype rille.Dtype
---@param what string
---@return any elements
local function elements_of(tensor, shape, dtype, what)
  handle.checked(tensor, what)
  if tensor._dtype ~= dtype or not shapes.equal(tensor._shape, shape) or not tensor:is_contiguous() then
    errors.raise("%s must be a contiguous %s%s, got %s", what, dtype, shapes.text(shape), handle.describe(tensor))
  end
  return handle.pointer(tensor)
end

--- The elements of one of a step's tensors, which is about to be written to.
---@param self rille.Env
---@param name string
---@param tensor any
---@return any
local function written(self, name, tensor)
  local elements = elements_of(tensor, self.specs[name].shape, self.specs[name].dtype, name)
  tensor._storage.version = tensor._storage.version + 1
  return elements
end

-- As a float these bytes are NaN, so an observation that is left unwritten is noticed.
local UNWRITTEN = 0xff

---@param elements any
---@param size integer of a row
---@param first integer copy
---@param last integer copy
---@param what string
local function check_observations(elements, size, first, last, what)
  for i = (first - 1) * size, last * size - 1 do
    local number = dtypes.read_f32(elements, i)
    if not check.is_finite(number) then
      local value = ffi.cast("int32_t *", elements)[i] == -1 and "not written" or number
      errors.raise("%s of copy %d: entry %d of the observation is %s", what, i / size + 1, i % size + 1, value)
    end
  end
end

---@param self rille.Env
---@param which integer[]
---@param observations rille.Tensor
local function start_episodes(self, which, observations)
  local size, elements = self.definition.observation_size, handle.pointer(observations)
  for _, copy in ipairs(which) do
    local random = self.randoms[copy]
    random.episode, random.draws = random.episode + 1, 0
    self.rewards[copy], self.lengths[copy] = 0, 0
    ffi.fill(elements + (copy - 1) * size, size * 4, UNWRITTEN)
  end
  self.copies:reset(which, observations)
  for _, copy in ipairs(which) do
    check_observations(elements, size, copy, copy, "reset")
  end
end

--- Starts a new episode in every copy, and gives the observations, in `into` if that is given.
---@param into? rille.Tensor
---@return rille.Tensor
function Env:reset(into)
  check_open(self, "reset")
  into = into or create.zeros(self.specs.observations.shape, { device = "cpu" })
  written(self, "observations", into)
  local all = {}
  for copy = 1, self.count do
    all[copy] = copy
  end
  errors.at(self.definition.name, start_episodes, self, all, into)
  return into
end

--- The actions as the copies get them: discrete ones in range, and continuous ones clipped to their bounds.
---@param self rille.Env
---@param actions any
---@return rille.Tensor
local function checked_actions(self, actions)
  local definition = self.definition
  local shape, dtype = spaces.actions(definition, self.count)
  if not handle.is_tensor(actions) then
    actions = errors.at("step: actions", create.tensor, actions, { dtype = dtype, device = "cpu" })
  elseif actions._device ~= "cpu" then
    actions = transfer.to(handle.checked(actions, "step: actions"), "cpu")
  end
  local elements = elements_of(actions, shape, dtype, "step: actions")
  local width, low, high = shape[2], definition.action_low or {}, definition.action_high or {}
  local clipped = nil
  for i = 0, actions._count - 1 do
    local action = dtypes.read(dtype, elements, i)
    if not width and (action < 0 or action >= definition.action_count) then
      errors.raise("step: action %d is not from 0 to %d", action, definition.action_count - 1)
    elseif action ~= action then
      errors.raise("step: an action is NaN")
    elseif width and (action < low[i % width + 1] or action > high[i % width + 1]) then
      clipped = clipped or actions:detach():clone()
      handle.pointer(clipped)[i] = math.max(low[i % width + 1], math.min(high[i % width + 1], action))
    end
  end
  return clipped or actions
end

---@param self rille.Env
---@param actions rille.Tensor
---@param into rille.EnvStep
---@param elements table<string, any> of those tensors
---@return rille.EnvEpisode[]
local function advance(self, actions, into, elements)
  local count, size, max_steps = self.count, self.definition.observation_size, self.definition.max_steps
  local rewards, terminated, truncated = elements.rewards, elements.terminated, elements.truncated
  ffi.fill(elements.observations, count * size * 4, UNWRITTEN)
  ffi.fill(rewards, count * 4)
  ffi.fill(terminated, count)
  ffi.fill(truncated, count)
  self.copies:step(actions, into)
  check_observations(elements.observations, size, 1, count, "step")
  local episodes, finished = {}, {}
  for copy = 1, count do
    local row = copy - 1
    local earned = dtypes.read_f32(rewards, row)
    if not check.is_finite(earned) then
      errors.raise("step of copy %d: the reward is %s", copy, earned)
    end
    local reward, length = self.rewards[copy] + earned, self.lengths[copy] + 1
    self.rewards[copy], self.lengths[copy] = reward, length
    if terminated[row] ~= 0 or truncated[row] ~= 0 or length >= max_steps then
      terminated[row] = terminated[row] ~= 0 and 1 or 0
      truncated[row] = (truncated[row] ~= 0 or length >= max_steps) and 1 or 0
      ffi.copy(elements.last_observations + row * size, elements.observations + row * size, size * 4)
      episodes[#episodes + 1] = { copy = copy, reward = reward, length = length }
      finished[#finished + 1] = copy
    end
  end
  if finished[1] then
    start_episodes(self, finished, into.observations)
  end
  return episodes
end

--- Steps every copy, and resets those whose episodes are over. The copies write straight into the tensors of `into`,
--- if that is given.
---@param actions rille.Tensor|table i32 [count], f32 [count, size], or such a list
---@param into? rille.EnvStep
---@return rille.EnvStep
---@return rille.EnvEpisode[] finished in the order of their copies
function Env:step(actions, into)
  async.breathe()
  check_open(self, "step")
  if not self.lengths[1] then
    errors.raise("step: call reset first")
  end
  local result = check.type(into or {}, "table", "step: into")
  local elements = {}
  for name, spec in pairs(self.specs) do
    result[name] = result[name] or create.zeros(spec.shape, { dtype = spec.dtype, device = "cpu" })
    elements[name] = written(self, name, result[name])
  end
  return result, errors.at(self.definition.name, advance, self, checked_actions(self, actions), result, elements)
end

---@param tensor rille.Tensor
---@return string
local function as_text(tensor)
  if tensor._dtype ~= "u8" then
    errors.raise("the saved state must be u8, got %s", handle.describe(tensor))
  end
  return scope(raw.bytes_of, tensor)
end

--- For a checkpoint, as an optimizer's `state`. Warns once if the copies' own state cannot be part of it.
---@param options? { progress_only: boolean? } that leaves out the copies' own state, as after they have failed
---@return table<string, rille.Tensor>
function Env:state(options)
  check_open(self, "state")
  local progress = {}
  for copy, random in ipairs(self.randoms) do
    progress[copy] = { random.episode, random.draws, self.rewards[copy], self.lengths[copy] }
  end
  local bytes, obstacle
  if not check.options(options, { "progress_only" }, "state").progress_only then
    errors.at(self.definition.name, function()
      bytes, obstacle = self.copies:save()
    end)
  end
  if obstacle and not self.has_warned then
    self.has_warned = true
    local text = "warning: a resumed run will start new episodes, as %s cannot be saved: %s"
    terminal.say(text, self.definition.name, obstacle)
  end
  return { progress = raw.from_bytes(json.encode(progress)), copies = bytes and raw.from_bytes(bytes) }
end

--- Restores what `state` gave.
---@param source rille.Saved
---@return boolean is_exact false if the copies' own state was not saved or does not repeat; then call `reset`
function Env:load_state(source)
  check_open(self, "load_state")
  local progress = json.decode(as_text(handle.checked(saved.find(source, "progress"), "the saved progress")))
  local copies = saved.find(source, "copies")
  if #progress ~= self.count then
    errors.raise("the saved state is of %d copies, not %d", #progress, self.count)
  end
  for copy, random in ipairs(self.randoms) do
    random.episode, random.draws, self.rewards[copy], self.lengths[copy] = unpack(progress[copy], 1, 4)
  end
  local is_exact = copies ~= nil
    and errors.at(self.definition.name, self.copies.load, self.copies, as_text(copies)) ~= false
  if not is_exact then
    self.lengths = {}
  end
  return is_exact
end

--- Lets the copies release what they hold. A second call is harmless.
function Env:close()
  check.self(self, Env, "close")
  local copies = self.copies
  self.copies = nil
  if copies then
    errors.at(self.definition.name, copies.close, copies)
  end
end

return env
