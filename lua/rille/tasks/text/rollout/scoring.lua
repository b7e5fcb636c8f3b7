--- A text job's rewards, as `--reward` names them, for each of its data sets.
local answers = require("rille.tasks.text.rewards.answers")
local built_in = require("rille.tasks.text.rewards")
local json = require("rille.base.json")
local rewards = require("rille.train.rewards")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

---@class rille.TextRewards
---@field package lists table<rille.Rows, rille.Reward[]>
---@field package scorer rille.Scorer
---@field package answer? string
local TextRewards = {}
TextRewards.__index = TextRewards

--- Sets --reward, if the run names none, to what suits the data's answers.
---@param options table<string, any>
---@param selections rille.RowSelection[]
---@param ranks integer that share out the scorer's limits
---@return rille.TextRewards
function TextRewards.load(options, selections, ranks)
  if not options.reward[1] then
    options.reward = json.array({ answers.default_reward(selections, options.answer) })
  end
  local rewards_for = rewards.load(built_in, options.reward, options.answer, options.reward_weights)
  local lists = {}
  for _, selection in ipairs(selections) do
    lists[selection.rows] = rewards_for(selection.rows)
  end
  return setmetatable({ lists = lists, scorer = rewards.scorer(options, ranks), answer = options.answer }, TextRewards)
end

---@param groups rille.Group[] at least one, and all from one data set
function TextRewards:score(groups)
  self.scorer:score(self.lists[groups[1].rows], groups)
end

--- Raises if the row lacks what a reward compares with.
---@param rows rille.Rows
---@param row table
function TextRewards:check_row(rows, row)
  rewards.check_row(self.lists[rows], row)
end

--- Whether any reward does more than compare the reply with an answer.
---@param rows rille.Rows
---@return boolean
function TextRewards:may_read_any_column(rows)
  return tables.any(self.lists[rows], function(reward)
    return not reward.expected
  end)
end

--- For --preview: a line for each reward that compares the reply with an answer.
---@param prompt rille.Prompt
---@return string
function TextRewards:preview(prompt)
  local text = ""
  for _, reward in ipairs(self.lists[prompt.rows]) do
    if reward.expected then
      local answer = answers.text(prompt.row, answers.field(prompt.rows, self.answer))
      text = ("%s\n(the reward %s compares it with %s)"):format(text, reward.name, terminal.quoted(answer, 1000))
    end
  end
  return text
end

return TextRewards
