--- The model runner: puts a plan through the model, with the KV cache, and draws each sequence's next token.
local Bundle = require("rille.tensor.bundle")
local Cache = require("rille.models.kv_cache")
local Graphs = require("rille.engine.graphs")
local InputBuffers = require("rille.engine.input_batch")
local LogitWork = require("rille.engine.logits")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")

local copy, sample, token_logprobs = kernels.get("copy"), kernels.get("sample"), kernels.get("token_logprobs")

---@class rille.Runner
---@field cache rille.KvCache
---@field graphs? rille.DecodeGraphs
---@field package inputs rille.InputBuffers
---@field package activations? rille.Activations
---@field package model rille.Model
---@field package lora? rille.LoraSettings that the graphs were recorded with
local Runner = { CACHE_GROWTH = 1.5 }
Runner.__index = Runner

---@param model rille.Model
---@param use_graph_capture boolean
---@param activations? rille.Activations
---@return rille.Runner
function Runner.new(model, use_graph_capture, activations)
  local runner = setmetatable({ model = model, activations = activations, cache = Cache.new(model) }, Runner)
  if use_graph_capture and model._pass.can_capture_graphs then
    runner.graphs = Graphs.new(function(inputs)
      return runner:forward(inputs)
    end)
  end
  runner.inputs = InputBuffers.new(model.device, function()
    runner:forget_graphs()
  end)
  return runner
end

--- Grows each of the cache's pools until it has this many slots. Keys grow by half, or to the limit; states are large,
--- and come a group at a time.
---@param needed rille.ByPool
---@param limits rille.SchedulerLimits
function Runner:reserve(needed, limits)
  for pool, slots in pairs(needed) do
    local capacity = self.cache.capacity[pool]
    if slots > capacity then
      self:forget_graphs()
      local limit = math.floor(limits.cache_tokens / limits.slot_tokens[pool])
      local ample = pool == "state" and 0 or math.max(math.floor(capacity * Runner.CACHE_GROWTH), 256)
      self.cache:grow(pool, math.max(slots, slots <= limit and math.min(ample, limit) or ample))
    end
  end
end

--- For when a pass has failed, perhaps for lack of memory, or before its inputs had arrived.
function Runner:clear()
  self:forget_graphs()
  self.cache:clear()
  self.inputs:clear()
end

--- For when a tensor that they use is replaced.
function Runner:forget_graphs()
  if self.graphs then
    self.graphs:clear()
  end
end

--- The `ids`, `logprobs` and `entropy` of a pass, and if activations are kept the head's `scale`, for backward.
---@alias rille.Draws { bundle: rille.Bundle, memory: rille.Tensor }

--- All the kernels of a pass. It reads no tensor's elements, so it can be recorded.
---@param inputs rille.InputBatch
---@param work? rille.LogitWork
---@return rille.Draws
function Runner:forward(inputs, work)
  local products = self.activations and self.activations:keeper(inputs.places)
  local hidden = self.model:_hidden(inputs.rows, { products = products, cache = self.cache })
  local count, bundle = inputs.sources._count, Bundle.new()
  bundle:add("ids", "i32", { count })
  bundle:add("logprobs", "f32", { count })
  bundle:add("entropy", "f32", { count })
  if self.activations then
    bundle:add("scale", "f32", { count, 2 })
  end
  local memory = handle.empty({ bundle.bytes }, "u8", self.model.device)
  local draws = bundle:tensors(memory)
  self.model._network.head:each_chunk(hidden, inputs.sources, function(logits, rows)
    local biased = work and work:biased(logits, rows) or logits
    local top_p, top_k, min_p = rows(inputs.top_p), rows(inputs.top_k), rows(inputs.min_p)
    local ids = sample(biased, rows(inputs.temperature), top_p, top_k, min_p, rows(inputs.streams))
    if work then
      work:find_top(logits, ids, rows)
    end
    local logprobs, entropy, scale = token_logprobs(logits, ids, rows(inputs.scoring_temperature))
    copy(rows(draws.ids), ids)
    copy(rows(draws.logprobs), logprobs)
    copy(rows(draws.entropy), entropy)
    if draws.scale then
      copy(rows(draws.scale), scale)
    end
  end)
  return { bundle = bundle, memory = memory }
end

--- One draw for each of the plan's sequences, and perhaps more. Call it with recording off, inside a scope.
---@param plan rille.Plan
---@return integer[] ids
---@return number[] logprobs
---@return number[] entropy
function Runner:run(plan)
  if self.lora ~= self.model.lora then -- a replay would leave the adapters out
    self:forget_graphs()
    self.lora = self.model.lora
    if self.activations then
      self.activations:drop_products()
    end
  end
  local work = LogitWork.of(plan.sequences, self.model.device)
  local graph_rows = self.graphs and plan.prefilled == 0 and not work and Graphs.bucket(#plan.sequences) or nil
  local inputs = self.inputs:fill(plan, graph_rows, self.cache.capacity, self.activations)
  local draws = graph_rows and self.graphs:run(inputs) or self:forward(inputs, work)
  local results = draws.bundle:read(draws.memory)
  local ids, logprobs, entropy = results.ids, results.logprobs, results.entropy
  if work then
    work:deliver(logprobs)
  end
  if self.activations then
    for i, sequence in ipairs(plan.sequences) do
      local temperature = sequence.request.sampling.scoring_temperature
      local scale = { results.scale[2 * i - 1], results.scale[2 * i] }
      local draw = { temperature = temperature, logprob = logprobs[i], entropy = entropy[i], scale = scale }
      self.activations:keep_draw(plan.rows[i], ids[i], draw)
    end
  end
  return ids, logprobs, entropy
end

return Runner
