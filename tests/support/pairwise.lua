-- A fault rarely needs more than two settings to meet, so a few cases in which every pair meets find most of what
-- all combinations would.
local pairwise = {}

local function is_met(cases, a, value_of_a, b, value_of_b)
  for _, case in ipairs(cases) do
    if case[a] == value_of_a and case[b] == value_of_b then
      return true
    end
  end
  return false
end

-- `factors` lists each setting's values, and a case has one value of each. Gives the pairs that no case has.
function pairwise.missing(factors, cases)
  local missing = {}
  for a = 1, #factors do
    for b = a + 1, #factors do
      for _, value_of_a in ipairs(factors[a]) do
        for _, value_of_b in ipairs(factors[b]) do
          if not is_met(cases, a, value_of_a, b, value_of_b) then
            table.insert(missing, value_of_a .. " with " .. value_of_b)
          end
        end
      end
    end
  end
  return missing
end

return pairwise
