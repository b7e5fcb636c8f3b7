--- What a job on prompts has before it has a model: its rows, its rewards and its episode. Several models can share it.
local Episodes = require("rille.tasks.text.rollout.episodes")
local Layout = require("rille.parallel.layout")
local TextRewards = require("rille.tasks.text.rollout.scoring")
local config = require("rille.train.run.config")
local engine = require("rille.engine")
local loading = require("rille.tasks.text.load")
local prompts = require("rille.tasks.text.data.prompts")
local tables = require("rille.base.tables")

---@class rille.PromptTask
---@field training rille.RowSelection
---@field package held_out? rille.RowSelection
---@field package rewards rille.TextRewards
---@field package episodes? rille.Episodes
local PromptTask = {}
PromptTask.__index = PromptTask

---@param options table<string, any>
---@param role? "held-out" that --data has
---@param is_scored? boolean false: the rows to train on need no reward
---@return rille.PromptTask
function PromptTask.load(options, role, is_scored)
  local episodes = options.episode and Episodes.load(options.episode, options.episode_timeout)
  local training, held_out = loading.rows(options, role)
  local python = episodes and episodes.python
  local rewards = TextRewards.load(options, { training, held_out }, Layout.of(options).size, python, is_scored ~= false)
  return setmetatable({ training = training, held_out = held_out, rewards = rewards, episodes = episodes }, PromptTask)
end

--- The names that the rewards have in metrics, in their order.
---@return string[]
function PromptTask:reward_labels()
  return self.rewards:labels(self.training.rows)
end

--- A job whose rows are checked, and whose weights are yet to be fetched.
---@class rille.PlannedJob
---@field prompts rille.Prompts
---@field load fun(): rille.Job

---@param options table<string, any> which name the model, and how it is prompted
---@param settings rille.JobSettings
---@return rille.PlannedJob
function PromptTask:plan(options, settings)
  local kind = prompts.kind(options, self.rewards, self.episodes)
  local frozen = tables.map(self.rewards.models, function(reward)
    return { use = "reward model", model = reward.outline, quantize = options.quantize }
  end)
  local job, load_model = loading.plan(options, kind, self.training, self.held_out, settings, frozen)
  job.prompts = job._dataset
  job._rewards = self.rewards
  job._episodes = self.episodes
  local function load()
    load_model()
    for _, reward in ipairs(self.rewards.models) do
      reward:load(options)
    end
    job.engine = engine.new(job.model, job.tokenizer, {
      cache_tokens = job._engine_sizes.cache_tokens,
      use_graph_capture = options.graph_capture ~= "off",
      keep_activations = job._engine_sizes.keep_activations,
    })
    job.engine._chat_defaults = { system = options.system, chat_kwargs = options.chat_kwargs }
    job.engine._keeps_call_order = config.declares(options, "critic_lr") -- for PPO
    return job
  end
  return { prompts = job.prompts, load = load }
end

return PromptTask
