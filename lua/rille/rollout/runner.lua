--- Runs a scheduler's plan through the model, with the KV cache, and draws each sequence's next token.
local create = require("rille.tensor.create")
local dtypes = require("rille.tensor.dtypes")
local handle = require("rille.tensor.handle")
local head = require("rille.ops.head")
local kernels = require("rille.kernels")
local raw = require("rille.tensor.raw")
local scope = require("rille.scope")

local copy, scatter = kernels.get("copy"), kernels.get("scatter")
local sample, token_logprobs = kernels.get("sample"), kernels.get("token_logprobs")

---@class rille.Runner
---@field capacity integer slots in the cache
---@field package model rille.Model
---@field package cache rille.Tensor[] keys and values of each layer in turn, each [slots, kv_heads, head_width]
local Runner = {}
Runner.__index = Runner

---@param model rille.Model
---@return rille.Runner
function Runner.new(model)
  return setmetatable({ model = model, cache = {}, capacity = 0 }, Runner)
end

---@return integer
function Runner:bytes_per_token()
  local network = self.model._network
  return 2 * #network.blocks * network.kv_heads * network.head_width * dtypes.INFO[self.model.dtype].size
end

--- Grows the cache, by half at least, until it has this many slots.
---@param slots integer
function Runner:reserve(slots)
  if slots <= self.capacity then
    return
  end
  local network, capacity = self.model._network, math.max(slots, math.floor(self.capacity * 1.5), 256)
  for i = 1, 2 * #network.blocks do
    local old, new = self.cache[i], handle.empty({ capacity, network.kv_heads, network.head_width }, self.model.dtype)
    if old then
      copy(raw.narrowed(new, 1, 1, self.capacity), raw.narrowed(old, 1, 1, self.capacity))
      old:free()
    end
    self.cache[i] = new:keep()
  end
  self.capacity = capacity
end

--- Writes rows into their slots of one cache tensor, and returns that.
---@param cache rille.Tensor
---@param rows rille.Tensor
---@param slots rille.Tensor
---@return rille.Tensor
local function write(cache, rows, slots)
  local width = rows._shape[2] * rows._shape[3]
  local shape = { 1, slots._count, width }
  local index = handle.view(slots, shape, { 0, 1, 0 })
  scatter(handle.view(cache, { 1, cache._shape[1], width }), index, raw.reshaped(rows, shape), "set")
  return cache
end

---@class rille.Draw
---@field id integer
---@field logprob number
---@field entropy number

--- Draws for the plan's sequences `first` to `last`. A group's first tokens share one row of logits.
---@param weight rille.Tensor
---@param hidden rille.Tensor
---@param plan rille.Plan
---@param first integer
---@param last integer
---@param draws rille.Draw[]
local function draw(weight, hidden, plan, first, last, draws)
  local rows, picks, temperatures, scoring, top_p, top_k, streams = {}, {}, {}, {}, {}, {}, {}
  for i = 1, last - first + 1 do
    local sequence, row = plan.sequences[first + i - 1], plan.rows[first + i - 1]
    local request = sequence.request
    if row ~= rows[#rows] then
      rows[#rows + 1] = row
    end
    picks[i], top_p[i], top_k[i] = #rows - 1, request.sampling.top_p, request.sampling.top_k
    temperatures[i], scoring[i] = request.sampling.temperature, request.sampling.scoring_temperature
    streams[i] = { request.seed, #sequence.tokens, sequence.member, request.key, request.step }
  end
  local logits = head.logits(hidden:index_select(1, rows), weight)
  logits = #rows < #picks and logits:index_select(1, picks) or logits
  local tensor = create.tensor
  local ids = sample(
    logits,
    tensor(temperatures),
    tensor(top_p),
    tensor(top_k, { dtype = "i32" }),
    tensor(streams, { dtype = "i64" })
  )
  local logprobs, entropies = token_logprobs(logits, ids, tensor(scoring))
  logprobs, entropies = logprobs:totable(), entropies:totable()
  for i, id in ipairs(ids:totable()) do
    draws[first + i - 1] = { id = id, logprob = logprobs[i], entropy = entropies[i] }
  end
end

--- One draw for each of the plan's sequences. Call it with recording off, inside a scope.
---@param plan rille.Plan
---@return rille.Draw[]
function Runner:run(plan)
  local slots = create.indices(plan.slots, "slots")
  local hidden = self.model:_hidden(plan.batch, {
    store = function(layer, k, v)
      return write(self.cache[2 * layer - 1], k, slots), write(self.cache[2 * layer], v, slots)
    end,
  })
  local weight, draws = self.model._network.head, {}
  local at_once = head.chunk_rows(weight)
  for first = 1, #plan.sequences, at_once do
    scope(draw, weight, hidden, plan, first, math.min(#plan.sequences, first + at_once - 1), draws)
  end
  return draws
end

return Runner
