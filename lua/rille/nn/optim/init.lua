--- `rille.optim`: AdamW with f32 master weights and gradient clipping, and learning-rate schedules.
local RwLock = require("rille.nn.rw_lock")
local check = require("rille.base.check")
local deferred = require("rille.tensor.deferred")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local kernels = require("rille.tensor.kernels")
local nn = require("rille.nn")
local raw = require("rille.tensor.raw")
local rounding = require("rille.tensor.rounding")
local saved = require("rille.tensor.saved")
local schedules = require("rille.nn.optim.schedules")
local scope = require("rille.tensor.scope")
local task_local = require("rille.base.task_local")
local transfer = require("rille.tensor.transfer")

local optim = { schedule = schedules.new, SCHEDULES = schedules.NAMES }

local STATE_ADVICE = "the optimizer's state does not fit: use --lora or a smaller model"

local adamw, copy, reduce = kernels.get("adamw"), kernels.get("copy"), kernels.get("reduce")

---@class rille.AdamWOptions
---@field lr? number|fun(step: integer): number a rate, or a schedule; 1e-3 by default
---@field betas? number[] { 0.9, 0.999 } by default
---@field eps? number 1e-8 by default
---@field weight_decay? number 0 by default; it spares the norms and biases of a model or a critic
---@field max_grad_norm? number gradients are scaled down to this total norm; nil or 0 leaves them
---@field average? number keeps an EMA (running average) of the weights, of which each update leaves this share

---@class rille.AdamWSlot
---@field name string
---@field weight rille.Tensor
---@field remainder? rille.Tensor what a bf16 weight lacks of its f32 master
---@field remainder_of? number the version of the weight that it belongs to
---@field keys rille.RoundingKeys of the master's rounding
---@field mean? rille.Tensor
---@field variance? rille.Tensor
---@field average? rille.Tensor the EMA, under its name in checkpoints
---@field updates integer
---@field weight_decay number

--- An optimizer. A bf16 weight is the stochastic rounding of an f32 master, in which small updates add up.
---@class rille.AdamW
---@field lr number|fun(step: integer): number may be changed between steps
---@field _held_lr? number wins over `lr`, which a recipe may set at each step
---@field _network? table|function what it was made for
---@field steps integer how many updates were made
---@field settings table
---@field slots rille.AdamWSlot[]
local AdamW = { __name = "optimizer", LACKS_STATE = "the optimizer's state has no %s; was it saved for another model?" }
AdamW.__index = AdamW
optim._AdamW = AdamW

--- Whether it is a model or a critic, and not a plain table of layers or tensors, or an iterator.
---@param network table|function
---@return boolean
function AdamW.is_model(network)
  return type(network) == "table" and type(network.parameters) == "function"
end

--- The (name, tensor) pairs of a model or a table of layers or tensors; an iterator over such pairs is itself.
---@param network table|function
---@return fun(): string?, rille.Tensor?
function AdamW.parameters_of(network)
  if type(network) == "function" then
    return network
  end
  return AdamW.is_model(network) and network:parameters() or nn.parameters(network)
end

