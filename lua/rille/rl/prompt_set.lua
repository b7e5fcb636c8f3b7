--- Picks and checks a data set's prompts, and deals them out in batches.
local async = require("rille.async")
local columns = require("rille.rl.columns")
local errors = require("rille.errors")
local prompts = require("rille.rl.prompts")
local shuffle = require("rille.shuffle")
local terminal = require("rille.terminal")

--- A data set's prompts, all checked.
---@class rille.Prompts
---@field rows rille.Rows
---@field package encode fun(row: table): rille.Prompt without its row and place
---@field package usable integer[] row numbers
---@field package orders table<integer, { seed: integer, position_of: function }> by the redraw
local Prompts = {}
Prompts.__index = Prompts

--- A million rows take over a minute, in which people want to see progress and to be able to stop.
local ROWS_PER_LOOK = 1000

--- How long a row's `ids` may be, and what the messages about that say.
---@alias rille.LengthRule { limit: integer, skip: boolean, noun: string, advice: string }

--- The rows that --where asks for. Checks every one now, so that a bad one cannot end a run hours later.
---@param rows rille.Rows
---@param where string[]
---@param encode fun(row: table): rille.Prompt
---@param rule rille.LengthRule
---@return rille.Prompts
function Prompts.select(rows, where, encode, rule)
  local self, limit = setmetatable({ rows = rows, encode = encode, usable = {}, orders = {} }, Prompts), rule.limit
  local is_wanted, wanted = columns.filter(rows, where), 0
  local function is_usable(row)
    if not is_wanted(row) then
      return false
    end
    wanted = wanted + 1
    local length = #encode(row).ids
    if length > limit and not rule.skip then
      errors.raise("the %s has %d tokens, which is over the limit of %d; %s", rule.noun, length, limit, rule.advice)
    end
    return length <= limit
  end
  for number = 1, rows:count() do
    if number % ROWS_PER_LOOK == 0 then
      terminal.status("checking row %d of %d", number, rows:count())
      async.check_interrupt()
      async.breathe()
    end
    if errors.at(rows:place(number), is_usable, rows:get(number)) then
      table.insert(self.usable, number)
    end
  end
  terminal.clear()
  if wanted == 0 then
    errors.raise("%s: neither this row nor any other has what --where asks for", rows:place(1))
  elseif #self.usable == 0 then
    errors.raise("%s: this and every other %s is over the limit of %d tokens", rows:place(1), rule.noun, limit)
  elseif #self.usable < wanted then
    local skipped = wanted - #self.usable
    terminal.say("note: skipped %d of %d rows, whose %ss are over %d tokens", skipped, wanted, rule.noun, limit)
  end
  return self
end

---@param rows rille.Rows
---@param tokenizer rille.Tokenizer
---@param options table<string, any> where, template, chat and skip_long_prompts
---@param limit integer the most tokens in a prompt
---@param check_row fun(row: table) raises if the rewards cannot score this row
---@param tools? table[] schemas for the chat template, for rows that have none of their own
---@return rille.Prompts
function Prompts.new(rows, tokenizer, options, limit, check_row, tools)
  local content = prompts.reader(rows, options.template)
  local advice = "lower --max-new-tokens, raise --max-prompt-tokens if set, or add --skip-long-prompts"
  return Prompts.select(rows, options.where, function(row)
    check_row(row)
    return prompts.format(content(row), tokenizer, options.chat, prompts.chat_options(rows, row, tools))
  end, { limit = limit, skip = options.skip_long_prompts, noun = "prompt", advice = advice })
end

--- How many prompts there are, without the rows that were left out.
---@return integer
function Prompts:count()
  return #self.usable
end

---@param position integer from 1 to count
---@return rille.Prompt
function Prompts:get(position)
  local number = self.usable[position]
  local row = self.rows:get(number)
  local prompt = self.encode(row)
  prompt.row, prompt.row_number, prompt.rows, prompt.place = row, number, self.rows, self.rows:place(number)
  return prompt
end

--- The prompts from one position to another, in the file's order.
---@param first integer
---@param last integer
---@return rille.Prompt[]
function Prompts:range(first, last)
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
function Prompts:shuffled(number, seed, redraw)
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
function Prompts:shuffled_batch(step, size, seed)
  local list = {}
  for i = 1, size do
    list[i] = self:shuffled((step - 1) * size + i, seed, 0)
  end
  return list
end

return Prompts
