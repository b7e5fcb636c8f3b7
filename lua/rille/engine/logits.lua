--- What few requests want done with their logits: biases before the draw, and the likeliest tokens noted beside it. A
--- pass with either is no graph, since their sizes change.
local create = require("rille.tensor.create")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")

local copy, scatter = kernels.get("copy"), kernels.get("scatter")

---@alias rille.RowsOf fun(t: rille.Tensor): rille.Tensor cuts out the rows of one chunk of draws

---@class rille.LogitWork
---@field package sequences rille.Sequence[]
---@field package bias_ids? rille.Tensor [draws, the most that one has]
---@field package biases? rille.Tensor
---@field package top_ids? rille.Tensor [draws, the most that one wants]
---@field package top_gaps? rille.Tensor their logits less the drawn token's
local LogitWork = {}
LogitWork.__index = LogitWork

---@param self rille.LogitWork
---@param device rille.Device
local function add_biases(self, device)
  local ids, biases, width = {}, {}, 0
  for i, sequence in ipairs(self.sequences) do
    ids[i], biases[i] = {}, {}
    for id, bias in pairs(sequence.request.biases and sequence.request.biases(sequence.tokens) or {}) do
      table.insert(ids[i], id)
      table.insert(biases[i], bias)
    end
    width = math.max(width, #ids[i])
  end
  for i = 1, #ids do
    for column = #ids[i] + 1, width do
      ids[i][column], biases[i][column] = 0, 0
    end
  end
  if width > 0 then
    self.bias_ids = create.tensor(ids, { dtype = "i32", device = device })
    self.biases = create.tensor(biases, { device = device })
  end
end

--- Nil if none of the sequences that draw wants any.
---@param sequences rille.Sequence[]
---@param device rille.Device
---@return rille.LogitWork?
function LogitWork.of(sequences, device)
  local most, is_biased = 0, false
  for _, sequence in ipairs(sequences) do
    most = math.max(most, sequence.request.top_logprobs or 0)
    is_biased = is_biased or sequence.request.biases ~= nil
  end
  if most == 0 and not is_biased then
    return nil
  end
  local self = setmetatable({ sequences = sequences }, LogitWork)
  add_biases(self, device)
  if most > 0 then
    self.top_ids = handle.empty({ #sequences, most }, "i32", device)
    self.top_gaps = handle.empty({ #sequences, most }, "f32", device)
  end
  return self
end

--- The logits to draw from.
---@param logits rille.Tensor
---@param rows rille.RowsOf
---@return rille.Tensor
function LogitWork:biased(logits, rows)
  return self.biases and logits:scatter_add(2, rows(self.bias_ids), rows(self.biases)) or logits
end

---@param logits rille.Tensor
---@param drawn rille.Tensor
---@param rows rille.RowsOf
function LogitWork:find_top(logits, drawn, rows)
  if not self.top_ids then
    return
  end
  local count, top = drawn._count, rows(self.top_ids)
  local rest = handle.view(kernels.copy_of(logits), { count, logits._shape[2], 1 })
  local taken = raw.constant(-math.huge, { count, 1, 1 }, "f32", logits._device)
  for rank = 1, top._shape[2] do
    local best = rest:argmax(2):to("i32")
    copy(raw.narrowed(top, 2, rank, 1), best)
    scatter(rest, handle.view(best, { count, 1, 1 }), taken, "set")
  end
  copy(rows(self.top_gaps), logits:gather(2, top) - logits:gather(2, drawn:unsqueeze(2)))
end

--- After the pass: gives each sequence the likeliest tokens that it wants.
---@param logprobs number[] of the drawn tokens
function LogitWork:deliver(logprobs)
  if not self.top_ids then
    return
  end
  local ids, gaps = self.top_ids:totable(), self.top_gaps:totable()
  for i, sequence in ipairs(self.sequences) do
    local request, top = sequence.request, { ids = {}, logprobs = {} }
    for rank = 1, request.top_logprobs or 0 do
      top.ids[rank] = ids[i][rank]
      top.logprobs[rank] = math.min(0, logprobs[i] + gaps[i][rank] / request.sampling.scoring_temperature)
    end
    sequence.alternatives[#sequence.tokens + 1] = top
  end
end

return LogitWork
