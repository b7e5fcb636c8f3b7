--- Checks that a chat template writes all that a message holds. A search for the text itself would find a short one by
--- chance and miss one that is written as JSON, so a copy with numbered marks in it is rendered instead.
local json = require("rille.base.json")
local reasoning = require("rille.formats.chat.reasoning")
local tables = require("rille.base.tables")

---@class rille.Coverage
---@field package wanted string[] what each mark stands for
local Coverage = {}
Coverage.__index = Coverage

local LONGER_THAN_CHANCE = 24

---@return rille.Coverage
function Coverage.new()
  return setmetatable({ wanted = {} }, Coverage)
end

---@param self rille.Coverage
---@param what string
---@return string
local function new_mark(self, what)
  table.insert(self.wanted, what)
  return ("_73019_%d_"):format(#self.wanted)
end

---@param self rille.Coverage
---@param text string
---@param what string
---@return string
local function mark_ends(self, text, what)
  local first = text:find("%S")
  if not first then
    return text
  end
  local words = text:match("^.*%S", first)
  return text:sub(1, first - 1) .. new_mark(self, what) .. words .. new_mark(self, what) .. text:sub(first + #words)
end

--- Marks both ends of each stretch between reasoning tags, since templates cut at those.
---@param self rille.Coverage
---@param text string
---@param what string
---@return string
local function mark_text(self, text, what)
  local pieces, at = {}, 1
  local before, tag, after = reasoning.next_tag(text, at)
  while before do
    table.insert(pieces, mark_ends(self, before, what) .. tag)
    at = after
    before, tag, after = reasoning.next_tag(text, at)
  end
  return table.concat(pieces) .. mark_ends(self, text:sub(at), what)
end

--- A copy of the message with marks in it.
---@param message rille.Message
---@param name string such as "message 2"
---@param is_history boolean templates may drop the reasoning of an assistant's earlier turn
---@return rille.Message
function Coverage:mark(message, name, is_history)
  local copy, content = tables.overlay({}, message), message.content
  local dropped = is_history and message.role == "assistant" and reasoning.split(content) or ""
  copy.content = dropped
    .. mark_text(self, content:sub(#dropped + 1), ("the text of %s (%s)"):format(name, message.role))
  if message.reasoning_content and not is_history then
    copy.reasoning_content = mark_text(self, message.reasoning_content, "the reasoning of " .. name)
  end
  copy.tool_calls = message.tool_calls and json.decode(json.encode(message.tool_calls))
  for _, call in ipairs(copy.tool_calls or {}) do
    local called = call["function"]
    local what = ("the call of %s in %s"):format(called.name, name)
    called.name = called.name .. new_mark(self, what)
    for _, key in ipairs(json.keys(called.arguments)) do
      called.arguments[key] = new_mark(self, ('the argument "%s" of %s'):format(key, what))
    end
  end
  return copy
end

--- Whether the messages plainly stand in a text, one after another. That spares most rows the second rendering.
---@param text string
---@param messages rille.Message[]
---@return boolean
function Coverage.is_plain(text, messages)
  local at = 1
  for _, message in ipairs(messages) do
    local _, last = text:find(message.content, at, true)
    if not last or #message.content < LONGER_THAN_CHANCE or message.tool_calls then
      return false
    end
    at = last + 1
  end
  return true
end

--- The first thing that a rendering of the marked copies leaves out.
---@param text string
---@return string?
function Coverage:first_lost(text)
  local found = {}
  for number in text:gmatch("_73019_(%d+)_") do
    found[tonumber(number)] = true
  end
  for number, what in ipairs(self.wanted) do
    if not found[number] then
      return what
    end
  end
end

return Coverage
