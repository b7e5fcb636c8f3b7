--- What a reward model reads of a sample: the prompt and the reply, in the form that it was trained on.
local Conversation = require("rille.formats.chat.conversation")
local Instance = require("rille.tasks.text.rollout.python_instance")
local errors = require("rille.base.errors")
local preferences = require("rille.tasks.text.data.preferences")
local reasoning = require("rille.formats.chat.reasoning")
local sequences = require("rille.tasks.text.data.example_tokens")
local tables = require("rille.base.tables")
local utf8 = require("rille.base.utf8")

local judged_text = {}

--- The sample's turns up to the policy's last, since the score is read at the end.
---@param sample rille.ScoredSample
---@return rille.Turn[]
local function turns_of(sample)
  local turns = tables.extend({}, sample.turns or { { role = "assistant", text = sample.text } })
  while turns[1] and turns[#turns].role ~= "assistant" do
    table.remove(turns)
  end
  return turns[1] and turns or { { role = "assistant", text = "" } }
end

--- The whole conversation. The policy's turns stay as it wrote them, with their reasoning and calls in the text.
---@param sample rille.ScoredSample
---@param asked? rille.ChatConversation which an agent's turns hold themselves
---@return rille.Message[]
local function messages_of(sample, asked)
  local list = asked and not sample.sequences and tables.deep_copy(asked.messages) or {}
  local tags = asked and asked.format.reasoning_tags or reasoning.TAGS[1]
  for i, turn in ipairs(turns_of(sample)) do
    local text, last = utf8.repair(turn.text or ""), list[#list]
    local is_observation = turn.role == "user" and Instance.of_sample[sample] ~= nil
    if i == 1 and last and (is_observation or last.role == "assistant" and turn.role == "assistant") then
      last.content = last.content .. text
    else
      local opening = turn.role == "assistant" and sample.starts_in_reasoning and tags.opening .. "\n" or ""
      local role = turn.role == "history" and "assistant" or turn.role
      table.insert(list, { role = role, content = opening .. text, weight = 0 }) -- so that it may be empty
    end
  end
  return list
end

--- Whether a model takes no chat template.
---@param tokenizer rille.Tokenizer
---@return boolean
function judged_text.is_plain(tokenizer)
  return tokenizer:_settings()[preferences.READS_PLAIN_TEXT] == true or not tokenizer:has_chat_template()
end

--- Whether there is more than one message from the user and one reply, besides any system message.
---@param list rille.Message[]
---@param sample rille.ScoredSample
---@return boolean
local function has_turns(list, sample)
  return #list > (list[1].role == "system" and 2 or 1) or turns_of(sample)[2] ~= nil
end

--- The ids: through the model's own chat template where the policy's prompt went through one, and else of one text.
--- It raises if something would be left out.
---@param format rille.ChatFormat the reward model's
---@param prompt rille.Prompt
---@param sample rille.ScoredSample
---@return integer[]
function judged_text.ids(format, prompt, sample)
  local asked, tokenizer = prompt.conversation, format.tokenizer
  if (asked or sample.sequences) and not judged_text.is_plain(tokenizer) then
    local conversation = Conversation.new(format, messages_of(sample, asked), asked and asked.variables)
    conversation.may_lose_reasoning = true
    return tokenizer:_encode_part(conversation:whole())
  elseif asked and has_turns(asked.messages, sample) or sample.sequences then
    errors.raise("it reads plain text, and this is a conversation of several turns; train it on such conversations")
  elseif asked and asked.messages[1].role == "system" then
    errors.raise("it reads plain text, which has no place for the system message; write that into --template")
  end
  local texts = {}
  for i, turn in ipairs(turns_of(sample)) do
    texts[i] = format.escape_reply(utf8.repair(turn.text or ""))
  end
  local raw = asked and format.escape(asked.messages[#asked.messages].content) or prompt.rendered
  local whole = raw .. table.concat(texts)
  if prompt.is_formatted or tokenizer:_settings()[preferences.READS_PLAIN_TEXT] then
    return sequences.ended_ids(format, whole, prompt.is_formatted)
  end
  return tokenizer:_encode_prompt(whole)
end

return judged_text
