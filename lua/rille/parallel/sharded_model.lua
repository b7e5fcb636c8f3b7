--- The pass object of a model that lies across ranks, by DDP, FSDP, or tensor, context or pipeline parallelism. The
--- architecture is built a second time, on this rank's pieces and with linear layers that talk to the other ranks.
--- Training uses that network. Sampling uses the model's own, on weights that are gathered for it.
local Parameter = require("rille.parallel.fsdp.parameter")
local PipelineLink = require("rille.parallel.pipeline")
local RwLock = require("rille.nn.rw_lock")
local Unit = require("rille.parallel.fsdp.unit")
local autograd = require("rille.tensor.autograd")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local hooks = require("rille.parallel.fsdp.hooks")
local kernels = require("rille.tensor.kernels")
local lora = require("rille.models.lora")
local meta = require("rille.tensor.meta")
local models = require("rille.models")
local raw = require("rille.tensor.raw")
local same_files = require("rille.comm.same_files")
local scope = require("rille.tensor.scope")
local split_batch = require("rille.parallel.context.split_batch")
local split_latents = require("rille.parallel.context.split_latents")
local task_local = require("rille.base.task_local")
local tensor_parallel = require("rille.parallel.tensor_parallel")
local transfer = require("rille.tensor.transfer")

---@class rille.ShardedModel: rille.ModelPass
---@field model rille.BaseModel
---@field layout rille.Layout
---@field params table<string, rille.ShardedParameter>
---@field package units rille.FsdpUnits
---@field package link? rille.PipelineLink under --stages
---@field package local_pass rille.ModelPass through the model's own network
---@field package has_full_weights boolean so that one can run
local ShardedModel = {}
ShardedModel.__index = ShardedModel

--- Few, so that a rank still reads little but its own shard. Any training changes weights all over a file.
local WEIGHT_BYTES_TO_COMPARE = 2 ^ 18

--- Refuses the layouts that would have to carry something between ranks for which they have no way.
---@param model rille.Model
---@param options table<string, any>
local function check_layers(model, options)
  local network = model._network
  local context = options.ring > 1 and "--ring" or options.ulysses > 1 and "--ulysses"
  if context and network.has_fixed_states then
    local text = "%s cannot cut a sequence for the convolution or recurrent layers of %s; use --shard full"
    errors.usage(text, context, model._name)
  elseif options.ring > 1 and network.window then
    errors.usage("--ring does not work with the sliding window of %s; use --ulysses", model._name)
  elseif options.stages and network.links_blocks then
    local text =
      "--stages passes only hidden states on, and %s has per-layer embeddings or shared keys; use --shard full"
    errors.usage(text, model._name)
  end
end

---@param model rille.BaseModel
---@param layout rille.Layout
local function check_fit(model, layout)
  local options = layout.options
  local widths = layout.mesh.widths
  if options.stages and model.kind == "flow" then
    errors.usage("--stages splits language models only, and %s is not one; use --shard full", model._name)
  elseif model.kind ~= "flow" then
    check_layers(model --[[@as rille.Model]], options)
  end
  for _, width in ipairs(widths) do
    local flag = options.stages and "--stages " .. options.stages or "--tensor-parallel " .. width
    tensor_parallel.check(model, width, flag)
  end
  local heads = model._network.heads / widths[1]
  if heads % options.ulysses ~= 0 then
    local text = "--ulysses %d: the %d heads of %s%s do not divide among that many ranks%s"
    local each = widths[1] > 1 and " that each tensor-parallel rank has" or ""
    local advice = model.kind ~= "flow" and "; --ring takes any number" or ""
    errors.usage(text, options.ulysses, heads, model._name, each, advice)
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

--- The block that a weight belongs to, unless the network has another rule; 0 if none.
---@param name string
---@return integer
local function block_of(name)
  return (tonumber(name:match("%.(%d+)%.") or "") or -1) + 1
end

--- As `model:parameters`, without the weights that every rank holds whole as int8.
---@param model rille.BaseModel
---@return fun(): string?, rille.Tensor?
local function unquantized(model)
  local next_weight = model:parameters()
  return function()
    local name, weight = next_weight()
    while weight and weight._int8 do
      name, weight = next_weight()
    end
    return name, weight
  end
end

---@param self rille.ShardedModel
---@param weights rille.Weights
---@param number integer by which the mirror knows this
local function load_shards(self, weights, number)
  local model, mesh = self.model, self.layout.mesh
  local peers_for = tensor_parallel.peer_finder(mesh.training.tensor)
  local place = self.layout.options.offload and "cpu" or model.device
  for layer = 0, #model._network.blocks do
    self.units[layer] = Unit.new()
  end
  model._lock = RwLock.new(model)
  for name, weight in unquantized(model) do
    local layer = (model._network.block_of or block_of)(name)
    local stage = self.link and self.link.stage_of[layer] or 1
    local split = layer > 0 and tensor_parallel.split_of(model, name, mesh.widths[stage]) or { pieces = 1 }
    local param = Parameter.new(mesh, weight, split, stage, { model = number, name = name })
    self.params[name] = param
    local function read_file(range)
      return weights:read(name, range)
    end
    scope(function()
      local read = weight._is_meta and read_file or take_elements(weight)
      if stage == mesh.stage then
        param.tensor_peers = peers_for(split)
        param:load(read, place)
        table.insert(self.units[layer].params, param)
        model._lock:guard(param.shard)
      end
    end)
  end
end

