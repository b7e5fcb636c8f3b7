--- LPeg patterns that rewrite a call's values as JSON text, which the JSON parser then checks and reads.
local json = require("rille.base.json")
local lpeg = require("lpeg")

local P, R, S, V = lpeg.P, lpeg.R, lpeg.S, lpeg.V

local literals = {}

local SPACE = S(" \t\r\n") ^ 0
local NUMBER = (R("09") + "-") * (R("09") + S(".eE+-")) ^ 0
local CONSTANT = P("true") + "false" + "null" + P("True") / "true" + P("False") / "false" + P("None") / "null"

literals.SPACE = SPACE

--- Any number of items, with commas between them.
---@param item lpeg.Pattern
---@return lpeg.Pattern
function literals.list_of(item)
  return SPACE * (item * SPACE * ("," * SPACE * item * SPACE) ^ 0) ^ -1
end

--- A string between these quotes, with JSON's escapes and \'. It may hold line breaks.
---@param quote string
---@return lpeg.Pattern
function literals.quoted(quote)
  local unsafe = (R("\0\31") + '"') / function(character)
    return ("\\u%04x"):format(character:byte())
  end
  local character = P("\\'") / "'" + "\\" * P(1) + unsafe + 1
  return P(quote) / '"' * (character - quote) ^ 0 * (P(quote) / '"')
end

--- A value of any depth, to be matched inside `lpeg.Cs`.
---@param text lpeg.Pattern the pattern of a string
---@param key lpeg.Pattern that of an object's key
---@return lpeg.Pattern
function literals.value(text, key)
  ---@type any
  local grammar = {
    text + NUMBER + CONSTANT + V("array") + V("object"),
    array = "[" * literals.list_of(V(1)) * "]",
    object = "{" * literals.list_of(key * SPACE * ":" * SPACE * V(1)) * "}",
  }
  return P(grammar)
end

local PYTHON_STRING = literals.quoted("'") + literals.quoted('"')

--- A literal of Python's or of JSON's.
literals.PYTHON = literals.value(PYTHON_STRING, PYTHON_STRING)

local WHOLE_PYTHON = lpeg.Cs(literals.PYTHON) * -1

---@param text string
---@return any value nil if the text is not JSON
function literals.decode(text)
  local is_json, value = pcall(json.decode, text)
  if is_json then
    return value
  end
end

---@param text string
---@return any value nil if the text is neither JSON nor a literal of Python's
function literals.decode_python(text)
  local ok, rewritten = pcall(lpeg.match, WHOLE_PYTHON, text) -- raises if the values nest too deeply
  return literals.decode(ok and rewritten or text)
end

--- A parser of calls whose pattern captures each one's name, and its arguments as a JSON object.
---@param calls lpeg.Pattern
---@return rille.ToolParser
function literals.parser(calls)
  local pattern = lpeg.Ct(calls) * lpeg.Cp()
  return function(text, at)
    local ok, found, after = pcall(lpeg.match, pattern, text, at) -- raises if the values nest too deeply
    if not (ok and found) then
      return nil
    end
    local parsed = {}
    for i = 1, #found, 2 do
      local arguments = literals.decode(found[i + 1])
      if arguments then
        table.insert(parsed, { name = found[i], arguments = arguments })
      end
    end
    return parsed, after
  end
end

return literals
