--- Finds the value that a reply or an answer states. It is read whole or not at all: 3\sqrt{7} is neither 3 nor 7.
local lpeg = require("lpeg")
local markup = require("rille.tasks.text.rewards.numeric.markup")
local rational = require("rille.tasks.text.rewards.numeric.rational")
local tables = require("rille.base.tables")
local value_pattern = require("rille.tasks.text.rewards.numeric.value")

local numbers = {}

local WHOLE = value_pattern * lpeg.C(lpeg.P(1) ^ 0)
local LONE_SYMBOL = " " * markup.unit_symbol * -lpeg.P(" ")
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
  "[^\n ] ?>=? ?$", -- x>5, but not a quotation in Markdown
  "<[= ] ?$",
  "[%w)] ?<$",
  "%d ?%% ?$",
  " times $",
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
  "^ ?[<>]=? ?[%w-]", -- 5<x
  "^ ?/? ?[b-fi-kn-rt-zBMTX-Z]%f[%A]", -- 5 k  1/n, but not 5 m
  "^ [mK] %a%a%a+s%f[%A]", -- 5m dollars
  "^ [mK] people",
  "^ to the power",
  "^ quarters of ",
}

local OPERATOR_WORDS = tables.set("plus minus mod sqrt log ln sin cos tan")
local LINKING_WORDS = tables.set("times over point and or out of divided multiplied by more less than")
local NUMBER_WORDS = tables.set([[
  zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
  eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety dozen hundred thousand million billion
  trillion mn bn mil millones millionen milliard lakh crore half halves third quarter fifth eighth ninth twelfth
  squared cubed factorial pi
]])
local TIME_WORDS = tables.set([[
  am pm o january february march april may june july august september october november december
]])

---@param text string
---@param patterns string[]
---@return boolean
local function matches_any(text, patterns)
  return tables.any(patterns, function(pattern)
    return text:find(pattern)
  end)
end

---@param before string
---@param written string the number
---@return boolean
local function is_joined_before(before, written)
  before = before:gsub("%(+ ?$", "")
  if written:find("^[-+]") and before:find("[)%]%%] ?$") then -- (1 + 2) -3
    return true
  end
  if written:find("_[1-9]") and before:find("%a $") and not before:find(" is $") then -- Day 5 100
    return true
  end
  return matches_any(before, JOINED_BEFORE) or OPERATOR_WORDS[before:match("(%a+) $")]
end

--- Also "dozens" and "sixths". But "quarters" are coins.
---@param word string
---@return boolean
local function is_number_word(word)
  local stem = word:gsub("s$", "")
  return word ~= "quarters" and (NUMBER_WORDS[word] or NUMBER_WORDS[stem] or NUMBER_WORDS[stem:match("^(.*)th$")])
end

--- Whether words carry on the number before them: "1 third", "2 and a half", "5 times six".
---@param after string
---@return boolean
local function goes_on_in_words(after)
  local is_linked = false
  local words = after:lower():gsub(" grade", "-grade"):match("^[ -]([%a -]*)") or ""
  for compound in words:gmatch("%S+") do
    local word = compound:match("%a*$") -- "18 five-dollar bills" are 18
    if OPERATOR_WORDS[word] or is_number_word(word) or (is_linked and compound:find("^[b-hj-z]$")) then
      return true
    elseif not (LINKING_WORDS[word] or (is_linked and word == "a")) then
      return false
    end
    is_linked = true
  end
  return false
end

---@param after string
---@param written string the number
---@return boolean
local function is_joined_after(after, written)
  after = after:gsub("^%)+", ""):gsub("^ %a%-(%a%a)", " %1") -- the t of "t-shirts" is no variable
  if written:find("%.") and after:find("^%.%.%.") then -- 0.333...
    return true
  end
  return matches_any(after, JOINED_AFTER) or goes_on_in_words(after)
end

--- The last number in prose, unless it is part of something larger.
---@param text string
---@return rille.Rational?
local function last_value(text)
  text = markup.plain("\n" .. text)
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
  local word = text:match("^[ /]+(%a[%a-]*)%f[^%a-][%a /'.-]*$")
  if not word or is_joined_after(text:sub(1, CONTEXT), "") then
    return false
  end
  return #word > 2 or markup.unit_symbol:match(word) ~= nil
end

---@param text string
---@return string
local function plain_line(text)
  return markup.plain((text:gsub("\n", " ")))
