--- The results of a rollout's matrix products, kept for the training pass. That would compute the very same bits, so it
--- can look them up instead; the cheap ops between the products run again, and build the tape as always. Every sequence
--- prefix that went through the model has a place, until there are `capacity` of them. The head's results are kept too.
local Batch = require("rille.models.batch")
local create = require("rille.tensor.create")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local tables = require("rille.base.tables")
local task_local = require("rille.base.task_local")
local transfer = require("rille.tensor.transfer")

local ADVICE = "lower --keep-activations"

local gather, scatter = kernels.get("gather"), kernels.get("scatter")

--- What the kernel `token_logprobs` gave for a token, and at which temperature.
---@alias rille.KeptDraw { temperature: number, logprob: number, entropy: number, scale: number[] }

--- The head's results for these rows of a batch and their next ids, if all were kept.
---@alias rille.DrawFinder fun(rows: integer[], ids: integer[], temperature: number): rille.HeadResults?

--- What an engine has kept of its rollout, for the scoring option `activations`.
---@class rille.Activations
---@field lookups integer rows that were looked up so far
---@field overflowed boolean some row has found no room since it was last cleared
---@field package model rille.Model
---@field package capacity integer and the place of rows that find no room
---@field package products table<rille.Tensor, rille.Tensor> by weight, each [1, capacity + 1, outputs]
---@field package children table<number, integer> the place that follows a place with a given id
---@field package by_slot table<integer, integer> the place of what a slot of the KV cache holds
---@field package assigned table<integer, integer> the places of the last pass's rows
---@field package draws table<number, rille.KeptDraw> by a place and the id that was drawn there
---@field package used integer
---@field package version? number
local Activations = { __name = "store of activations" }
Activations.__index = Activations

---@param model rille.Model
---@param capacity integer tokens
---@return rille.Activations
function Activations.new(model, capacity)
  return setmetatable({ model = model, capacity = capacity, products = {}, lookups = 0 }, Activations)
end

function Activations:clear()
  self.children, self.by_slot, self.draws = {}, {}, {}
  self.used = 0
  self.version = self.model._lock:stamp()
  self.overflowed = false
end

--- For when the model has got adapters, which decide what is fused, and so how wide a product is.
function Activations:drop_products()
  for _, kept in pairs(self.products) do
    kept:free()
  end
  self.products = {}
  self:clear()
end

--- The place of each of a batch's rows; nil where it has none.
---@param self rille.Activations
---@param batch rille.Batch
---@param by_key table<integer, integer> the places of the batch's keys, which this adds to
---@param may_add boolean
---@return table<integer, integer>
local function places_of(self, batch, by_key, may_add)
  local places = {}
  batch:each_row(function(row, key, previous_key)
    local parent = not previous_key and -1 or by_key[previous_key]
    local link = parent and Batch.link(parent, batch.ids[row + 1])
    if link and not self.children[link] and may_add and self.used < self.capacity then
      self.children[link] = self.used
      self.used = self.used + 1
    end
    places[row + 1] = link and self.children[link]
    by_key[key] = places[row + 1]
  end)
  return places
end

--- Gives the rows of a rollout's pass their places.
---@param batch rille.Batch
---@param rows integer of the pass, with its padding
---@return integer[] places
function Activations:assign(batch, rows)
  if self.version ~= self.model._lock:stamp() then
    self:clear()
  end
  local assigned, places = places_of(self, batch, self.by_slot, true), {}
  for row = 1, rows do
    places[row] = assigned[row] or self.capacity
  end
  self.assigned = assigned
  for row = 1, #batch.ids do
    self.overflowed = self.overflowed or not assigned[row]
  end
  return places
end

---@param row integer of the last pass
---@param id integer
---@param draw rille.KeptDraw
function Activations:keep_draw(row, id, draw)
  if self.assigned[row + 1] then
    self.draws[Batch.link(self.assigned[row + 1], id)] = draw
  end
end

---@param draws table<number, rille.KeptDraw>
---@param places table<integer, integer> of a batch's rows
---@param device rille.Device
---@return rille.DrawFinder
local function draw_finder(draws, places, device)
  return function(rows, ids, temperature)
    local found = {}
    for i, row in ipairs(rows) do
      found[i] = draws[Batch.link(places[row + 1], ids[i])]
      if not found[i] or found[i].temperature ~= temperature then
        return nil
      end
    end
    local function column(key)
      return create.tensor(tables.pluck(found, key), { device = device })
    end
    return { logprobs = column("logprob"), entropy = column("entropy"), scale = column("scale") }
  end
end

---@param places rille.Tensor
---@param width integer
---@return rille.Tensor
local function as_index(places, width)
  return handle.view(places, { 1, places._count, width }, { 0, 1, 0 })
end

--- Computes each product, and keeps its rows in these places.
---@param places rille.Tensor
---@return rille.ProductHook
function Activations:keeper(places)
  return function(weight, compute)
    local y = compute()
    local width = y._count / places._count
    self.products[weight] = self.products[weight]
      or task_local
        .with("memory_advice", ADVICE, handle.empty, { 1, self.capacity + 1, width }, y._dtype, y._device)
        :keep()
    scatter(self.products[weight], as_index(places, width), raw.reshaped(y, { 1, places._count, width }), "set")
    return y
  end
end

--- Looks each product up; nil unless every row of the batch was kept, from this model's present weights.
---@param model rille.Model
---@param batch rille.Batch
---@return rille.ProductHook?
---@return rille.DrawFinder?
function Activations:finder(model, batch)
  if model ~= self.model or self.version ~= model._lock:stamp() then
    return nil
  end
  local found = places_of(self, batch, {}, false)
  local places, elements = handle.to_fill({ #batch.ids }, "i32")
  for row = 1, #batch.ids do
    if not found[row] then
      return nil
    end
    elements[row - 1] = found[row]
  end
  places = transfer.placed(places, model.device)
  self.lookups = self.lookups + #batch.ids
  local children = self.children
  local function find_product(weight, compute)
    -- A pass gives way between layers, so another task's rollout may have taken the places since.
    if self.children ~= children then
      return compute()
    end
    local kept = self.products[weight]
    return gather(kept, as_index(places, kept._shape[3]))
  end
  return find_product, draw_finder(self.draws, found, model.device)
end

return Activations
