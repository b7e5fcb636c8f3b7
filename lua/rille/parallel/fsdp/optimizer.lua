--- AdamW on each rank's shards (ZeRO). Its state is saved as that of one rank, so any layout can resume from it.
local Parameter = require("rille.parallel.fsdp.parameter")
local deferred = require("rille.tensor.deferred")
local errors = require("rille.base.errors")
local gradients = require("rille.parallel.fsdp.gradients")
local handle = require("rille.tensor.handle")
local messages = require("rille.comm.messages")
local optim = require("rille.nn.optim")
local raw = require("rille.tensor.raw")
local saved = require("rille.tensor.saved")
local scope = require("rille.tensor.scope")
local tables = require("rille.base.tables")

local AdamW = optim._AdamW

---@class rille.ShardedAdamW: rille.AdamW
---@field restores_all_ranks true `load_state` on rank 0 is enough
---@field package layout rille.Layout
---@field package names string[]
---@field package params table<string, rille.ShardedParameter> by those names, whichever stage has them
---@field package own rille.ShardedParameter[] of each slot
---@field package moving? table<string, rille.Tensor> this rank's state, while it is saved or restored
local Optimizer = setmetatable({ __name = "optimizer", restores_all_ranks = true }, AdamW)
Optimizer.__index = Optimizer

---@class rille.OptimizerRequest
---@field names string[]
---@field addresses table<string, table>
---@field options? rille.AdamWOptions
---@field is_model boolean

---@param layout rille.Layout
---@param request rille.OptimizerRequest
---@param params table<string, rille.ShardedParameter>
---@return rille.ShardedAdamW
local function create(layout, request, params)
  local own, own_names = {}, {}
  for _, name in ipairs(request.names) do
    if params[name] and params[name].shard then
      table.insert(own, params[name])
      table.insert(own_names, name)
      params[name].is_trained = true
    end
  end
  local index = 0
  local self = AdamW.new(function()
    index = index + 1
    return own_names[index], own[index] and own[index].shard
  end, request.options) --[[@as rille.ShardedAdamW]]
  for _, slot in ipairs(self.slots) do
    slot.keys = params[slot.name]:rounding_keys(slot.name)
    if request.is_model then
      AdamW.spare_norm_or_bias(slot, params[slot.name].full)
    end
  end
  self.layout = layout
  self.names, self.params = request.names, params
  self.own = own
  layout.mirror:add(setmetatable(self, Optimizer))
  return self
end

---@param layout rille.Layout
---@param network table|function
---@param options? rille.AdamWOptions
---@return rille.ShardedAdamW
function Optimizer.new(layout, network, options)
  local names, params, addresses = {}, {}, {}
  for name, weight in AdamW.parameters_of(network) do
    if handle.checked(weight, "adamw: " .. name):requires_grad() then
      table.insert(names, name)
      params[name] = weight._sharded or Parameter.replicated(layout.mesh, weight)
      addresses[name] = params[name].address
      if not weight._sharded then
        layout.mesh.team:broadcast(weight, 0)
      end
    end
  end
  if #names == 0 then
    errors.raise("adamw: none of the tensors given requires a gradient")
  end
  local request = { names = names, addresses = addresses, options = options, is_model = AdamW.is_model(network) }
  local self = create(layout, request, params)
  self._network = network
  layout.mirror:tell(layout, "_follow_optimizer", request)
  return self
end

--- A middle stage's half of `new`. The rate comes with each step.
---@param layout rille.Layout
---@param request rille.OptimizerRequest
function Optimizer.follow(layout, request)
  local params = {}
  for name, address in pairs(request.addresses) do
    params[name] = layout.mirror.objects[address.model].params[address.name]
  end
  create(layout, request, params)
end

---@param self rille.ShardedAdamW
local function release_models(self)
  local released = {}
  for _, param in ipairs(self.own) do
    local number = param.address and param.address.model
    if number and not released[number] then
      released[number] = true
      self.layout.mirror.objects[number]:release()
    end
  end
end

---@param lr number
---@return number norm
---@return boolean updated
function Optimizer:_step(lr)
  local mesh = self.layout.mesh
  scope(gradients.complete, self.own, mesh.team)
  release_models(self)
  local counted = {}
  for i, param in ipairs(self.own) do
    if param.is_counted then
      table.insert(counted, self.slots[i])
    end
  end
  local squares
  for _, term in ipairs(messages.gather(mesh.world, scope(AdamW.sum_of_squares, counted) or false)) do
    if term then
      squares = (squares or 0) + term
    end
  end
  return self:_update(squares, lr)
end

