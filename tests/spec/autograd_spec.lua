local memory = require("support.memory")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local autograd, ops, close = rille.autograd, rille.ops, numbers.close

local function leaf(values, dtype)
  return rille.tensor(values, { requires_grad = true, dtype = dtype })
end

describe("the gradient equals finite differences for", function()
  local mask = rille.tensor({ true, false, true }, { dtype = "bool" })
  local angles = rille.randn({ 2, 2 }, { seed = 1 })
  local V, M, QUERIES, KEYS = { 3 }, { 2, 3 }, { 1, 3, 2, 2 }, { 1, 3, 1, 2 }

  -- A name, a function, and its arguments' shapes. A name alone is a method of one argument.
  -- stylua: ignore
  local ROWS = {
    "exp", "expm1", "sin", "cos", "tanh", "erf", "sigmoid", "silu", "gelu", "floor", "ceil", "round", "neg", "abs",
    "square", "relu", "sum", "mean", "max", "min", "var", "std", "logsumexp", "softmax", "log_softmax", "clone",
    "logsigmoid", "softplus",
    { "log", function(x) return (x + 3):log() end, M },
    { "log1p", function(x) return (x + 2):log1p() end, M },
    { "sqrt", function(x) return (x + 3):sqrt() end, M },
    { "rsqrt", function(x) return (x + 3):rsqrt() end, M },
    { "add", function(a, b) return a + b end, { 2, 1 }, V },
    { "sub", function(a, b) return a - b end, {}, M },
    { "mul", function(a, b) return a * b end, { 2, 1, 3 }, { 2, 1 } },
    { "div", function(a, b) return a / (b + 3) end, M, V },
    { "pow", function(a, b) return (a + 3) ^ b end, M, V },
    { "numbers as operands", function(x) return 2 ^ x + x ^ 3 - 1 / (x + 3) end, M },
    { "maximum", function(a, b) return a:maximum(b) end, M, V },
    { "minimum", function(a, b) return a:minimum(b) end, M, V },
    { "clamp", function(x, low) return x:clamp(low, 1) end, M, {} },
    { "where", function(a, b) return rille.where(mask, a, b) end, M, { 2, 1 } },
    { "masked_fill", function(x) return x:masked_fill(mask, 5) end, M },
    { "sum along a dimension", function(x) return x:sum(2) end, { 2, 3, 2 } },
    { "mean with keepdim", function(x) return x:mean(1, { keepdim = true }) end, M },
    { "max along a dimension", function(x) return x:max(1) end, M },
    { "std along a dimension", function(x) return x:std(2) end, M },
    { "softmax along a dimension", function(x) return x:softmax(1) end, M },
    { "reshape", function(x) return x:transpose(1, 2):reshape({ 2, 3 }) end, M },
    { "permute", function(x) return x:permute({ 3, 1, 2 }):contiguous() end, { 2, 3, 2 } },
    { "narrow and select", function(x) return x:narrow(2, 2, 2)[2] end, M },
    { "squeeze and unsqueeze", function(x) return x:squeeze(2):unsqueeze(1) end, { 3, 1 } },
    { "expand", function(x) return x:expand({ 2, 2, 3 }) end, { 2, 1 } },
    { "split", function(x) return unpack(x:split({ 1, 2 }, 2)) end, M },
    { "cat", function(a, b) return rille.cat({ a, b, a }, 2) end, M, { 2, 1 } },
    { "stack", function(a, b) return rille.stack({ a, b }, 2) end, V, V },
    { "index_select", function(x) return x:index_select(2, { 2, 0, 2 }) end, M },
    { "gather", function(x) return (x * 2):gather(2, { { 1, 1 }, { 0, 2 } }) end, M },
    { "scatter", function(x, y) return x:scatter(2, { { 1, 1 }, { 0, 2 } }, y) end, M, { 2, 2 } },
    { "scatter_add", function(x, y) return x:scatter_add(2, { { 1, 1 }, { 0, 2 } }, y) end, M, { 2 } },
    { "matmul", function(a, b) return a:matmul(b) end, M, { 3, 2 } },
    { "matmul of batches", function(a, b) return a:matmul(b) end, { 2, 1, 1, 3 }, { 2, 3, 2 } },
    { "matmul of vectors", function(a, b) return a:matmul(b), b:matmul(b), b:matmul(a:transpose(1, 2)) end, M, V },
    { "linear", ops.linear, { 2, 2, 3 }, M, { 2 } },
    { "linear with in_out", function(x, w) return ops.linear(x, w, nil, { in_out = true }) end, { 2 }, M },
    { "linear with a residual", function(x, w, r) return ops.linear(x, w, nil, { residual = r }) end, V, M, { 2 } },
    { "linear with both addends", function(x, w, b) return ops.linear(x, w, b, { residual = x }) end, M, { 3, 3 }, V },
    { "linear with a computed weight", function(x, w) return ops.linear(x, w:transpose(1, 2) * 2) end, M, { 3, 2 } },
    { "rms_norm", ops.rms_norm, M, V },
    { "layer_norm", ops.layer_norm, { 2, 1, 4 }, { 4 }, { 4 } },
    { "rope", function(x) return ops.rope(x, angles:cos(), angles:sin()) end, { 2, 2, 4 } },
    { "swiglu", ops.swiglu, M, M },
    { "attention", ops.attention, QUERIES, KEYS, KEYS },
    { "causal attention", function(q, k, v) return ops.attention(q, k, v, { causal = true }) end, QUERIES, KEYS, KEYS },
    { "packed attention",
      function(q, k, v) return ops.attention(q, k, v, { layout = "1NTD", cu_seqlens = { 0, 1, 3 }, scale = 0.5 }) end,
      { 1, 2, 3, 2 }, { 1, 2, 3, 2 }, { 1, 2, 3, 2 } },
    { "token_logprobs", function(h, w) return ops.token_logprobs(h, w, { 1, 0 }, { temperature = 1.5 }) end, M, M },
    { "entropy alone", function(h, w) return select(2, ops.token_logprobs(h, w, { 3, 0 })) end, M, { 4, 3 } },
    { "recompute", function(x, w) return autograd.recompute(function(y) return (y * w):sin(), y end, x * 2) end, M, V },
  }

  -- The inputs differ from each other and from every multiple of 1/2 by more than a step, so no kink is crossed.
  local STEP, SPACING = 2 ^ -7, 2 ^ -5
  -- Central differences are off by STEP² / 6 (1e-5) of the third derivative, and by 2^-24 / STEP (1e-5) of the loss.
  local function allowed(expected)
    return 3e-4 * (1 + math.abs(expected))
  end

  local function inputs_of(row)
    local inputs, used = {}, 0
    for i = 3, #row do
      local x = rille.zeros(row[i])
      for at = 1, x:numel() do
        x:reshape({ -1 })[at] = ((used + at) * 37 % 97 - 47.5) * SPACING
      end
      inputs[i - 2], used = x:requires_grad(true), used + x:numel()
    end
    return inputs
  end

  local function loss_of(fn, inputs)
    local loss = 0
    for i, result in ipairs({ fn(unpack(inputs)) }) do
      loss = loss + (result * rille.randn(result:shape(), { seed = i })):sum()
    end
    return loss
  end

  local function differences(fn, inputs, input)
    local slopes, elements = {}, input:reshape({ -1 })
    for at, value in ipairs(elements:totable()) do
      elements[at] = value + STEP
      local above = loss_of(fn, inputs):item()
      elements[at] = value - STEP
      slopes[at] = (above - loss_of(fn, inputs):item()) / (2 * STEP)
      elements[at] = value
    end
    return slopes
  end

  for _, entry in ipairs(ROWS) do
    local row = type(entry) == "string" and { entry, mask[entry], M } or entry
    it(row[1], function()
      local inputs = inputs_of(row)
      loss_of(row[2], inputs):backward()
      for i, input in ipairs(inputs) do
        assert.same(input:shape(), input:grad():shape())
        close(rille.no_grad(differences, row[2], inputs, input), input:grad(), allowed, "argument " .. i)
      end
      assert.is_true(autograd.gradcheck(row[2], inputs_of(row)))
    end)

    it(row[1] .. ", and is near that in bf16", function()
      local exact, rounded = inputs_of(row), {}
      for i, input in ipairs(exact) do
        rounded[i] = input:detach():to("bf16"):requires_grad(true)
      end
      loss_of(row[2], exact):backward()
      loss_of(row[2], rounded):backward()
      for i, input in ipairs(exact) do
        -- A handful of roundings to 8 bits each.
        close(input:grad(), rounded[i]:grad(), 2 ^ -5 * input:grad():abs():max():item(), "argument " .. i)
      end
    end)
  end
end)

