-- Writes preference pairs from the data's own labels. A message's label is chosen, and each wrong answer that a model
-- gave it is rejected, so that a reward model also meets the intents that such a model makes up. Where the model made
-- no mistake, another message's label is rejected.
--
--   rille run examples/banking77/write_pairs.lua train.jsonl ROLLOUT/samples.jsonl pairs.jsonl
local rille = require("rille")

local rows, samples = rille.data.load(arg[1]), rille.data.load(arg[2])
local answers = {}
for number = 1, samples:count() do
  local sample = samples:get(number)
  answers[sample.prompt] = answers[sample.prompt] or {}
  answers[sample.prompt][sample.completion:match("^%s*(.-)%s*$")] = true
end

local file, others = assert(io.open(arg[3], "w")), rille.data.batches(rows, { batch_size = 1, seed = 1 })
for number = 1, rows:count() do
  local row = rows:get(number)
  local wrong = answers[row.text]
  wrong[row.category], wrong[""] = nil, nil
  if not next(wrong) then
    wrong[others(number)[1].category] = true
    wrong[row.category] = nil
  end
  for _, answer in ipairs(rille.json.keys(wrong)) do
    assert(file:write(rille.json.encode({ text = row.text, chosen = row.category, rejected = answer }), "\n"))
  end
end
assert(file:close())
