--- The reward `exact`: 1 if the reply is the row's answer, and nothing else.
local answers = require("rille.tasks.text.rewards.answers")
local check = require("rille.base.check")
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local numbers = require("rille.tasks.text.rewards.numeric")
local rational = require("rille.tasks.text.rewards.numeric.rational")
local utf8 = require("rille.base.utf8")

---@type rille.RewardMaker
return function(rows, answer)
  local field = answers.field(rows, answer)
  local function expected(row)
    local text = utf8.trimmed(answers.text(row, field))
    local stored = columns.value(row, field)
    if text == "" or type(stored) == "table" then
      errors.raise('the reward "exact" finds no answer in "%s", which is %s', field.name, check.describe(stored))
    end
    return type(stored) == "number" and numbers.bare(text) or text
  end
  return answers.reward(expected, function(reply, wanted)
    if type(wanted) == "string" then
      return utf8.trimmed(reply) == wanted
    end
    local value = numbers.bare(utf8.trimmed(reply))
    return value ~= nil and rational.equal(value, wanted)
  end)
end
