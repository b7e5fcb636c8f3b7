--- Exact values of any length, to be compared. Doubles would make 2^53 + 1 equal to 2^53, and 1e999 equal to 1e9999.
local rational = {}

--- sign × numerator / denominator × 10^exponent
---@class rille.Rational
---@field sign integer 1 or -1
---@field numerator string digits
---@field denominator string digits, not all 0
---@field exponent number
---@field is_percent? boolean whether it was written with "%", which the exponent takes in already

local ZERO = ("0"):byte()

--- Long multiplication. Its time is the product of the lengths, so at most one factor should come from a model.
---@param a string
---@param b string
---@return string digits with no zero at either end; "" for 0
---@return integer zeros how many were dropped from the end
local function product(a, b)
  local digits = {}
  for i = 1, #a + #b do
    digits[i] = 0
  end
  for i = #a, 1, -1 do
    local carry = 0
    for j = #b, 1, -1 do
      local sum = digits[i + j] + (a:byte(i) - ZERO) * (b:byte(j) - ZERO) + carry
      digits[i + j] = sum % 10
      carry = math.floor(sum / 10)
    end
    digits[i] = carry
  end
  local text = table.concat(digits):match("^0*(.*)$")
  local significant = text:match("^.*[1-9]") or ""
  return significant, #text - #significant
end

--- Whether a × 10^shift = b.
---@param a rille.Rational
---@param b rille.Rational
---@param shift? integer
---@return boolean
function rational.equal(a, b, shift)
  local left, left_zeros = product(a.numerator, b.denominator)
  local right, right_zeros = product(b.numerator, a.denominator)
  if left == "" or left ~= right then
    return left == right
  end
  return a.sign == b.sign and left_zeros + a.exponent + (shift or 0) == right_zeros + b.exponent
end

--- Whether two values have the same digits in the same places. Unlike `equal`, it is fast for any two.
---@param a rille.Rational
---@param b rille.Rational
---@return boolean
function rational.is_spelled_alike(a, b)
  return a.sign == b.sign and a.numerator == b.numerator and a.denominator == b.denominator and a.exponent == b.exponent
end

--- Whether |value| < 1, as far as doubles tell.
---@param value rille.Rational
---@return boolean
function rational.is_below_one(value)
  return tonumber(value.numerator) * 10 ^ value.exponent < tonumber(value.denominator)
end

return rational
