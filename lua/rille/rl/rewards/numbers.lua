--- Finds the value that a reply or an answer states. It is read whole or not at all: 3\sqrt{7} is neither 3 nor 7.
local lpeg = require("lpeg")
local plain = require("rille.rl.rewards.markup")
local rational = require("rille.rl.rewards.rational")
local value_pattern = require("rille.rl.rewards.value")

local numbers = {}

local WHOLE = value_pattern * lpeg.C(lpeg.P(1) ^ 0)
local NEXT_SPAN = (1 - value_pattern) ^ 0 * lpeg.Cp() * (value_pattern / 0) * lpeg.Cp()

-- How many bytes on each side of a number show whether it is part of something larger.
local CONTEXT = 40

-- What before a number makes it a part.
local JOINED_BEFORE = {
  "[%w_\\)%]|]$", -- B2  (1 + x)2
  "%d[.,:' ]$", -- 1.2.3  3,5  9:00
  "%d : $",
  "[-+*/^{}] ?$", -- 2^3  10 - 4  \sqrt{7}
  "\\%a+[ %[]?$", -- \log 2
  "[ \n(][b-zB-HJ-Z] $", -- 3 x 4, but not "a 5% rise"
  "%w [<>]=? $",
  "%d ?%% ?$",
  "%d times $",
  "%d out of $",
  "divided by $",
  "multiplied by $",
  "[%%}] of $", -- 20% of 50
  "/%d+ of $",
  "half of $",
  "root of $",
  "power of $",
}

-- What after a number makes it a part.
local JOINED_AFTER = {
  "^[%w_(]", -- 2x  2nd
  "^ ?}?[+*^{]",
  "^ ?[-/]? ?\\%a", -- 2\pi
  "^ ?[-/] ?%(",
  "^ ?%- ?%a%f[%A]", -- 1 - p, but not "a 5-year plan"
  "^ ?/? ?[b-fi-kn-rt-zBKMTX-Z]%f[%A]", -- 5 k  1/n, but not 5 m
  "^ and a half",
  "^ and a quarter",
}

---@param list string
---@return table<string, boolean>
local function set_of(list)
  local set = {}
  for word in list:gmatch("%S+") do
    set[word] = true
  end
  return set
end

local OPERATOR_WORDS = set_of("plus minus mod sqrt log ln sin cos tan")
local SCALING_WORDS = set_of([[
  dozen dozens hundred hundreds thousand thousands million millions billion billions trillion trillions mn bn lakh crore
  halves thirds fourths fifths sixths sevenths eighths ninths tenths hundredths thousandths squared cubed factorial pi
]])
local SHORT_UNITS = set_of("m s g h l L C F J N V W kg mg km cm mm ml mL ft in mi yd lb oz hr sq am pm")

---@param text string
---@param patterns string[]
---@return boolean
local function matches_any(text, patterns)
  for _, pattern in ipairs(patterns) do
    if text:find(pattern) then
      return true
    end
  end
  return false
end

---@param before string
---@param written string the number
---@return boolean
local function is_joined_before(before, written)
  before = before:gsub("%(+ ?$", "")
  if written:find("^[-+]") and before:find("[)%]%%] ?$") then -- (1 + 2) -3
    return true
  end
  return matches_any(before, JOINED_BEFORE) or OPERATOR_WORDS[before:match("(%a+) $")]
end

---@param after string
---@param written string the number
---@return boolean
local function is_joined_after(after, written)
  after = after:gsub("^%)+", "")
  if written:find("%.") and after:find("^%.%.%.") then -- 0.333...
    return true
  end
  local word = after:lower():match("^[ -](%a+)")
  return matches_any(after, JOINED_AFTER) or SCALING_WORDS[word] or OPERATOR_WORDS[word]
end

