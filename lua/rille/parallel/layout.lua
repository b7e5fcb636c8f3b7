--- What a recipe calls to run the same on one rank and on many. Every rank runs the recipe and knows all the samples;
--- they share out the sampling, the micro-batches and the weights.
local Group = require("rille.comm.group")
local Mirror = require("rille.parallel.mirror")
local Optimizer = require("rille.parallel.fsdp.optimizer")
local ShardedModel = require("rille.parallel.sharded_model")
local async = require("rille.base.async")
local check = require("rille.base.check")
local context = require("rille.parallel.context")
local declared = require("rille.base.options")
local device = require("rille.tensor.device")
local errors = require("rille.base.errors")
local flags = require("rille.parallel.options")
local device_mesh = require("rille.parallel.device_mesh")
local json = require("rille.base.json")
local messages = require("rille.comm.messages")
local models = require("rille.models")
local mpi = require("rille.comm.mpi")
local optim = require("rille.nn.optim")
local scope = require("rille.tensor.scope")
local task_local = require("rille.base.task_local")
local schedule = require("rille.parallel.pipeline_schedule")

--- How a recipe's work lies across ranks. Every rank must make the same calls in the same order; on one rank they do
--- the plain thing.
---@class rille.Layout
---@field rank integer this one's place among the ranks that run the recipe; under `--stages` only rank 0 does
---@field size integer the number of those ranks
---@field shares integer how many micro-batches run side by side
---@field share integer which of them is this rank's, from 1
---@field mesh rille.DeviceMesh
---@field mirror rille.Mirror
---@field context? rille.ContextParallel
---@field options table<string, any>
---@field passes integer through its models, so far
---@field shared_failure? string the last error that all ranks are known to have raised
---@field package is_plain boolean one rank, with its weights where they are used
local Layout = { __name = "layout" }
Layout.__index = Layout

--- Every rank must call it.
---@param world rille.ProcessGroup
---@param options table<string, any> with those of `flags.OPTIONS`
---@return rille.Layout
function Layout.new(world, options)
  local groups = device_mesh.new(world, options)
  local self =
    setmetatable({ mesh = groups, options = options, mirror = Mirror.new(world:split(0)), passes = 0 }, Layout)
  self.rank, self.size, self.shares, self.share =
    groups.team.rank, groups.team.size, groups.data.size, groups.data.rank + 1
  self.is_plain = world.size == 1 and not options.offload
  if groups.context.size > 1 then
    self.context = context.new(groups.context, { ulysses = options.ulysses, ring = options.ring })
  end
  self.mirror:add(self)
  return self
end

--- Returns on the ranks that run the recipe. The middle stages of a split model serve the edge, and end the script.
function Layout:_take_role()
  if self.mesh.stage > 1 then
    async.defer_interrupts(function() end) -- the edge decides when to stop
    self.mirror:follow()
    errors.finished("")
  elseif self.mesh.stages then
    self.mirror.is_leading = true
    mpi.at_finish(function()
      self.mirror:dismiss({})
    end)
  end
end

---@type rille.Layout?
local lone

--- Makes the layout of all ranks that these options ask for, which `Layout.of` then gives. Every rank must call it.
---@param options table<string, any>
---@return rille.Layout
function Layout._start(options)
  local shared = async._shared()
  local layout = Layout.new(require("rille.parallel").world(), options._layout)
  shared.layouts = shared.layouts or {}
  shared.layouts[json.encode(options._layout)] = layout
  return layout
end

--- The script's layout for options from `rille.run.options`, or a copy of them; for any others, that of one rank.
---@param options table<string, any>
---@return rille.Layout
function Layout.of(options)
  if options._layout then
    local layouts = async._shared().layouts or {}
    return layouts[json.encode(options._layout)] or Layout._start(options)
  end
  lone = lone or Layout.new(Group.new(0, 1), declared.declare(flags.OPTIONS):defaults())
  return lone
end

---@alias rille.ModelRequest { name: string, options: rille.ModelOptions, lora: table? }

---@param request rille.ModelRequest
---@return any model
function Layout:_load_model(request)
  return ShardedModel.load(self, request)
end

--- Whether each rank holds all of a model's weights all the time.
---@return boolean
function Layout:_has_full_weights()
  return not (self.mesh.is_sharded or self.mesh.stages) and self.mesh.widths[1] == 1
end

---@param quantize? string
function Layout:_check_quantize(quantize)
  if quantize and not self:_has_full_weights() then
    errors.usage("--quantize needs whole weights on each rank: no --shard, --offload, --tensor-parallel or --stages")
  end
end

