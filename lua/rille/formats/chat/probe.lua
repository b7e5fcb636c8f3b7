--- Finds out how a chat template writes turns, by rendering small conversations with it.
local json = require("rille.base.json")
local tables = require("rille.base.tables")

local probe = {}

--- The shapes in which a template wants its messages.
---@class rille.Dialect
---@field parts? boolean content is a list of parts, as for models that also see images
---@field text_arguments? boolean a call's arguments are JSON text

--- What a template writes around the messages' text. Each is "" if the template refuses that conversation.
---@class rille.Frames
---@field dialect rille.Dialect
---@field before_system string from the start of the text
---@field before_user string from the start of the text, where there is no system message
---@field before_reply string from a user's text to the end of the prompt
---@field after_reply string from the last assistant's text to the end
---@field between string from an assistant's text to the next user's
---@field around_tool string from an assistant's text, over a tool's reply, to the end of the prompt

-- Digits, since templates may change letters' case.
local FIRST, SECOND = "7301841", "7301842"

local tojson

--- A copy of a message, in the shapes that the template wants.
---@param message table
---@param dialect rille.Dialect
---@return table
function probe.in_dialect(message, dialect)
  if not next(dialect) then
    return message
  end
  local copy = json.decode(json.encode(message))
  if dialect.parts then
    copy.content = { { type = "text", text = copy.content } }
  end
  for _, call in ipairs(dialect.text_arguments and copy.tool_calls or {}) do
    tojson = tojson or require("rille.formats.jinja").compile("{{ arguments | tojson }}")
    call["function"].arguments = tojson:render({ arguments = call["function"].arguments })
  end
  return copy
end

---@param tokenizer rille.Tokenizer
---@param dialect rille.Dialect
---@param messages table[]
---@param is_prompt? boolean
---@param variables? table<string, any>
---@return string
local function render(tokenizer, dialect, messages, is_prompt, variables)
  messages = tables.map(messages, probe.in_dialect, dialect)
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
    local call = { id = "123456789", type = "function", ["function"] = { name = "f", arguments = { a = FIRST } } }
    local text =
      render(tokenizer, dialect, { say("user"), { role = "assistant", content = "", tool_calls = { call } } })
    if text:find(FIRST) and not text:find("{'a': ", 1, true) then
      return dialect
    end
  end
  return {}
end

---@param tokenizer rille.Tokenizer
---@return rille.Frames
function probe.frames(tokenizer)
  local dialect = find_dialect(tokenizer)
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
