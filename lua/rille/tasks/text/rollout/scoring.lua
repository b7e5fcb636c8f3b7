--- A text job's rewards, as `--reward` names them, for each of its data sets.
local answers = require("rille.tasks.text.rewards.answers")
local built_in = require("rille.tasks.text.rewards")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local rewards = require("rille.train.rewards")
local samples_of = require("rille.train.groups").samples
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

---@class rille.TextRewards
---@field models rille.ModelReward[] those of its rewards that a job must load
---@field package lists table<rille.Rows, rille.Reward[]>
---@field package scorer rille.Scorer
---@field package options table<string, any>
---@field package training rille.RowSelection
---@field package has_environment boolean
local TextRewards = {}
TextRewards.__index = TextRewards

--- As `rewards.load`. An environment's `get_reward` comes last, with weight 1 and under its class's name, as in TRL.
---@param options table<string, any>
---@param label? string that name
---@return fun(rows: rille.Rows): rille.Reward[]
local function load_rewards(options, label)
  if not label or tables.contains(options.reward, "episode") then
    return rewards.load(built_in, options.reward, options.answer, options.reward_weights)
  end
  local named = options.reward[1] and load_rewards(options)
  local own = { name = label, label = label, weight = 1 }
  function own.score(sample)
    return sample.result
  end
  return function(rows)
    return tables.extend(named and named(rows) or {}, { own })
  end
end

--- Sets --reward, if the run names none, to an agent's result, or to what suits the data's answers.
---@param options table<string, any>
---@param selections rille.RowSelection[]
---@param ranks integer that share out the scorer's limits
---@param python? rille.PythonEpisodes
---@param is_scored boolean or else the first selection gets no reward, and the other only those that are named
---@return rille.TextRewards
function TextRewards.load(options, selections, ranks, python, is_scored)
  local label = python and python.reward_label or nil
  if not is_scored and options.reward[1] and not selections[2] then
    terminal.say("note: --reward is not used, since this recipe scores only --eval-data")
  elseif is_scored and not (options.reward[1] or label) then
    local is_agent = python and python.is_agent
    if python and not is_agent then
      errors.usage("the environment %s has no get_reward, so give --reward", options.episode)
    end
    options.reward = json.array({ is_agent and "episode" or answers.default_reward(selections, options.answer) })
  end
  local rewards_for = (options.reward[1] or label) and load_rewards(options, label)
  local lists = {}
  for i, selection in ipairs(selections) do
    lists[selection.rows] = rewards_for and (is_scored or i > 1) and rewards_for(selection.rows) or {}
  end
  local self = { lists = lists, scorer = rewards.scorer(options, ranks), options = options, training = selections[1] }
  self.models = {}
  for _, reward in ipairs(lists[selections[#selections].rows]) do
    if reward.outline then
      table.insert(self.models, reward)
    end
  end
  self.has_environment = python and not python.is_agent or false
  return setmetatable(self, TextRewards)
end

--- Whether these rows have a reward.
---@param rows rille.Rows
---@return boolean
function TextRewards:are_scored(rows)
  return self.lists[rows][1] ~= nil
end

---@param reward rille.Reward
---@return boolean
local function scores_batches(reward)
  return reward.score_batch ~= nil
end

--- Whether a reward must see all of a step's samples at once.
---@return boolean
function TextRewards:needs_batches()
  return tables.any(self.lists[self.training.rows], scores_batches)
end

--- The rewards' labels, in their order.
---@param rows rille.Rows
---@return string[]
function TextRewards:labels(rows)
  return tables.pluck(self.lists[rows], "label")
end

---@param groups rille.Group[]
local function release_environments(groups)
  local of_sample = require("rille.tasks.text.rollout.python_instance").of_sample
  for _, sample in ipairs(samples_of(groups)) do
    if of_sample[sample] then
      of_sample[sample]:release(not sample.timed_out)
    end
  end
end

---@param groups rille.Group[] at least one, and all from one data set
---@param job rille.Job that sampled them. In an evaluation, each model's has options of its own
function TextRewards:score(groups, job)
  local rows, batch = assert(groups[1].rows), { rows = #self.training.numbers }
  if tables.any(self.lists[rows], scores_batches) then
    batch.shape = require("rille.tasks.text.rollout.trl_shapes").shaper(rows, job.options, job.tokenizer)
  end
  local dataset, prompts = rows == job.prompts.rows and job.prompts or assert(job.held_out), {}
  function batch.prompt_of(sample)
    prompts[sample.row] = prompts[sample.row] or dataset:_of_row(sample.row)
    return prompts[sample.row]
  end
  errors.finally(function()
    if self.has_environment then
      release_environments(groups)
    end
  end, self.scorer.score, self.scorer, self.lists[rows], groups, batch)
end

--- Raises if the row lacks what a reward compares with, or a reward model cannot read its prompt.
---@param rows rille.Rows
---@param row table
---@param prompt rille.Prompt
function TextRewards:check_row(rows, row, prompt)
  rewards.check_row(self.lists[rows], row)
  for _, reward in ipairs(self:are_scored(rows) and self.models or {}) do
    reward:check_prompt(prompt)
  end
end

--- Whether any reward does more than compare the reply with an answer, or read it after its prompt.
---@param rows rille.Rows
---@return boolean
function TextRewards:may_read_any_column(rows)
  return tables.any(self.lists[rows], function(reward)
    return not (reward.expected or reward.outline)
  end)
end

--- For --preview: a line for each reward that compares the reply with an answer.
---@param prompt rille.Prompt
---@return string
function TextRewards:preview(prompt)
  local text = self.has_environment and "\n(any text that the environment's reset returns joins the last message)" or ""
  for _, reward in ipairs(self.lists[prompt.rows]) do
    if reward.expected then
      local answer = answers.text(prompt.row, answers.field(prompt.rows, self.options.answer))
      text = ("%s\n(the reward %s compares it with %s)"):format(text, reward.name, terminal.quoted(answer, 1000))
    end
  end
  return text
end

return TextRewards
