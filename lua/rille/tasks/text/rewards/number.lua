--- The reward `number`: 1 if the number that the reply gives is the row's answer.
local answers = require("rille.tasks.text.rewards.answers")
local check = require("rille.base.check")
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local numbers = require("rille.tasks.text.rewards.numeric")

---@type rille.RewardMaker
return function(rows, answer)
  local field = answers.field(rows, answer)
  local function expected(row)
    local value = numbers.in_answer(answers.text(row, field))
    local stored = columns.value(row, field)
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
  return answers.reward(expected, function(reply, wanted)
    local value = numbers.in_reply(reply)
    return value ~= nil and numbers.agree(value, wanted)
  end)
end
