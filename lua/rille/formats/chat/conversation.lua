--- A conversation as a model's chat template writes it. Nothing that it holds is left out without an error.
local Coverage = require("rille.formats.chat.coverage")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local probe = require("rille.formats.chat.probe")
local reasoning = require("rille.formats.chat.reasoning")
local tables = require("rille.base.tables")
local task_local = require("rille.base.task_local")
local tool_results = require("rille.formats.chat.tool_results")

---@class rille.ChatConversation
---@field format rille.ChatFormat
---@field messages rille.Message[]
---@field variables table<string, any> of the template
---@field is_live? boolean its replies are the model's own, so the template may drop the words beside a call
---@field may_lose_reasoning? boolean also that of its last turn
local Conversation = {}
Conversation.__index = Conversation

--- Stands for an assistant's text, to find what the template writes before and after that.
Conversation.PLACE = "_73020_"

-- Some templates write today's date, and a run must not depend on the day. This is the one that Llama 3.1's template
-- always writes.
local TEMPLATE_DATE = "26 Jul 2024"
local TEMPLATE_TIME = os.time({ year = 2024, month = 7, day = 26, hour = 12 })

--- Whether an assistant's turn has neither a call nor text after its reasoning.
---@param turn rille.Message
---@return boolean
function Conversation.is_empty(turn)
  local _, answer = reasoning.split(turn.content)
  return not (answer:find("%S") or turn.tool_calls)
end

--- Takes off what the template writes itself, and a message may have already.
---@param format rille.ChatFormat
---@param message rille.Message
local function unwrap(format, message)
  if message.role == "assistant" then
    message.content = format:split_end(message.content)
  elseif message.role == "tool" and format.frames.around_tool:find("<tool_response>", 1, true) then
    message.content = message.content:match("^<tool_response>\n?(.-)\n?</tool_response>%s*$") or message.content
  end
end

---@param format rille.ChatFormat
---@param messages rille.Message[] which are changed
---@param variables? table<string, any>
---@return rille.ChatConversation
function Conversation.new(format, messages, variables)
  for number, message in ipairs(messages) do
    unwrap(format, message)
    if
      message.role == "assistant"
      and message.weight ~= 0
      and number < #messages
      and Conversation.is_empty(message)
    then
      errors.raise("message %d, the assistant's, is empty", number)
    end
  end
  variables = tables.overlay({ date_string = TEMPLATE_DATE }, variables)
  return setmetatable({ format = format, messages = messages, variables = variables }, Conversation)
end

--- The tool schemas that the template gets, if any.
---@return table[]?
function Conversation:tools()
  return json.is_array(self.variables.tools) and self.variables.tools or nil
end

--- The first messages and then others, as the template writes them.
---@param count integer
---@param more rille.Message[]
---@param is_prompt boolean the assistant's next turn is opened
---@return rille.Escaped
function Conversation:render(count, more, is_prompt)
  local list = tables.extend(table.move(self.messages, 1, count, 1, {}), more)
  list = probe.in_dialect(list, self.format.frames.dialect, self:tools())
  self.variables.add_generation_prompt = is_prompt
  return task_local.with("template_time", TEMPLATE_TIME, self.format.render, self.format, list, self.variables)
end

--- Raises that the template leaves something out.
---@param what string
function Conversation.refuse_loss(what)
  errors.raise("the chat template leaves out %s; change the data, or give another template with --chat-template", what)
end

