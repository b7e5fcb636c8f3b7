-- Episodes in which the model says what it is told to. Its tokens pass through the engine's own stopping and decoding.
local fixtures = require("support.models")
local rille = require("rille")

local scripted = {}

-- Plays turns like `{ ids = the reply, messages = those to add }`. Gives each turn's `reply`, and as its `context` all
-- the ids that came before it.
function scripted.play(tokenizer, eos_ids, conversation, turns)
  local model = rille.models.load(fixtures.path("llama"))
  model.eos_ids, model.vocab_size, model.max_length = eos_ids, tokenizer:vocab_size(), 1e6
  local engine, played = rille.rollout.new(model, tokenizer), {}
  function engine._driver.submit(_, sequence)
    local prompt = sequence.request.prompt
    table.insert(played, { context = table.move(prompt, 1, #prompt, 1, {}) })
    for _, id in ipairs(turns[#played].ids) do
      sequence:append(id, 0, 0, 0)
    end
    sequence.finish = sequence.finish or "length"
  end
  engine:episodes({ conversation }, function(episode)
    for number, turn in ipairs(turns) do
      local reply = episode:generate()
      played[number].reply = reply
      for _, message in ipairs(turn.messages or {}) do
        episode:add_message(message)
      end
    end
  end, { max_new_tokens = 1e5 })
  return played
end

return scripted
