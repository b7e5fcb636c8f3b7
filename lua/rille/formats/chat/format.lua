--- A model's chat format: which tokens are control tokens, and which of them end a turn. SFT, rollouts, episodes and
--- the saved files all take the end of a turn from here.
local escapes = require("rille.formats.chat.escapes")
local json = require("rille.base.json")
local probe = require("rille.formats.chat.probe")
local reasoning = require("rille.formats.chat.reasoning")
local tables = require("rille.base.tables")
local tool_calls = require("rille.formats.chat.tool_calls")

---@class rille.ChatFormat
---@field tokenizer rille.Tokenizer
---@field frames rille.Frames
---@field text_end? integer ends a plain text
---@field turn_end? integer ends the assistant's turn: the template's token, or else `text_end`
---@field stop_ids integer[] all that end a sample
---@field is_stop table<integer, boolean>
---@field results_need_calls boolean the template writes a tool's result rightly only after the call for it
---@field reasoning_tags? rille.ReasoningTags those that the template knows
---@field is_control table<integer, boolean> special tokens, and other added tokens with which the template marks turns
---@field escape fun(text: string): rille.Escaped for what users and tools say
---@field escape_reply fun(text: string): rille.Escaped for what the assistant says
---@field added table<integer, rille.tokenizer.AddedToken> by id
---@field package openings string[] patterns of how the template starts a conversation or a turn
local ChatFormat = {}
ChatFormat.__index = ChatFormat

--- The tokens of reasoning and of tool calls. They are a part of what the model says, and mark no turn.
local TAGS = {}
ChatFormat.TAGS = TAGS
for _, tags in ipairs(reasoning.TAGS) do
  TAGS[tags.opening:match("^.*%p")] = true -- a word may follow the token
  TAGS[tags.closing] = true
end
for opening, format in pairs(tool_calls.FORMATS) do
  TAGS[opening] = true
  tables.overlay(TAGS, tables.set(format.tags))
end