--- The last number in prose, unless it is part of something larger.
---@param text string
---@return rille.Rational?
local function last_value(text)
  text = plain("\n" .. text)
  local first, stop
  local next_first, next_stop = NEXT_SPAN:match(text)
  while next_first do
    first, stop = next_first, next_stop
    next_first, next_stop = NEXT_SPAN:match(text, stop)
  end
  if not first then
    return nil
  end
  local before = text:sub(math.max(1, first - CONTEXT), first - 1)
  local written = text:sub(first, stop - 1)
  local after = text:sub(stop, stop + CONTEXT)
  local ends_tuple = before:find("[(%[{][-%d., ]*%d, $") and after:find("^\\?[)%]}]")
  if ends_tuple or is_joined_before(before, written) or is_joined_after(after, written) then
    return nil
  end
  return value_pattern:match(text, first) or nil
end

--- Whether all that follows a value is words such as " square feet" or "/hour". One or two letters are more likely
--- variables.
---@param text string
---@return boolean
local function is_unit(text)
  local word = text:match("^[ /]+(%a+)%f[%A][%a /'-]*$")
  return word ~= nil and (#word > 2 or SHORT_UNITS[word]) and not is_joined_after(text:sub(1, CONTEXT), "")
end

--- The value that is all of a text, but for a name before it, as in "x = 5", a unit and a full stop.
---@param text string
---@return rille.Rational?
---@return string? unit "" if there is none
local function whole_value(text)
  text = plain((text:gsub("\n", " "))):gsub("^ ?%a+ ?=", ""):gsub("^ ?([-+]?) ?", "%1"):gsub(" ?%.? ?$", "")
  local value, rest = WHOLE:match(text)
  if value and (rest == "" or is_unit(rest)) then
    return value, rest
  end
end

--- What the last \boxed{} holds; "" if it is never closed. An empty one only repeats the instructions.
---@param text string
---@return string?
local function last_box(text)
  local brace = text:match("^.*\\boxed ?(){%s*[^%s}]") or text:match("^.*\\fbox ?(){%s*[^%s}]")
  if brace then
    return (text:match("^%b{}", brace) or ""):sub(2, -2)
  end
end

--- The number that ends a line after its "####". "#### 3 Ways" and "#### Cost = 3" are Markdown headings.
---@param line string
---@return rille.Rational?
local function marked_value(line)
  local marked = line:match("^.*####(.*)$")
  local value, unit = whole_value(marked)
  if unit and not unit:find("^ %u%l") and not marked:find("=") then
    return value
  end
end

--- A reply's value: the last \boxed{}, else the first line that is "####" and a number, else the last number.
---@param text string
---@return rille.Rational?
function numbers.in_reply(text)
  local box = last_box(text)
  if box then
    return (whole_value(box))
  end
  for line in text:gmatch("[^\n]+") do
    local value = line:find("####", 1, true) and marked_value(line)
    if value then
      return value
    end
  end
  return last_value(text)
end

--- What a worked solution ends in, after "####" or in its last \boxed{}.
---@param text string
---@return string?
local function conclusion(text)
  local marked = text:match("^.*####(.*)$")
  if marked and whole_value(marked) then
    return marked
  end
  return last_box(text)
end

--- The value of an answer in the data, which is one value or a worked solution.
---@param text string
---@return rille.Rational?
function numbers.in_answer(text)
  return (whole_value(conclusion(text) or text))
end

--- Whether an answer is surely a number. With a word after it, it may be a label, such as "3 stars".
---@param text string
---@return boolean
function numbers.is_number(text)
  local concluded = conclusion(text)
  local value, unit = whole_value(concluded or text)
  return value ~= nil and (concluded ~= nil or unit == "")
end

--- The value of a text that is a number with no markup and no unit.
---@param text string
---@return rille.Rational?
function numbers.bare(text)
  local value, rest = WHOLE:match(text)
  if value and rest == "" then
    return value
  end
end

--- Whether two values are the same. 50% is 0.5, and also 50, as data sets write the answer to "what percentage". A
--- number below 1 is taken for a share, so 0.5% is not 0.5.
---@param a rille.Rational
---@param b rille.Rational
---@return boolean
function numbers.agree(a, b)
  if b.is_percent then
    a, b = b, a
  end
  if a.is_percent and not b.is_percent and not rational.is_below_one(b) and rational.equal(a, b, 2) then
    return true
  end
  return rational.equal(a, b)
end

return numbers
