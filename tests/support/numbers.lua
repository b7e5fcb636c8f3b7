-- Comparing tensors, nested lists and numbers.
local rille = require("rille")

local numbers = {}

local function flatten(value, list)
  if type(value) == "number" then
    list[#list + 1] = value
  else
    for _, item in ipairs(rille.is_tensor(value) and { value:totable() } or value) do
      flatten(item, list)
    end
  end
  return list
end

-- The elements in row-major order.
function numbers.flat(value)
  return rille.is_tensor(value) and value:detach():reshape({ value:numel() }):totable() or flatten(value, {})
end

-- Fails unless each element is within `allowed` of the expected one: a number, or a function of that element.
-- The default is 0. NaN and the infinities match only themselves.
function numbers.close(expected, actual, allowed, label)
  expected, actual, label = numbers.flat(expected), numbers.flat(actual), label and label .. ": " or ""
  if #expected ~= #actual then
    error(("%sexpected %d elements, got %d"):format(label, #expected, #actual), 2)
  end
  for i, wanted in ipairs(expected) do
    local got = actual[i]
    if got ~= wanted and (got == got or wanted == wanted) then
      local bound = type(allowed) == "function" and allowed(wanted) or allowed or 0
      local is_close = math.abs(got - wanted) <= bound and bound < math.huge
      if not is_close then
        error(("%selement %d is %.9g, not %.9g within %.3g"):format(label, i, got, wanted, bound), 2)
      end
    end
  end
end

return numbers