--- As `rille.models.load`, with each rank holding its shard. `lora` is what `model:add_lora` takes, and must fit an
--- adapter that comes with the model. The kind is "language" unless it is "reward" or "flow".
---@param name string
---@param options? table `dtype`, `device`, `kind`, `max_length`, `quantize`, `seed` and `lora`
---@return any model
function Layout:load_model(name, options)
  check.self(self, Layout, "load_model")
  local known = { "dtype", "device", "kind", "max_length", "quantize", "seed", "lora" }
  options = check.options(options, known, "load_model")
  local kind = check.one_of(options.kind or "language", { "language", "reward", "flow" }, "load_model: kind")
  local plain =
    { dtype = options.dtype, device = options.device or device.default(), kind = kind, max_length = options.max_length }
  plain.quantize = options.quantize
  plain.seed = options.seed
  self:_check_quantize(options.quantize)
  if not self.is_plain then
    return self.mirror:call(self, "_load_model", { name = name, options = plain, lora = options.lora })
  end
  local model = models.load(name, plain)
  if options.lora then
    model:_ensure_lora(options.lora)
  end
  return model
end

---@param request rille.OptimizerRequest
function Layout:_follow_optimizer(request)
  Optimizer.follow(self, request)
end

--- As `rille.optim.adamw`, on the sum of the ranks' gradients. Weights that are no model's start as rank 0 has them.
---@param network table|function
---@param options? rille.AdamWOptions
---@return rille.AdamW
function Layout:adamw(network, options)
  check.self(self, Layout, "adamw")
  return self.is_plain and optim.adamw(network, options) or Optimizer.new(self, network, options)
end

local ON_EMPTY_BATCH = "on an empty micro-batch, which a rank with less work than the others gets; its loss must be a "
  .. "0 that comes from the model, such as the sum of its log-probs"

--- Gradient accumulation: calls `fn(batch, ...)` for each micro-batch, in a scope. Gradients start on their way to the
--- other ranks during the last one's backward, and pipeline stages work on several at once.
---@param batches any[] from `job:micro_batches`
---@param fn fun(batch: any, ...)
---@param ... any more arguments for `fn`
function Layout:each(batches, fn, ...)
  check.self(self, Layout, "each")
  local more = { n = select("#", ...), ... }
  local function run_batch(batch)
    local passes = self.passes
    local samples = self.shares > 1 and type(batch) == "table" and batch.samples
    if samples and not batch.is_dealt then
      errors.raise("each: these batches would train every sample on every rank; take them from job:micro_batches")
    end
    local is_empty = samples and #samples == 0
    task_local.with("is_last_batch", batch == batches[#batches], scope, function()
      if is_empty then
        errors.at(ON_EMPTY_BATCH, fn, batch, unpack(more, 1, more.n))
      else
        fn(batch, unpack(more, 1, more.n))
      end
    end)
    if is_empty and self.passes == passes then
      errors.raise("each: an empty batch must go through the model too, since the ranks make their passes together")
    end
  end
  if self.mesh.stages then
    return schedule.each(check.list(batches, "each: the batches"), self.mesh.stages.count, run_batch)
  end
  for _, batch in ipairs(check.list(batches, "each: the batches")) do
    run_batch(batch)
  end
end

--- A value from each set of ranks that has micro-batches of its own, in their order. All ranks get the same list.
---@param value any plain data
---@return any[]
function Layout:gather(value)
  check.self(self, Layout, "gather")
  local sharing = self.size / self.shares
  local all = messages.gather(self.mesh.team, self.rank % sharing == 0 and { value } or {})
  local values = {}
  for share = 1, self.shares do
    values[share] = all[(share - 1) * sharing + 1][1]
  end
  return values
end

--- Adds up figures that each rank has for its own micro-batches.
---@param figures table<string, number>
---@return table<string, number>
function Layout:sum(figures)
  check.self(self, Layout, "sum")
  local sums = {}
  for _, part in ipairs(self:gather(check.type(figures, "table", "sum: the figures"))) do
    for _, name in ipairs(json.keys(part)) do
      sums[name] = (sums[name] or 0) + check.type(part[name], "number", "sum: " .. name)
    end
  end
  return sums
end

--- The largest of the ranks' numbers.
---@param number number
---@return number
function Layout:max(number)
  check.self(self, Layout, "max")
  local largest = -math.huge
  for _, each in ipairs(messages.gather(self.mesh.team, check.type(number, "number", "max: its argument"))) do
    largest = math.max(largest, each)
  end
  return largest
end

--- Calls `fn` on rank 0 alone, where it can save models and optimizers. Every rank gets its first result.
---@param fn function
---@return any
function Layout:on_first_rank(fn)
  check.self(self, Layout, "on_first_rank")
  check.type(fn, "function", "on_first_rank: its argument")
  if self.is_plain then
    return (fn())
  end
  return self.mirror:lead(fn)
end

--- Every rank's part of a rollout, from what `try_rollout` gave each. If one has failed, all raise its error.
---@param ok boolean
---@param result any
---@return any[]
function Layout:_gather_rollouts(ok, result)
  local function own_part()
    if not ok then
      error(result, 0)
    end
    return result
  end
  return messages.gather_results(self.mesh.samplers, own_part, function(message)
    self.shared_failure = message
  end)
end

return Layout
