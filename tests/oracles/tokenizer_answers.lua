-- Rille's side of compare_tokenizer.py: rille run tokenizer_answers.lua MODEL SAVE_TO < cases > answers
local rille = require("rille")

local tok = rille.tokenizer.load(arg[1])
tok:save(arg[2])

for line in io.lines() do
  local case, answer = rille.json.decode(line), {}
  if case.messages then
    answer.text, answer.ids = tok:chat(case.messages, case.options), tok:encode_chat(case.messages, case.options)
  else
    answer.ids = case.ids or rille.json.array(tok:encode(case.text))
    answer.text, answer.plain = tok:decode(answer.ids), tok:decode(answer.ids, { skip_special_tokens = true })
  end
  io.write(rille.json.encode(answer), "\n")
end