--- As `render`, after checking that all of `more` is written.
---@param self rille.ChatConversation
---@param count integer
---@param more rille.Message[]
---@param is_prompt boolean
---@param noun string what errors call each of them, before its number
---@return rille.Escaped
local function render_whole(self, count, more, is_prompt, noun)
  local text = self:render(count, more, is_prompt)
  if count == 0 and is_prompt and Coverage.is_plain(text, more) then
    return text
  end
  local coverage, marked = Coverage.new(), {}
  for i, message in ipairs(more) do
    if self.is_live and message.tool_calls then
      message = tables.overlay(tables.overlay({}, message), { content = "" })
    end
    marked[i] =
      coverage:mark(message, ("%s %d"):format(noun, i), is_prompt or i < #more or self.may_lose_reasoning == true)
  end
  local lost = coverage:first_lost(self:render(count, marked, is_prompt))
  if lost then
    Conversation.refuse_loss(lost)
  end
  return text
end

--- How many of the first messages have reasoning that the prompt shows.
---@param count integer
---@return integer
function Conversation:thoughts_shown(count)
  local list, has_any = table.move(self.messages, 1, #self.messages, 1, {}), false
  for i = 1, count do
    if list[i].reasoning_content then
      list[i] = tables.overlay(tables.overlay({}, list[i]), { reasoning_content = Conversation.PLACE })
      has_any = true
    end
  end
  return has_any and select(2, self:render(0, list, true):gsub(Conversation.PLACE, "")) or 0
end

--- The prompt for the assistant's turn after the first messages.
---@param count integer
---@return rille.Escaped
function Conversation:prompt_after(count)
  return render_whole(self, 0, table.move(self.messages, 1, count, 1, {}), true, "message")
end

--- All its messages, with the last one closed.
---@return rille.Escaped
function Conversation:whole()
  return render_whole(self, 0, self.messages, false, "message")
end

--- The text before and after the place; nil if the template left it out.
---@param text rille.Escaped
---@return rille.Escaped?
---@return rille.Escaped?
function Conversation.split(text)
  return text:match("^(.*)" .. Conversation.PLACE .. "(.*)$")
end

--- The prompt for what the model says next. A last message of the assistant's is continued, as with transformers'
--- `continue_final_message`.
---@return rille.Escaped
function Conversation:prompt()
  local count = #self.messages
  local last = self.messages[count]
  if last.role ~= "assistant" then
    return self:prompt_after(count)
  elseif count == 1 or last.tool_calls then
    errors.raise(
      "the prompt ends with the assistant's turn, which can be continued only if it is text and follows another"
    )
  end
  local asked = self:prompt_after(count - 1)
  -- Templates drop reasoning from a finished turn, or put empty reasoning before it.
  if reasoning.next_tag(last.content, 1) and not last.reasoning_content then
    return asked .. self.format.escape_reply(reasoning.continuing(asked, last.content))
  elseif last.content == "" and not last.reasoning_content then
    return asked
  end
  local list = table.move(self.messages, 1, count, 1, {})
  list[count] = tables.overlay(tables.overlay({}, last), { content = last.content .. Conversation.PLACE })
  return (assert(Conversation.split(render_whole(self, 0, list, false, "message"))))
end

--- What the template writes from the place in an assistant's turn, through more messages, to the end of the prompt.
---@param self rille.ChatConversation
---@param turn rille.Message
---@param more rille.Message[]
---@return rille.Escaped
local function text_after(self, turn, more)
  local count = #self.messages - (self.messages[#self.messages].role == "assistant" and 1 or 0)
  local list = table.move(self.messages, 1, count, 1, {})
  list[count + 1] = turn
  local answered = setmetatable({ format = self.format, messages = list, variables = self.variables }, Conversation)
  local _, text = Conversation.split(render_whole(answered, #list, more, true, "added message"))
  return text or errors.raise("the chat template leaves out what the assistant says") --[[@as string]]
end

--- What follows the model's words, and how that starts by closing them; nil if the template does not close them.
---@param self rille.ChatConversation
---@param more rille.Message[]
---@return rille.Escaped
---@return rille.Escaped?
local function after_words(self, more)
  local format = self.format
  local text = text_after(self, { role = "assistant", content = Conversation.PLACE }, more)
  local closing = format:through_end(text)
  local is_own = closing and (format:split_end(closing) == "" or format.frames.between:sub(1, #closing) == closing)
  return text, is_own and closing or nil
end

--- As `after_words`, for the calls whose results the messages start with.
---@param self rille.ChatConversation
---@param more rille.Message[]
---@return rille.Escaped
---@return rille.Escaped?
local function after_calls(self, more)
  local format = self.format
  local text, id = format:from_end(text_after(self, tool_results.asking_turn(more, Conversation.PLACE), more))
  if not text then
    errors.raise("the chat template writes no end token after a tool call")
  end
  ---@cast text -nil
  -- Any other end token opens the result, and is needed however the model has ended.
  return text, id == format.turn_end and format:through_end(text) or nil
end

--- The ids that the template gives from the end of the model's words, through more messages, to the start of its next
--- ones. An end token that the model has written stands for the template's.
---@param more rille.Message[]
---@param last integer the id that they follow
---@return integer[]
function Conversation:between_turns(more, last)
  local format = self.format
  local write = more[1].role == "tool" and format.results_need_calls and after_calls or after_words
  local text, closing
  if more[1].role == "tool" and format.frames.around_tool == "" and format.frames.around_result == "" then
    text, closing =
      errors.at([[the chat template lacks the role "tool", so give results as a user's]], write, self, more)
  else
    text, closing = write(self, more)
  end
  -- The closing is encoded with the rest, since a token may take the white space after it, or a text get some in front.
  local ids, first = format.tokenizer:_encode_part(text, last), 1
  if closing and format.is_stop[last] then
    first = #format.tokenizer:_encode_part(closing, last) + 1
  elseif ids[1] == last and format.is_control[last] then
    first = 2
  end
  return table.move(ids, first, #ids, 1, {})
end

return Conversation
