local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local autograd, ops, close = rille.autograd, rille.ops, numbers.close
local gradcheck = autograd.gradcheck

local function leaf(values, dtype)
  return rille.tensor(values, { requires_grad = true, dtype = dtype })
end

local function random(shape, seed, size)
  return (rille.randn(shape, { seed = seed }) * (size or 1)):requires_grad(true)
end

-- An op whose backward gets the arguments, and then the gradients.
local function op(forward, backward)
  return autograd.op({
    name = "mine",
    forward = function(context, ...)
      context:save(...)
      return forward(...)
    end,
    backward = function(context, ...)
      return backward({ context:saved() }, ...)
    end,
  })
end

-- `fn` with its gradient multiplied by a factor.
local function with_factor(fn, factor)
  local scaled = op(rille.ones({}).clone, function(_, grad)
    return grad * factor
  end)
  return function(x)
    return fn(scaled(x))
  end
end

describe("gradcheck", function()
  local SEEDS = tonumber(os.getenv("RILLE_TEST_CASES")) or 5
  -- A name, a function, and the size of its random input.
  -- stylua: ignore
  local FUNCTIONS = {
    { "a kink", function(x) return x:relu() end },
    { "near ties", function(x) return x:max(2) end },
    { "a pole", function(x) return 1 / x end },
    { "the edge of a domain", function(x) return x:abs():log(), (x:abs() + 0.001):sqrt() end },
    { "a fast wave", function(x) return (x * 50):sin() end },
    { "saturation", function(x) return x:tanh(), x:log_softmax(2) end, 4 },
    { "a large offset", function(x) return x:sin() + 100 end },
    { "cancellation", function(x) return (x:sin() + 30) - 30 end },
    { "a sum", function(x) return x:sum() end },
    { "tiny results", function(x) return x:exp() * 1e-9 end },
    { "large inputs", function(x) return x * x end, 1e4 },
    { "small inputs", function(x) return ops.rms_norm(x, rille.ones({ 4 })) end, 1e-2 },
    { "a norm", function(x) return ops.layer_norm(x, rille.ones({ 4 }), rille.ones({ 4 })) end },
    { "a product", function(x) return x:matmul(x:transpose(1, 2)):softmax(2) end },
  }

  for _, row in ipairs(FUNCTIONS) do
    it("passes a right backward, and fails one that is 2% off, negated or zero, with " .. row[1], function()
      for seed = 1, SEEDS do
        local inputs = { random({ 3, 4 }, seed, row[3]) }
        assert.is_true(gradcheck(row[2], inputs))
        for _, factor in ipairs({ 1.02, -1, 0 }) do
          refuses("by finite differences", gradcheck, with_factor(row[2], factor), inputs)
        end
      end
    end)
  end

  it("fails a wrong slope that one long step happens to give", function()
    -- A step of 1/8 makes the slope of x³ at 1 seem 3 + 1/64.
    local cube = with_factor(function(x)
      return x ^ 3
    end, (3 + 1 / 64) / 3)
    refuses("by finite differences", gradcheck, cube, { leaf(1) })
  end)

  it("names the input, the element and both slopes", function()
    local product = op(function(a, _, b)
      return a * b * b
    end, function(saved, grad)
      local a, _, b = unpack(saved, 1, 3)
      return grad * b * b, nil, grad * a * b * rille.tensor({ { 2, 2 }, { 3, 2 } })
    end)
    local text = "at input 3[2, 1] = 2, the slope of result 1[2, 1] is 18 by backward, but 12 by finite differences"
    refuses(text, gradcheck, product, { leaf({ { 1, 2 }, { 3, 4 } }), nil, leaf({ { 1, 1 }, { 2, 1 } }) })
  end)

  it("fails a gradient that is transposed, missing, NaN, or blind to the one that comes in", function()
    local a, b = random({ 3, 3 }, 1), random({ 3, 3 }, 2)
    local function check_with(by_b)
      return gradcheck(
        op(a.matmul, function(saved, grad)
          return grad:matmul(saved[2]:transpose(1, 2)), by_b(saved[1]:transpose(1, 2), grad)
        end),
        { a, b }
      )
    end
    assert.is_true(check_with(a.matmul))
    -- stylua: ignore
    for _, by_b in ipairs({
      function(t, grad) return t:matmul(grad):transpose(1, 2) end,
      function() return nil end,
      function(t, grad) return t:matmul(grad) * (0 / 0) end,
      function(t, grad) return t:matmul(grad) / 0 end,
      function(t) return t:matmul(rille.ones({ 3, 3 })) end,
      function(t, grad) return t:matmul(grad:abs()) end,
    }) do
      refuses("at input 2[", check_with, by_b)
    end
    refuses("is 0 by backward, but 1 by", gradcheck, a.detach, { a })
  end)

  it("checks each floating result, however small beside the others", function()
    local function pair(factor)
      return op(function(x)
        return x * 1000, x:argmax(1), x:sin() / 1000
      end, function(saved, first, _, third)
        return first * 1000 + third * saved[1]:cos() * factor
      end)
    end
    assert.is_true(gradcheck(pair(1e-3), { random({ 3 }, 1) }))
    refuses("the slope of result 3[1]", gradcheck, pair(2e-3), { random({ 3 }, 1) })
  end)

  it("leaves values, gradients and graphs as they were, whether it passes or fails", function()
    local x, fresh, weight = leaf({ 1, 2 }), leaf({ 3, 4 }), leaf({ 5, 6 })
    x:backward(rille.tensor({ 7, 8 }))
    local pending = (x * x):sum()
    local function fn(a, b)
      return a * b * weight
    end
    assert.is_true(rille.no_grad(gradcheck, fn, { x, fresh * 2 }))
    refuses("by finite differences", gradcheck, function(a, b)
      return fn(a, b:detach())
    end, { x, fresh })
    close({ 1, 2, 3, 4, 7, 8 }, { x, fresh, x:grad() })
    assert.is_nil(fresh:grad())
    assert.is_nil(weight:grad())
    pending:backward()
    close({ 9, 12 }, x:grad())
  end)

  it("takes a step and tolerances", function()
    local x = leaf({ 0.01 })
    local function guarded(y)
      assert(y:item() > 0, "out of the domain")
      return y:log()
    end
    assert.is_true(gradcheck(guarded, { x }, { eps = 1e-3 }))
    assert.is_true(gradcheck(with_factor(x.exp, 1.02), { x }, { rtol = 0.03 }))
    assert.is_true(gradcheck(with_factor(x.exp, 1.02), { x }, { atol = 0.03 }))
  end)

  it("refuses what it cannot check", function()
    local x = leaf({ 1, 0 })
    refuses("input 1 is bf16, which is too coarse", gradcheck, x.exp, { leaf({ 1 }, "bf16") })
    refuses("result 1 is bf16, which is too coarse", gradcheck, x.to, { x, "bf16" })
    refuses("no input requires a gradient", gradcheck, x.exp, { x:detach() })
    refuses("the inputs must be a list of arguments", gradcheck, x.exp, x)
    refuses("result 1[2] is -inf", gradcheck, x.log, { x })
    refuses("result 1 is a table", gradcheck, x.split, { x, { 1, 1 } })
    refuses("returned no f32 tensor", gradcheck, x.argmax, { x, 1 })
    refuses('unknown option "tol"', gradcheck, x.exp, { x }, { tol = 1 })
    refuses("uses input 1 as an upvalue", gradcheck, function()
      return x:exp()
    end, { x })
  end)
end)
