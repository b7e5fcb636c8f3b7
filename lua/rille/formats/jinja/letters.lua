--- Python's letter case and character classes.
local ffi = require("ffi")
local limits = require("rille.formats.jinja.limits")
local native = require("rille.base.native")
local text = require("rille.formats.jinja.text")
local utf8 = require("rille.base.utf8")

local C = native.declare("unicode")

local letters = {}

--- The Unicode general category, such as "Lu".
---@param character string
---@return string
function letters.category(character)
  return ffi.string(C.rille_unicode_category(utf8.code(character)))
end

---@type any
local folded = ffi.new("int32_t[3]")

--- The letters that a small ligature, or a letter such as "ß", stands for when it is capitalised.
---@param character string
---@return string[]?
local function expansion(character)
  local count = C.rille_unicode_fold(folded, utf8.code(character))
  if count == 1 or letters.category(character) == "Lu" then
    return nil
  end
  local parts = {}
  for i = 1, count do
    parts[i] = utf8.char(folded[i - 1])
  end
  return parts
end

---@param mapping fun(code: integer): integer
---@param character string
---@return string
local function mapped(mapping, character)
  local code = utf8.code(character)
  local new_code = mapping(code)
  return new_code == code and character or utf8.char(new_code)
end

---@param character string
---@return string
local function lower(character)
  return character == "İ" and "i\u{307}" or mapped(C.rille_unicode_lower, character)
end

---@param character string
---@return string
local function upper(character)
  local parts = expansion(character) or { character }
  for i, part in ipairs(parts) do
    parts[i] = mapped(C.rille_unicode_upper, part)
  end
  return table.concat(parts)
end

---@param character string
---@return string
local function title(character)
  local parts = expansion(character)
  -- Greek letters with an iota below keep it there.
  if not parts or parts[#parts] == "ι" then
    return mapped(C.rille_unicode_title, character)
  end
  return upper(table.remove(parts, 1)) .. table.concat(parts)
end

local CASED = { Lu = true, Ll = true, Lt = true }

---@param character string?
---@return boolean
local function is_cased(character)
  return character ~= nil and CASED[letters.category(character)] == true
end

local STEPS_PER_LETTER = 16

--- Lowers `s`, except for the characters that `is_initial` picks.
---@param s string
---@param is_initial fun(previous: string?): boolean
---@return string
local function recase(s, is_initial)
  local characters, result = text.characters(s), {}
  limits.spend(#characters * STEPS_PER_LETTER)
  for i, character in ipairs(characters) do
    local previous = characters[i - 1]
    if is_initial(previous) then
      result[i] = title(character)
    elseif character == "Σ" and is_cased(previous) and not is_cased(characters[i + 1]) then
      result[i] = "ς"
    else
      result[i] = lower(character)
    end
  end
  return text.join(result, "")
end

---@param s string
---@return boolean
local function is_ascii(s)
  limits.spend(#s / 2)
  return not s:find("[\128-\255]")
end

---@param s string
---@return string
function letters.upper(s)
  if is_ascii(s) then
    return s:upper()
  end
  limits.spend(#s * STEPS_PER_LETTER / 2)
  return text.translate(s, text.CHARACTER, upper)
end

---@param s string
---@return string
function letters.lower(s)
  return is_ascii(s) and s:lower() or recase(s, function()
    return false
  end)
end

---@param s string
---@return string
function letters.capitalize(s)
  return recase(s, function(previous)
    return previous == nil
  end)
end

---@param s string
---@return string
function letters.title(s)
  return recase(s, function(previous)
    return not is_cased(previous)
  end)
end

--- Whether `s` has characters, all of them in a category that matches the pattern.
---@param s string
---@param pattern string
---@return boolean
function letters.all(s, pattern)
  for character in s:gmatch(text.CHARACTER) do
    limits.spend(STEPS_PER_LETTER + #character)
    if not letters.category(character):find(pattern) then
      return false
    end
  end
  return s ~= ""
end

--- Whether `s` has cased letters, all of them in this category.
---@param s string
---@param category "Lu"|"Ll"
---@return boolean
function letters.all_cased(s, category)
  local found = false
  for character in s:gmatch(text.CHARACTER) do
    limits.spend(STEPS_PER_LETTER + #character)
    local actual = letters.category(character)
    if CASED[actual] and actual ~= category then
      return false
    end
    found = found or actual == category
  end
  return found
end

return letters
