--- Cuts a template into tokens. White space is handled here: `-` and `+` in tags, trim_blocks and lstrip_blocks.
local check = require("rille.base.check")
local limits = require("rille.formats.jinja.limits")
local lpeg = require("lpeg")
local text = require("rille.formats.jinja.text")
local utf8 = require("rille.base.utf8")
local values = require("rille.formats.jinja.values")

local lexer = {}

---@class rille.template.Token
---@field type "text"|"name"|"string"|"number"|"symbol"|"end" The marks around tags are symbols: {{ }} {% %}
---@field value any
---@field line integer

local P, R, S, C, Cc, Cp, Cs = lpeg.P, lpeg.R, lpeg.S, lpeg.C, lpeg.Cc, lpeg.Cp, lpeg.Cs

local space = P(false)
for character in pairs(text.SPACES) do
  space = space + character
end
local spaces = space ^ 0

---@param digit any a pattern
---@return any
local function grouped(digit)
  return digit * (P("_") ^ -1 * digit) ^ 0
end

local digits, hex = grouped(R("09")), R("09", "af", "AF")
local BASES = { b = 2, o = 8, x = 16 }

---@param literal string
---@return integer
local function to_int(literal)
  local base, number = BASES[literal:sub(2, 2):lower()], 0
  for digit in literal:sub(base and 3 or 1):gmatch("%x") do
    number = values.int(number * (base or 10) + tonumber(digit, 16))
  end
  return number
end

---@param literal string
---@return rille.template.Value
local function to_float(literal)
  return values.float(tonumber((literal:gsub("_", ""))) or math.huge)
end

