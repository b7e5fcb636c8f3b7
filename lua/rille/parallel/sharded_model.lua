--- A model that lies across ranks. Its architecture is built a second time, on this rank's pieces and with
--- linear layers that talk to the other ranks; training uses that network, and rollouts the whole one.
local RwLock = require("rille.nn.rw_lock")
local Part = require("rille.parallel.fsdp.parameter")
local Relay = require("rille.parallel.pipeline")
local Unit = require("rille.parallel.fsdp.unit")
local errors = require("rille.base.errors")
local flow_pass = require("rille.parallel.context.split_latents")
local handle = require("rille.tensor.handle")
local meta = require("rille.tensor.meta")
local kernels = require("rille.tensor.kernels")
local lora = require("rille.models.lora")
local models = require("rille.models")
local nn = require("rille.nn")
local pass = require("rille.parallel.context.split_batch")
local raw = require("rille.tensor.raw")
local same_files = require("rille.comm.same_files")
local scope = require("rille.tensor.scope")
local task_local = require("rille.base.task_local")
local tensor_parallel = require("rille.parallel.tensor_parallel")
local transfer = require("rille.tensor.transfer")

---@class rille.Spread
---@field model rille.BaseModel
---@field layout rille.Layout
---@field network any for training
---@field parts table<string, rille.Part>
---@field units table<integer, rille.Unit> by block, and at 0 the weights outside the blocks
---@field relay? rille.Relay under --stages
---@field is_whole boolean the model's own network can run
local Spread = { score = pass.score, flow = flow_pass }
Spread.__index = Spread

--- Few, so that a rank still reads little but its own shard. Any training changes weights all over a file.
local WEIGHT_BYTES_TO_COMPARE = 2 ^ 18

---@param model rille.BaseModel
---@param layout rille.Layout
local function check_fit(model, layout)
  local options, widths, heads = layout.options, layout.mesh.widths, model._network.heads
  for _, width in ipairs(widths) do
    tensor_parallel.check(
      model,
      width,
      options.stages and "--stages " .. options.stages or "--tensor-parallel " .. width
    )
  end
  if heads / widths[1] % options.ulysses ~= 0 then
    local text = "--ulysses %d: the %d heads of %s%s do not divide among that many ranks%s"
    local each = widths[1] > 1 and " that each tensor-parallel rank has" or ""
    errors.usage(
      text,
      options.ulysses,
      heads / widths[1],
      model._name,
      each,
      model.kind == "language" and "; --ring takes any number" or ""
    )
  end
end

--- Each rank has the adapters whole at first: it reads them, or makes them from the same seed.
---@param weight rille.Tensor
---@return rille.WeightReader
local function take_elements(weight)
  local values = handle.view(weight)
  meta.empty(weight)
  return function(range)
    local flat = handle.view(values, { values._count })
    return range and kernels.copy_of(raw.narrowed(flat, 1, range.skipped + 1, range.count)) or values
  end
end

--- A function that gives the ranks which hold the same piece of a cut, if they must add up its gradient.
---@param group rille.ProcessGroup
---@return fun(cut: rille.Cut): rille.ProcessGroup?
local function twin_finder(group)
  local by_pieces = { group }
  return function(cut)
    if cut.is_partial and cut.pieces < group.size then
      by_pieces[cut.pieces] = by_pieces[cut.pieces] or group:split(math.floor(group.rank * cut.pieces / group.size))
      return by_pieces[cut.pieces]
    end
  end
end

--- The block that a weight belongs to, unless the network has another rule; 0 if none.
---@param name string
---@return integer
local function block_of(name)
  return (tonumber(name:match("%.(%d+)%.") or "") or -1) + 1
end

---@param self rille.Spread
---@param weights rille.Weights
---@param number integer by which the mirror knows this
local function load_parts(self, weights, number)
  local model, mesh = self.model, self.layout.mesh
  local twins_for, place = twin_finder(mesh.training.tensor), self.layout.options.offload and "cpu" or model.device
  for layer = 0, #model._network.blocks do
    self.units[layer] = Unit.new()
  end
  model._lock = RwLock.new(model)
  for name, weight in model:parameters() do
    local layer = (model._network.block_of or block_of)(name)
    local stage = self.relay and self.relay.stage_of[layer] or 1
    local cut = layer > 0 and tensor_parallel.cut_of(model, name, mesh.widths[stage]) or { pieces = 1 }
    local fields = { cut = cut, stage = stage, address = { model = number, name = name } }
    fields.twins = stage == mesh.stage and twins_for(cut) or nil
    scope(function()
      local read = weight._is_meta and function(range)
        return weights:read(name, range)
      end or take_elements(weight)
      self.parts[name] = Part.new(mesh, weight, fields, read, place)
    end)
    if self.parts[name].stored then
      table.insert(self.units[layer].parts, self.parts[name])
      model._lock:guard(self.parts[name].stored)
    end
  end
