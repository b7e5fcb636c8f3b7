--- The rewards for text that `--reward` knows by name.
local built_in = require("rille.tasks.text.rewards.number")
local episode = require("rille.tasks.text.rewards.episode")

---@type rille.BuiltInRewards
return {
  names = "exact, number, episode",
  makers = { exact = built_in.exact, number = built_in.number, episode = episode },
}