--- The added tokens in a text that can mark a turn. White space and words can be added tokens too.
---@param self rille.ChatFormat
---@param text string
---@return integer[]
local function markers_in(self, text)
  local ids = {}
  for _, id in ipairs(self.tokenizer:encode(text, { add_special_tokens = false })) do
    local name = self.added[id] and self.added[id].content
    if name and name:find("^[^%s%w]") and not TAGS[name] then
      ids[#ids + 1] = id
    end
  end
  return ids
end

--- Of the tokens after a reply, those that come there whether or not the conversation goes on: Phi-3 also writes the
--- end of the text. One that the model's files name wins, since some templates close a reply with two.
---@param self rille.ChatFormat
---@param known integer[]
---@return integer?
local function find_turn_end(self, known)
  local last, inner, common = markers_in(self, self.frames.after_reply), markers_in(self, self.frames.between), {}
  while last[#common + 1] and last[#common + 1] == inner[#common + 1] do
    common[#common + 1] = last[#common + 1]
  end
  local candidates, first_special = common[1] and common or last, nil
  for _, id in ipairs(candidates) do
    if tables.contains(known, id) then
      return id
    end
    first_special = first_special or self.added[id].special and id or nil
  end
  return first_special
end

---@param self rille.ChatFormat
---@param id? integer
local function add_stop(self, id)
  if id and not self.is_stop[id] then
    self.is_stop[id] = true
    table.insert(self.stop_ids, id)
  end
end

--- The special token with which the template ends a call, if no other end token follows that. Gemma 4 does not end its
--- turn there, but opens the tool's response.
---@param self rille.ChatFormat
---@return integer?
local function find_call_end(self)
  local text = self.frames.after_call
  local id = table.remove(markers_in(self, text))
  local token = self.added[id]
  if token and token.special and text:sub(-#token.content) == token.content and not self:through_end(text) then
    return id
  end
end

--- Whether a result is written otherwise after a call than after plain text, as with the call's name, or only there.
---@param self rille.ChatFormat
---@return boolean
local function results_need_calls(self)
  local frames = self.frames
  local after_call = self:through_end(frames.after_call) and self:from_end(frames.around_result)
  return after_call ~= nil and after_call ~= self:from_end(frames.around_tool)
end

---@param tokenizer rille.Tokenizer
---@return rille.ReasoningTags?
local function find_reasoning_tags(tokenizer)
  for _, tags in ipairs(reasoning.TAGS) do
    if tokenizer:_template_mentions(tags.opening) or tokenizer:_template_mentions(tags.closing) then
      return tags
    end
  end
end

--- A reply may hold special tokens, such as those of tool calls, but none that would end it or start another turn.
---@param self rille.ChatFormat
local function find_control_tokens(self)
  local frames, is_marker = self.frames, tables.overlay({}, self.is_stop)
  for _, key in ipairs({ "before_system", "before_user", "before_reply", "after_reply", "between", "around_tool" }) do
    tables.overlay(is_marker, tables.set(markers_in(self, frames[key])))
  end
  local control_names, marker_names = {}, {}
  for id, token in pairs(self.added) do
    if is_marker[id] then
      table.insert(marker_names, token.content)
    end
    if is_marker[id] or token.special then
      table.insert(control_names, token.content)
      self.is_control[id] = true
    end
  end
  self.escape = escapes.of_names(control_names)
  self.escape_reply = escapes.of_names(marker_names)
end

---@param self rille.ChatFormat
---@param text string
---@return string
local function without_bos(self, text)
  local bos = self.tokenizer.bos_id and self.tokenizer:decode({ self.tokenizer.bos_id }) or ""
  return text:sub(1, #bos) == bos and text:sub(#bos + 1) or text
end

--- An opening counts only if it starts with a bracket, since ordinary text may start with "User:".
---@param self rille.ChatFormat
local function find_openings(self)
  local frames = self.frames
  local closed = self:through_end(frames.between) or ""
  for _, frame in ipairs({ frames.before_system, frames.before_user, frames.between:sub(#closed + 1) }) do
    for _, text in ipairs({ frame, without_bos(self, frame) }) do
      local line, line_end = text:match("^%s*([<%[][^\n]*%S)(\n?)")
      if line then
        local pattern = "^" .. line:gsub("%p", "%%%0")
        table.insert(self.openings, pattern)
        local any_role, count = pattern:gsub("system$", "[%%a_]+")
        if count == 1 and line_end ~= "" then
          table.insert(self.openings, any_role .. "\n")
        end
      end
    end
  end
end

---@param tokenizer rille.Tokenizer
---@param model? rille.Model whose files may name more end tokens
---@return rille.ChatFormat
function ChatFormat.new(tokenizer, model)
  local self = { tokenizer = tokenizer, added = {}, stop_ids = {}, is_stop = {}, is_control = {}, openings = {} }
  setmetatable(self, ChatFormat)
  for _, token in ipairs(tokenizer._added) do
    self.added[token.id] = token
  end
  local known = tables.extend({ tokenizer.eos_id }, model and model.eos_ids or {})
  self.frames = probe.frames(tokenizer)
  self.turn_end = find_turn_end(self, known) or known[1]
  self.text_end = known[1] or self.turn_end
  for _, id in ipairs(tables.extend({ self.turn_end }, known)) do
    add_stop(self, id)
  end
  add_stop(self, find_call_end(self))
  self.results_need_calls = results_need_calls(self)
  self.reasoning_tags = find_reasoning_tags(tokenizer)
  find_control_tokens(self)
  find_openings(self)
  return self
end

--- Whether a text has been through the chat template already.
---@param text string
---@return boolean
function ChatFormat:is_formatted(text)
  if not text:find("^%s*[<%[]") then
    return false
  end
  for _, start in ipairs({ text:match("^%s*(.*)"), without_bos(self, text) }) do
    for _, opening in ipairs(self.openings) do
      if start:find(opening) then
        return true
      end
    end
  end
  return false
end

--- The text as far as the first token at which a sample would end; nil if it has none.
---@param text rille.Escaped
---@return rille.Escaped?
function ChatFormat:through_end(text)
  local masked, earliest = escapes.masked(text), nil
  for _, id in ipairs(self.stop_ids) do
    local _, last = masked:find(self.tokenizer:decode({ id }), 1, true)
    if last and last > 0 then
      earliest = math.min(last, earliest or last)
    end
  end
  return earliest and text:sub(1, earliest)
end

--- The text from the first token at which a sample would end, and that token; nil if it has none.
---@param text rille.Escaped
---@return rille.Escaped?
---@return integer?
function ChatFormat:from_end(text)
  local ended = self:through_end(text)
  if not ended then
    return nil
  end
  local words, id = self:split_end(ended)
  return text:sub(#words + 1), id
end

--- The text without an end token that it ends with, and that token.
---@param text string
---@return string
---@return integer?
function ChatFormat:split_end(text)
  local trimmed = text:match("^.*%S") or ""
  for _, id in ipairs(self.stop_ids) do
    local name = self.tokenizer:decode({ id })
    if name ~= "" and trimmed:sub(-#name) == name then
      return trimmed:sub(1, -#name - 1), id
    end
  end
  return text
end

--- A copy with `escape` applied to every string, keys included.
---@param value any
---@param escape fun(text: string): rille.Escaped
---@param copies table<table, table> so far, since a table may hold itself
---@return any
local function escaped_copy(value, escape, copies)
  if type(value) == "string" then
    return escape(value)
  elseif type(value) ~= "table" or copies[value] then
    return copies[value] or value
  end
  local copy = {}
  copies[value] = copy
  for key, item in next, value do
    copy[escaped_copy(key, escape, copies)] = escaped_copy(item, escape, copies)
  end
  return setmetatable(copy, getmetatable(value))
end

--- What the chat template writes, with the control tokens' names escaped in all that the caller gave it.
---@param messages table[]
---@param variables table<string, any>
---@return rille.Escaped
function ChatFormat:render(messages, variables)
  local has_escapes = false
  local function copy(value, escape)
    return escaped_copy(value, function(text)
      local escaped = escape(text)
      has_escapes = has_escapes or escaped ~= text
      return escaped
    end, {})
  end
  local list, settings = json.array(), {}
  for i, message in ipairs(messages) do
    list[i] = copy(message, message.role == "assistant" and self.escape_reply or self.escape)
  end
  for name, value in pairs(variables) do
    settings[name] = tostring(name):find("_token$") and value or copy(value, self.escape)
  end
  local text = self.tokenizer:chat(list, settings)
  return has_escapes and escapes.restore(text) or text
end

--- A reply's text without special tokens. The tags of reasoning and of tool calls stay, even if they are special.
---@param ids integer[]
---@param is_continued? boolean they are not the reply's first, so a leading space stays
---@return string
function ChatFormat:spoken_text(ids, is_continued)
  local spoken = {}
  for _, id in ipairs(ids) do
    local token = self.added[id]
    if not (token and token.special) or TAGS[token.content] then
      spoken[#spoken + 1] = id
    end
  end
  return is_continued and self.tokenizer:_decode_part(spoken) or self.tokenizer:decode(spoken)
end

--- Whether a prompt has opened the model's reasoning, so that what it samples starts inside that. Only the newest turn
--- counts, since instructions mention the tags.
---@param ids integer[]
---@return boolean
function ChatFormat:opens_reasoning(ids)
  local first = #ids
  while first > 1 and (not self.is_control[ids[first]] or TAGS[self.added[ids[first]].content]) do
    first = first - 1
  end
  local text = self.tokenizer:decode(table.move(ids, first, #ids, 1, {}))
  local rest = reasoning.unfinished(text)
  return rest ~= nil and (first > 1 or not rest:find("%S"))
end

return ChatFormat
