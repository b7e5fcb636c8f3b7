--- The rewards for text that `--reward` knows by name. A new one is a file in this folder, which returns a
--- `rille.RewardMaker`, and a line in this list. Help and messages take their names from here.
---@type { [1]: string, [2]: rille.RewardMaker }[]
local BUILT_IN = {
  { "exact", require("rille.tasks.text.rewards.exact") },
  { "number", require("rille.tasks.text.rewards.number") },
  { "episode", require("rille.tasks.text.rewards.episode") },
}

local names, makers = {}, {}
for i, entry in ipairs(BUILT_IN) do
  names[i] = entry[1]
  makers[entry[1]] = entry[2]
end

---@type rille.BuiltInRewards
return {
  names = table.concat(names, ", "),
  makers = makers,
  of_model = function(name)
    return require("rille.tasks.text.rewards.model")(name)
  end,
}
