--- What a step's figures say about a run that is not learning.
local mean_text = require("rille.train.run.mean_text")
local tables = require("rille.base.tables")

local warnings = {}

---@param run rille.Run
---@param samples { advantage: number? }[]
---@param metrics table<string, any>
---@param remedies string for a group's rewards being equal
function warnings.of_step(run, samples, metrics, remedies)
  local has_advantages = tables.any(samples, function(sample)
    return (sample.advantage or 0) ~= 0
  end)
  local is_flat = metrics.equal_groups == 1 and metrics.reward_failures == 0
  if metrics.reward_failures == metrics.samples then
    run:warn("the reward failed for every sample; the run will stop if this lasts", "failed")
  elseif metrics.unscored == metrics.samples and metrics.reward_failures == 0 then
    run:warn("the reward returned nil for every sample; check that it returns a number", "unscored")
  elseif is_flat and metrics.grad_norm and not has_advantages then
    local text = "every group has equal rewards, of mean %s, so this step learns nothing from them. That is normal "
      .. "once the task is solved; otherwise read samples.jsonl, and try partial credit, %s"
    run:warn(text:format(mean_text("%.3g", metrics.reward, metrics.unscored), remedies), "equal rewards")
  end
  run:warn_unless_finite((metrics.grad_norm or 0) + (metrics.critic_grad_norm or 0))
end

return warnings
