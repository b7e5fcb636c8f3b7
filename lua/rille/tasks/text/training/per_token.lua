--- Samples laid end to end, to move per-token numbers between one tensor and the samples' own lists.
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")

--- Moves per-token numbers between one tensor and the samples' own lists.
---@class rille.PackedSamples
---@field samples rille.ScoredSample[]
---@field offsets integer[] where each sample's tokens start, from 0, and their total
---@field cut_off boolean[] whether each sample reached the length limit
local Packed = { __name = "packed samples" }
Packed.__index = Packed

--- Lays samples end to end.
---@param samples rille.ScoredSample[]
---@return rille.PackedSamples
function Packed.new(samples)
  local offsets, cut_off = { 0 }, {}
  for i, sample in ipairs(samples) do
    offsets[i + 1] = offsets[i] + #sample.tokens
    cut_off[i] = sample.finish == "length"
  end
  return setmetatable({ samples = samples, offsets = offsets, cut_off = cut_off }, Packed)
end

--- The samples' lists of that name, as one f32 tensor.
---@param field string
---@return rille.Tensor
function Packed:join(field)
  local values = {}
  for _, sample in ipairs(self.samples) do
    tables.extend(values, sample[field])
  end
  return tensors.tensor(values)
end

--- An f32 tensor with an entry per token: each sample's number of that name at its last token, and 0 elsewhere.
---@param field string
---@return rille.Tensor
function Packed:at_ends(field)
  local values = {}
  for _, sample in ipairs(self.samples) do
    for t = 1, #sample.tokens do
      values[#values + 1] = t == #sample.tokens and sample[field] or 0
    end
  end
  return tensors.tensor(values)
end

--- Gives each sample its part of each tensor, as a list under that name. A tensor has an entry for each token,
--- or one more than that for each sample.
---@param fields table<string, rille.Tensor>
function Packed:split(fields)
  local count, tokens = #self.samples, self.offsets[#self.offsets]
  for _, field in ipairs(json.keys(fields)) do
    local values = fields[field]:totable()
    if #values ~= tokens and #values ~= tokens + count then
      errors.raise("split: %s has %d entries, but the %d samples have %d tokens", field, #values, count, tokens)
    end
    local extra = #values > tokens and 1 or 0
    for i, sample in ipairs(self.samples) do
      sample[field] = table.move(values, self.offsets[i] + (i - 1) * extra + 1, self.offsets[i + 1] + i * extra, 1, {})
    end
  end
end

--- Gives each sample the mean of one of its lists.
---@param field string
---@param name string for the mean
function Packed:average(field, name)
  for _, sample in ipairs(self.samples) do
    sample[name] = tables.sum(sample[field]) / #sample[field]
  end
end

return Packed
