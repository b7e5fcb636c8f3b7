-- Runs a case of the op table on a ISA, and compares results.
local json = require("rille.base.json")
local numbers = require("support.numbers")
local op_table = require("support.op_table")
local rille = require("rille")

local op_results = {}

-- `body_of(kernel)` gives the body to call.
function op_results.of(name, body_of, dtype, case)
  local bodies = setmetatable({}, {
    __index = function(bodies, kernel)
      bodies[kernel] = body_of(rille.kernels.get(kernel))
      return bodies[kernel]
    end,
  })
  rille.seed(1)
  local results = { op_table[name].run(bodies, dtype, case) }
  assert(rawget(bodies, name) and results[1], "the row must call its kernel and return a tensor")
  return results
end

function op_results.on(set, name, dtype, case)
  return op_results.of(name, function(kernel)
    return kernel.bodies[set]
  end, dtype, case)
end

local function allowance(row, case, units, expected)
  if not units or not (expected:dtype() == "f32" or expected:dtype() == "bf16") then
    return 0
  end
  local scale = row.floor and row.floor[case.op] or 1e-30
  for _, value in ipairs(row.pointwise and {} or numbers.flat(expected)) do
    scale = math.abs(value) < math.huge and math.max(scale, math.abs(value)) or scale
  end
  -- Two values that are close in f32 may round to neighbours in bf16.
  local step = expected:dtype() == "bf16" and 2 ^ -7 or 0
  return function(value)
    return units * 2 ^ -24 * math.max(scale, math.abs(value)) + step * math.abs(value)
  end
end

-- Fails unless `first` is as close to the reference's results as the row asks, and `second` is the same as `first`.
function op_results.compare(set, name, dtype, case, expected, first, second)
  local row, multiplies_bf16 = op_table[name], dtype == "bf16" and (set == "cuda" or set:match("bf16$"))
  for i, result in ipairs(expected) do
    local label = ("%s %s %s, result %d"):format(set, dtype, json.encode(case), i)
    local units = multiplies_bf16 and row.bf16_units and row.bf16_units[i] or row.units
    units = set == "cuda" and row.gpu_units and row.gpu_units[case.op] or units
    numbers.close(result, first[i], allowance(row, case, units, result), label)
    numbers.close(first[i], second[i], 0, label .. ", in a second call")
  end
end

return op_results