describe("backward", function()
  it("adds up over uses and over passes, until zero_grad", function()
    local x = leaf({ 1, 2 })
    assert.is_nil(x:grad())
    local y = x * x
    local loss = (y * y + y):sum()
    loss:backward()
    close({ 6, 36 }, x:grad())
    x:exp():log():backward(rille.tensor({ 1, -1 }))
    close({ 7, 35 }, x:grad(), 1e-5)
    assert.is_nil(y:grad())
    x:zero_grad()
    assert.is_nil(x:grad())
  end)

  it("gives f32 gradients to bf16 leaves, and adds them in f32", function()
    local w = leaf({ 1 }, "bf16")
    for _, factor in ipairs({ 1, 2 ^ -12 }) do
      local loss = w:to("f32") * factor
      loss:backward()
    end
    assert.same({ "f32", 1 + 2 ^ -12 }, { w:grad():dtype(), w:grad():item() })
  end)

  it("treats kinks as PyTorch does", function()
    local function slope(values, name, ...)
      local x = leaf(values)
      x[name](x, ...):sum():backward()
      return x:grad():totable()
    end
    assert.same({ 0.5, 0.5, 0 }, slope({ 2, 2, 1 }, "max"))
    assert.same({ 0.5, 1 }, slope({ 1, 2 }, "maximum", 1))
    assert.same({ 0, 1, 1, 0 }, slope({ -1, 0, 1, 2 }, "clamp", 0, 1))
    close({ 0, 0, 0, 0 }, { slope({ 0 }, "abs"), slope({ 0 }, "relu"), slope({ 0 }, "pow", 2), slope({ 0 }, "pow", 0) })
  end)

  it("passes through empty tensors", function()
    local x, w = rille.zeros({ 0, 2 }, { requires_grad = true }), leaf({ { 1, 2 }, { 3, 4 } })
    local hidden = ops.layer_norm(ops.linear(x:matmul(w), w, w[1]), w[1], w[2])
    ops.token_logprobs(hidden, w, {}):sum():backward()
    close({ 0, 0, 0, 0 }, w:grad())
    assert.same({ 0, 2 }, x:grad():shape())
  end)

  it("handles a chain that is longer than Lua's stack is deep", function()
    local x = leaf(1)
    local y = x
    for _ = 1, 10000 do
      y = y:clone()
    end
    y:backward()
    close(1, x:grad())
  end)

  it("stops at detach and at requires_grad(false)", function()
    local x, frozen = leaf(3), leaf(2):requires_grad(false)
    local loss = x * x:detach() * frozen
    loss:backward()
    close(6, x:grad())
    assert.is_nil(frozen:grad())
    assert.is_false(x:gt(0):requires_grad())
  end)

  it("says what is wrong", function()
    local x = leaf({ 1, 2 })
    refuses("backward: f32[2] has more than one element", x.backward, x * 2)
    refuses("backward: the gradient is f32[3], but the tensor is f32[2]", x.backward, x * 2, rille.ones({ 3 }))
    refuses("nothing that this tensor came from requires a gradient", x.backward, rille.ones({}))
    refuses("only f32 and bf16 tensors have gradients", leaf, 1, "i32")
    refuses("add_: a write is not differentiable", x.add_, x, 1)
    refuses("copy_: a write is not differentiable", x.copy_, rille.zeros({ 2 }), x)

    local loss = x:exp():sum()
    loss:backward()
    refuses("backward has already gone through sum", x.backward, loss)

    loss = (x * x):sum()
    x:detach():narrow(1, 1, 1):fill_(0)
    refuses("backward: the f32[2] that mul saved was changed in place", x.backward, loss)
  end)
end)

