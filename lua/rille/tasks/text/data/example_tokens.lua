--- The tokens that supervised fine-tuning trains on, each in the context that a rollout would give it.
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local messages = require("rille.formats.chat.messages")
local reply = require("rille.formats.chat.reply")
local tables = require("rille.base.tables")

local extend = tables.extend

--- Its `rendered` is the prompt of its last trained turn.
---@class rille.Example: rille.Prompt
---@field ids integer[] its longest sequence
---@field groups rille.Group[] one for each sequence, with one sample

local sequences = {}

--- The ids of a text that follows another. They are those of the two together, unless a token spans the seam.
---@param tokenizer rille.Tokenizer
---@param before rille.Escaped
---@param text rille.Escaped
---@return integer[]
local function continuation(tokenizer, before, text)
  local head, whole = tokenizer:_encode_part(before), tokenizer:_encode_part(before .. text)
  for i, id in ipairs(head) do
    if whole[i] ~= id then
      return tokenizer:_encode_part(text, head[#head])
    end
  end
  return table.move(whole, #head + 1, #whole, 1, {})
end

---@param rendered rille.Escaped
---@param prompt integer[]
---@param tokens integer[]
---@return rille.Example
local function single(rendered, prompt, tokens)
  local group = { prompt = prompt, samples = { { tokens = tokens } } }
  return { rendered = rendered, ids = extend(extend({}, prompt), tokens), groups = { group } }
end

--- Gemma 4's template moves the words beside a call behind its result, and then opens no turn. An episode cannot move
--- what the model has said, and so neither does training.
---@param conversation rille.ChatConversation
---@param previous integer the assistant's last message
---@param number integer its next
---@param asked rille.Escaped the template's prompt for that
---@return rille.Escaped? results to append, if the prompt does not end with them
local function unmoved_results(conversation, previous, number, asked)
  local turn = conversation.messages[previous]
  if not (turn.tool_calls and turn.content:find("%S") and conversation.format.results_need_calls) then
    return nil
  end
  local more = { tables.overlay(tables.overlay({}, turn), { content = "" }) }
  local calling = conversation:render(previous - 1, more, false)
  for i = previous + 1, number - 1 do
    if conversation.messages[i].role ~= "tool" then
      return nil
    end
    table.insert(more, conversation.messages[i])
  end
  local results = reply.after(conversation:render(previous - 1, more, true), calling)
  return results and results ~= "" and asked:sub(-#results) ~= results and results or nil
end

--- Trains the assistant's turns from message number `first` on. They share one sequence for as long as the template
--- only appends; where it rewrites an earlier turn, as in dropping its reasoning, a new sequence starts.
---@param conversation rille.ChatConversation
---@param first integer
---@return rille.Example
function sequences.of_turns(conversation, first)
  local tokenizer, example = conversation.format.tokenizer, { groups = {}, ids = {} }
  local sample, sequence, written -- of the newest sequence: what it trains, all its ids, and its text
  local previous -- its last message
  for number = first, #conversation.messages do
    local message = conversation.messages[number]
    local following = conversation.messages[number + 1]
    if not messages.is_role(message.role) and (not following or following.role == "user") then
      errors.raise('message %d stands where an answer would, but has the unknown role "%s"', number, message.role)
    elseif message.role == "assistant" and message.weight ~= 0 then
      local asked, text, end_id = reply.write(conversation, number)
      local between = written
        and (reply.after(asked, written) or unmoved_results(conversation, previous, number, asked))
      if between then
        sample.inserts[#sample.tokens + 1] = continuation(tokenizer, written, between)
        extend(sequence, sample.inserts[#sample.tokens + 1])
      else
        local prompt = tokenizer:_encode_part(asked)
        sample, sequence = { tokens = {}, inserts = {} }, extend({}, prompt)
        table.insert(example.groups, { prompt = prompt, samples = { sample } })
      end
      local ids = extend(continuation(tokenizer, asked, text), { end_id })
      written = asked .. text .. (end_id and tokenizer:decode({ end_id }) or "")
      extend(sample.tokens, ids)
      example.ids = #extend(sequence, ids) > #example.ids and sequence or example.ids
      example.rendered = asked
      previous = number
    end
  end
  if not sample then
    errors.raise("there is no assistant's turn to learn from; add one, or name the answer's column with --answer")
  end
  return example
end

--- Trains an answer that follows a text as it is, and may have its own end token.
---@param format rille.ChatFormat
---@param opening rille.Opening
---@param answer string
---@return rille.Example
function sequences.of_raw_answer(format, opening, answer)
  local prompt, text, own_end = assert(opening.raw), format:split_end(answer)
  local tokens = continuation(format.tokenizer, prompt, escapes.none(text))
  table.insert(tokens, own_end or opening.is_formatted and format.turn_end or format.text_end)
  return single(prompt, format.tokenizer:_encode_prompt(prompt), tokens)
end

--- Trains the rest of an assistant's turn that the prompt begins.
---@param conversation rille.ChatConversation
---@param answer string
---@return rille.Example
function sequences.of_rest(conversation, answer)
  local format, prompt = conversation.format, conversation:prompt()
  local closing = format:through_end(format.frames.after_reply)
  local tokens =
    continuation(format.tokenizer, prompt, format.escape_reply((format:split_end(answer))) .. (closing or ""))
  if not closing then
    table.insert(tokens, format.turn_end)
  end
  return single(prompt, format.tokenizer:_encode_part(prompt), tokens)
end

--- The ids of a whole text, with the token that ends it.
---@param format rille.ChatFormat
---@param text rille.Escaped
---@param is_formatted? boolean it has the chat template's markers
---@param own_end? integer that it came with
---@return integer[]
function sequences.ended_ids(format, text, is_formatted, own_end)
  local ids = format.tokenizer:_encode_prompt(text)
  local last = own_end or is_formatted and format.turn_end or format.text_end
  if ids[#ids] ~= last then -- which the tokenizer may have added
    table.insert(ids, last)
  end
  return ids
end

--- Trains all of a text but its first token, which nothing comes before.
---@param format rille.ChatFormat
---@param opening rille.Opening
---@return rille.Example
function sequences.of_text(format, opening)
  local text, own_end = format:split_end(assert(opening.raw))
  if not text:find("%S") then
    errors.raise("the text is empty")
  end
  local tokens = sequences.ended_ids(format, text, opening.is_formatted, own_end)
  return single(text, { table.remove(tokens, 1) }, tokens)
end

return sequences
