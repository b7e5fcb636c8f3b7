--- Finds the tool calls in what a model wrote. They are parsed as JSON, and nothing in them is run.
local json = require("rille.base.json")
local lpeg = require("lpeg")
local reasoning = require("rille.formats.chat.reasoning")

---@alias rille.ToolCall { name: string, arguments: table }

local P, S, C, Cp = lpeg.P, lpeg.S, lpeg.C, lpeg.Cp

local QWEN_TAG = "<tool_call>"
local LLAMA_TAG = "<|python_tag|>"
local TAG = P(QWEN_TAG) + LLAMA_TAG + reasoning.OPENING + reasoning.CLOSING
local NEXT_TAG = (1 - TAG) ^ 0 * C(TAG) * Cp()

-- JSON has "<" and "\" only in strings. Giving up at any other keeps the time linear when no object is ever closed.
local STRING = '"' * ("\\" * P(1) + (1 - S('"\\'))) ^ 0 * '"'
local NEXT_BRACE = (STRING + (1 - S('{}"<\\'))) ^ 0 * C(S("{}")) * Cp()

-- An object that prose follows is only quoted. The closing tag may be missing, since stop strings are cut off.
local CALL_END = S(" \t\r\n") ^ 0 * (S(";,") + #(P("{") + "</tool_call>" + "<|eo" + TAG) + -P(1))

local CALL_KEYS = { name = true, arguments = true, parameters = true, args = true, type = true, id = true }

--- The text of the JSON object at `at`, and the position after it.
---@param text string
---@param at integer
---@return string?
---@return integer?
local function object_at(text, at)
  local first = text:match("^%s*(){", at)
  local position = first
  local depth = 0
  while position do
    local brace
    brace, position = NEXT_BRACE:match(text, position)
    depth = depth + (brace == "{" and 1 or -1)
    if position and depth == 0 then
      return text:sub(first, position - 1), position
    end
  end
end

---@param text string
---@return any value nil if the text is not JSON
local function decoded(text)
  local is_json, value = pcall(json.decode, text)
  if is_json then
    return value
  end
end

---@param object table
---@return boolean
local function has_foreign_key(object)
  for key in pairs(object) do
    if not CALL_KEYS[key] then
      return true
    end
  end
  return false
end

---@param object table
---@return any arguments nil if there are none
local function arguments_of(object)
  for _, key in ipairs({ "arguments", "parameters", "args" }) do
    if object[key] ~= nil and object[key] ~= json.null then
      return object[key]
    end
  end
end

---@param text string an object
---@param is_tagged boolean
---@return rille.ToolCall?
local function call_in(text, is_tagged)
  local object = decoded(text)
  if not (object and type(object.name) == "string") then
    return nil
  end
  -- With no tag to say so, an object is a call only if it has arguments and nothing foreign: answers have names too.
  if not is_tagged and (has_foreign_key(object) or (object.arguments == nil and object.parameters == nil)) then
    return nil
  end
  local arguments = arguments_of(object)
  if arguments == nil and has_foreign_key(object) then
    return nil -- that key may hold the arguments, and the tool must not run without them
  end
  if arguments == nil then
    arguments = json.object({}, {})
  elseif type(arguments) == "string" then
    arguments = decoded(arguments)
  end
  if type(arguments) == "table" and arguments ~= json.null and not json.is_array(arguments) then
    return { name = object.name, arguments = arguments }
  end
end

--- Appends the calls that follow one another from `at`.
---@param calls rille.ToolCall[]
---@param text string
---@param at integer
---@param is_tagged boolean
---@return integer position after the objects, so that tags in their strings are not taken for the model's own
local function read_calls(calls, text, at, is_tagged)
  while true do
    local object, after = object_at(text, at)
    if not (object and after) then
      return at
    end
    at = CALL_END:match(text, after)
    if not at then
      return after
    end
    calls[#calls + 1] = call_in(object, is_tagged)
  end
end

--- Whether prose comes before `at` on its line, rather than nothing, a tag or a call.
---@param text string
---@param at integer
---@return boolean
local function follows_prose(text, at)
  repeat
    at = at - 1
  until at == 0 or not text:find("^[ \t]", at)
  return at > 0 and not text:find("^[\n>}]", at)
end

--- The well-formed calls outside reasoning: after <tool_call>, as Qwen writes them, or after <|python_tag|> or at the
--- start of the answer, as Llama 3 does.
---@param text string
---@param starts_inside? boolean whether the prompt opened the reasoning
---@return rille.ToolCall[]
return function(text, starts_inside)
  local calls = {}
  local is_reasoning = starts_inside
  local before_opening = nil -- how many calls came before the <think> that is open
  local tag = nil
  local at = 1
  while at do
    if tag == reasoning.OPENING then
      -- In the middle of prose it is only a mention, unless it turns out to be closed.
      is_reasoning = is_reasoning or not follows_prose(text, at - #tag)
      before_opening = before_opening or #calls
    elseif tag == reasoning.CLOSING then
      -- If nothing in the text opened it, all that came before was reasoning.
      for index = #calls, (before_opening or 0) + 1, -1 do
        calls[index] = nil
      end
      is_reasoning = false
      before_opening = nil
    end
    at = read_calls(is_reasoning and {} or calls, text, at, tag == QWEN_TAG or tag == LLAMA_TAG)
    tag, at = NEXT_TAG:match(text, at)
  end
  return calls
end
