--- Where a data set has the answers that built-in rewards compare with.
local RowReader = require("rille.tasks.text.data.row_reader")
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local json = require("rille.base.json")
local messages = require("rille.formats.chat.messages")
local numbers = require("rille.tasks.text.rewards.numeric")
local reasoning = require("rille.formats.chat.reasoning")
local terminal = require("rille.base.terminal")

local answers = {}

local FEW = 0.1

local NAMES = { "answer", "reward_model.ground_truth", "ground_truth", "solution", "completion", "output", "response" }

--- The column that holds the answers, if there is one.
---@param rows rille.Rows
---@param name? string of --answer
---@return rille.Field?
function answers.column(rows, name)
  return columns.present(rows, name and { name } or NAMES)[1]
end

--- The answers: a column's values, or else the last turn of each conversation. Where a value is a list of messages,
--- the assistant's last one stands for it.
---@param rows rille.Rows
---@param name? string of --answer
---@return rille.Field
function answers.field(rows, name)
  local column = answers.column(rows, name)
  local field = column or not name and RowReader.dialogue_of(rows) or columns.find(rows, name or "answer", "--answer")
  local function locate(row)
    local value = columns.value(row, field)
    if column and not messages.are_in(value) then
      return field.locate(row)
    end
    local last = messages.are_in(value) and table.remove(messages.read(value, json.encode(field.name)))
    if not last or last.role ~= "assistant" then
      errors.raise([["%s" does not end with the assistant's answer; name a column with --answer]], field.name)
    end
    return last, "content"
  end
  return { name = field.name, column = field.column, locate = locate }
end

--- A column of f32, as Parquet may have, holds 0.1 as 0.10000000149011612, which no reply would equal.
---@param value number
---@param text string as it is written
---@return string
local function without_f32_noise(value, text)
  local short, digits = ("%.6g"):format(value), text:gsub("[eE].*", ""):gsub("%D", ""):match("^0*(.*)")
  local is_noise = value % 1 ~= 0 and #digits >= 12 and tonumber(ffi.new("float", tonumber(short))) == value
  return is_noise and short or text
end

--- A row's answer as text, without its reasoning.
---@param row table
---@param field rille.Field
---@return string
function answers.text(row, field)
  local value, text = columns.value(row, field), columns.words(row, field)
  return type(value) == "number" and without_f32_noise(value, text) or reasoning.after(text)
end

--- A reward of 1 where what follows a reply's reasoning matches the row's answer, and else 0.
---@param expected fun(row: table): any
---@param matches fun(reply: string, answer: any): boolean
---@return rille.Reward
function answers.reward(expected, matches)
  return {
    expected = expected,
    score = function(sample)
      local reply = reasoning.after(sample.text, sample.starts_in_reasoning)
      return matches(reply, expected(sample.row)) and 1 or 0
    end,
  }
end

--- The reward for a run that names none: "number" if every answer is one, and else "exact". A few other answers among
--- numbers may be labels or damage, so those are an error.
---@param selections rille.RowSelection[]
---@param name? string of --answer
---@return string
function answers.default_reward(selections, name)
  local total, others, first_other = 0, 0, nil
  for _, selection in ipairs(selections) do
    total = total + #selection.numbers
  end
  for _, selection in ipairs(selections) do
    local field = answers.field(selection.rows, name)
    local has_many_others = selection:each(function(row, number)
      local text = answers.text(row, field)
      if not numbers.is_number(text) then
        others = others + 1
        first_other = first_other
          or ("%s: the answer %s"):format(selection.rows:place(number), terminal.quoted(text, 60))
      end
      return others > FEW * total
    end)
    if has_many_others then
      return "exact"
    end
  end
  if first_other then
    local text = "%s is no plain number, though %d of the %d are; mend it, or give --reward number or --reward exact"
    errors.raise(text, first_other, total - others, total)
  end
  return "number"
end

return answers