--- What an architecture takes its weights from, for the network that training uses.
---@param self rille.ShardedModel
---@param weights rille.Weights
---@return table
local function working_weights(self, weights)
  local model = self.model
  local function working(name)
    return self.params[name] and self.params[name].working or model._weights[name]
  end
  local function linear(_, name)
    local whole, name_a, name_b = model._linears[name], lora.names(name)
    local fields = { weight = working(whole.weight._parameter_name), bias = working(name .. ".bias") }
    local piece = setmetatable(fields, getmetatable(whole))
    piece.in_out = whole.in_out
    piece.adapter = working(name_a) and lora.adapter(working(name_a), working(name_b), whole.adapter)
    local initial = piece.adapter and self.params[name_a].shard and whole.adapter.initial
    if initial then -- which is small, and so is not sharded
      local a, b = self.params[name_a]:piece_of(initial.a), self.params[name_b]:piece_of(initial.b)
      piece.adapter.initial = { a = a:keep(), b = b:keep() }
    end
    return tensor_parallel.wrap(whole.split, piece, self.layout.mesh.training.tensor)
  end
  return {
    device = model.device,
    dtype = model.dtype,
    take = function(_, name)
      return working(name)
    end,
    constant = function(_, name)
      return weights.constants[name]
    end,
    carry = function() end,
    linear = linear,
    stack = linear,
  }
end

--- Every rank must call it.
---@param layout rille.Layout
---@param request rille.ModelRequest
---@return any model
function ShardedModel.load(layout, request)
  local mesh = layout.mesh
  local model, weights, build = models._outline(request.name, request.options)
  check_fit(model, layout)
  same_files(mesh.world, { model._source.folder .. "/config.json", unpack(weights.paths) }, WEIGHT_BYTES_TO_COMPARE)
  if request.lora then
    model:_ensure_lora(request.lora)
  end
  local self = setmetatable({ model = model, layout = layout, params = {}, units = {} }, ShardedModel)
  self.local_pass = model._pass
  self.link = mesh.stages and PipelineLink.new(self)
  self.can_capture_graphs = not self.link
  self.has_full_weights = layout:_has_full_weights()
  local advice = "the weights do not fit: use more ranks with --shard full, or a smaller --model"
  task_local.with("memory_advice", advice, load_shards, self, weights, layout.mirror:add(self))
  self.network = build(working_weights(self, weights))
  model._pass = self
  return model
end

--- Lets go of all that was gathered, which an update is about to outdate.
function ShardedModel:release()
  for layer = 0, #self.units do
    self.units[layer]:reshard()
  end
  if self.link then
    self.link:forget_passes()
  end
end

---@param self rille.ShardedModel
---@return rille.Gather conclude for each of its results
local function begin_training_pass(self)
  local layout = self.layout
  local groups = layout.mesh.training
  if layout.mirror.is_leading and not self.link and (layout.context or groups.shards.size * groups.tensor.size > 1) then
    errors.raise("a pass through %s takes several ranks, so rank 0 cannot make one alone", self.model._name)
  end
  layout.passes = layout.passes + 1
  return function(result)
    return hooks.conclude(self.units, result)
  end
end

function ShardedModel:split_batch(batch)
  return split_batch(self.network, batch, self.layout.context, self.model.device, begin_training_pass(self))
end

function ShardedModel:split_latents(inputs)
  return split_latents(inputs, self.layout.context, begin_training_pass(self))
end

function ShardedModel:walk(embed, run_block, rows, options)
  if self.link then
    run_block = self.link:through_stages(run_block, assert(rows), assert(options))
  end
  local keeps_weights = autograd.is_recording() and self.layout.options.shard == "hybrid_zero2"
  return hooks.walk(self.units, embed, run_block, not keeps_weights)
end

--- With a whole copy of the weights each, ranks decode without each other. Pipeline stages decode together.
function ShardedModel:gather_weights()
  if self.has_full_weights or self.link then
    return nil
  end
  self:release()
  local gathered = {}
  local function release()
    self.has_full_weights = false
    for _, weight in ipairs(gathered) do
      meta.empty(weight)
    end
  end
  local ok, err = xpcall(function()
    for name, weight in self.model:parameters() do
      local param = self.params[name]
      if param.shard ~= weight then
        task_local.with("memory_advice", "a rollout needs one whole copy of the weights on each rank", scope, function()
          meta.fill(weight, param:full_of(transfer.to(param.shard, weight._device), param.mesh.rollout))
        end)
        gathered[#gathered + 1] = weight
      end
    end
  end, errors.trace)
  if not ok then
    release()
    error(err, 0)
  end
  self.has_full_weights = true
  return release
end

function ShardedModel:for_sampling()
  if self.has_full_weights then
    return self.local_pass
  elseif not self.link then
    errors.raise("no rank has the whole of %s, so all must sample together, with job:roll_out", self.model._name)
  end
  return self
end

function ShardedModel:sampling_ranks(layer)
  if self.link then
    return self.link:sampling_ranks(layer)
  end
  return 1
end

---@param name string
---@return rille.Tensor?
function ShardedModel:_collect(name)
  return self.params[name]:collect(self.params[name].shard, self.model.dtype)
end

function ShardedModel:full_weight(name)
  local mirror = self.layout.mirror
  if not mirror.is_leading then
    errors.raise("%s lies across ranks, so save it inside run:finish or layout:on_first_rank", self.model._name)
  elseif not self.params[name] then
    return self.local_pass:full_weight(name)
  elseif self.params[name]:is_full_on_first_rank() then
    return self.params[name].full
  end
  return transfer.to(mirror:call(self, "_collect", name), self.model.device)
end

function ShardedModel:check_can_add_adapters()
  errors.raise("%s lies across ranks already; ask for adapters when it is loaded, as --lora does", self.model._name)
end

function ShardedModel:load_alike(name)
  return self.layout:load_model(name, self.model._load_options)
end

return ShardedModel
