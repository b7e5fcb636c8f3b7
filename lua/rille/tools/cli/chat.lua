--- `rille chat`: a conversation in the terminal, with streamed answers.
local chat = require("rille.tasks.text.chat")
local engines = require("rille.engine")
local errors = require("rille.base.errors")
local input = require("rille.tools.repl.input")
local model = require("rille.tools.cli.model")
local native = require("rille.base.native")
local prompts = require("rille.tasks.text.data.prompts")
local reasoning = require("rille.formats.chat.reasoning")
local scheduler = require("rille.base.async.scheduler")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local trained = require("rille.tools.cli.trained")
local utf8 = require("rille.base.utf8")

local C = native.declare("repl_signals")

local KEYS = [[/new starts afresh, and /exit or Ctrl-D leaves. Ctrl-C stops an answer. Put """ around several lines.]]

---@type rille.ModelCommand
local COMMAND = {
  name = "chat",
  description = "A conversation in the terminal. Each line is a message, also of piped input.\n" .. KEYS,
  options = {
    { "max-new-tokens", "integer", chat.MAX_NEW_TOKENS, "The longest answer", min = 1 },
    { "temperature", "number", nil, "0 is greedy [the model's, if its generation_config.json samples; or 0]", min = 0 },
    { "top-p", "number", nil, "Sample from the likeliest tokens with this much mass", min = 1e-9, max = 1 },
    { "top-k", "integer", nil, "Sample from this many likeliest tokens; 0: all", min = 0, max = 2 ^ 31 - 1 },
    { "min-p", "number", nil, "Sample from tokens with this share of the top probability; 0: all", min = 0, max = 1 },
    { "seed", "integer", 1, "Decides every sample" },
    { "stop", "list", nil, "A string that ends an answer; may be repeated", escapes = true },
  },
}

--- Old messages are left out until the answer has this share of the context, or --max-new-tokens.
local ANSWER_SHARE = 0.25

---@class rille.ChatState
---@field engine rille.Engine
---@field options table<string, any>
---@field has_turns boolean or else each text is continued by itself
---@field history table[] the user's and the assistant's messages by turns
---@field answers integer so far
---@field is_interactive boolean

--- A new message, ready to be answered.
---@alias rille.ChatTurn { ids: integer[], messages: table[], settings: rille.GenerateOptions }

--- The prompt for a new message, and the messages in it.
---@param state rille.ChatState
---@param text string
---@return integer[] ids
---@return table[] messages
local function prompt_for(state, text)
  local format, length = state.engine.format, state.engine.model.max_length
  ---@cast format -nil
  if utf8.valid_length(text) < #text then
    errors.raise("the message is not UTF-8 text")
  elseif not state.has_turns then
    return prompts.encode_one(text, format, state.options), {}
  end
  local list = tables.extend(tables.extend({}, state.history), { { role = "user", content = text } })
  local limit = length - math.min(state.options.max_new_tokens, math.ceil(ANSWER_SHARE * length))
  local ids = prompts.encode_one(list, format, state.options)
  while #ids > limit and list[2] do
    list = table.move(list, 3, #list, 1, {})
    ids = prompts.encode_one(list, format, state.options)
  end
  if #list <= #state.history and #ids < length then
    local note = "note: the model's context of %d tokens is full, so it no longer sees the oldest %d messages"
    terminal.say(note, length, #state.history + 1 - #list)
  end
  return ids, list
end

--- Raises if a signal is to end the chat. A person's Ctrl-C is not.
---@param state rille.ChatState
local function leave_if_asked(state)
  if not state.is_interactive or C.rille_repl_is_terminated() ~= 0 then
    errors.interrupted()
  end
  C.rille_interrupt_clear(native.host)
end

--- Calls `fn(...)`, and gives false if Ctrl-C has stopped it.
---@param state rille.ChatState
---@param fn function
---@param ... any
---@return boolean
local function until_ctrl_c(state, fn, ...)
  local ok, err = xpcall(fn, errors.trace, ...)
  if not ok and errors.status(err) ~= 130 then
    error(err, 0)
  elseif not ok then
    leave_if_asked(state)
  end
  return ok
end

--- Streams the answer to a message, and adds both to the history.
---@param state rille.ChatState
---@param turn rille.ChatTurn
local function answer(state, turn)
  local settings = tables.overlay({ step = state.answers }, turn.settings)
  state.answers = state.answers + 1
  local sequence, parts = state.engine:_submit({ turn.ids }, settings)[1], {}
  errors.finally(
    function()
      sequence:cancel()
      terminal.write("\n")
    end,
    until_ctrl_c,
    state,
    scheduler.call,
    function()
      for _, _, part in sequence:stream() do
        table.insert(parts, part)
        terminal.write(part or "")
      end
    end
  )
  if sequence.finish == "length" then
    local is_full = settings.max_new_tokens < state.options.max_new_tokens
    local cause = is_full and "the model's context is full" or "--max-new-tokens allows more"
    terminal.say("note: the answer was cut off at %d tokens; %s", settings.max_new_tokens, cause)
  end
  -- Chat templates leave out earlier reasoning too.
  local said = table.concat(parts)
  local reply = reasoning.after(said, sequence.request.opens_reasoning)
  if state.has_turns and reply:find("%S") then
    table.insert(turn.messages, { role = "assistant", content = reply == said and said or reply:match("^%s*(.*)") })
    state.history = turn.messages
  elseif state.has_turns then
    terminal.say("note: there was no answer, so the conversation goes on without that message")
  end
end

--- A line, a paste, or the lines between triple quotes. False if Ctrl-C dropped it, and nil at the end of the input.
---@param read fun(prompt: string): string|false|nil, boolean?
---@return string|false|nil
---@return boolean? is_quoted
local function read_message(read)
  local lines, is_quoted = {}, false
  while true do
    local line, is_pasting = read(lines[1] and "... " or ">>> ")
    if line == nil and is_quoted then
      errors.raise('the input ends inside a message that starts with """')
    elseif not line then
      return line
    end
    ---@cast line string
    line = line:gsub("\r$", ""):gsub("^\u{FEFF}", "")
    if not lines[1] and line:find('^"""') then
      line, is_quoted = line:sub(4), true
    end
    local closed = is_quoted and line:match('^(.*)"""%s*$')
    table.insert(lines, closed or line)
    if closed or not (is_quoted or is_pasting) then
      return table.concat(lines, "\n"):gsub("^\n", ""):gsub("\n$", ""), is_quoted
    end
  end
end

--- Does what a command says, or makes a message ready.
---@param state rille.ChatState
---@param text string
---@param command? string
---@return rille.ChatTurn?
local function take_in(state, text, command)
  if command == "new" or command == "clear" then
    state.history = {}
    terminal.say("A new conversation starts.")
  elseif command == "help" then
    terminal.say("%s", KEYS)
  elseif command then
    errors.raise("there is no command /%s. %s", command, KEYS)
  elseif text:find("%S") then
    local ids, messages = prompt_for(state, text)
    return { ids = ids, messages = messages, settings = chat.settings(state.engine.model, state.options, #ids) }
  end
end

---@param state rille.ChatState
---@param lines rille.LineSource
---@return integer status 1 if piped input had an error
local function converse(state, lines)
  local function read(prompt)
    return lines:read(prompt, function(is_over)
      return until_ctrl_c(state, scheduler.turn_until, is_over)
    end)
  end
  local status = 0
  while true do
    local text, is_quoted = read_message(read)
    local command = text and not is_quoted and text:match("^/(%a+)%s*$") or nil
    if text == nil or command == "exit" or command == "quit" or command == "bye" then
      return status
    end
    local turn, cause = errors.attempt(take_in, state, text or "", command)
    if turn then
      answer(state, turn)
    elseif cause then
      terminal.alert("rille: %s", cause)
      status = state.is_interactive and 0 or 1
    end
  end
end

--- Says how this model differs from an assistant.
---@param state rille.ChatState
---@param name string as it was given
local function introduce(state, name)
  local template = (trained.find(name).record or {}).template
  if type(template) == "string" then
    terminal.say("note: this model was trained on prompts like %s", terminal.quoted(template, 300))
  end
  if not state.has_turns then
    local cause = state.options.chat == "off" and "--chat is off" or "it has no chat template (see --chat-template)"
    terminal.say("note: the model continues each text by itself, with no conversation, since %s", cause)
  end
  if state.is_interactive then
    terminal.say("%s", KEYS)
  end
end

---@param arguments string[]
---@return integer status
local function run(arguments)
  local options = model.parse(arguments, COMMAND)
  local loaded, tokenizer = model.load(options)
  local engine = engines.new(loaded, tokenizer, { cache_tokens = options.cache_tokens, use_graph_capture = true })
  local state = { engine = engine, options = options, has_turns = chat.has_turns(tokenizer, options) }
  state.history, state.answers = {}, 0
  take_in(state, "Hello") -- options that suit no message are refused before one is typed
  local lines
  lines, state.is_interactive = input.open(false)
  if state.is_interactive then
    C.rille_repl_take_signals(native.host)
  end
  introduce(state, options.models[1])
  return errors.finally(function()
    lines:close()
    if state.is_interactive then
      C.rille_repl_return_signals()
    end
  end, converse, state, lines)
end

return { run = run }