--- It may have no weights, as on a rank that holds none of them.
---@param parameters table|function
---@param options? rille.AdamWOptions
---@return rille.AdamW
function AdamW.new(parameters, options)
  options = check.options(options, { "lr", "betas", "eps", "weight_decay", "max_grad_norm", "average" }, "adamw")
  local betas = check.type(options.betas or { 0.9, 0.999 }, "table", "adamw: betas")
  local settings = {
    beta1 = check.number(betas[1], "adamw: betas[1]", 0, 1 - 1e-9),
    beta2 = check.number(betas[2], "adamw: betas[2]", 0, 1 - 1e-9),
    eps = check.number(options.eps or 1e-8, "adamw: eps", 1e-30),
    weight_decay = check.number(options.weight_decay or 0, "adamw: weight_decay", 0),
    max_grad_norm = check.number(options.max_grad_norm or 0, "adamw: max_grad_norm", 0),
    ema_decay = options.average and check.number(options.average, "adamw: average", 0, 1),
  }
  local lr = type(options.lr) == "function" and options.lr or check.number(options.lr or 1e-3, "adamw: lr", 0)
  local slots = {}
  for name, weight in AdamW.parameters_of(parameters) do
    local edge = handle.checked(weight, "adamw: " .. name)._edge
    if edge and edge.context then
      errors.raise("adamw: %s is computed from other tensors; make it a leaf: t:detach():requires_grad(true)", name)
    elseif edge and not weight:is_contiguous() and not weight._is_meta then
      errors.raise("adamw: %s is not contiguous; call contiguous() before requires_grad(true)", name)
    end
    if edge then
      local slot = { name = name, weight = weight, updates = 0, weight_decay = settings.weight_decay }
      slot.keys = rounding.keys(weight._parameter_name or name)
      slots[#slots + 1] = slot
    end
  end
  return setmetatable({ lr = lr, steps = 0, settings = settings, slots = slots }, AdamW)
end

--- As in transformers' Trainer, a model's biases and norms' weights do not decay. They are its only vectors.
---@param slot rille.AdamWSlot
---@param whole rille.Tensor the weight in its own shape, which a rank's shard of it has lost
function AdamW.spare_norm_or_bias(slot, whole)
  if #whole._shape < 2 then
    slot.weight_decay = 0
  end
end

--- An optimizer for a model, a table of layers or tensors, or an iterator over (name, tensor).
---@param parameters table|function
---@param options? rille.AdamWOptions
---@return rille.AdamW
function optim.adamw(parameters, options)
  local optimizer = AdamW.new(parameters, options)
  if #optimizer.slots == 0 then
    errors.raise("adamw: none of the tensors given requires a gradient")
  end
  optimizer._network = parameters
  for _, slot in ipairs(optimizer.slots) do
    if slot.weight._sharded then
      errors.raise("adamw: %s lies across ranks, so its optimizer must come from layout:adamw", slot.name)
    elseif AdamW.is_model(parameters) then
      AdamW.spare_norm_or_bias(slot, slot.weight)
    end
  end
  return optimizer
end

--- The rate that the next update will use.
---@return number
function AdamW:rate()
  local lr = self._held_lr or self.lr
  return check.number(type(lr) == "function" and lr(self.steps) or lr, "adamw: the learning rate", 0)
end

---@param slot rille.AdamWSlot
---@return rille.Tensor?
local function grad_of(slot)
  return slot.weight._edge and slot.weight._edge.grad or nil
end

--- Reads each device's sums at once, since a read waits for a GPU.
---@param slots rille.AdamWSlot[]
---@return number? squares of all gradients; nil if there is none at all
function AdamW.sum_of_squares(slots)
  local sums, squares = {}, nil
  for i, slot in ipairs(slots) do
    local grad = grad_of(slot)
    if grad then
      sums[grad._device] = sums[grad._device] or raw.full(0, { #slots, 1 }, "f32", grad._device)
      reduce(raw.narrowed(sums[grad._device], 1, i, 1), handle.view(grad, { 1, grad._count, 1 }), "sum_squares")
    end
  end
  for _, device in ipairs(json.keys(sums)) do
    for _, row in ipairs(sums[device]:totable()) do
      squares = (squares or 0) + row[1]
    end
  end
  return squares
end

--- Nil for an f32 weight. After a write from outside the optimizer, the weight is its own master.
---@param slot rille.AdamWSlot
---@return rille.Tensor?
local function remainder_of(slot)
  local weight = handle.checked(slot.weight, "adamw: " .. slot.name)
  if weight._dtype ~= "f32" and slot.remainder_of ~= weight._storage.version then
    slot.remainder = slot.remainder or handle.empty(weight._shape, "bf16", weight._device):keep()
    slot.remainder:fill_(0)
    slot.remainder_of = weight._storage.version
  end
  return slot.remainder
end

--- A view of an f32 weight, and else a new tensor. The remainder must be up to date.
---@param slot rille.AdamWSlot
---@return rille.Tensor
local function master_of(slot)
  return slot.remainder and rounding.master(slot.weight, slot.remainder, slot.keys) or handle.view(slot.weight)
end

---@param slot rille.AdamWSlot
---@return rille.Tensor
local function copy_of_master(slot)
  return slot.remainder and master_of(slot) or kernels.copy_of(slot.weight)
end

--- The weight at full precision.
---@param slot rille.AdamWSlot
---@return rille.Tensor
function AdamW.exact_weight(slot)
  remainder_of(slot)
  return master_of(slot)
end

--- Calls `write`, which changes weights together with their remainders. Weights may be views of one storage, so a
--- write to one must not count as a write from outside to the others.
---@param slots rille.AdamWSlot[]
---@param write fun(slot: rille.AdamWSlot)
local function write_each(slots, write)
  for _, slot in ipairs(slots) do
    remainder_of(slot)
  end
  for _, slot in ipairs(slots) do
    scope(write, slot)
  end
  for _, slot in ipairs(slots) do
    slot.remainder_of = slot.weight._storage.version
  end
end

--- Comes before the first write, so that running out of memory leaves no update half done.
---@param self rille.AdamW
local function make_state(self)
  for _, slot in ipairs(self.slots) do
    remainder_of(slot)
    if grad_of(slot) then
      slot.average = slot.average or self.settings.ema_decay and scope(copy_of_master, slot):keep()
      slot.mean = slot.mean or raw.full(0, slot.weight._shape, "f32", slot.weight._device):keep()
      slot.variance = slot.variance or raw.full(0, slot.weight._shape, "f32", slot.weight._device):keep()
    end
  end
end

---@param slots rille.AdamWSlot[]
local function wait_for_readers(slots)
  local locks, listed = {}, {}
  for _, slot in ipairs(slots) do
    local lock = slot.weight._lock
    if lock and not listed[lock] then
      locks[#locks + 1] = lock
      listed[lock] = true
    end
  end
  RwLock.begin_update(locks)
end

--- Such an optimizer lacks the adapters, and would go on in silence with nothing to update.
---@param slots rille.AdamWSlot[]
local function check_not_older_than_adapters(slots)
  for _, slot in ipairs(slots) do
    if slot.weight._frozen_by_lora and not slot.weight._edge then
      errors.raise("adamw: this optimizer was made before the model had adapters; make a new one")
    end
  end
end

--- Updates the weights that have gradients, and drops the gradients. If there are none, or their norm is not finite,
--- nothing else changes. It first waits for other tasks' passes through a model to end.
---@return number norm of all gradients, before clipping
---@return boolean updated
function AdamW:step()
  check_not_older_than_adapters(self.slots)
  return self:_update(scope(AdamW.sum_of_squares, self.slots), self:rate())
end

---@param squares? number
---@param lr number
---@return number norm
---@return boolean updated
function AdamW:_update(squares, lr)
  local settings = self.settings
  local norm = squares and math.sqrt(squares)
  local usable = norm ~= nil and norm < math.huge
  if usable then
    wait_for_readers(self.slots)
    task_local.with("memory_advice", STATE_ADVICE, make_state, self)
    local scale = settings.max_grad_norm > 0 and math.min(1, settings.max_grad_norm / (norm + 1e-6)) or 1
    write_each(self.slots, function(slot)
      if grad_of(slot) then
        local keys = slot.keys
        slot.updates = slot.updates + 1
        -- stylua: ignore
        adamw(slot.weight, slot.remainder, slot.mean, slot.variance, grad_of(slot), scale, lr,
          settings.beta1, settings.beta2, settings.eps, slot.weight_decay, slot.updates,
          keys.key, keys.skipped, keys.run, keys.gap)
        slot.weight:zero_grad()
      end
      if slot.average then
        slot.average:add_((master_of(slot) - slot.average):mul_(1 - settings.ema_decay))
      end
    end)
    self.steps = self.steps + 1
  end
  AdamW.zero_grad(self)
  return norm or 0, usable
end

--- Drops the gradients without an update.
function AdamW:zero_grad()
  for _, slot in ipairs(self.slots) do
    slot.weight:zero_grad()
  end
end

function AdamW:_swap_ema()
  wait_for_readers(self.slots)
  write_each(self.slots, function(slot)
    if slot.average then
      local exact = copy_of_master(slot)
      rounding.copy(slot.weight, slot.average, slot.keys, slot.remainder)
      copy(slot.average, exact)
    end
  end)
end

--- Calls `fn(...)` while the weights are their EMA, if there is one. It must not update or checkpoint them.
---@param fn function
---@param ... any
---@return any result the first result of `fn`
function AdamW:with_average(fn, ...)
  check.type(fn, "function", "with_average: its first argument")
  if not self.settings.ema_decay then
    return (fn(...))
  end
  self:_swap_ema()
  local function swap_back()
    self:_swap_ema()
  end
  return (errors.finally(swap_back, fn, ...))
end

--- The tensors that a weight has in its shape, besides itself, after that many updates.
---@param updates integer
---@return string[]
function AdamW:_kinds(updates)
  return updates > 0 and { "mean", "variance", self.settings.ema_decay and "average" } or {}
end

--- As `state`, but each master weight is made only when `safetensors.save` comes to it.
---@return table<string, rille.Tensor|rille.DeferredTensor>
function AdamW:_deferred_state()
  ---@type table<string, rille.Tensor|rille.DeferredTensor>
  local state = { steps = raw.full(self.steps, {}, "i64", "cpu") }
  for _, slot in ipairs(self.slots) do
    state["weight." .. slot.name] = deferred.new(slot.weight._shape, "f32", function()
      return AdamW.exact_weight(slot)
    end)
    state["updates." .. slot.name] = raw.full(slot.updates, {}, "i64", "cpu")
    for _, kind in ipairs(self:_kinds(slot.updates)) do
      state[kind .. "." .. slot.name] = handle.view(slot[kind])
    end
  end
  return state
end

--- All that is needed to go on with the same bits, by name. Most are views, so clone them to keep a snapshot.
---@return table<string, rille.Tensor>
function AdamW:state()
  local state = {}
  for name, entry in pairs(self:_deferred_state()) do
    state[name] = deferred.made(entry)
  end
  return state
end

--- Restores what `state` gave, weights included.
---@param source rille.Saved
function AdamW:load_state(source)
  local fetch = saved.fetcher(source, AdamW.LACKS_STATE)
  wait_for_readers(self.slots)
  write_each(self.slots, function(slot)
    local function read(part)
      return transfer.to(fetch(part .. "." .. slot.name, slot.weight._shape), slot.weight._device)
    end
    rounding.copy(slot.weight, raw.contiguous(read("weight"), "f32"), slot.keys, slot.remainder)
    slot.updates = fetch("updates." .. slot.name, {}):item()
    slot.mean, slot.variance, slot.average = nil, nil, nil
    for _, kind in ipairs(self:_kinds(slot.updates)) do
      slot[kind] = kernels.copy_of(read(kind), "f32"):keep()
    end
  end)
  self.steps = fetch("steps", {}):item()
end

return optim
