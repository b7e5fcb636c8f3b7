--- Takes a reply apart as it is written: into its reasoning, its words and its tool calls. However the text is cut into
--- pieces, the parts join up to the same.
local json = require("rille.base.json")
local tool_calls = require("rille.formats.chat.tool_calls")

---@class rille.ReplyParser
---@field phase "start"|"reasoning"|"words"|"calls"
---@field calls rille.ToolCall[] once the reply has ended
---@field package tags? rille.ReasoningTags
---@field package tools? table[]
---@field package held string which may yet turn out to be a tag, or white space before one
---@field package skips_space? boolean right after a tag of reasoning
---@field package has_words? boolean
local ReplyParser = {}
ReplyParser.__index = ReplyParser

local CALL_TAGS = json.keys(tool_calls.FORMATS)

---@param tags? rille.ReasoningTags without them, all is words
---@param starts_inside? boolean the prompt opened the reasoning
---@param tools? table[] without them, calls are words
---@return rille.ReplyParser
function ReplyParser.new(tags, starts_inside, tools)
  local self = setmetatable({ tags = tags, tools = tools, held = "", calls = {}, phase = "words" }, ReplyParser)
  if tags then
    self.phase = starts_inside and "reasoning" or "start"
    self.skips_space = starts_inside
  end
  return self
end

--- Where the first of these tags starts, and whether it is whole: the text may end in the middle of it.
---@param text string
---@param tags string[]
---@param is_last boolean nothing follows that could complete one
---@return integer at past the end if there is none
---@return boolean is_whole
local function find_tag(text, tags, is_last)
  local at = text:find("[<%[]")
  while at do
    for _, tag in ipairs(tags) do
      local there = text:sub(at, at + #tag - 1)
      if there == tag or not is_last and there == tag:sub(1, #there) then
        return at, there == tag
      end
    end
    at = text:find("[<%[]", at + 1)
  end
  return #text + 1, false
end

--- Takes the held text before a position, but for the white space at its end.
---@param self rille.ReplyParser
---@param at integer
---@return string
local function take_before(self, at)
  local text = self.held:sub(1, at - 1):match("^.*%S") or ""
  self.held = self.held:sub(#text + 1)
  return text
end

---@param self rille.ReplyParser
---@param tag string that is next, after white space
local function pass_tag(self, tag)
  self.held = self.held:sub(self.held:find("%S") + #tag)
  self.skips_space = true
end

---@param self rille.ReplyParser
local function skip_space(self)
  if self.skips_space then
    self.held = self.held:match("^%s*(.*)")
    self.skips_space = self.held == ""
  end
end

---@param self rille.ReplyParser
---@param is_last boolean
local function read_start(self, is_last)
  local opening = assert(self.tags).opening
  local start = self.held:match("^%s*(.*)"):sub(1, #opening)
  if start == opening then
    pass_tag(self, opening)
    self.phase = "reasoning"
  elseif is_last or start ~= opening:sub(1, #start) then
    self.phase = "words"
  end
end

---@param self rille.ReplyParser
---@param is_last boolean
---@return string
local function read_reasoning(self, is_last)
  skip_space(self)
  local closing = assert(self.tags).closing
  local at, is_whole = find_tag(self.held, { closing }, is_last)
  local text = take_before(self, at)
  if is_whole then
    pass_tag(self, closing)
    self.phase = "words"
  end
  return text
end

---@param self rille.ReplyParser
---@param is_last boolean
---@return string
local function read_words(self, is_last)
  skip_space(self)
  local text = self.held
  if not self.tools then
    self.held = ""
    return text
  elseif not self.has_words and text:find("^%s*[{%[]") then -- Llama 3's calls have no tag
    self.phase = "calls"
    return ""
  end
  local at, is_whole = find_tag(text, CALL_TAGS, is_last)
  text = take_before(self, at)
  self.has_words = self.has_words or text ~= ""
  if is_whole or is_last then
    self.phase = "calls"
  end
  return text
end

--- What was held as calls is words after all if none is well-formed.
---@param self rille.ReplyParser
---@return string
local function read_calls(self)
  self.calls = tool_calls.find(self.held, false, self.tools)
  if not self.calls[1] then
    return self.held
  end
  local before = take_before(self, (find_tag(self.held, CALL_TAGS, true)))
  return tool_calls.find(before, false, self.tools)[1] and "" or before
end

--- Takes the next piece, and gives the reasoning and the words that nothing later can change.
---@param text string
---@param is_last boolean
---@return string reasoning
---@return string words
function ReplyParser:feed(text, is_last)
  local reasoning, words = "", ""
  self.held = self.held .. text
  if self.phase == "start" then
    read_start(self, is_last)
  end
  if self.phase == "reasoning" then
    reasoning = read_reasoning(self, is_last)
  end
  if self.phase == "words" then
    words = read_words(self, is_last)
  end
  if self.phase == "calls" and is_last then
    words = words .. read_calls(self)
  end
  return reasoning, words
end

return ReplyParser
