--- AdamW on what each rank stores. Its state is saved as that of one rank, so any layout can resume from it.
local Part = require("rille.parallel.fsdp.parameter")
local errors = require("rille.base.errors")
local gradients = require("rille.parallel.fsdp.gradients")
local handle = require("rille.tensor.handle")
local messages = require("rille.comm.messages")
local optim = require("rille.nn.optim")
local raw = require("rille.tensor.raw")
local safetensors = require("rille.formats.safetensors")
local saved = require("rille.tensor.saved")
local scope = require("rille.tensor.scope")

local AdamW = optim._AdamW

---@class rille.SpreadAdamW: rille.AdamW
---@field restores_all_ranks true
---@field package layout rille.Layout
---@field package names string[]
---@field package parts table<string, rille.Part> by those names, whichever stage has them
---@field package own rille.Part[] of each slot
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
---@param parts table<string, rille.Part>
---@return rille.SpreadAdamW
local function create(layout, request, parts)
  local names = request.names
  local own, own_names = {}, {}
  for _, name in ipairs(names) do
    if parts[name] and parts[name].stored then
      own[#own + 1], own_names[#own + 1] = parts[name], name
      parts[name].is_trained = true
    end
  end
  local index = 0
  local self = AdamW.new(function()
    index = index + 1
    return own_names[index], own[index] and own[index].stored
  end, request.options) --[[@as rille.SpreadAdamW]]
  for _, slot in ipairs(self.slots) do
    slot.keys = parts[slot.name]:rounding_keys(slot.name)
    if request.is_model then
      AdamW.spare_norm_or_bias(slot, parts[slot.name].whole)
    end
  end
  self.layout, self.names, self.parts, self.own = layout, names, parts, own
  layout.mirror:add(setmetatable(self, Optimizer))
  return self
end

---@param layout rille.Layout
---@param network table|function
---@param options? rille.AdamWOptions
---@return rille.SpreadAdamW
function Optimizer.new(layout, network, options)
  local names, parts, addresses = {}, {}, {}
  for name, weight in AdamW.parameters_of(network) do
    if handle.checked(weight, "adamw: " .. name):requires_grad() then
      names[#names + 1], parts[name] = name, weight._part or Part.loose(layout.mesh, weight)
      addresses[name] = parts[name].address
      if not weight._part then
        layout.mesh.team:broadcast(weight, 0)
      end
    end
  end
  if #names == 0 then
    errors.raise("adamw: none of the tensors given requires a gradient")
  end
  local request = { names = names, addresses = addresses, options = options, is_model = AdamW.is_model(network) }
  local self = create(layout, request, parts)
  self._network = network
  layout.mirror:tell(layout, "_follow_optimizer", request)
  return self
end

--- A middle stage's half of `new`. The rate comes with each step.
---@param layout rille.Layout
---@param request rille.OptimizerRequest
function Optimizer.follow(layout, request)
  local parts = {}
  for name, address in pairs(request.addresses) do
    parts[name] = layout.mirror.objects[address.model].parts[address.name]
  end
  create(layout, request, parts)
end

---@param self rille.SpreadAdamW
local function release_models(self)
  local released = {}
  for _, part in ipairs(self.own) do
    local number = part.address and part.address.model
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
  local mesh, counted, squares = self.layout.mesh, {}, nil
  scope(gradients.complete, self.own, mesh.team)
  release_models(self)
  for i, part in ipairs(self.own) do
    counted[#counted + 1] = part.is_counted and self.slots[i] or nil
  end
  for _, term in ipairs(messages.gather(mesh.world, scope(AdamW.sum_of_squares, counted) or false)) do
    squares = term and (squares or 0) + term or squares
  end
  return self:_update(squares, lr)
end

---@return number norm
---@return boolean updated
function Optimizer:step()
  return self.layout.mirror:call(self, "_step", self:rate())
end

function Optimizer:_swap_own_average()
  release_models(self)
  AdamW._swap_average(self)
end

function Optimizer:_swap_average()
  self.layout.mirror:call(self, "_swap_own_average")
end

function Optimizer:_zero_grad()
  for _, part in ipairs(self.own) do
    scope(gradients.drop, part)
  end
end

function Optimizer:zero_grad()
  self.layout.mirror:call(self, "_zero_grad")
end

---@param self rille.SpreadAdamW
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
    for name, count in pairs(counts) do
      all[name] = count
    end
  end
  return all
end

---@param self rille.SpreadAdamW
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
  return self.parts[entry.name]:collect(own_state(self, entry), "f32")
end

--- As one rank's, but each tensor is gathered only when `safetensors.save` comes to it.
---@return table<string, any>
function Optimizer:state()
  local mirror, state = leading_mirror(self, "state"), { steps = raw.full(self.steps, {}, "i64", "cpu") }
  for name, updates in pairs(mirror:call(self, "_count_updates")) do
    local part = self.parts[name]
    state["updates." .. name] = raw.full(updates, {}, "i64", "cpu")
    for _, kind in ipairs({ "weight", unpack(self:_kinds(updates)) }) do
      local entry = { kind = kind, name = name }
      state[kind .. "." .. name] = safetensors._deferred(part.whole._shape, "f32", function()
        return part:is_whole_on_first_rank() and own_state(self, entry) or mirror:call(self, "_collect", entry)
      end)
    end
  end
  return state
end

--- Keeps this rank's part of a tensor that rank 0 has read.
---@param entry { kind: string, name: string }
---@param whole? rille.Tensor
function Optimizer:_keep_own(entry, whole)
  local part, mesh = self.parts[entry.name], self.layout.mesh
  whole = whole or handle.empty(part.whole._shape, "f32", "cpu")
  local group = part.stage == 1 and mesh.team or mesh.world -- the edge's weights stay there
  group:broadcast(whole, 0)
  self.moving = self.moving or {}
  self.moving[entry.kind .. "." .. entry.name] = part.stored and handle.view(part:own_of(whole)):keep()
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
  local mirror, fetch = leading_mirror(self, "load_state"), saved.fetcher(source, AdamW.LACKS_STATE)
  local counts = { steps = fetch("steps", {}):item() }
  for _, name in ipairs(self.names) do
    local part = self.parts[name]
    counts["updates." .. name] = fetch("updates." .. name, {}):item()
    for _, kind in ipairs({ "weight", unpack(self:_kinds(counts["updates." .. name])) }) do
      scope(function()
        local entry, whole = { kind = kind, name = name }, fetch(kind .. "." .. name, part.whole._shape)
        if part.stage > 1 or not self.layout.mesh.stages then
          mirror:tell(self, "_keep_own", entry)
        end
        self:_keep_own(entry, raw.contiguous(whole:to("cpu"), "f32"))
      end)
    end
  end
  mirror:call(self, "_restore", counts)
end

return Optimizer
