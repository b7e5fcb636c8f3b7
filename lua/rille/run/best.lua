--- best/: the model with the best held-out score so far.
local digest = require("rille.digest")
local json = require("rille.json")
local outputs = require("rille.run.outputs")
local terminal = require("rille.terminal")

local best = {}

--- The metrics that rank evaluations, of which the first that an evaluation has counts.
local METRICS = { { name = "eval_reward", sign = 1 }, { name = "eval_loss", sign = -1 } }

--- Scores under these options and others do not compare.
local YARDSTICK = { "eval_data", "eval_size", "where", "env", "episode", "reward", "reward_weights" }

--- A hash of how evaluations are scored. Files count by their content, and a server may move.
---@param options table<string, any>
---@param hashes table<string, rille.Hashes>
---@return string
function best.yardstick(options, hashes)
  local parts = {}
  for i, key in ipairs(YARDSTICK) do
    local files = json.keys(hashes[key] or {})
    parts[i] = files[1] and table.concat(files) or json.encode(options[key] or false):gsub('://[^"]*', "")
  end
  return digest.of("sha256", table.concat(parts, "\n"))
end

--- Has `save` write best/ if this evaluation beats the one there.
---@param run_path string
---@param line table of metrics.jsonl
---@param yardstick string
---@param save fun(folder: string)
function best.consider(run_path, line, yardstick, save)
  local metric = line[METRICS[1].name] ~= nil and METRICS[1] or METRICS[2]
  local path, score = run_path .. "/best", line[metric.name]
  if type(score) ~= "number" then
    return
  end
  local held = outputs.record(path)
  if held.step and held.yardstick ~= yardstick then
    local kept = outputs.move(path, ("%s-step-%s"):format(path, held.step))
    terminal.say("note: evaluations are now scored in another way, so the earlier best/ has moved to %s", kept)
  elseif held.step and metric.sign * score <= metric.sign * held.score then
    return
  end
  terminal.status("saving the best model so far")
  outputs.replace(path, { step = line.step, metric = metric.name, score = score, yardstick = yardstick }, save)
end

--- A sentence on a run's best/, if it has one.
---@param path string of the run folder
---@param shown? string that path as the user knows it
---@return string?
function best.describe(path, shown)
  local held = outputs.record(path .. "/best")
  if type(held.score) ~= "number" then
    return nil
  end
  local text = "The best held-out %s was %.4g, at step %s; that model is in %s/best"
  return text:format(tostring(held.metric):gsub("^eval_", ""), held.score, held.step, shown or path)
end

return best
