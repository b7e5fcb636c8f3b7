--- An actor and a critic, each a small tanh network, behind one normaliser of observations.
local Moments = require("rille.train.moments")
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local device = require("rille.tensor.device")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local nn = require("rille.nn")
local optim = require("rille.nn.optim")
local origin = require("rille.formats.hub.origin")
local safetensors = require("rille.formats.safetensors")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local spaces = require("rille.tasks.control.env.spaces")
local tensors = require("rille.tensor")

---@class rille.PolicyOptions
---@field width? integer of each hidden layer; 32 by default
---@field layers? integer hidden ones; 2 by default
---@field normalize? boolean whether observations are normalised; true by default
---@field dtype? rille.Dtype
---@field seed? integer

--- An actor and a critic, behind one normaliser of observations.
---@class rille.Policy
---@field spaces rille.Spaces
---@field device rille.Device the default one when it was made
---@field actor rille.Layer gives logits, or the means of continuous actions
---@field critic rille.Layer
---@field log_std? rille.Tensor of continuous actions, the same in every state
---@field moments rille.Moments of the observations
---@field package settings rille.PolicyOptions
---@field package bounds? { low: rille.Tensor, high: rille.Tensor }
local Policy = { __name = "policy" }
Policy.__index = Policy

local FORMAT_VERSION = 1
local MAX_DEVIATIONS = 10
local LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2

--- A random matrix whose rows or columns, whichever are fewer, are orthonormal: Gram-Schmidt on normal draws.
---@param rows integer
---@param columns integer
---@param key { seed: integer, stream: integer }
---@return rille.Tensor
local function orthogonal(rows, columns, key)
  local length = math.max(rows, columns)
  local vectors = tensors.randn({ math.min(rows, columns), length }, key):totable()
  for i, vector in ipairs(vectors) do
    for j = 1, i do
      local other, dot = vectors[j], 0
      for k = 1, length do
        dot = dot + vector[k] * other[k]
      end
      -- The last round is the vector with itself, which scales it to length 1.
      local share = j < i and dot or 1 - 1 / math.sqrt(dot)
      for k = 1, length do
        vector[k] = vector[k] - share * other[k]
      end
    end
  end
  local matrix = tensors.tensor(vectors)
  return rows > columns and matrix:transpose(1, 2):contiguous() or matrix
end

