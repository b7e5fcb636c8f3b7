--- best/: the model with the best held-out score so far.
local address = require("rille.base.http.address")
local digest = require("rille.base.digest")
local fs = require("rille.base.fs")
local inputs = require("rille.train.run.inputs")
local json = require("rille.base.json")
local mean_text = require("rille.train.run.mean_text")
local outputs = require("rille.train.run.outputs")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local user_code = require("rille.train.user_code")

local best = {}

--- The metrics that rank evaluations, of which the first that an evaluation has counts.
local METRICS = { { name = "eval_reward", sign = 1 }, { name = "eval_loss", sign = -1 } }

--- When one of these options changes, scores no longer compare.
-- stylua: ignore
local YARDSTICK = {
  "model", "eval_data", "eval_size", "eval_samples", "eval_episodes", "where", "template", "system", "chat",
  "chat_template", "chat_kwargs", "max_new_tokens", "stop", "env", "episode", "answer", "reward", "reward_weights",
}

--- And where the score is a loss, these too.
-- stylua: ignore
local LOSS_YARDSTICK = {
  "loss", "beta", "sft_weight", "desirable_weight", "undesirable_weight", "center_rewards", "chosen", "rejected",
  "teacher", "teacher_quantize", "temperature", "learn_from",
}

--- Means that leave out more than this share of the samples beyond one another are of different rows.
local UNSCORED_SHARE = 0.1

--- A reward's server may move, and its token may change.
---@param text string
---@return string
local function without_server(text)
  local parts = address.parse(text)
  return parts and parts.path or text
end

--- A hash of how evaluations are scored. Files count by their content.
---@param options table<string, any>
---@param hashes table<string, rille.Hashes>
---@param is_loss boolean
---@return string
function best.yardstick(options, hashes, is_loss)
  local keys, parts = tables.extend({}, YARDSTICK), {}
  for _, key in ipairs(LOSS_YARDSTICK) do
    if is_loss and options[key] then
      table.insert(keys, key)
    end
  end
  for i, key in ipairs(keys) do
    local files = json.keys(hashes[key] or {})
    local value = inputs.map(options[key] or false, function(text)
      return files[1] and (key == "model" or fs.kind(user_code.model_name(text) or text)) and "" or without_server(text)
    end)
    parts[i] = table.concat(files) .. json.encode(value)
  end
  return digest.of("sha256", table.concat(parts, "\n"))
end

--- Whether an evaluation of so many samples beats the one that is held.
---@param new rille.OutputRecord
---@param held rille.OutputRecord
---@param sign number
---@param samples integer
---@return boolean
function best.is_better(new, held, sign, samples)
  if math.abs(new.unscored - held.unscored) > UNSCORED_SHARE * samples then
    return new.unscored < held.unscored
  end
  return sign * new.score > sign * held.score
end

--- The record for best/ if this evaluation is to take its place. One that was scored in another way is moved aside.
---@param run rille.Run
---@param line table
---@param yardstick string
---@param samples integer
---@return rille.OutputRecord?
local function successor(run, line, yardstick, samples)
  local metric = line[METRICS[1].name] ~= nil and METRICS[1] or METRICS[2]
  local path = run._path .. "/best"
  local score = line[metric.name]
  if type(score) ~= "number" then
    return nil
  elseif fs.kind(path) and not outputs.is_own(path) then
    run:warn("best/ holds a model that this run did not put there, so it is left alone", "best")
    return nil
  end
  local held = outputs.record(path)
  local new = { step = line.step, since = line.step, metric = metric.name, score = score, yardstick = yardstick }
  new.unscored = tonumber(line.eval_unscored) or 0
  if held.step and held.yardstick ~= yardstick then
    local kept = outputs.move(path, ("%s-step-%s"):format(path, held.step))
    terminal.say("note: evaluations are now scored in another way, so the earlier best/ has moved to %s", kept)
  elseif held.step then
    new.since = held.since
    return best.is_better(new, held, metric.sign, samples) and new or nil
  end
  return new
end

--- Has `save` write best/ if this evaluation beats the one there.
---@param run rille.Run
---@param line table of metrics.jsonl
---@param yardstick string
---@param samples integer of the evaluation
---@param save fun(folder: string)
function best.consider(run, line, yardstick, samples, save)
  local record = successor(run, line, yardstick, samples)
  if record then
    terminal.status("saving the best model so far")
    outputs.replace(run._path .. "/best", record, save)
  elseif run.options.stages then
    -- The middle stages of a split model take part in saving, and must not learn from that how the scores go.
    fs.make_folder(run._path .. "/.best.partial")
    save(run._path .. "/.best.partial")
    outputs.settle(run._path .. "/best")
  end
end

--- A sentence on a run's best/, if it has one.
---@param path string of the run folder
---@param shown? string that path as the user knows it
---@return string?
function best.describe(path, shown)
  local held = outputs.record(path .. "/best")
  if type(held.score) ~= "number" or not outputs.is_own(path .. "/best") then
    return nil
  end
  local what = tostring(held.metric):gsub("^eval_", "")
  if held.since ~= 0 then
    what = ("%s since step %s"):format(what, held.since)
  end
  local text = "The best held-out %s was %s, at step %s; that model is in %s/best"
  return text:format(what, mean_text("%.4g", held.score, held.unscored), held.step, shown or path)
end

return best