end

--- What an architecture takes its weights from, for the network that training uses.
---@param self rille.Spread
---@return table
local function working_weights(self)
  local model = self.model
  local function working(name)
    return self.parts[name] and self.parts[name].working
  end
  return {
    device = model.device,
    take = function(_, name)
      return working(name)
    end,
    linear = function(_, name)
      local name_a, name_b = lora.names(name)
      local piece = nn.wrap.Linear({ weight = working(name .. ".weight"), bias = working(name .. ".bias") })
      piece.in_out = model._linears[name].in_out
      piece.adapter = working(name_a) and lora.adapter(working(name_a), working(name_b), model.lora)
      local initial = piece.adapter and self.parts[name_a].stored and model._linears[name].adapter.initial
      if initial then -- which is small, and so is not sharded
        local a, b = self.parts[name_a]:piece_of(initial.a), self.parts[name_b]:piece_of(initial.b)
        piece.adapter.initial = { a = a:keep(), b = b:keep() }
      end
      return tensor_parallel.wrap(name, piece, self.layout.mesh.training.tensor)
    end,
  }
end

--- Every rank must call it.
---@param layout rille.Layout
---@param request rille.ModelRequest
---@return any model
function Spread.load(layout, request)
  local model, weights, build =
    models._outline(request.name, { dtype = request.dtype, device = request.device, kind = request.kind })
  check_fit(model, layout)
  same_files(
    layout.mesh.world,
    { model._source.folder .. "/config.json", unpack(weights.paths) },
    WEIGHT_BYTES_TO_COMPARE
  )
  if request.lora then
    model:_ensure_lora(request.lora)
  end
  local mesh, self = layout.mesh, setmetatable({ model = model, layout = layout, parts = {}, units = {} }, Spread)
  self.relay = mesh.stages and Relay.new(self)
  self.is_whole = not (mesh.is_sharded or mesh.stages) and mesh.widths[1] == 1
  local advice = "the weights do not fit: use more ranks with --shard full, or a smaller --model"
  task_local.with("memory_advice", advice, load_parts, self, weights, layout.mirror:add(self))
  self.network, model._spread = build(working_weights(self)), self
  return model
end

--- Lets go of all that was gathered, which an update is about to outdate.
function Spread:release()
  for layer = 0, #self.units do
    self.units[layer]:empty()
  end
  if self.relay then
    self.relay:forget_passes()
  end
end

--- Calls `fn` with a whole copy of the weights on this rank, so that ranks decode without each other.
---@param fn function
---@param before_dropping? function
---@return any result the first result of `fn`
function Spread:with_whole_weights(fn, before_dropping)
  if self.is_whole or self.relay then
    return (fn())
  end
  self:release()
  local gathered = {}
  local ok, result = xpcall(function()
    for name, weight in self.model:parameters() do
      local part = self.parts[name]
      if part.stored ~= weight then
        task_local.with("memory_advice", "a rollout needs one whole copy of the weights on each rank", scope, function()
          meta.fill(weight, part:whole_of(transfer.to(part.stored, weight._device), part.mesh.rollout))
        end)
        gathered[#gathered + 1] = weight
      end
    end
    self.is_whole = true
    return fn()
  end, errors.trace)
  self.is_whole = false
  if before_dropping then
    before_dropping()
  end
  for _, weight in ipairs(gathered) do
    meta.empty(weight)
  end
  if not ok then
    error(result, 0)
  end
  return result
end

--- A rollout's pass, while this rank lacks the whole weights.
---@param rows rille.BatchTensors
---@param options rille.PassOptions
---@return rille.Tensor
function Spread:decode(rows, options)
  if not self.relay then
    errors.raise("no rank has the whole of %s, so all must sample together, with job:roll_out", self.model._name)
  end
  return pass.hidden(self, rows, options)
end

---@param name string
---@return rille.Tensor?
function Spread:_collect(name)
  return self.parts[name]:collect(self.parts[name].stored, self.model.dtype)
end

--- A weight with all its elements, for rank 0 to save.
---@param name string
---@return rille.Tensor
function Spread:whole(name)
  local mirror = self.layout.mirror
  if not mirror.is_leading then
    errors.raise("%s lies across ranks, so save it inside run:finish or layout:on_first_rank", self.model._name)
  elseif self.parts[name]:is_whole_on_first_rank() then
    return self.parts[name].whole
  end
  return transfer.to(mirror:call(self, "_collect", name), self.model.device)
end

return Spread
