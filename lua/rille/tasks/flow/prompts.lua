--- A data set's prompts for an image model, with their rewards.
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local shuffle = require("rille.tensor.shuffle")

---@class rille.FlowPrompts
---@field rewards rille.Reward[]
---@field package rows rille.Rows
---@field package column rille.Field
---@field package position_of fun(number: integer): integer
local Prompts = {}
Prompts.__index = Prompts

---@param rows rille.Rows
---@param rewards rille.Reward[]
---@param options table<string, any>
---@return rille.FlowPrompts
function Prompts.new(rows, rewards, options)
  local fields = { rows = rows, rewards = rewards, column = columns.find(rows, options.prompt, "--prompt") }
  fields.position_of = shuffle.passes(rows:count(), options.seed, 0)
  return setmetatable(fields, Prompts)
end

---@return integer
function Prompts:count()
  return self.rows:count()
end

--- A new sample of the prompt in that row.
---@param position integer
---@return rille.FlowSample
function Prompts:get(position)
  local row, place = self.rows:get(position), self.rows:place(position)
  local prompt = errors.at(place, columns.text, row, self.column)
  return { prompt = prompt, row = row, place = place }
end

--- A new sample of one of the prompts that a run goes through.
---@param number integer from 1, through all steps
---@return rille.FlowSample
function Prompts:shuffled(number)
  return self:get(self.position_of(number))
end

--- Calls `check` for every prompt, and puts the row's place before what it raises.
---@param check fun(sample: rille.FlowSample)
function Prompts:check_each(check)
  for position = 1, self:count() do
    local sample = self:get(position)
    errors.at(sample.place, check, sample)
  end
end

return Prompts
