-- From Banking77's train.csv and test.csv in one folder, writes the rows of ten.lua's intents into another:
--
--   train.jsonl, test.jsonl   messages with their intents
--   messages.jsonl            the training messages alone
local rille = require("rille")

local from, to = assert(arg[1], "give the folder of the data"), assert(arg[2], "give a folder to write into")
local config = dofile(arg[0]:match("^(.-)[^/]*$") .. "ten.lua")
local is_wanted = {}
for intent in config.system:gmatch("%a+_[%a_]+") do
  is_wanted[intent] = true
end

local function read(name)
  local rows, wanted = rille.data.load(from .. "/" .. name), {}
  for number = 1, rows:count() do
    local row = rows:get(number)
    if is_wanted[row.category] then
      table.insert(wanted, row)
    end
  end
  return wanted
end

local function write(name, rows)
  local file = assert(io.open(to .. "/" .. name, "w"))
  for _, row in ipairs(rows) do
    assert(file:write(rille.json.encode(row), "\n"))
  end
  assert(file:close())
end

local train, messages = read("train.csv"), {}
for i, row in ipairs(train) do
  messages[i] = { text = row.text }
end
write("train.jsonl", train)
write("test.jsonl", read("test.csv"))
write("messages.jsonl", messages)