---@return number norm
---@return boolean updated
function Optimizer:step()
  return self.layout.mirror:call(self, "_step", self:rate())
end

function Optimizer:_swap_own_ema()
  release_models(self)
  AdamW._swap_ema(self)
end

function Optimizer:_swap_ema()
  self.layout.mirror:call(self, "_swap_own_ema")
end

function Optimizer:_zero_grad()
  for _, param in ipairs(self.own) do
    scope(gradients.drop, param)
  end
end

function Optimizer:zero_grad()
  self.layout.mirror:call(self, "_zero_grad")
end

---@param self rille.ShardedAdamW
---@param call string
---@return rille.Mirror
local function leading_mirror(self, call)
  if not self.layout.mirror.is_leading then
    errors.raise("this optimizer lies across ranks, so call %s inside layout:on_first_rank", call)
  end
  return self.layout.mirror
end

--- How often each weight was updated, whichever stage has it.
---@return table<string, integer>
function Optimizer:_count_updates()
  local own, all = {}, {}
  for _, slot in ipairs(self.slots) do
    own[slot.name] = slot.updates
  end
  for _, counts in ipairs(messages.gather(self.layout.mesh.world, own)) do
    tables.overlay(all, counts)
  end
  return all
end

---@param self rille.ShardedAdamW
---@param entry { kind: string, name: string }
---@return rille.Tensor?
local function own_state(self, entry)
  for _, slot in ipairs(self.slots) do
    if slot.name == entry.name then
      return entry.kind == "weight" and AdamW.exact_weight(slot) or slot[entry.kind]
    end
  end
end

---@param entry { kind: string, name: string }
---@return rille.Tensor?
function Optimizer:_collect(entry)
  return self.params[entry.name]:collect(own_state(self, entry), "f32")
end

--- As one rank's, but each tensor is gathered only when `safetensors.save` comes to it.
---@return table<string, any>
function Optimizer:state()
  local mirror = leading_mirror(self, "state")
  local state = { steps = raw.full(self.steps, {}, "i64", "cpu") }
  for name, updates in pairs(mirror:call(self, "_count_updates")) do
    local param = self.params[name]
    state["updates." .. name] = raw.full(updates, {}, "i64", "cpu")
    for _, kind in ipairs({ "weight", unpack(self:_kinds(updates)) }) do
      local entry = { kind = kind, name = name }
      state[kind .. "." .. name] = deferred.new(param.full._shape, "f32", function()
        return param:is_full_on_first_rank() and own_state(self, entry) or mirror:call(self, "_collect", entry)
      end)
    end
  end
  return state
end

Optimizer._deferred_state = Optimizer.state

--- Keeps this rank's shard of a tensor that rank 0 has read.
---@param entry { kind: string, name: string }
---@param full? rille.Tensor
function Optimizer:_keep_own(entry, full)
  local param, mesh = self.params[entry.name], self.layout.mesh
  full = full or handle.empty(param.full._shape, "f32", "cpu")
  local group = param.stage == 1 and mesh.team or mesh.world -- the edge's weights stay there
  group:broadcast(full, 0)
  self.moving = self.moving or {}
  self.moving[entry.kind .. "." .. entry.name] = param.shard and handle.view(param:shard_of(full)):keep()
end

---@param counts table<string, integer> the state's other entries
function Optimizer:_restore(counts)
  local moving = self.moving or {}
  self.moving = nil
  release_models(self)
  AdamW.load_state(self, function(key)
    if counts[key] then
      return raw.full(counts[key], {}, "i64", "cpu")
    end
    local view = handle.view(moving[key])
    moving[key]:free()
    return view
  end)
end

--- Rank 0 reads each tensor and hands it out, so the other ranks need not see the run folder.
---@param source rille.Saved
function Optimizer:load_state(source)
  local mirror = leading_mirror(self, "load_state")
  local fetch = saved.fetcher(source, AdamW.LACKS_STATE)
  local counts = { steps = fetch("steps", {}):item() }
  for _, name in ipairs(self.names) do
    local param = self.params[name]
    counts["updates." .. name] = fetch("updates." .. name, {}):item()
    for _, kind in ipairs({ "weight", unpack(self:_kinds(counts["updates." .. name])) }) do
      scope(function()
        local entry = { kind = kind, name = name }
        local full = fetch(kind .. "." .. name, param.full._shape)
        if param.stage > 1 or not self.layout.mesh.stages then
          mirror:tell(self, "_keep_own", entry)
        end
        self:_keep_own(entry, raw.contiguous(full:to("cpu"), "f32"))
      end)
    end
  end
  mirror:call(self, "_restore", counts)
end

return Optimizer
