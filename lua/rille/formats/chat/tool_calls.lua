--- Finds the tool calls in what a model wrote. The tag before a call says which syntax it has, so the model need not be
--- known. Calls are only parsed, in time that is linear in the text, and nothing in them is run.
local gemma = require("rille.formats.chat.tool_parsers.gemma")
local json_calls = require("rille.formats.chat.tool_parsers.json")
local lpeg = require("lpeg")
local pythonic = require("rille.formats.chat.tool_parsers.pythonic")
local reasoning = require("rille.formats.chat.reasoning")
local tables = require("rille.base.tables")
local xml = require("rille.formats.chat.tool_parsers.xml")

---@alias rille.ToolCall { name: string, arguments: table, id: string? }

--- Gives the well-formed calls at `at`, and the position after them, so that tags in their strings are not taken for
--- the model's own; or nil if the text there has another syntax.
---@alias rille.ToolParser fun(text: string, at: integer, tools: table[]): rille.ToolCall[]?, integer?

local tool_calls = {}

--- By the tag that opens a call: the parsers to try, and the other tags that they read.
---@type table<string, { parsers: rille.ToolParser[], tags: string[] }>
tool_calls.FORMATS = {
  ["<tool_call>"] = { parsers = { xml, json_calls.tagged }, tags = { "</tool_call>" } }, -- Qwen, SmolLM3
  ["<|python_tag|>"] = { parsers = { json_calls.tagged }, tags = {} }, -- Llama 3
  ["<|tool_call|>"] = { parsers = { json_calls.tagged }, tags = { "<|/tool_call|>" } }, -- Phi-4-mini
  ["[TOOL_CALLS]"] = { parsers = { json_calls.named, json_calls.tagged }, tags = { "[CALL_ID]", "[ARGS]" } }, -- Mistral
  ["<|tool_call_start|>"] = { parsers = { pythonic, json_calls.tagged }, tags = { "<|tool_call_end|>" } }, -- LFM
  ["<|tool_call>"] = { parsers = { gemma }, tags = { '<|"|>', "<tool_call|>" } }, -- Gemma 4
}

--- Llama 3's calls may be all of its answer.
local UNTAGGED = { parsers = { json_calls.bare } }

local TAG = reasoning.OPENING + reasoning.CLOSING
for opening in pairs(tool_calls.FORMATS) do
  TAG = TAG + opening
end
local NEXT_TAG = (1 - TAG) ^ 0 * lpeg.C(TAG) * lpeg.Cp()

--- The calls that follow a tag, or the start of the text, and the position after them.
---@param tag string
---@param text string
---@param at integer
---@param tools table[]
---@return rille.ToolCall[]
---@return integer
local function calls_after(tag, text, at, tools)
  for _, parse in ipairs((tool_calls.FORMATS[tag] or UNTAGGED).parsers) do
    local calls, after = parse(text, at, tools)
    if calls and after then
      return calls, after
    end
  end
  return {}, at
end

--- Whether prose comes before `at` on its line, rather than nothing, a tag or a call.
---@param text string
---@param at integer
---@return boolean
local function follows_prose(text, at)
  repeat
    at = at - 1
  until at == 0 or not text:find("^[ \t]", at)
  return at > 0 and not text:find("^[\n>}%]]", at)
end

--- The well-formed calls outside reasoning.
---@param text string
---@param starts_inside? boolean whether the prompt opened the reasoning
---@param tools? table[] schemas, for a syntax that leaves the arguments' types open
---@return rille.ToolCall[]
function tool_calls.find(text, starts_inside, tools)
  local calls = {}
  local is_reasoning = starts_inside
  local before_opening = nil -- how many calls came before the reasoning that is open
  local tag = ""
  local at = 1
  while at do
    if reasoning.OPENING:match(tag) then
      -- In the middle of prose it is only a mention, unless it turns out to be closed.
      is_reasoning = is_reasoning or not follows_prose(text, at - #tag)
      before_opening = before_opening or #calls
    elseif reasoning.CLOSING:match(tag) then
      -- If nothing in the text opened it, all that came before was reasoning.
      for index = #calls, (before_opening or 0) + 1, -1 do
        calls[index] = nil
      end
      is_reasoning = false
      before_opening = nil
    end
    local found, after = calls_after(tag, text, at, tools or {})
    if not is_reasoning then
      tables.extend(calls, found)
    end
    tag, at = NEXT_TAG:match(text, after)
  end
  return calls
end

return tool_calls
