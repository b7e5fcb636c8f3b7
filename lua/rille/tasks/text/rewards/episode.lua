--- The reward `episode`: what the episode's function returned.

--- The values of the episodes that ran out: 0, or the lowest result of their group if that is less. Left unscored, they
--- would drop out of the mean, and running out would cost nothing.
---@param samples rille.ScoredSample[]
---@param groups { samples: rille.ScoredSample[] }[] that they are in
---@return table<integer, number>
local function score_run_out(samples, groups)
  local lowest_beside = {}
  for _, group in ipairs(groups) do
    local lowest = 0
    for _, sample in ipairs(group.samples) do
      if type(sample.result) == "number" and sample.result < lowest then
        lowest = sample.result
      end
    end
    for _, sample in ipairs(group.samples) do
      lowest_beside[sample] = lowest
    end
  end
  local values = {}
  for i, sample in ipairs(samples) do
    if sample.has_run_out and sample.result == nil then
      values[i] = lowest_beside[sample]
    end
  end
  return values
end

---@type rille.RewardMaker
return function()
  return {
    score_all = score_run_out,
    score = function(sample)
      return sample.result
    end,
  }
end
