--- The grammar of a value in plain spelling: an LPeg pattern that captures a rille.Rational, or false for what has the
--- form of a value and is none, such as 1/0.
local lpeg = require("lpeg")

local B, P, R, S, C, Cc, Cs = lpeg.B, lpeg.P, lpeg.R, lpeg.S, lpeg.C, lpeg.Cc, lpeg.Cs

local EXACT_IN_DOUBLES = 1e15
local SCALES = { hundred = 2, thousand = 3, million = 6, billion = 9, trillion = 12 }

---@param text string digits, perhaps with a point
---@return rille.Rational
local function from_decimal(text)
  local whole, decimals = text:match("^(%d*)%.?(%d*)$")
  return { sign = 1, numerator = whole .. decimals, denominator = "1", exponent = -#decimals }
end

---@param sign integer
---@param value rille.Rational|false
---@return rille.Rational|false
local function with_sign(sign, value)
  if value then
    value.sign = value.sign * sign
  end
  return value
end

---@param top rille.Rational a decimal
---@param bottom rille.Rational a decimal
---@return rille.Rational|false
local function divided(top, bottom)
  if not bottom.numerator:find("[1-9]") then
    return false
  end
  top.denominator = bottom.numerator
  top.exponent = top.exponent - bottom.exponent
  return with_sign(bottom.sign, top)
end

---@param whole string
---@param part rille.Rational|false
---@return rille.Rational|false
local function mixed_number(whole, part)
  if not part or part.sign < 0 or part.exponent ~= 0 then
    return false
  end
  local top = tonumber(part.numerator)
  local bottom = tonumber(part.denominator)
  local numerator = tonumber(whole) * bottom + top
  if not (top < bottom and numerator < EXACT_IN_DOUBLES) then
    return false
  end
  part.numerator = ("%.0f"):format(numerator)
  return part
end

---@param value rille.Rational|false
---@param exponent? string|integer
---@return rille.Rational|false
local function scaled(value, exponent)
  local shift = tonumber(exponent or 0)
  if not (value and shift and math.abs(shift) < EXACT_IN_DOUBLES) then
    return false
  end
  value.exponent = value.exponent + shift
  return value
end

---@param value rille.Rational|false
---@param percent_sign? string
---@return rille.Rational|false
local function with_percent(value, percent_sign)
  if not (value and percent_sign) then
    return value
  end
  value.is_percent = true
  return scaled(value, -2)
end

local digit = R("09")
local letter = R("az", "AZ")
local gap = P(" ") ^ -1

---@param word string
---@return lpeg.Pattern
local function in_any_case(word)
  local pattern = P(true)
  for character in word:gmatch(".") do
    pattern = pattern * S(character .. character:upper())
  end
  return pattern
end

local sign = ("-" + in_any_case("negative ")) * Cc(-1) + P("+") ^ -1 * Cc(1)

---@param pattern lpeg.Pattern
---@return lpeg.Pattern
local function braced(pattern)
  return "{" * gap * pattern * gap * "}"
end

local group = digit * digit * digit * -digit
local integer = R("19") * digit ^ -2 * ((P(",") / "" * group) ^ 1 + (P("_") / "" * group) ^ 1) + digit ^ 1
local decimals = "." * digit ^ 1
local decimal = Cs(integer * decimals ^ -1 + -B(letter + ".") * decimals) / from_decimal
local signed_decimal = sign * decimal / with_sign

local argument = gap * (braced(signed_decimal) + digit / from_decimal)
local fraction = ("\\frac" * argument * argument + decimal * gap * "/" * gap * signed_decimal) / divided
local mixed = Cs(integer) * (" and " + gap) * fraction / mixed_number

local exponent = C(S("+-") ^ -1 * digit ^ 1)
local power_of_ten = "10^" * (exponent + braced(exponent) + "(" * exponent * ")")
local times_ten = gap * S("*x") * gap * power_of_ten
local scale_word = P(false)
for word, zeros in pairs(SCALES) do
  scale_word = scale_word + gap * in_any_case(word) * -letter * Cc(zeros)
end

local magnitude = (Cc("1") / from_decimal) * power_of_ten / scaled
  + (mixed + fraction) * scale_word ^ -1 / scaled
  + decimal * (S("eE") * exponent + times_ten + scale_word) ^ -1 / scaled
local value = (sign * magnitude / with_sign) * (gap * C("%")) ^ -1 / with_percent

return value + braced(value)
