--- A data set of prompts or examples: checks every row, and deals them out in batches.
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local shuffle = require("rille.tensor.shuffle")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

--- A data set's prompts or examples, all checked.
---@class rille.Prompts
---@field rows rille.Rows
---@field longest integer the position of the one with the most tokens
---@field package encode fun(row: table): rille.Prompt without its row and place
---@field package usable integer[] row numbers
---@field package orders table<integer, { seed: integer, position_of: function }> by the redraw
local Dataset = {}
Dataset.__index = Dataset

local OVERLAPS_NAMED = 5

--- How long a row's `ids` may be, what the messages about that say, and whether to leave out a row that has a `flaw`.
---@alias rille.LengthRule { limit: integer, skip: boolean, noun: string, advice: string, skip_flawed: boolean? }

--- Checks every row now, so that a bad one cannot end a run hours later.
---@param selection rille.RowSelection
---@param encode fun(row: table): rille.Prompt
---@param rule rille.LengthRule
---@param visit fun(prompt: rille.Prompt, row: table, number: integer) for each that is used
---@return rille.Prompts
local function check_all(selection, encode, rule, visit)
  local rows, limit = selection.rows, rule.limit
  local self = setmetatable({ rows = rows, encode = encode, usable = {}, orders = {} }, Dataset)
  local most_tokens, flawed = -1, {}
  selection:each(function(row, number)
    local prompt = encode(row)
    if prompt.flaw and not rule.skip_flawed then
      errors.raise("%s; mend the row, or leave such rows out with --skip-bad-rows", prompt.flaw)
    elseif prompt.flaw then
      table.insert(flawed, ("%s: %s"):format(rows:place(number), prompt.flaw))
    elseif #prompt.ids <= limit then
      table.insert(self.usable, number)
      if #prompt.ids > most_tokens then
        self.longest, most_tokens = #self.usable, #prompt.ids
      end
      visit(prompt, row, number)
    elseif not rule.skip then
      local text = "the %s has %d tokens, which is over the limit of %d; %s"
      errors.raise(text, rule.noun, #prompt.ids, limit, rule.advice)
    end
  end)
  local too_long = #selection.numbers - #self.usable - #flawed
  if flawed[1] then
    terminal.say("note: skipped %d of %d rows as bad; the first is %s", #flawed, #selection.numbers, flawed[1])
  end
  if #self.usable == 0 and too_long == 0 then
    errors.raise("%s, and no other row can be used", flawed[1])
  elseif #self.usable == 0 then
    errors.raise("%s: this and every other %s is over the limit of %d tokens", rows:place(1), rule.noun, limit)
  elseif too_long > 0 then
    local text = "note: skipped %d of %d rows, whose %ss are over %d tokens"
    terminal.say(text, too_long, #selection.numbers, rule.noun, limit)
  end
  return self
end

---@param held_out rille.Prompts
---@param twins table<integer, string> by a held-out row's number, the place of the training row that it repeats
local function report_overlap(held_out, twins)
  local numbers, named = json.keys(twins), {}
  for i = 1, math.min(#numbers, OVERLAPS_NAMED) do
    named[i] = ("%s is %s"):format(held_out.rows:place(numbers[i]), twins[numbers[i]])
  end
  if numbers[1] then
    local more = #numbers > #named and (", and %d more"):format(#numbers - #named) or ""
    local text = "warning: %d of %d held-out rows are also training rows: %s%s"
    terminal.say(text, #numbers, held_out:count(), table.concat(named, ", "), more)
  end
end

--- The prompts to train on and the held-out ones. Those that are in both are counted and named.
---@param training rille.RowSelection
---@param held_out? rille.RowSelection
---@param encoder fun(rows: rille.Rows): fun(row: table): rille.Prompt
---@param rule rille.LengthRule
---@param identify? fun(prompt: rille.Prompt, row: table): string what two equal rows share; the prompt by default
---@return rille.Prompts
---@return rille.Prompts?
function Dataset.load(training, held_out, encoder, rule, identify)
  local encode = encoder(training.rows)
  local numbers_of, twins = {}, {}
  identify = identify or function(prompt)
    return prompt.rendered
  end
  local evaluated = held_out
    and check_all(held_out, encoder(held_out.rows), rule, function(prompt, row, number)
      local key = identify(prompt, row)
      numbers_of[key] = numbers_of[key] or {}
      table.insert(numbers_of[key], number)
    end)
  local trained = check_all(training, encode, rule, function(prompt, row, number)
    local key = evaluated and identify(prompt, row) or ""
    if numbers_of[key] then
      for _, twin in ipairs(numbers_of[key]) do
        twins[twin] = training.rows:place(number)
      end
      numbers_of[key] = nil
    end
  end)
  if evaluated then
    report_overlap(evaluated, twins)
  end
  return trained, evaluated
end

--- A row's prompt, without its row and place.
---@param row table
---@return rille.Prompt
function Dataset:_of_row(row)
  return self.encode(row)
end

--- How many prompts there are, without the rows that were left out.
---@return integer
function Dataset:count()
  return #self.usable
end

---@param position integer from 1 to count
---@return rille.Prompt
function Dataset:get(position)
  local number = self.usable[position]
  local row = self.rows:get(number)
  local prompt = self.encode(row)
  return tables.overlay(prompt, { row = row, row_number = number, rows = self.rows, place = self.rows:place(number) })
end

---@param positions integer[]
---@return rille.Prompt[]
function Dataset:at(positions)
  return tables.map(positions, function(position)
    return self:get(position)
  end)
end

--- The prompts from one position to another, in the file's order.
---@param first integer
---@param last integer
---@return rille.Prompt[]
function Dataset:range(first, last)
  local list = {}
  for position = first, math.min(last, self:count()) do
    list[#list + 1] = self:get(position)
  end
  return list
end

--- One of the prompts that a run goes through. Each pass over the data has its own order, which depends on the seed
--- alone, so a checkpoint needs to hold no position. Each redraw has its own orders.
---@param number integer from 1, through all steps
---@param seed integer
---@param redraw integer 0 for the run's first choice
---@return rille.Prompt
function Dataset:shuffled(number, seed, redraw)
  local order = self.orders[redraw]
  if not (order and order.seed == seed) then
    order = { seed = seed, position_of = shuffle.passes(self:count(), seed, redraw * 2 ^ 40) }
    self.orders[redraw] = order
  end
  return self:get(order.position_of(number))
end

--- A step's prompts.
---@param step integer from 1
---@param size integer
---@param seed integer
---@return rille.Prompt[]
function Dataset:shuffled_batch(step, size, seed)
  local list = {}
  for i = 1, size do
    list[i] = self:shuffled((step - 1) * size + i, seed, 0)
  end
  return list
end

return Dataset
