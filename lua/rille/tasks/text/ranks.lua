--- How ranks share out a step's samples. Each prompt is sampled on one rank, and then every rank learns all groups. So
--- advantages, totals and minibatches are those of one rank, and training is shared evenly whoever sampled what.
local MicroBatch = require("rille.tasks.text.training.micro_batch")
local check = require("rille.base.check")
local tables = require("rille.base.tables")
local units = require("rille.tasks.text.training.units")

local ranks = {}

--- Whether this rank samples the prompt of that number.
---@param layout rille.Layout
---@param number integer from 1
---@return boolean
function ranks.is_own(layout, number)
  return (number - 1) % layout.size == layout.rank
end

--- A copy of the group that belongs to these rows, or to none. Every rank has the data, so a row need not travel.
---@param group rille.Group
---@param rows? rille.Rows
---@return rille.Group
local function with_rows(group, rows)
  local row = rows and rows:get(group.row_number)
  local copy = tables.overlay({}, group)
  copy.rows = rows
  copy.samples = {}
  copy.discarded = group.discarded and tables.map(group.discarded, with_rows, rows)
  for i, sample in ipairs(group.samples) do
    copy.samples[i] = tables.overlay({}, sample)
    copy.samples[i].row = row
  end
  return copy
end

--- The groups of all ranks, by number. Every rank must call it; if one has failed, it raises on all.
---@param layout rille.Layout
---@param rows rille.Rows which the prompts are from
---@param ok boolean
---@param own any this rank's groups by number, or else its error
---@return table<integer, rille.Group>
function ranks.gather_groups(layout, rows, ok, own)
  local sent = ok and {} or own
  if ok and layout.size > 1 then
    for number, group in pairs(own) do
      sent[number] = with_rows(group)
    end
  end
  local all = {}
  for _, part in ipairs(layout:_gather_rollouts(ok, sent)) do
    for number, group in pairs(part) do
      all[number] = own[number] or with_rows(group, rows)
    end
  end
  return tables.overlay(all, own)
end

--- The share of each unit, from 1. They stay in order, so that most still share their prompt, and each share gets
--- about as many tokens.
---@param list rille.SampleUnit[]
---@param shares integer
---@return integer[]
local function shares_of(list, shares)
  local middles, total = {}, 0
  for i, unit in ipairs(list) do
    if i == 1 or unit.group ~= list[i - 1].group then
      total = total + #unit.group.prompt
    end
    middles[i] = total + unit.length / 2
    total = total + unit.length
  end
  local share_of = {}
  for i, middle in ipairs(middles) do
    share_of[i] = math.min(shares, math.floor(shares * middle / total) + 1)
  end
  return share_of
end

--- This rank's micro-batches. Every rank gets as many, filled up with empty ones, since their passes go in step.
---@param layout rille.Layout
---@param list rille.SampleUnit[]
---@param max_tokens integer
---@return rille.MicroBatch[]
function ranks.micro_batches(layout, list, max_tokens)
  local packed, most = {}, 0
  for share, part in ipairs(units.deal(list, shares_of(list, layout.shares), layout.shares)) do
    packed[share] = MicroBatch.pack(part, max_tokens)
    most = math.max(most, #packed[share])
  end
  local own = packed[layout.share]
  for i = 1, most do
    own[i] = own[i] or MicroBatch.new()
    own[i].is_dealt = true
  end
  return own
end

--- Gives every rank the fields that each has set on the samples of its own micro-batches.
---@param layout rille.Layout
---@param samples rille.ScoredSample[]
---@param batches rille.MicroBatch[]
---@param fields string[]
function ranks.exchange(layout, samples, batches, fields)
  local own, is_own = {}, {}
  for _, batch in ipairs(check.list(batches, "exchange: the batches")) do
    tables.overlay(is_own, tables.set(batch.samples))
  end
  for _, field in ipairs(check.list(fields, "exchange: the fields")) do
    own[field] = {}
    for i, sample in ipairs(samples) do
      if is_own[sample] then
        own[field][i] = { sample[field] } -- in a list, so that nil travels too
      end
    end
  end
  for _, part in ipairs(layout:gather(own)) do
    for field, values in pairs(part) do
      for i, value in pairs(values) do
        samples[i][field] = value[1]
      end
    end
  end
end

return ranks
