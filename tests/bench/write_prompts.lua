-- Usage: rille run write_prompts.lua MODEL FILE COUNT SHORTEST LONGEST
-- Writes prompts of random letters, so that they share no prefix, with lengths in tokens between the two given.
local rille = require("rille")

local tokenizer, file = rille.tokenizer.load(arg[1]), assert(io.open(arg[2], "w"))
local count, shortest, longest = tonumber(arg[3]), tonumber(arg[4]), tonumber(arg[5])

---@param length integer
---@return string
local function random_prompt(length)
  local letters = {}
  for i = 1, 5 * length do
    letters[i] = i % 5 == 0 and " " or string.char(math.random(("a"):byte(), ("z"):byte()))
  end
  local ids = tokenizer:encode(table.concat(letters))
  local prompt = tokenizer:decode({ unpack(ids, 1, length) }, { skip_special_tokens = true })
  -- A text that is cut short may split into other tokens.
  return #tokenizer:encode(prompt) == length and prompt or random_prompt(length)
end

math.randomseed(0)
for _ = 1, count do
  assert(file:write(rille.json.encode({ prompt = random_prompt(math.random(shortest, longest)) }), "\n"))
end
assert(file:close())