---@param settings rille.PolicyOptions
---@param inputs integer
---@param outputs integer
---@param last_gain number
---@param key { seed: integer, stream: integer } moves on with each layer
---@return rille.Layer
local function network(settings, inputs, outputs, last_gain, key)
  local layers = {}
  for layer = 1, settings.layers + 1 do
    local is_last = layer > settings.layers
    local width = is_last and outputs or settings.width --[[@as integer]]
    key.stream = key.stream + 1
    local weight = orthogonal(width, inputs, key) * (is_last and last_gain or math.sqrt(2))
    layers[#layers + 1] = nn.wrap.Linear({
      weight = weight:to(settings.dtype):requires_grad(true):keep(),
      bias = tensors.zeros({ width }, { dtype = settings.dtype, requires_grad = true }):keep(),
    })
    if not is_last then
      layers[#layers + 1] = "tanh"
    end
    inputs = width
  end
  return nn.Sequential(layers)
end

---@param from rille.Spaces such as an environment's definition
---@param options? rille.PolicyOptions
---@return rille.Policy
function Policy.new(from, options)
  options = check.options(options, { "width", "layers", "normalize", "dtype", "seed" }, "policy")
  local settings = {
    width = check.integer(options.width or 32, "policy: width", 1, 4096),
    layers = check.integer(options.layers or 2, "policy: layers", 0, 64),
    normalize = check.type(options.normalize == nil or options.normalize, "boolean", "policy: normalize"),
    dtype = check.one_of(options.dtype or "f32", { "f32", "bf16" }, "policy: dtype"),
  }
  local own = errors.at("policy", spaces.of, check.type(from, "table", "policy: the spaces"))
  local self = { spaces = own, settings = settings, moments = Moments.new({ own.observation_size }) }
  self.device = device.default()
  local key = { seed = options.seed or 0, stream = 0 }
  -- A last layer near 0 makes the first policy the same in every state.
  self.actor = scope(network, settings, own.observation_size, own.action_count or #own.action_low, 0.01, key)
  self.critic = scope(network, settings, own.observation_size, 1, 1, key)
  if not own.action_count then
    self.log_std = tensors.zeros({ #own.action_low }, { requires_grad = true }):keep()
    self.bounds = { low = tensors.tensor(own.action_low):keep(), high = tensors.tensor(own.action_high):keep() }
  end
  return setmetatable(self, Policy)
end

---@param self rille.Policy
---@param layers rille.Layer
---@param observations rille.Tensor
---@return rille.Tensor f32
local function apply(self, layers, observations)
  local shape = handle.checked(observations, "the observations")._shape
  local size = self.spaces.observation_size
  if #shape ~= 2 or shape[2] ~= size then
    errors.raise("the policy takes observations of shape [N, %d], got %s", size, handle.describe(observations))
  elseif self.settings.normalize then
    observations = self.moments:normalize(observations):minimum(MAX_DEVIATIONS):maximum(-MAX_DEVIATIONS)
  end
  return layers(observations:to(self.settings.dtype)):to("f32")
end

--- Sampling and scoring share this, so that they agree to the bit.
---@param self rille.Policy
---@param outputs rille.Tensor the actor's
---@param actions rille.Tensor
---@return rille.Tensor logprobs
---@return rille.Tensor? table of every discrete action's log-prob
local function logprobs_of(self, outputs, actions)
  if self.log_std then
    local deviations = (actions - outputs) / self.log_std:exp()
    return (deviations:square() * -0.5 - (self.log_std + LOG_ROOT_TWO_PI)):sum(2)
  end
  local all = outputs:log_softmax()
  return all:gather(2, actions:unsqueeze(2)):squeeze(2), all
end

--- The log-probs of a rollout's actions, and the entropy in each state. Differentiable.
---@param observations rille.Tensor
---@param actions rille.Tensor
---@return rille.Tensor logprobs
---@return rille.Tensor entropy
function Policy:logprobs(observations, actions)
  local logprobs, all = logprobs_of(self, apply(self, self.actor, observations), actions)
  if all then
    return logprobs, -(all:exp() * all):sum(2)
  end
  return logprobs, (self.log_std + (LOG_ROOT_TWO_PI + 0.5)):sum():expand(logprobs:shape())
end

--- The critic's output, [N]. Differentiable.
---@param observations rille.Tensor
---@return rille.Tensor
function Policy:values(observations)
  return apply(self, self.critic, observations):squeeze(2)
end

--- The random numbers for so many actions: normal ones, or Gumbel's, whose sum with the logits is largest at each
--- action with that action's probability.
---@param count integer
---@param key { seed: integer?, stream: integer? }
---@return rille.Tensor
function Policy:noise(count, key)
  local options = { seed = key.seed, stream = key.stream, device = self.device }
  if self.log_std then
    return tensors.randn({ count, self.log_std:numel() }, options)
  end
  return -(-tensors.rand({ count, self.spaces.action_count }, options):log()):log()
end

--- Actions and their log-probs; with no noise, the likeliest. Continuous ones are unbounded until `for_environment`.
---@param observations rille.Tensor
---@param noise? rille.Tensor
---@return rille.Tensor actions
---@return rille.Tensor logprobs
function Policy:sample(observations, noise)
  local outputs = apply(self, self.actor, observations):detach()
  local noisy = noise and outputs + (self.log_std and noise * self.log_std:exp() or noise) or outputs
  local actions = self.log_std and noisy or noisy:argmax(2):to("i32")
  return actions, (logprobs_of(self, outputs, actions))
end

--- Continuous actions are sampled on a scale where the bounds are -1 and 1, so that one initial deviation suits all.
---@param actions rille.Tensor
---@return rille.Tensor
function Policy:for_environment(actions)
  if not self.bounds then
    return actions
  end
  local low, high = self.bounds.low, self.bounds.high
  return (actions * ((high - low) / 2) + (high + low) / 2):minimum(high):maximum(low)
end

--- What to do: a tensor of actions for a tensor of observations, or one action in plain Lua for one list of numbers.
---@param observations rille.Tensor|number[]
---@param options? { sample: boolean?, seed: integer?, stream: integer? } greedy unless `sample` is set
---@return any
function Policy:act(observations, options)
  check.self(self, Policy, "act")
  options = check.options(options, { "sample", "seed", "stream" }, "act")
  return autograd.no_grad(scope, function()
    local is_batch = handle.is_tensor(observations)
    local batch = is_batch and observations or tensors.tensor({ check.list(observations, "act: the observation") })
    local noise = options.sample and self:noise(batch:size(1), { seed = options.seed, stream = options.stream })
    local actions = self:for_environment((self:sample(batch:to(self.device), noise)))
    return is_batch and actions:to(batch:device()) or actions:totable()[1]
  end)
end

--- Writes policy.json, which also makes a policy of a checkpoint's weights.
---@param folder string
function Policy:_describe(folder)
  local record = { format_version = FORMAT_VERSION, spaces = self.spaces, network = self.settings }
  json._write(folder .. "/policy.json", record)
end

--- Writes policy.json and policy.safetensors into a folder.
---@param folder string
function Policy:save(folder)
  check.self(self, Policy, "save")
  fs.make_folder(check.type(folder, "string", "save: the folder"))
  scope(function()
    local saved = {}
    for name, tensor in pairs(self.moments:state()) do
      saved["moments." .. name] = tensor
    end
    for name, weight in nn.parameters(self) do
      saved[name] = weight
    end
    safetensors.save(folder .. "/policy.safetensors", saved)
  end)
  self:_describe(folder)
end

---@param self rille.Policy
---@param folder string
local function load_tensors(self, folder)
  local path = folder .. "/policy.safetensors"
  local saved = safetensors.load(path)
  for name, weight in nn.parameters(self) do
    if not (saved[name] and shapes.equal(saved[name]._shape, weight._shape)) then
      errors.raise("%s has no %s%s, which policy.json calls for", path, name, shapes.text(weight._shape))
    end
    weight:copy_(saved[name])
  end
  errors.at(path, self.moments.load_state, self.moments, function(name)
    return saved["moments." .. name]
  end)
end

--- The weights go through an optimizer, as in resuming, so that they are rounded as the run rounded them.
---@param self rille.Policy
---@param folder string
local function load_checkpoint(self, folder)
  for name, part in pairs({ optimizer = optim.adamw(self), observation_moments = self.moments }) do
    local file = safetensors.open(("%s/%s.safetensors"):format(folder, name))
    errors.at(file.path, part.load_state, part, function(key)
      return file:read(key)
    end)
  end
end

--- Reads the policy that `policy:save` wrote, such as a run's final/, or that of a run's checkpoint.
---@param folder string
---@return rille.Policy
function Policy.load(folder)
  local path = check.type(folder, "string", "control.load: the folder") .. "/policy.json"
  local is_checkpoint = origin.checkpoint(folder) ~= nil
  if is_checkpoint and not fs.kind(path) then
    path = folder .. "/../../final/policy.json"
  end
  if is_checkpoint and not fs.kind(path) then
    errors.raise("%s holds no policy.json, and its run has no final/ with one; finish the run with --resume", folder)
  elseif not fs.kind(path) then
    errors.raise("%s holds no policy.json; a run's policy is in its final/ folder and in its checkpoints", folder)
  end
  local record = json.read(path)
  local version = type(record) == "table" and record.format_version or nil
  if version ~= FORMAT_VERSION then
    errors.raise("%s has format %s, but this Rille reads format %d", path, check.describe(version), FORMAT_VERSION)
  end
  local self = errors.at(path, Policy.new, record.spaces, record.network)
  autograd.no_grad(scope, is_checkpoint and load_checkpoint or load_tensors, self, folder)
  return self
end

return Policy
