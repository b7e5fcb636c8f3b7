-- What Rille makes of each scripted episode, for compare_episodes.py: rille run THIS TOKENIZER_FOLDER EPISODES STOP_ID
package.path = "tests/?.lua;" .. package.path
local errors = require("rille.base.errors")
local reasoning = require("rille.formats.chat.reasoning")
local rille = require("rille")
local scripted = require("support.scripted")

local json = rille.json
local tokenizer = rille.tokenizer.load(arg[1])

local function play(episode)
  local turns = scripted.play(tokenizer, { tonumber(arg[3]) }, episode.conversation, episode.turns)
  for _, turn in ipairs(turns) do
    local reply = turn.reply
    turn.reply, turn.finish = nil, reply.finish
    turn.calls = json.array(rille.rollout.tool_calls(reply))
    turn.answer = reasoning.after(reply.text, reply.starts_in_reasoning)
  end
  return turns
end

for _, episode in ipairs(json.read(arg[2])) do
  local ok, result = pcall(play, episode)
  assert(ok or errors.status(result) == 1, result)
  print(json.encode(result))
end
