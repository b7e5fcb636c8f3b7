-- Writes preference pairs from the data's own labels: each message with its intent, against each of the other nine.
--
--   rille run examples/banking77/write_pairs.lua train.csv pairs.jsonl
local rille = require("rille")

local config = dofile(arg[0]:gsub("[^/]*$", "", 1) .. "ten.lua")
local intents, is_wanted = {}, {}
for intent in config.where:match("=(.*)"):gmatch("[^,]+") do
  table.insert(intents, intent)
  is_wanted[intent] = true
end

local rows, file = rille.data.load(arg[1]), assert(io.open(arg[2], "w"))
for number = 1, rows:count() do
  local row = rows:get(number)
  for _, intent in ipairs(is_wanted[row.category] and intents or {}) do
    if intent ~= row.category then
      local pair = { text = row.text, category = row.category, chosen = row.category, rejected = intent }
      assert(file:write(rille.json.encode(pair), "\n"))
    end
  end
end
assert(file:close())
