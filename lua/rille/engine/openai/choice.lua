--- One choice of a response: a sequence's tokens as OpenAI's objects, piece by piece or whole.
local digest = require("rille.base.digest")
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local utf8 = require("rille.base.utf8")

---@class rille.Choice
---@field sequence rille.Sequence
---@field reasoning_tokens integer
---@field package call rille.ApiCall
---@field package index integer from 0
---@field package parser rille.ReplyParser
---@field package tokens fun(): integer?, number?, string?
---@field package count integer of the tokens that it has given
---@field package characters integer of those
local Choice = {}
Choice.__index = Choice

--- What some tokens add to a choice.
---@class rille.ChoicePart
---@field first integer the position of the first
---@field last integer
---@field reasoning string
---@field words string
---@field is_end? boolean

--- OpenAI's stand-in for minus infinity, which JSON lacks.
local LEAST_LOGPROB = -9999

---@param call rille.ApiCall
---@param sequence rille.Sequence
---@param index integer
---@return rille.Choice
function Choice.new(call, sequence, index)
  local self = setmetatable({ call = call, sequence = sequence, index = index, count = 0 }, Choice)
  self.parser = call:reply_parser()
  self.reasoning_tokens, self.characters = 0, 0
  return self
end

--- Waits for the next token; nil after the last.
---@return rille.ChoicePart?
function Choice:next_part()
  self.tokens = self.tokens or self.sequence:stream()
  local id, _, text = self.tokens()
  if not id then
    return nil
  end
  self.count = self.count + 1
  if self.count == 1 then
    text = self.call:text_before(self.index) .. text
  end
  local part = { first = self.count, last = self.count }
  part.is_end = self.sequence.finish ~= nil and self.count == #self.sequence.tokens
  local was_reasoning = self.parser.phase == "reasoning"
  part.reasoning, part.words = self.parser:feed(text --[[@as string]], part.is_end)
  if was_reasoning or self.parser.phase == "reasoning" then
    self.reasoning_tokens = self.reasoning_tokens + 1
  end
  return part
end

--- All of it, as one part.
---@return rille.ChoicePart
function Choice:whole()
  local reasoning, words = {}, {}
  for part in self.next_part, self do
    table.insert(reasoning, part.reasoning)
    table.insert(words, part.words)
  end
  return {
    first = 1,
    last = self.count,
    reasoning = table.concat(reasoning),
    words = table.concat(words),
    is_end = true,
  }
end

--- A call's id may come back in a prompt, so it follows from the draws. Mistral's templates want nine letters
--- or digits.
---@param sequence rille.Sequence
---@param number integer
---@return string
local function call_id(sequence, number)
  local request = sequence.request
  local text = ("%.17g %d %d %d %d"):format(request.seed, request.step, request.key, sequence.member, number)
  return digest.of("sha256", text .. " " .. table.concat(request.prompt, " ")):sub(1, 9)
end

---@param self rille.Choice
---@param is_delta boolean
---@return table[]?
local function tool_calls_of(self, is_delta)
  local list = {}
  for number, found in ipairs(self.parser.calls) do
    if number <= self.call.most_calls then
      list[number] = {
        index = is_delta and number - 1 or nil,
        id = found.id or call_id(self.sequence, number),
        type = "function",
        ["function"] = { name = found.name, arguments = json.encode(found.arguments) },
      }
    end
  end
  return list[1] and list or nil
end

---@param self rille.Choice
---@param id integer
---@param logprob number
---@return { token: string, logprob: number, bytes: integer[], top_logprobs: table[]? }
local function scored_token(self, id, logprob)
  local bytes = self.call.engine.tokenizer:_bytes_of(id)
  local numbers = json.array({ bytes:byte(1, -1) })
  return { token = utf8.repair(bytes), logprob = math.max(logprob, LEAST_LOGPROB), bytes = numbers }
end

--- As the chat call has them.
---@param self rille.Choice
---@param part rille.ChoicePart
---@return table[]
local function logprobs_of(self, part)
  local sequence, list = self.sequence, json.array()
  for position = part.first, part.last do
    local entry = scored_token(self, sequence.tokens[position], sequence.logprobs[position])
    local top = sequence.alternatives[position] or { ids = {} }
    entry.top_logprobs = json.array()
    for rank, id in ipairs(top.ids) do
      entry.top_logprobs[rank] = scored_token(self, id, top.logprobs[rank])
    end
    table.insert(list, entry)
  end
  return list
end

--- As the completions call has them: a list for each field, and the drawn token among the likeliest.
---@param self rille.Choice
---@param entries table[]
---@return table
local function as_columns(self, entries)
  local columns = { tokens = tables.pluck(entries, "token"), token_logprobs = tables.pluck(entries, "logprob") }
  columns.top_logprobs, columns.text_offset = {}, {}
  for i, entry in ipairs(entries) do
    local by_token = { [entry.token] = entry.logprob }
    for _, other in ipairs(entry.top_logprobs) do
      by_token[other.token] = by_token[other.token] or other.logprob
    end
    columns.top_logprobs[i] = json.object(by_token, tables.pluck(entry.top_logprobs, "token"))
    columns.text_offset[i] = self.characters
    self.characters = self.characters + select(2, entry.token:gsub("[^\128-\191]", ""))
  end
  return columns
end

---@param self rille.Choice
---@param part rille.ChoicePart
---@param is_delta boolean
---@return table
local function message_of(self, part, is_delta)
  local message = { role = part.first == 1 and "assistant" or nil, content = part.words }
  message.tool_calls = part.is_end and tool_calls_of(self, is_delta) or nil
  if part.words == "" and message.tool_calls then
    message.content = json.null
  end
  if part.reasoning ~= "" then -- clients read one name or the other
    message.reasoning, message.reasoning_content = part.reasoning, part.reasoning
  end
  return message
end

--- An item of a response's `choices`; nil for a part of a stream that has nothing to show.
---@param part rille.ChoicePart
---@param is_delta boolean
---@return table?
function Choice:item(part, is_delta)
  local call, sequence = self.call, self.sequence
  local has_text = part.words ~= "" or part.reasoning ~= ""
  if not (has_text or part.first == 1 or part.is_end or call.top_logprobs or call.fields.return_token_ids) then
    return nil
  end
  local item = { index = self.index, logprobs = json.null, finish_reason = json.null }
  if part.is_end then
    item.finish_reason = sequence.finish == "stop" and self.parser.calls[1] and "tool_calls" or sequence.finish
  end
  if call.conversation then
    item[is_delta and "delta" or "message"] = message_of(self, part, is_delta)
  else
    item.text = part.words
  end
  if call.top_logprobs then
    local entries = logprobs_of(self, part)
    item.logprobs = call.conversation and { content = entries } or as_columns(self, entries)
  end
  if call.fields.return_token_ids then
    item.token_ids = table.move(sequence.tokens, part.first, part.last, 1, {})
    item.prompt_token_ids = not call.conversation and part.first == 1 and sequence.request.prompt or nil
  end
  return item
end

return Choice
