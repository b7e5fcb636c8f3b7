-- What Rille makes of each row, for compare_conversations.py: rille run THIS TOKENIZER_FOLDER ROWS STOP_ID...
local ChatFormat = require("rille.formats.chat.format")
local RowReader = require("rille.tasks.text.data.row_reader")
local errors = require("rille.base.errors")
local examples = require("rille.tasks.text.data.examples")
local prompts = require("rille.tasks.text.data.prompts")
local rille = require("rille")

local stop_ids = {}
for i = 3, #arg do
  stop_ids[i - 2] = tonumber(arg[i])
end
local format = ChatFormat.new(rille.tokenizer.load(arg[1]), { eos_ids = stop_ids })

-- Each trained turn, with all the ids that come before it.
local function trained_turns(rows)
  local turns = {}
  for _, group in ipairs(examples.encoder(rows, format, {})(rows:get(1)).groups) do
    local sample, ids = group.samples[1], { unpack(group.prompt) }
    for i, id in ipairs(sample.tokens) do
      local insert = sample.inserts and sample.inserts[i]
      if i == 1 or insert then
        table.move(insert or {}, 1, #(insert or {}), #ids + 1, ids)
        table.insert(turns, { context = { unpack(ids) }, tokens = {} })
      end
      table.insert(turns[#turns].tokens, id)
      table.insert(ids, id)
    end
  end
  return turns
end

local function rollout_prompt(rows)
  return prompts.encoder(RowReader.new(rows, format, {}), rows, {})(rows:get(1)).ids
end

local function outcome(fn, rows)
  local ok, result = pcall(fn, rows)
  assert(ok or errors.status(result) == 1, result)
  return result
end

for _, row in ipairs(rille.json.read(arg[2])) do
  local rows = rille.data.from_list({ row })
  print(rille.json.encode({ sft = outcome(trained_turns, rows), prompt = outcome(rollout_prompt, rows) }))
end
