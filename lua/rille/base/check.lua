--- Argument checks for public functions. `what` names the function and the argument, as in "narrow: count".
local address = require("rille.base.http.address")
local errors = require("rille.base.errors")
local tables = require("rille.base.tables")

local check = {}

--- A short description of any value, for messages.
---@param value any
---@return string
function check.describe(value)
  if type(value) == "string" then
    value = address.hide_value(value) -- first, since a URL that is cut short can pass its password off as its host
    return ("%q"):format(#value > 60 and value:sub(1, 57) .. "..." or value):gsub("\\\n", "\\n") .. ""
  elseif type(value) == "number" or type(value) == "boolean" or value == nil then
    return tostring(value)
  end
  local metatable = getmetatable(value)
  return "a " .. (type(metatable) == "table" and metatable.__name or type(value))
end

---@generic T
---@param value T
---@param expected type
---@param what string
---@return T
function check.type(value, expected, what)
  if type(value) ~= expected then
    errors.raise("%s must be a %s, got %s", what, expected, check.describe(value))
  end
  return value
end

--- A table with no keys but 1, 2, 3 and so on, which rules out a tensor.
---@generic T
---@param value T
---@param what string
---@return T
function check.list(value, what)
  local count = 0
  for _ in pairs(type(value) == "table" and value or {}) do
    count = count + 1
  end
  if type(value) ~= "table" or count ~= #value then
    local got = check.describe(value)
    errors.raise("%s must be a list, got %s", what, got == "a table" and "a table with other keys or with gaps" or got)
  end
  return value
end

--- Raises unless a method was called on an object of its class.
---@param self any
---@param class table
---@param method string
function check.self(self, class, method)
  if getmetatable(self) ~= class then
    errors.raise("%s: call it with a colon, as in %s:%s(...)", method, class.__name, method)
  end
end

---@param low? number
---@param high? number
---@return string
local function range_text(low, high)
  if low and high then
    return (" from %.16g to %.16g"):format(low, high)
  end
  return low and (" of at least %.16g"):format(low) or ""
end

--- Whether a number is neither NaN nor an infinity.
---@param number number
---@return boolean
function check.is_finite(number)
  return math.abs(number) < math.huge
end

---@param value any
---@param low? number
---@param high? number
---@return boolean
local function is_within(value, low, high)
  return type(value) == "number" and check.is_finite(value) and value >= (low or value) and value <= (high or value)
end

--- A finite number, within the bounds if any are given.
---@param value any
---@param what string
---@param low? number
---@param high? number
---@return number
function check.number(value, what, low, high)
  if not is_within(value, low, high) then
    errors.raise("%s must be a number%s, got %s", what, range_text(low, high), check.describe(value))
  end
  return value
end

---@param value any
---@param what string
---@param low? number
---@param high? number
---@return integer
function check.integer(value, what, low, high)
  if not is_within(value, low, high) or value % 1 ~= 0 or math.abs(value) > 2 ^ 53 then
    errors.raise("%s must be an integer%s, got %s", what, range_text(low, high), check.describe(value))
  end
  return value
end

--- Two neighbours that have changed places count as one slip.
---@param a string
---@param b string
---@return integer
local function edit_distance(a, b)
  local earlier, previous = {}, {}
  for j = 0, #b do
    previous[j] = j
  end
  for i = 1, #a do
    local current = { [0] = i }
    for j = 1, #b do
      local change = a:byte(i) == b:byte(j) and 0 or 1
      current[j] = math.min(previous[j] + 1, current[j - 1] + 1, previous[j - 1] + change)
      if i > 1 and j > 1 and a:byte(i) == b:byte(j - 1) and a:byte(i - 1) == b:byte(j) then
        current[j] = math.min(current[j], earlier[j - 2] + 1)
      end
    end
    earlier, previous = previous, current
  end
  return previous[#b]
end

--- The candidate that is spelled most like `word`; of equals, the first.
---@param word string
---@param candidates string[]
---@return string?
function check.nearest(word, candidates)
  local best, best_distance = nil, math.huge
  for _, candidate in ipairs(candidates) do
    -- A shortened name is likelier than a slip of as many letters, or of two.
    local distance = edit_distance(word, candidate)
    distance = candidate:find(word, 1, true) and math.min(distance, 2) - 0.5 or distance
    if distance < best_distance then
      best, best_distance = candidate, distance
    end
  end
  return best
end

---@param value any
---@param choices string[]
---@param what string
---@return string
function check.one_of(value, choices, what)
  if not tables.contains(choices, value) then
    errors.raise("%s must be one of %s; got %s", what, table.concat(choices, ", "), check.describe(value))
  end
  return value
end

--- An options table (nil counts as empty) in which every key is known.
---@param options any
---@param known string[]
---@param what string the function's name
---@return table
function check.options(options, known, what)
  if options == nil then
    return {}
  end
  for key in pairs(check.type(options, "table", what .. ": options")) do
    if not tables.contains(known, key) then
      errors.raise('%s: unknown option "%s"; did you mean "%s"?', what, key, check.nearest(tostring(key), known))
    end
  end
  return options
end

return check
