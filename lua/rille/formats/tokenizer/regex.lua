--- The patterns in tokenizer.json are written for Oniguruma. This rewrites them so that PCRE2 finds the same matches,
--- and refuses the constructs that the two read differently.
local errors = require("rille.base.errors")

local regex = {}

--- Hexadecimal code points and ranges as members of a character class.
---@param list string
---@return string
local function members(list)
  return (list:gsub("%x+", "\\x{%0}"):gsub("%s+", ""))
end

-- PCRE2's own \s also takes U+180E.
local SPACES = members("9-D 20 85 A0 1680 2000-200A 2028-2029 202F 205F 3000")
local NON_SPACES = members("0-8 E-1F 21-84 86-9F A1-167F 1681-1FFF 200B-2027 202A-202E 2030-205E 2060-2FFF 3001-10FFFF")

-- Oniguruma knows Unicode 16. These are the characters that came after Unicode 14, which PCRE2 10.42 knows.
local NEW_UPPER = members("1C89 A7CB-A7CC A7DA A7DC 10D50-10D65")
local NEW_LOWER = members("1C8A A7CD A7DB 10D70-10D85 1DF25-1DF2A")
local NEW_MODIFIERS = members("10D4E 10D6F 16D40-16D42 16D6B-16D6C 1E030-1E06D 1E4EB")
local NEW_CASELESS = members([[
  105C0-105F3 10D4A-10D4D 10D4F 10EC2-10EC4 1123F-11240 11380-11389 1138B 1138E 11390-113B5 113B7 113D1 113D3
  11BC0-11BE0 11F02 11F04-11F10 11F12-11F33 1342F 13441-13446 13460-143FA 16100-1611D 16D43-16D6A 18CFF 1B132 1B155
  1E4D0-1E4EA 1E5D0-1E5ED 1E5F0 2B739 2EBF0-2EE5D 31350-323AF
]])
local NEW_MARKS = members([[
  897 CF3 ECE 10D69-10D6D 10EFC-10EFF 11241 113B8-113C0 113C2 113C5 113C7-113CA 113CC-113D0 113D2 113E1-113E2
  11F00-11F01 11F03 11F34-11F3A 11F3E-11F42 11F5A 13440 13447-13455 1611E-1612F 1E08F 1E4EC-1E4EF 1E5EE-1E5EF
]])
local NEW_NUMBERS = members([[
  10D40-10D49 116D0-116E3 11BF0-11BF9 11F50-11F59 16130-16139 16D70-16D79 1CCF0-1CCF9 1D2C0-1D2D3 1E4F0-1E4F9
  1E5F1-1E5FA
]])

---@type table<string, string>
local CLASSES = {
  ["\\s"] = SPACES,
  ["\\S"] = NON_SPACES,
  ["\\p{L}"] = "\\p{L}" .. NEW_UPPER .. NEW_LOWER .. NEW_MODIFIERS .. NEW_CASELESS,
  ["\\p{Lu}"] = "\\p{Lu}" .. NEW_UPPER,
  ["\\p{Ll}"] = "\\p{Ll}" .. NEW_LOWER,
  ["\\p{Lm}"] = "\\p{Lm}" .. NEW_MODIFIERS,
  ["\\p{Lo}"] = "\\p{Lo}" .. NEW_CASELESS,
  ["\\p{M}"] = "\\p{M}" .. NEW_MARKS,
  ["\\p{N}"] = "\\p{N}" .. NEW_NUMBERS,
}

-- Lua patterns for the next token, and whether it is allowed. The first that fits counts.
---@alias rille.tokenizer.Rule [string, boolean]
---@type rille.tokenizer.Rule[]
local ESCAPES = { { "^\\[pPx]%b{}", true }, { "^\\x[0-7]%x", true }, { "^\\[sSdDrntf%W]", true }, { "^\\.?", false } }
---@type rille.tokenizer.Rule[]
local IN_CLASS = { { "^%[", false }, { "^&&", false }, { "^.", true } }
---@type rille.tokenizer.Rule[]
local OUT_OF_CLASS = {
  { "^%[%^?%]", false },
  { "^%(%?i?:", true },
  { "^%(%?<?[=!]", true },
  { "^%(%?>", true },
  { "^%([?*]%w*", false },
  { "^{,", false },
  { "^{[%d,]+}%+", false },
  { "^{%d+}%?", false },
  { "^.", true },
}

---@param pattern string
---@param position integer
---@param rules rille.tokenizer.Rule[]
---@return string
local function next_token(pattern, position, rules)
  local token
  for _, rule in ipairs(rules) do
    token = pattern:match(rule[1], position)
    if token and not rule[2] then
      errors.raise("unsupported construct %s in a Split pattern", token)
    elseif token then
      break
    end
  end
  return token
end

--- The PCRE2 pattern for an Oniguruma one.
---@param pattern string
---@return string
function regex.translate(pattern)
  -- In Oniguruma, ^ and $ always match at line feeds.
  local parts, position, in_class = { "(*LF)(?m)" }, 1, false
  while position <= #pattern do
    local is_escape = pattern:sub(position, position) == "\\"
    local token = next_token(pattern, position, is_escape and ESCAPES or in_class and IN_CLASS or OUT_OF_CLASS)
    local class = CLASSES[token]
    parts[#parts + 1] = class and (in_class and class or "[" .. class .. "]") or token
    in_class = token == "[" or (in_class and token ~= "]")
    position = position + #token
  end
  return table.concat(parts)
end

--- A pattern that matches just this text.
---@param text string
---@return string
function regex.quote(text)
  return (text:gsub("%p", "\\%0"))
end

return regex
