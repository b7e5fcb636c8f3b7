--- Finds out how a chat template writes turns, by rendering small conversations with it.
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local tool_results = require("rille.formats.chat.tool_results")

local probe = {}

--- The shapes in which a template wants its messages.
---@class rille.Dialect
---@field parts? boolean content is a list of parts, as for models that also see images
---@field text_arguments? boolean a call's arguments are JSON text
---@field system_tools? boolean tool schemas are JSON text in the system message's `tools`, as for Phi-4-mini

--- What a template writes around the messages' text. Each is "" if the template refuses that conversation.
---@class rille.Frames
---@field dialect rille.Dialect
---@field before_system string from the start of the text
---@field before_user string from the start of the text, where there is no system message
---@field before_reply string from a user's text to the end of the prompt
---@field after_reply string from the last assistant's text to the end
---@field between string from an assistant's text to the next user's
---@field around_tool string from an assistant's text, over a tool's reply, to the end of the prompt
---@field after_call string from the last argument of the last assistant's call to the end
---@field around_result string from that argument, over the call's result, to the end of the prompt

-- Digits, since templates may change letters' case.
local FIRST, SECOND = "7301841", "7301842"

local RESULT = { role = "tool", content = ".", name = "f", tool_call_id = "123456789" }
local CALLING = tool_results.asking_turn({ RESULT }, FIRST)

local tojson

--- A value as templates write JSON.
---@param value any
---@return string
local function json_text(value)
  tojson = tojson or require("rille.formats.jinja").compile("{{ value | tojson }}")
  return tojson:render({ value = value })
end

--- A copy of a message, in the shapes that the template wants.
---@param message table
---@param dialect rille.Dialect
---@return table
local function message_in(message, dialect)
  if not (dialect.parts or dialect.text_arguments) then
    return message
  end
  local copy = json.decode(json.encode(message))
  if dialect.parts then
    copy.content = { { type = "text", text = copy.content } }
  end
  for _, call in ipairs(dialect.text_arguments and copy.tool_calls or {}) do
    call["function"].arguments = json_text(call["function"].arguments)
  end
  return copy
end

---@param tool any
---@return any
local function bare_schema(tool)
  return type(tool) == "table" and tool["function"] or tool
end

--- A new list of the messages, in the shapes that the template wants.
---@param messages table[]
---@param dialect rille.Dialect
---@param tools? table[]
---@return table[]
function probe.in_dialect(messages, dialect, tools)
  local list = tables.map(messages, message_in, dialect)
  if dialect.system_tools and tools and tools[1] then
    local system = list[1].role == "system" and table.remove(list, 1) or { role = "system", content = "" }
    table.insert(list, 1, tables.overlay({ tools = json_text(tables.map(tools, bare_schema)) }, system))
  end
  return list
end

---@param tokenizer rille.Tokenizer
---@param dialect rille.Dialect
---@param messages table[]
---@param is_prompt? boolean
---@param variables? table<string, any>
---@return string
local function render(tokenizer, dialect, messages, is_prompt, variables)
  messages = probe.in_dialect(messages, dialect)
  local options = tables.overlay({ add_generation_prompt = is_prompt }, variables)
  local ok, text = pcall(tokenizer.chat, tokenizer, messages, options)
  return ok and text or ""
end

---@param role string
---@param content? string
---@return table
local function say(role, content)
  return { role = role, content = content or "." }
end

--- The first dialect in which the template writes a message's text, and if it can, a call's arguments as JSON.
---@param tokenizer rille.Tokenizer
---@return rille.Dialect
local function find_dialect(tokenizer)
  local function writes_text(dialect)
    return render(tokenizer, dialect, { say("user", FIRST) }, true):find(FIRST) ~= nil
  end
  if not writes_text({}) and writes_text({ parts = true }) then
    return { parts = true }
  end
  for _, dialect in ipairs({ {}, { text_arguments = true } }) do
    local text = render(tokenizer, dialect, { say("user"), CALLING })
    if text:find(FIRST) and not text:find("{'a': ", 1, true) then
      return dialect
    end
  end
  return {}
end

--- Whether the template takes tool schemas from the system message, and not from its variable.
---@param tokenizer rille.Tokenizer
---@param dialect rille.Dialect
---@return boolean
local function takes_system_tools(tokenizer, dialect)
  local system = { role = "system", content = ".", tools = FIRST }
  local tools = { { type = "function", ["function"] = { name = SECOND } } }
  local text = render(tokenizer, dialect, { system, say("user") }, true, { tools = tools })
  return text:find(FIRST) ~= nil and not text:find(SECOND)
end

---@param tokenizer rille.Tokenizer
---@return rille.Frames
function probe.frames(tokenizer)
  local dialect = find_dialect(tokenizer)
  dialect.system_tools = takes_system_tools(tokenizer, dialect)
  local function part(pattern, messages, is_prompt)
    return render(tokenizer, dialect, messages, is_prompt):match(pattern) or ""
  end
  local before, after, between = "^(.-)" .. FIRST, "^.*" .. FIRST .. "(.*)$", "^.*" .. FIRST .. "(.-)" .. SECOND
  return {
    dialect = dialect,
    before_system = part(before, { say("system", FIRST), say("user") }, true),
    before_user = part(before, { say("user", FIRST) }, true),
    before_reply = part(after, { say("user", FIRST) }, true),
    after_reply = part(after, { say("user"), say("assistant", FIRST) }),
    between = part(between, { say("user"), say("assistant", FIRST), say("user", SECOND) }, true),
    around_tool = part(after, { say("user"), say("assistant", FIRST), say("tool") }, true),
    after_call = part(after, { say("user"), CALLING }),
    around_result = part(after, { say("user"), CALLING, RESULT }, true),
  }
end

--- All the text around the messages of a prompt that has no tools: the frames, with `after_system` up to the first
--- user's text and `before_past_reply` from a user's text to an assistant's. Those around a system message are nil if
--- the template takes none.
---@param tokenizer rille.Tokenizer
---@param variables? table<string, any> of the template
---@return table<string, string>
function probe.turns(tokenizer, variables)
  local dialect, texts = find_dialect(tokenizer), {}
  local function around(messages)
    return render(tokenizer, dialect, messages, true, variables):match("^(.-)" .. FIRST .. "(.-)" .. SECOND .. "(.*)$")
  end
  texts.before_system, texts.after_system = around({ say("system", FIRST), say("user", SECOND) })
  local before_user, _, before_reply = around({ say("user", FIRST .. SECOND) })
  local _, before_past_reply = around({ say("user", FIRST), say("assistant", SECOND), say("user") })
  local _, between = around({ say("user"), say("assistant", FIRST), say("user", SECOND) })
  texts.before_user, texts.before_reply = before_user or "", before_reply or ""
  texts.before_past_reply, texts.between = before_past_reply or "", between or ""
  return texts
end

return probe
