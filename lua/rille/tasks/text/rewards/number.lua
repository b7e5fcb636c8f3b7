--- The rewards that `--reward` knows by name. Each is made from a data set and the name of its answer column.
local answers = require("rille.tasks.text.rewards.answers")
local check = require("rille.base.check")
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local numbers = require("rille.tasks.text.rewards.numeric")
local rational = require("rille.tasks.text.rewards.numeric.rational")
local reasoning = require("rille.formats.chat.reasoning")

---@type table<string, fun(rows: rille.Rows, answer: string?): rille.Reward>
local built_in = {}

---@param text string
---@return string
local function trimmed(text)
  local first = text:find("%S")
  return first and text:match("^.*%S", first) or ""
end

--- A reward of 1 where what follows a reply's reasoning matches the row's answer, and else 0.
---@param name string
---@param expected fun(row: table): any
---@param matches fun(reply: string, answer: any): boolean
---@return rille.Reward
local function comparing(name, expected, matches)
  return {
    name = name,
    expected = expected,
    score = function(sample)
      local reply = reasoning.after(sample.text, sample.starts_in_reasoning)
      return matches(reply, expected(sample.row)) and 1 or 0
    end,
  }
end

function built_in.exact(rows, answer)
  local field = answers.field(rows, answer)
  local function expected(row)
    local text, stored = answers.text(row, field), columns.value(row, field)
    text = trimmed(text)
    if text == "" or type(stored) == "table" then
      errors.raise('the reward "exact" finds no answer in "%s", which is %s', field.name, check.describe(stored))
    end
    return type(stored) == "number" and numbers.bare(text) or text
  end
  return comparing("exact", expected, function(reply, wanted)
    if type(wanted) == "string" then
      return trimmed(reply) == wanted
    end
    local value = numbers.bare(trimmed(reply))
    return value ~= nil and rational.equal(value, wanted)
  end)
end

function built_in.number(rows, answer)
  local field = answers.field(rows, answer)
  local function expected(row)
    local text, stored = answers.text(row, field), columns.value(row, field)
    local value = numbers.in_answer(text)
    if not value or type(stored) == "table" then
      errors.raise(
        'the reward "number" finds no answer in "%s": %s is not one value, such as 1250, 3.5 or 2/3 '
          .. "(mend the row, or use --reward exact or a reward of your own)",
        field.name,
        check.describe(stored)
      )
    end
    return value
  end
  return comparing("number", expected, function(reply, wanted)
    local value = numbers.in_reply(reply)
    return value ~= nil and numbers.agree(value, wanted)
  end)
end

return built_in
