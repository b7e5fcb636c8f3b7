--- A unit is the least that a micro-batch, a minibatch or a rank can be given. It is one sample, or all the samples
--- of a group that is `indivisible`, as a loss that compares two answers needs them.
local tables = require("rille.base.tables")

local units = {}

---@class rille.SampleUnit
---@field group rille.Group
---@field samples rille.ScoredSample[]
---@field length integer their tokens, without the prompt's

--- A sample's tokens, and those that tools put between them.
---@param sample rille.ScoredSample
---@return integer
function units.length_of(sample)
  local length = #sample.tokens
  for _, insert in pairs(sample.inserts or {}) do
    length = length + #(insert.prompt or insert)
  end
  return length
end

--- The units of these groups, in order.
---@param groups rille.Group[]
---@param wanted? fun(sample: rille.ScoredSample): boolean a unit is taken if any of its samples is; all by default
---@return rille.SampleUnit[]
function units.of(groups, wanted)
  local list = {}
  for _, group in ipairs(groups) do
    for _, samples in ipairs(group.indivisible and { group.samples } or tables.parts(group.samples, 1)) do
      local length, is_wanted = 0, false
      for _, sample in ipairs(samples) do
        length = length + units.length_of(sample)
        is_wanted = is_wanted or not wanted or wanted(sample)
      end
      if is_wanted then
        table.insert(list, { group = group, samples = samples, length = length })
      end
    end
  end
  return list
end

--- Deals the units into parts, and keeps their order within each.
---@param list rille.SampleUnit[]
---@param part_of integer[] for each unit, from 1 to `count`
---@param count integer
---@return rille.SampleUnit[][]
function units.deal(list, part_of, count)
  local parts = {}
  for part = 1, count do
    parts[part] = {}
  end
  for i, unit in ipairs(list) do
    table.insert(parts[part_of[i]], unit)
  end
  return parts
end

--- New groups that hold just these units.
---@param list rille.SampleUnit[]
---@return rille.Group[]
function units.regroup(list)
  local groups = {}
  for i, unit in ipairs(list) do
    local group = unit.group
    if i == 1 or group ~= list[i - 1].group then
      table.insert(groups, { prompt = group.prompt, samples = {}, rows = group.rows, indivisible = group.indivisible })
    end
    tables.extend(groups[#groups].samples, unit.samples)
  end
  return groups
end

return units
