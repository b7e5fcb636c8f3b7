--- The line that shows how far a run is.
local mean_text = require("rille.train.run.mean_text")
local terminal = require("rille.base.terminal")

--- The metrics that it shows after any reward, where a step has them: the key, its format and its scale.
local SHOWN = {
  { "env_steps", "%d environment steps", 1 },
  { "episode_return", "return %.1f", 1 },
  { "reward_failures", "reward failures %d", 1, quiet_at = 0 },
  { "loss", "loss %.4f", 1, unless = "reward" },
  { "accuracy", "accuracy %.2f", 1 },
  { "kl", "KL %.3g", 1 },
  { "completion_length", "length %.1f", 1 },
  { "cut_off", "cut off %.0f%%", 100 },
  { "tokens_per_second", "%.0f tokens/s", 1 },
}

---@param run rille.Run
---@param metrics table<string, any> as the recipe gave them
---@param line table<string, any> as they were logged
---@param seconds_per_step number
---@return string
return function(run, metrics, line, seconds_per_step)
  local parts = { ("step %d/%d"):format(run.step, run.options.steps) }
  if run.data_name then
    parts[1] = ("%s of %s"):format(parts[1], run.data_name)
  end
  if type(metrics.reward) == "number" then
    table.insert(parts, "reward " .. mean_text("%.3f", metrics.reward, metrics.unscored))
  end
  for _, shown in ipairs(SHOWN) do
    local value = line[shown[1]]
    if type(value) == "number" and not line[shown.unless] and value ~= shown.quiet_at then
      table.insert(parts, shown[2]:format(value * shown[3]))
    end
  end
  table.insert(parts, terminal.duration((run.options.steps - run.step) * seconds_per_step) .. " left")
  return table.concat(parts, "  ")
end