end

--- The value that is all of a text, but for a name before it, as in "x = 5", a unit and a full stop.
---@param text string
---@return rille.Rational?
---@return string? unit "" if there is none
local function whole_value(text)
  text = plain_line(text):gsub("^ ?%a+ ?=", ""):gsub("^ ?([-+]?) ?", "%1"):gsub(" ?%.? ?$", "")
  local value, rest = WHOLE:match(text)
  if value and (rest == "" or is_unit(rest)) then
    return value, rest
  end
end

--- Whether a side of an equation is a sum with no unknown.
---@param side string
---@return boolean
local function is_arithmetic(side)
  side = side:gsub("\\frac", ""):gsub("(%d) x (%d)", "%1*%2"):gsub("[,_]%d%d%d", "")
  return side:find("^[-+*/^%d.%%(){} ]+$") ~= nil
end

--- What a name or a sum is said to be, as in "Total cost = 9 * 2 = 18". "2x = 10" and "x = 3, y = 5" are left whole.
---@param text string
---@return string
local function right_side(text)
  local rest = plain_line(text):gsub("\\div%f[%A]", "/")
  local name, after_name = rest:match("^([%a ']+)[_(]?{?%w?%w?[})]? ?[=:](.*)$")
  if name and not OPERATOR_WORDS[name:match("%a+")] then
    rest = after_name
  end
  local sums, last = rest:match("^(.*)=(.*)$")
  if not sums then
    return rest
  end
  return is_arithmetic((sums:gsub("=", " "))) and last or text
end

--- What the last \boxed{} holds; "" if it is never closed. An empty one only repeats the instructions.
---@param text string
---@return string?
local function last_box(text)
  local brace = text:match("^.*\\boxed ?(){%s*[^%s}]") or text:match("^.*\\fbox ?(){%s*[^%s}]")
  if brace then
    return right_side((text:match("^%b{}", brace) or ""):sub(2, -2))
  end
end

--- The value after a line's "####", and how surely the line is a Markdown heading if text follows it.
---@param line string
---@return rille.Rational?
---@return "no"|"perhaps"|"yes"|nil is_heading
local function marked_value(line)
  local marked = line:match("^.*####(.*)$")
  local value, unit = whole_value(marked)
  if not (value and unit) or marked:find("=") then
    return nil
  end
  local is_numbered = plain_line(marked):find("^ ?%d+%. ?$")
  local has_words = unit:find("^ ") and not LONE_SYMBOL:match(unit)
  if not line:find("^[%s*]*#") or not (is_numbered or has_words) then
    return value, "no"
  elseif unit:find("%a %a") or marked:find("^[%s*]*1%.") then
    return value, "yes"
  end
  return value, "perhaps"
end

--- A reply's value: the last \boxed{}, else the first line that is "####" and a number, else the last number.
---@param text string
---@return rille.Rational?
function numbers.in_reply(text)
  local box = last_box(text)
  if box then
    return (whole_value(box))
  end
  local rival, rival_end -- of the first line that is perhaps a heading
  local has_headings = false
  for line, stop in text:gmatch("([^\n]+)()") do
    if line:find("####", 1, true) then
      local value, is_heading = marked_value(line)
      if is_heading == "no" or (value and not rival and not text:find("%S", stop)) then
        return value
      elseif is_heading == "perhaps" and not (rival or has_headings) then
        rival, rival_end = value, stop
      end
      has_headings = has_headings or is_heading == "yes"
    end
  end
  -- "#### 18 eggs" and "#### 2 steps" look alike, so a different number after one counts only if called the answer.
  local last = last_value(text)
  if rival and last and not text:find("[Aa]nswer", rival_end) and not rational.is_spelled_alike(rival, last) then
    return nil
  end
  return last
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

--- Whether the words after a number make it a time or a name: "9 am", "3 March", "7 Main Street".
---@param unit string
---@return boolean
local function is_label(unit)
  local word = unit:match("^ (%a+)%f[^%a-]")
  return word ~= nil and (TIME_WORDS[word:lower()] or (word:find("^%u") and not markup.unit_symbol:match(word)))
end

--- The value of an answer in the data, which is one value or a worked solution.
---@param text string
---@return rille.Rational?
function numbers.in_answer(text)
  local value, unit = whole_value(conclusion(text) or text)
  if unit and not is_label(unit) then
    return value
  end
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
