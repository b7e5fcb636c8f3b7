--- How ranks share out a step's samples. Each prompt is sampled on one rank, and then every rank learns all groups. So
--- advantages, totals and minibatches are those of one rank, and training is shared evenly whoever sampled what.
local MicroBatch = require("rille.tasks.text.training.micro_batch")
local check = require("rille.base.check")
local tables = require("rille.base.tables")

local sharing = {}

--- Whether this rank samples the prompt of that number.
---@param layout rille.Layout
---@param number integer from 1
---@return boolean
function sharing.is_own(layout, number)
  return (number - 1) % layout.size == layout.rank
end

--- A copy of the group that belongs to these rows, or to none. Every rank has the data, so a row need not travel.
---@param group rille.Group
---@param rows? rille.Rows
---@return rille.Group
local function with_rows(group, rows)
  local copy, row = tables.overlay({}, group), rows and rows:get(group.row_number)
  copy.rows, copy.samples, copy.discarded = rows, {}, group.discarded and {}
  for i, sample in ipairs(group.samples) do
    copy.samples[i] = tables.overlay({}, sample)
    copy.samples[i].row = row
  end
  for i, discarded in ipairs(group.discarded or {}) do
    copy.discarded[i] = with_rows(discarded, rows)
  end
  return copy
end

--- The groups that all ranks produce, by number. Every rank must call it; if `produce` fails on one, it raises on all.
---@param job rille.Job
---@param rows rille.Rows which the prompts are from
---@param produce fun(): table<integer, rille.Group> this rank's
---@return table<integer, rille.Group>
function sharing.gather_groups(job, rows, produce)
  local layout, all = job.layout, {}
  local parts = job.engine:_with_weights(function()
    return layout:_gather_rollouts(function()
      local sent = {}
      for number, group in pairs(produce()) do
        all[number], sent[number] = group, layout.size > 1 and with_rows(group) or nil
      end
      return sent
    end)
  end)
  for _, part in ipairs(parts) do
    for number, group in pairs(part) do
      all[number] = all[number] or with_rows(group, rows)
    end
  end
  return all
end

--- The share, from 1, of each wanted sample. They stay in order, so that most still share their prompt, and each share
--- gets about as many tokens.
---@param list rille.Group[]
---@param shares integer
---@param wanted? fun(sample: rille.ScoredSample): boolean
---@return table<rille.ScoredSample, integer>
local function deal(list, shares, wanted)
  local middles, total = {}, 0
  for _, group in ipairs(list) do
    local prompt = #group.prompt
    for _, sample in ipairs(group.samples) do
      if not wanted or wanted(sample) then
        local length = MicroBatch.length_of(sample)
        middles[sample], total, prompt = total + prompt + length / 2, total + prompt + length, 0
      end
    end
  end
  local share_of = {}
  for sample, middle in pairs(middles) do
    share_of[sample] = math.min(shares, math.floor(shares * middle / total) + 1)
  end
  return share_of
end

--- This rank's micro-batches. Every rank gets as many, filled up with empty ones, since their passes go in step.
---@param layout rille.Layout
---@param list rille.Group[]
---@param max_tokens integer
---@param wanted? fun(sample: rille.ScoredSample): boolean
---@return rille.MicroBatch[]
function sharing.micro_batches(layout, list, max_tokens, wanted)
  local share_of, own, most = deal(list, layout.shares, wanted), {}, 0
  for share = 1, layout.shares do
    local batches = MicroBatch.pack(list, max_tokens, function(sample)
      return share_of[sample] == share
    end)
    own, most = share == layout.share and batches or own, math.max(most, #batches)
  end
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
function sharing.exchange(layout, samples, batches, fields)
  local own, is_own = {}, {}
  for _, batch in ipairs(check.list(batches, "exchange: the batches")) do
    for _, sample in ipairs(batch.samples) do
      is_own[sample] = true
    end
  end
  for _, field in ipairs(check.list(fields, "exchange: the fields")) do
    own[field] = {}
    for i, sample in ipairs(samples) do
      own[field][i] = is_own[sample] and { sample[field] } or nil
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

return sharing
