--- `rille.rl`: the parts that language-model recipes are written with.
local MicroBatch = require("rille.tasks.text.training.micro_batch")
local PromptTask = require("rille.tasks.text.load.prompt_task")
local check = require("rille.base.check")
local config = require("rille.train.run.config")
local groups = require("rille.train.groups")
local loading = require("rille.tasks.text.load")
local minibatches = require("rille.tasks.text.training.minibatches")
local text_options = require("rille.tasks.text.options")
local units = require("rille.tasks.text.training.units")

local rl = {
  OPTIONS = text_options.PROMPTS,
  ROLLOUT_OPTIONS = text_options.ROLLOUTS,
  TRAINING_OPTIONS = text_options.TRAINING,
  KEEP_ACTIVATIONS = text_options.KEEP_ACTIVATIONS,
  advantages = groups.advantages,
  critic = require("rille.tasks.text.training.critic").new,
  minibatches = minibatches.deal,
  moments = require("rille.train.moments").new,
  pack = require("rille.tasks.text.training.per_token").new,
  report = require("rille.tasks.text.rollout.report").new,
  rollouts = require("rille.tasks.text.rollout.stream").new,
  samples = groups.samples,
  scored = minibatches.scored,
  summary = groups.summary,
  tally = require("rille.train.tally").new,
  trainer = require("rille.tasks.text.training.trainer").new,
}

--- Copies of the released grpo and ppo give no settings, and their memory must still be planned rightly.
---@param options table<string, any>
---@return rille.JobSettings
local function usual_settings(options)
  local settings = { reference = type(options.beta) == "number" and options.beta > 0 }
  if type(options.critic) == "string" and config.declares(options, "critic_lr") then
    settings.critic = options.critic
  end
  if type(options.minibatches) == "number" then
    settings.minibatches = options.minibatches
  end
  return settings
end

--- Loads and checks what `rille.rl.OPTIONS` describes. The weights come last, since they may need a long download.
---@param options table<string, any> from `rille.run.options`
---@param settings? rille.JobSettings by default, what any --beta, --critic and --minibatches mean in grpo and ppo
---@return rille.Job
function rl.load(options, settings)
  settings = check.type(settings or usual_settings(options), "table", "load: the settings")
  local job = PromptTask.load(options, nil, settings.scored):plan(options, settings).load()
  loading.introduce(job)
  return job
end

--- Packs the samples, in order, into micro-batches of at most `max_tokens`. A prompt counts once for the samples that
--- share it, and a sample that is too long by itself goes alone. A prompt of over a third of that may make a
--- micro-batch of its own that is longer, by at most its length. An `indivisible` group is never split.
---@param list rille.Group[]
---@param max_tokens integer
---@param wanted? fun(sample: rille.ScoredSample): boolean which samples to take; all by default
---@return rille.MicroBatch[]
function rl.micro_batches(list, max_tokens, wanted)
  return MicroBatch.pack(units.of(list, wanted), max_tokens)
end

return rl
