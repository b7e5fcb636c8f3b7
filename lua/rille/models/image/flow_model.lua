--- A flow-matching transformer: from noisy latents and a prompt to their velocity.
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local blocks = require("rille.models.blocks")
local check = require("rille.base.check")
local diffusers = require("rille.models.image.diffusers")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local lora = require("rille.models.lora")
local new_class = require("rille.models.base")
local peft = require("rille.models.peft")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local task_local = require("rille.base.task_local")
local tensors = require("rille.tensor")

--- A flow-matching transformer, such as FLUX.
---@class rille.FlowModel: rille.BaseModel
---@field _network rille.FluxNetwork
local FlowModel = new_class("flow")

---@class rille.FlowInputs
---@field latents rille.Tensor [B, S, features]
---@field text rille.Tensor [B, T, features]
---@field pooled rille.Tensor [B, features]
---@field timestep rille.Tensor|number|number[] from 0 to 1: one for all samples, or one for each
---@field guidance? rille.Tensor|number|number[] likewise, for a model that takes it
---@field image_ids rille.Tensor|number[][] [S, 3]
---@field text_ids? rille.Tensor|number[][] [T, 3]; zeros by default

---@class rille.FlowOptions
---@field recompute? boolean|number gradient checkpointing: backward computes all blocks again, or this share of them
---@field adapter? rille.AdapterChoice false leaves LoRA out; "initial" gives the model as it was loaded

local INPUTS = { "latents", "text", "pooled", "timestep", "guidance", "image_ids", "text_ids" }

--- Raises unless the input has these sizes, of which a letter stands for any.
---@param tensor any
---@param name string
---@param sizes (integer|string)[]
---@return rille.Tensor
local function sized(tensor, name, sizes)
  local fits = #handle.checked(tensor, "forward: " .. name)._shape == #sizes
  for d, size in ipairs(sizes) do
    fits = fits and (type(size) == "string" or tensor._shape[d] == size)
  end
  if not fits then
    errors.raise("forward: %s must be %s, got %s", name, shapes.text(sizes), handle.describe(tensor))
  end
  return tensor
end

--- Other libraries count in thousandths. A GPU's tensor is not read, since that would wait.
---@param given any
local function check_timesteps(given)
  if handle.is_tensor(given) then
    given = given._device == "cpu" and given:totable() or {}
  end
  for _, timestep in ipairs(type(given) == "table" and given or { given }) do
    check.number(timestep, "forward: timestep", 0, 1)
  end
end

--- The inputs as tensors in the dtypes that the network takes.
---@param model rille.FlowModel
---@param given table
---@return rille.FlowInputs
local function checked_inputs(model, given)
  local network = model._network
  local inputs = {}
  local function constant(name)
    local value = given[name]
    if type(value) == "number" or type(value) == "table" and not handle.is_tensor(value) then
      return errors.at("forward: " .. name, tensors.tensor, value, { device = model.device })
    end
    return handle.checked(value, "forward: " .. name):detach():to(model.device):to("f32")
  end
  local batch, image_tokens = unpack(sized(given.latents, "latents", { "B", "S", network.sizes.latents })._shape)
  local text_tokens = sized(given.text, "text", { batch, "T", network.sizes.text })._shape[2]
  sized(given.pooled, "pooled", { batch, network.sizes.pooled })
  for _, name in ipairs({ "latents", "text", "pooled" }) do
    inputs[name] = given[name]:to(model.dtype)
  end
  if network.takes_guidance and given.guidance == nil then
    errors.raise("forward: %s needs guidance, such as 3.5", model._name)
  end
  check_timesteps(given.timestep)
  local function per_sample(name)
    local numbers = constant(name)
    return numbers._count == 1 and numbers:reshape({ 1 }) or sized(numbers, name, { batch })
  end
  inputs.timestep = per_sample("timestep")
  if network.takes_guidance then
    inputs.guidance = per_sample("guidance")
  end
  inputs.image_ids = sized(constant("image_ids"), "image_ids", { image_tokens, 3 })
  inputs.text_ids = given.text_ids ~= nil and sized(constant("text_ids"), "text_ids", { text_tokens, 3 })
    or tensors.zeros({ text_tokens, 3 }, { device = model.device })
  return inputs
end

---@param pass rille.ModelPass
---@param inputs rille.FlowInputs as tensors
---@param options rille.FlowOptions
---@return rille.Tensor
local function velocity(pass, inputs, options)
  local network = pass.network ---@type rille.FluxNetwork
  local attention, gather = pass:split_latents(inputs)
  local cos, sin = scope(network.rotary, tensors.cat({ inputs.text_ids, inputs.image_ids }))
  local text, condition
  local function attend(q, k, v)
    return attention(q, k, v):reshape({ q:size(1), q:size(2), q:size(3) * q:size(4) })
  end
  local function embed()
    local x
    x, text, condition = scope(network.embed, inputs)
    return x
  end
  local function run_block(layer, x)
    local new_x, new_text = blocks.run(network.blocks[layer], layer, options, x, text, condition, attend, cos, sin)
    for _, old in pairs({ x, text }) do
      old:free()
    end
    text = new_text
    async.breathe()
    return new_x
  end
  local x = pass:walk(embed, run_block)
  return gather(network.finish(x, assert(condition), inputs.latents:size(2)))
end

--- The velocity [B, S, features], in the model's dtype. A sample's result has the same bits in any batch.
---@param inputs rille.FlowInputs
---@param options? rille.FlowOptions
---@return rille.Tensor
function FlowModel:forward(inputs, options)
  check.self(self, FlowModel, "forward")
  check.options(check.type(inputs, "table", "forward: the inputs"), INPUTS, "forward")
  options = check.options(options, { "recompute", "adapter" }, "forward")
  if type(options.recompute) == "number" then
    check.number(options.recompute, "forward: recompute", 0, 1)
  end
  return self._lock:read(scope, function()
    local pass = async.state().sampling_model == self and self._pass:for_sampling() or self._pass
    return velocity(pass, checked_inputs(self, inputs), options)
  end)
end

--- Calls `fn` without gradients, and with a whole copy of the weights on this rank, so that it samples without the
--- others. Every rank must call it.
---@param fn function
---@return any result the first result of `fn`
function FlowModel:_with_weights(fn)
  local release = self._pass:gather_weights() or function() end
  return errors.finally(release, task_local.with, "sampling_model", self, autograd.no_grad, fn)
end

--- Writes a folder that Rille and diffusers load, with any adapters merged in.
---@param folder string
---@param options? { shard_bytes: number? } the most bytes in one file are 10 GB by default
function FlowModel:save(folder, options)
  check.self(self, FlowModel, "save")
  diffusers.save(self.config, lora.merged(self), folder, options)
end

--- Writes the adapters alone, as a diffusers pipeline's `load_lora_weights` reads them, and which model is their base.
---@param folder string
function FlowModel:save_adapter(folder)
  self:_check_adapter_save(folder)
  diffusers.save_adapter(self, folder)
  peft.write_config(self, folder)
end

return FlowModel
