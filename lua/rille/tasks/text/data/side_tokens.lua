--- The token ids of one side of a preference: for a policy, a prompt and what it would write; for a reward model, the
--- whole text. As in TRL, a conversation goes on to the template's very end, past the end token.
local Conversation = require("rille.formats.chat.conversation")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local sequences = require("rille.tasks.text.data.example_tokens")
local tables = require("rille.base.tables")

local side_tokens = {}

--- All that a reward model reads.
---@param format rille.ChatFormat
---@param side rille.Side
---@return integer[]
function side_tokens.whole(format, side)
  local conversation = side.conversation
  if not conversation then
    local text, own_end = format:split_end(side.text)
    return sequences.ended_ids(format, side.opening.raw .. escapes.none(text), side.opening.is_formatted, own_end)
  elseif side.text then
    local last = conversation.messages[#conversation.messages]
    last.content = last.content .. side.text
    conversation = Conversation.new(format, conversation.messages, conversation.variables)
  end
  return format.tokenizer:_encode_part(conversation:whole())
end

--- The sequences of a side that a policy is scored on, each with one sample.
---@param format rille.ChatFormat
---@param side rille.Side
---@return rille.Example
local function example_of(format, side)
  local conversation = side.conversation
  if not conversation then
    return sequences.of_raw_answer(format, assert(side.opening), side.text)
  elseif side.first and (conversation.messages[side.first] or {}).role ~= "assistant" then
    errors.raise("each answer must start with the assistant's turn, right after the prompt that both share")
  end
  local example = side.first and sequences.of_turns(conversation, side.first)
    or sequences.of_rest(conversation, side.text)
  local closing, group = format.frames.after_reply, example.groups[#example.groups]
  local ended, tokens = format:through_end(closing), group.samples[1].tokens
  if ended and ended ~= closing then
    tables.extend(tokens, format.tokenizer:_encode_part(closing:sub(#ended + 1), tokens[#tokens]))
  end
  return example
end

--- Two texts with an implied prompt. That may end within a token, so each is encoded whole, and then cut.
---@param format rille.ChatFormat
---@param pair rille.Side[]
---@return rille.Group
local function implied_group(format, pair)
  local prompt = format.tokenizer:_encode_prompt(pair[1].opening.raw)
  local wholes = { side_tokens.whole(format, pair[1]), side_tokens.whole(format, pair[2]) }
  local length = math.min(tables.common_length(prompt, wholes[1]), tables.common_length(prompt, wholes[2]))
  return side_tokens.cut(wholes, math.max(length, 1))
end

--- Whole sequences as a group, whose prompt is their first `length` ids.
---@param wholes integer[][]
---@param length integer
---@return rille.Group
function side_tokens.cut(wholes, length)
  local group = { prompt = table.move(wholes[1], 1, length, 1, {}), samples = {} }
  for i, ids in ipairs(wholes) do
    group.samples[i] = { tokens = table.move(ids, length + 1, #ids, 1, {}) }
  end
  return group
end

--- The sides as one group, with a sample for each. Where a template rewrites an earlier turn, the sample goes on in a
--- sequence of its own.
---@param format rille.ChatFormat
---@param list rille.Side[]
---@return rille.Group
function side_tokens.for_policy(format, list)
  if list[1].is_implied then
    return implied_group(format, list)
  end
  local group = { samples = {} }
  for i, side in ipairs(list) do
    local sample = { tokens = {}, inserts = {} }
    for number, part in ipairs(example_of(format, side).groups) do
      group.prompt = group.prompt or part.prompt
      if number > 1 or table.concat(part.prompt, " ") ~= table.concat(group.prompt, " ") then
        sample.inserts[#sample.tokens + 1] = { prompt = part.prompt }
      end
      for place, insert in pairs(part.samples[1].inserts or {}) do
        sample.inserts[#sample.tokens + place] = insert
      end
      tables.extend(sample.tokens, part.samples[1].tokens)
    end
    group.samples[i] = sample
  end
  return group
end

return side_tokens
