-- The reward `exact`, after REWARD_DELAY seconds.
local async = require("rille.base.async")

local delay = assert(tonumber(os.getenv("REWARD_DELAY") or ""), "set REWARD_DELAY")

---@param sample rille.ScoredSample
---@return number
return function(sample)
  async.sleep(delay)
  return sample.text:match("^%s*(.-)%s*$") == sample.row.answer and 1 or 0
end