describe("no_grad", function()
  local x = leaf(1)

  it("records nothing, passes values through, and ends on an error too", function()
    local y, none, last = rille.no_grad(function(factor)
      return x * factor, nil, "last"
    end, 2)
    assert.same({ false, nil, "last" }, { y:requires_grad(), none, last })
    assert.has_error(function()
      rille.no_grad(error, "stop", 0)
    end, "stop")
    assert.is_true((x * 2):requires_grad())
  end)

  it("belongs to its task", function()
    local quiet = rille.async.spawn(rille.no_grad, function()
      rille.async.sleep(0.002)
      return x * 2
    end)
    rille.async.sleep(0)
    assert.is_true((x * 2):requires_grad())
    assert.is_false(quiet:await():requires_grad())
  end)
end)

describe("autograd.op", function()
  local function op(forward, backward)
    return autograd.op({ name = "mine", forward = forward, backward = backward or error })
  end

  it("uses the given backward, with a gradient for each result that has one", function()
    local seen
    local both = op(function(context, x, factor, constant)
      context:save(x, factor)
      seen = { context:needs(1), context:needs(2), context:needs(3) }
      return x * factor, x + constant
    end, function(context, dproduct, dsum)
      local x, factor = context:saved()
      assert.is_nil(dsum)
      rille.async.sleep(0)
      return dproduct * x * factor
    end)
    local x = leaf({ 1, 2 })
    both(x, 10, rille.ones({ 2 })):sum():backward()
    close({ 10, 20 }, x:grad())
    assert.same({ true, false, false }, seen)
  end)

  it("leaves an argument that forward returns as it was", function()
    local reverse = op(function(_, x)
      return x
    end, function(_, grad)
      return -grad
    end)
    local x = leaf(1)
    local loss = reverse(x) + x * 3
    loss:backward()
    close(2, x:grad())
  end)

  it("never records its forward, whether or not an argument wants a gradient", function()
    local hidden = leaf(2)
    local scaled = op(function(_, x)
      return x * hidden
    end)
    assert.is_false(scaled(rille.ones({})):requires_grad())
  end)

  describe("with remake", function()
    local remade
    local triple = autograd.op({
      name = "triple",
      forward = function(context, x)
        context:save(x)
        return x * 3
      end,
      remake = function(context)
        remade = remade + 1
        return context:saved() * 3
      end,
      backward = function(_, grad)
        return grad * 3
      end,
    })
    local times = op(function(context, a, b)
      context:save(a, b)
      return a * b
    end, function(context, grad)
      local a, b = context:saved()
      return grad * b, grad * a
    end)
    before_each(function()
      remade = 0
    end)

    it("keeps its result off the tape, and makes it again once for all who saved it", function()
      local x = rille.full({ 2 ^ 18 }, 2, { requires_grad = true })
      local held, loss = memory.added_by(function()
        return rille.scope(function()
          local y = triple(x)
          return times(y, y):sum() + times(y, x):sum()
        end)
      end)
      assert.is_true(held < 2 ^ 16)
      loss:backward()
      close({ 48, 48, 1 }, { x:grad():min(), x:grad():max(), rille.tensor(remade) })
    end)

    it("saves a result that was written to as it is", function()
      local x = leaf(2)
      local y = triple(x)
      rille.no_grad(y.fill_, y, 1)
      times(y, y):backward()
      assert.same({ 6, 0 }, { x:grad():item(), remade })
    end)

    it("refuses a result of another shape", function()
      local wrong = autograd.op({
        name = "mine",
        forward = function(_, x)
          return x * 1
        end,
        backward = error,
        remake = function()
          return rille.ones({ 2 })
        end,
      })
      local y = wrong(leaf(2))
      refuses("mine: remake gave f32[2] for f32[]", y.backward, times(y, y))
    end)

    it("says so when an earlier pass has freed what it needs", function()
      local y = triple(leaf(2))
      local first, second = times(y, y), times(y, y)
      first:backward()
      refuses("backward has already gone through triple", second.backward, second)
    end)
  end)

  it("refuses a wrong definition, gradient or result", function()
    refuses("autograd.op: backward must be a function, got nil", autograd.op, { name = "mine", forward = print })
    local x = leaf({ 1, 2 })
    local total = op(function(_, t)
      return t:sum()
    end, function(_, grad)
      return grad
    end)
    refuses("mine: backward gave a gradient of [] for argument 1, which is [2]", x.backward, total(x))
    refuses("recompute: no gradient would reach tensors in a table", autograd.recompute, x.split, x, { 1, 1 })
  end)
end)

describe("recompute", function()
  local function train(wrap)
    local w = rille.randn({ 64, 64 }, { seed = 1, requires_grad = true })
    local function block(x)
      return wrap(function(y)
        return ops.linear(y, w):tanh()
      end, x:sin()):cos()
    end
    local held, loss = memory.added_by(function()
      return rille.scope(function()
        return wrap(block, wrap(block, rille.randn({ 1024, 64 }, { seed = 2 }))):sum()
      end)
    end)
    loss:backward()
    return w:grad(), held / (1024 * 64 * 4)
  end

  it("gives the same bits, also when nested, and holds only its arguments", function()
    local expected, plain_activations = train(rille.scope)
    local grad, activations = train(autograd.recompute)
    close(expected, grad)
    assert.is_true(plain_activations >= 6)
    assert.is_true(activations < 3)
  end)
end)
