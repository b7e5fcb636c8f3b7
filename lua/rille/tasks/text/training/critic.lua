--- PPO's critic: a linear value head on the final hidden states of the policy, or of a model of its own.
local PROBE = require("rille.tasks.text.load.teacher").PROBE
local autograd = require("rille.tensor.autograd")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local nn = require("rille.nn")
local origin = require("rille.formats.hub.origin")
local safetensors = require("rille.formats.safetensors")
local tensors = require("rille.tensor")
local tokenizers = require("rille.formats.tokenizer")

--- Predicts the return from each state of a sample.
---@class rille.Critic
---@field head rille.Layer f32, whatever the model's dtype
---@field model? rille.Model nil where the head is on the policy
---@field package policy rille.Model
local Critic = { __name = "critic" }
Critic.__index = Critic

--- The ids that a model's tokenizer gives a plain text, since a base model and its chat model may name their special
--- tokens differently; nil if the model comes without one.
---@param name string
---@return string?
local function probe_ids(name)
  local has_tokenizer = fs.kind((origin.tokenizer(name, {})))
  return has_tokenizer and table.concat(tokenizers.load(name):encode(PROBE, { add_special_tokens = false }), " ") or nil
end

--- The critic reads the policy's token ids, so they must mean the same to it.
---@param model rille.Model
---@param policy rille.Model
local function check_same_ids(model, policy)
  local advice = "choose a critic with the policy's tokenizer"
  if model.vocab_size < policy.vocab_size then
    local text = "the critic %s has %d token ids and the policy %d; %s"
    errors.raise(text, model._name, model.vocab_size, policy.vocab_size, advice)
  end
  local ids = probe_ids(model._name)
  if ids and ids ~= (probe_ids(policy._name) or ids) then
    errors.raise("the critic %s gives text other token ids than %s does; %s", model._name, policy._name, advice)
  end
end

--- A critic for PPO: a value head on the policy, or on a model of its own. The head starts at 0, so that the first
--- advantages hold no noise from it.
---@param policy rille.Model
---@param name? string a hub name or a folder, for a critic that shares no weights with the policy
---@return rille.Critic
function Critic.new(policy, name)
  local model = name and policy._pass:load_alike(name)
  if model then
    check_same_ids(model, policy)
  end
  local width = (model or policy)._network.hidden_size
  local head = nn.wrap.Linear({
    weight = tensors.zeros({ 1, width }, { device = policy.device, requires_grad = true }):keep(),
    bias = tensors.zeros({ 1 }, { device = policy.device, requires_grad = true }):keep(),
  })
  return setmetatable({ head = head, model = model, policy = policy }, Critic)
end

--- Iterates over (name, tensor) for the weights that are not the policy's.
---@return fun(): string?, rille.Tensor?
function Critic:parameters()
  ---@type table<string, rille.Layer|rille.Tensor>
  local weights = { value_head = self.head }
  if self.model then
    for name, tensor in self.model:parameters() do
      weights[name] = tensor
    end
  end
  return nn.parameters(weights)
end

--- Among L + 1 states for each sample, the places of those from which a token was drawn.
---@param samples rille.ScoredSample[]
---@return integer[]
local function acting_states(samples)
  local places = {}
  for i, sample in ipairs(samples) do
    for _ = 1, #sample.tokens do
      places[#places + 1] = #places + i - 1
    end
  end
  return places
end

--- Runs the policy and the critic, in one pass where the head is on the policy. Differentiable.
---@param batch rille.MicroBatch
---@param scoring { temperature: number?, recompute: (boolean|number)? }
---@return rille.Tensor logprobs the policy's, one for each token
---@return rille.Tensor values of the state before each token
---@return rille.Tensor all_values with the state after each sample's last token too, as `ops.gae` takes them
function Critic:forward(batch, scoring)
  local options = { temperature = scoring.temperature, recompute = scoring.recompute, states = not self.model }
  local logprobs, _, states = self.policy:completion_logprobs(batch.groups, options)
  local model = self.model
  if model then
    -- Its context may be shorter than the policy's, which is all that the prompts were checked against.
    local place = "the critic " .. model._name
    states = errors.at(place, model.completion_states, model, batch.groups, { recompute = scoring.recompute })
  end
  ---@cast states -nil
  local values = self.head(states:to("f32")):reshape({ -1 })
  return logprobs, values:index_select(1, acting_states(batch.samples)), values
end

--- Writes value_head.safetensors, and the critic's own model if it has one.
---@param folder string
---@param moments rille.Moments what the values were normalised by; the saved head gives them in the reward's units
function Critic:save(folder, moments)
  fs.make_folder(folder)
  autograd.no_grad(function()
    local place = moments.mean:device()
    local weight, bias = self.head.weight:to(place), self.head.bias:to(place)
    local head = { weight = weight * moments.deviation, bias = moments:denormalize(bias) }
    safetensors.save(folder .. "/value_head.safetensors", head)
  end)
  if self.model then
    self.model:save(folder)
  end
end

return Critic