local exponent = S("eE") * S("+-") ^ -1 * digits
-- After a dot, "0.1" is two subscripts.
local float = -lpeg.B(".") * digits * ("." * digits * exponent ^ -1 + exponent) / to_float
local prefixed = "0" * (S("bB") * grouped(R("01")) + S("oO") * grouped(R("07")) + S("xX") * grouped(hex))
local int = (prefixed + #R("19") * digits + grouped(P("0"))) / to_int

---@param base integer
---@return fun(code: string): string
local function character_in_base(base)
  return function(literal)
    local code = tonumber(literal, base)
    if code > 0x10FFFF or code >= 0xD800 and code <= 0xDFFF then
      limits.fail("the escape for U+%04X is not supported: it is no character", code)
    end
    return utf8.char(code)
  end
end

---@param escape string
local function refuse_escape(escape)
  limits.fail("the escape %s is incomplete or not supported", escape)
end

local ESCAPES = { a = "\a", b = "\b", f = "\f", n = "\n", r = "\r", t = "\t", v = "\v", ["\n"] = "" }
local hex4 = hex * hex * hex * hex
local escape = "\\" * ("x" * C(hex * hex) + "u" * C(hex4) + "U" * C(hex4 * hex4)) / character_in_base(16)
  + "\\" * C(R("07") * R("07") ^ -2) / character_in_base(8)
  + "\\" * C(S("abfnrtv\n")) / ESCAPES
  + "\\" * C(S("\\'\"")) / 1
  + "\\" * S("xuUN") / refuse_escape

---@param quote string
---@return any
local function quoted(quote)
  return quote * Cs((escape + (1 - P(quote))) ^ 0) * quote
end

local letter = R("az", "AZ", "\128\255") - space + "_"
local symbol = P("//") + "**" + S("=!<>") * "=" + S("+-*/%~[](){}<>=.:|,")
local TOKEN = (
  Cc("number") * (float + int)
  + Cc("name") * C(letter * (letter + R("09")) ^ 0)
  + Cc("string") * (quoted("'") + quoted('"'))
  + Cc("symbol") * C(symbol)
) * Cp()

---@param mark string
---@return any pattern the end of a block or a comment, with the white space that goes with it
local function block_end(mark)
  return "+" * P(mark) + "-" * P(mark) * spaces + mark * P("\n") ^ -1
end

---@param pattern any
---@return any pattern which captures what comes before the first match, the match's captures, and where it ends
local function search(pattern)
  return C((1 - pattern) ^ 0) * pattern * Cp()
end

local sign = C(S("+-") ^ -1)
local NEXT_TAG = search(C("{" * S("{%#")) * sign)
local COMMENT = search(block_end("#}"))
local RAW_START = spaces * "raw" * spaces * ("-%}" * spaces + "%}")
local RAW = search("{%" * sign * spaces * "endraw" * spaces * block_end("%}"))
local ENDS = { ["{{"] = { "}}", "-}}" * spaces + "}}" }, ["{%"] = { "%}", block_end("%}") } }
local BRACKETS = { ["("] = 1, ["["] = 1, ["{"] = 1, [")"] = -1, ["]"] = -1, ["}"] = -1 }

--- The text before a tag, less the white space that the tag takes.
---@param before string
---@param tag string
---@param tag_sign string
---@param starts_line boolean whether `before` begins at the start of a line
---@return string
local function trimmed(before, tag, tag_sign, starts_line)
  if tag_sign == "+" or tag_sign == "" and tag == "{{" then
    return before
  end
  local stripped = text.strip(before, nil, false, true)
  if tag_sign == "-" then
    return stripped
  end
  local last_break = before:match("^.*()\n", #stripped + 1)
  return last_break and before:sub(1, last_break) or stripped == "" and starts_line and "" or before
end

---@param source string
---@return rille.template.Token[]
function lexer.tokens(source)
  source = source:gsub("\r\n?", "\n"):gsub("\n$", "")
  local tokens, position = {}, 1
  limits.line = 1

  ---@param new_position integer
  local function move(new_position)
    limits.line = limits.line + select(2, source:sub(position, new_position - 1):gsub("\n", ""))
    position = new_position
  end

  ---@param token_type string
  ---@param value any
  local function add(token_type, value)
    if #tokens == limits.TOKENS then
      limits.fail("the template has more than %d tokens", limits.TOKENS)
    end
    tokens[#tokens + 1] = { type = token_type, value = value, line = limits.line }
  end

  ---@param before string
  ---@param tag string
  ---@param tag_sign string
  local function add_text(before, tag, tag_sign)
    before = trimmed(before, tag, tag_sign, position == 1 or source:sub(position - 1, position - 1) == "\n")
    if before ~= "" then
      add("text", before)
    end
  end

  ---@param tag "{{"|"{%"
  local function add_tag(tag)
    local mark, closing = unpack(ENDS[tag])
    local open_brackets, first_line = 0, limits.line
    add("symbol", tag)
    while true do
      move(spaces:match(source, position))
      local after = open_brackets <= 0 and closing:match(source, position)
      if after then
        add("symbol", mark)
        return move(after)
      elseif position > #source then
        limits.line = first_line
        limits.fail("this %s is never closed by %s", tag, mark)
      end
      local token_type, value, token_end = TOKEN:match(source, position)
      if not token_type then
        local character = source:match(text.CHARACTER, position)
        limits.fail(
          character:find("['\"]") and "a string is never closed" or "unexpected %s",
          check.describe(character)
        )
      end
      open_brackets = open_brackets + (token_type == "symbol" and BRACKETS[value] or 0)
      add(token_type, value)
      move(token_end)
    end
  end

  while true do
    local before, tag, tag_sign, after = NEXT_TAG:match(source, position)
    add_text(before or source:sub(position), tag or "{{", tag_sign or "")
    if not before then
      move(#source + 1)
      add("end")
      return tokens
    end
    move(after)
    local raw_start = tag == "{%" and RAW_START:match(source, position)
    if tag == "{#" then
      local _, comment_end = COMMENT:match(source, position)
      move(comment_end or limits.fail("this {# is never closed by #}"))
    elseif raw_start then
      local raw, end_sign, raw_end = RAW:match(source, raw_start)
      move(raw and raw_start or limits.fail('this "raw" is never closed by "endraw"'))
      add_text(raw, tag, end_sign)
      move(raw_end)
    else
      add_tag(tag)
    end
  end
end

return lexer
