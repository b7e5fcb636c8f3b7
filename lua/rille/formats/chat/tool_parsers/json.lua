--- Calls whose arguments are JSON: `{"name": "add", "arguments": {"x": 1}}`, a list of those, or `add[ARGS]{"x": 1}`.
local json = require("rille.base.json")
local literals = require("rille.formats.chat.tool_parsers.literals")
local lpeg = require("lpeg")

local P, R, S, C, Cp, SPACE = lpeg.P, lpeg.R, lpeg.S, lpeg.C, lpeg.Cp, literals.SPACE

local parsers = {}

-- JSON has tags and "\" only in strings. Giving up at any other keeps the time linear when no object is ever closed.
local TAG_START = "<" * (S("|/") + R("az")) + "[" * (R("AZ") + "/")
local STRING = '"' * ("\\" * P(1) + (1 - S('"\\'))) ^ 0 * '"'
local NEXT_BRACKET = (STRING + (1 - S('{}[]"<\\'))) ^ 0 * C(S("{}[]") - TAG_START) * Cp()
local CLOSING_BRACKETS = { ["{"] = "}", ["["] = "]" }

-- An object that prose follows is only quoted. The closing tag may be missing, since stop strings are cut off.
local CALL_END = SPACE * (S(";,") + #("{" + TAG_START) + -P(1))

local WORD = C((1 - S(' \t\r\n[]{}<"')) ^ 1) * SPACE
local NAME_AND_ID = SPACE * WORD * ("[CALL_ID]" * SPACE * WORD + lpeg.Cc(nil)) * "[ARGS]" * Cp()

local CALL_KEYS = { name = true, arguments = true, parameters = true, args = true, type = true, id = true }

--- Nine letters or digits. Mistral's templates refuse any other id, and what a model writes must not stop a run.
local ID = "^" .. ("%w"):rep(9) .. "$"

--- The object or array at `at`, which is nil if it is not JSON, and the position after it.
---@param text string
---@param at integer
---@return table?
---@return integer?
local function value_at(text, at)
  local first, opening = text:match("^%s*()([{%[])", at)
  local position = first
  local depth = 0
  while position do
    local bracket
    bracket, position = NEXT_BRACKET:match(text, position)
    if bracket == opening then
      depth = depth + 1
    elseif bracket == CLOSING_BRACKETS[opening] then
      depth = depth - 1
    end
    if position and depth == 0 then
      return literals.decode(text:sub(first, position - 1)), position
    end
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

---@param object any
---@param is_tagged boolean
---@return rille.ToolCall?
local function call_in(object, is_tagged)
  if type(object) ~= "table" or type(object.name) ~= "string" then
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
    arguments = literals.decode(arguments)
  end
  if type(arguments) == "table" and not json.is_array(arguments) then
    local id = type(object.id) == "string" and object.id:match(ID) or nil
    return { name = object.name, arguments = arguments, id = id }
  end
end

--- A parser of objects, and lists of them, that follow one another.
---@param is_tagged boolean
---@return rille.ToolParser
local function objects(is_tagged)
  return function(text, at)
    local calls = {}
    while true do
      local value, after = value_at(text, at)
      local following = after and CALL_END:match(text, after)
      if not following then
        return calls, after or at
      end
      for _, object in ipairs(json.is_array(value) and value or { value }) do
        calls[#calls + 1] = call_in(object, is_tagged)
      end
      at = following
    end
  end
end

--- After a tag that announces a call.
parsers.tagged = objects(true)

--- Where an answer could stand as well.
parsers.bare = objects(false)

--- With the name before the arguments, as Mistral's newer models write it.
---@type rille.ToolParser
function parsers.named(text, at)
  local name, id, first = NAME_AND_ID:match(text, at)
  if not name then
    return nil
  end
  local arguments, after = value_at(text, first)
  return { arguments and call_in({ name = name, arguments = arguments, id = id }, true) }, after or first
end

return parsers
