local files = require("support.files")
local numbers = require("support.numbers")
local plain_rounding = require("support.rounding")
local refuses = require("support.refuses")
local rille = require("rille")

local nn, optim, tensor, close = rille.nn, rille.optim, rille.tensor, numbers.close
local FIXTURE = rille.json.read("tests/fixtures/optimizer.json")

local function leaf(values, dtype)
  return tensor(values, { requires_grad = true, dtype = dtype })
end

local function give_gradient(weight, values)
  weight:backward(tensor(values))
end

local function names_of(network)
  local names = {}
  for name in nn.parameters(network) do
    names[#names + 1] = name
  end
  return names
end

describe("nn", function()
  it("has layers that compute their formulas", function()
    local x = rille.randn({ 2, 4 }, { seed = 1 })
    local function times(input, layer)
      return input:matmul(layer.weight:transpose(1, 2))
    end
    local linear, mlp, embedding = nn.Linear(4, 3), nn.GatedMLP(4, 6), nn.Embedding(5, 4)
    linear.bias:detach():fill_(2)
    close(times(x, linear) + 2, linear(x), 1e-6)
    close(times(times(x, mlp.gate):silu() * times(x, mlp.up), mlp.down), mlp(x), 1e-6)
    close({ embedding.weight[5], embedding.weight[1] }, embedding({ 4, 0 }))
    close(x / (x:square():mean(2, { keepdim = true }) + 0.5):sqrt(), nn.RMSNorm(4, { eps = 0.5 })(x), 1e-6)
    local centred = x - x:mean(2, { keepdim = true })
    close(centred / (centred:square():mean(2, { keepdim = true }) + 1e-5):sqrt(), nn.LayerNorm(4)(x), 1e-6)
    close(linear(x):tanh():sum(), nn.Sequential({ linear, "tanh", x.sum })(x))
  end)

  it("starts weights within their range, by the seed and in the dtype given", function()
    local weight = nn.Linear(100, 20, { seed = 1 }).weight
    close({ -0.1, 0.1 }, { weight:min(), weight:max() }, 1e-3)
    close(weight:to("bf16"), nn.Linear(100, 20, { seed = 1, dtype = "bf16" }).weight)
  end)

  it("lists trainable tensors in name order, tied ones once", function()
    local shared = nn.Linear(2, 2, { bias = false })
    local network = { tail = shared, body = nn.Sequential({ shared, "relu", nn.LayerNorm(2) }), fixed = tensor(1) }
    network.owner = network
    assert.same({ "body.1.weight", "body.3.bias", "body.3.weight" }, names_of(network))
  end)

  it("refuses misuse", function()
    refuses("Linear: outputs must be an integer of at least 1, got nil", nn.Linear, 3)
    refuses('Sequential: entry 1 is "Tanh", not a layer, a function or a tensor method', nn.Sequential, { "Tanh" })
    refuses("Sequential: needs a list such as { first, second }, got a layer", nn.Sequential, nn.Linear(2, 2), "tanh")
    refuses("a layer's dtype must be one of f32, bf16", nn.Linear, 2, 2, { dtype = "f16" })
    refuses("index holds 5, which is not from 0 to 4", nn.Embedding(5, 4), { 5 })
    refuses("needs a table of tensors", nn.parameters, leaf(1))
  end)

  it("learns XOR with a layer of the user's own, and a scope around each step", function()
    rille.seed(1)
    local Residual = nn.layer(function(layer, x)
      return x + layer.inner(x):tanh()
    end)
    local network = nn.Sequential({ nn.Linear(2, 8), Residual({ inner = nn.Linear(8, 8) }), nn.Linear(8, 1) })
    local optimizer = optim.adamw(network, { lr = 0.05 })
    local x, y = tensor({ { 0, 0 }, { 0, 1 }, { 1, 0 }, { 1, 1 } }), tensor({ { 0 }, { 1 }, { 1 }, { 0 } })
    for _ = 1, 150 do
      rille.scope(function()
        local loss = (network(x) - y):square():mean()
        loss:backward()
        optimizer:step()
      end)
    end
    close(y, network(x), 0.01)
  end)
end)

describe("AdamW", function()
  for i, case in ipairs(FIXTURE.adamw) do
    it("follows PyTorch's, case " .. i, function()
      local weight, betas = leaf(case.initial), { case.beta1, case.beta2 }
      local options = { lr = case.lr, betas = betas, eps = case.eps, weight_decay = case.weight_decay }
      local optimizer = optim.adamw({ weight }, options)
      for _, step in ipairs(case.steps) do
        give_gradient(weight, step.gradient)
        optimizer:step()
        -- Two roundings of a weight near 2.
        close(step.weights, weight, 5e-7)
      end
    end)
  end

  it("does not round small updates of bf16 weights away, even where they share a storage", function()
    local pair = rille.ones({ 2 }, { dtype = "bf16" })
    local weights = { leaf(1, "bf16"), pair[1]:requires_grad(true), pair[2]:requires_grad(true) }
    local optimizer = optim.adamw(weights, { lr = 1e-5 })
    for _ = 1, 1000 do
      for _, weight in ipairs(weights) do
        weight:backward()
      end
      optimizer:step()
    end
    for i, weight in ipairs(weights) do
      close(plain_rounding(0.99, tostring(i)), weight)
    end
  end)

  it("takes up a write to a bf16 weight from outside", function()
    local weight = leaf(1, "bf16")
    local optimizer = optim.adamw({ weight }, { lr = 0.5 })
    for _, value in ipairs({ 4, 8 }) do
      weight:detach():fill_(value)
      weight:backward()
      optimizer:step()
      close(value - 0.5, weight)
    end
  end)

  it("clips to a total norm, reports the norm before that, and drops the gradients", function()
    local a, b, unused = leaf(0), leaf(0), leaf(1)
    local optimizer = optim.adamw({ a, b, unused }, { lr = 1, eps = 1, max_grad_norm = 1, weight_decay = 0.1 })
    give_gradient(a, 3)
    give_gradient(b, -4)
    assert.same({ 5, true }, { optimizer:step() })
    close({ -0.6 / 1.6, 0.8 / 1.8, 1 }, { a, b, unused }, 1e-6)
    assert.is_nil(a:grad())
    assert.same({ 0, false }, { optimizer:step() })
  end)

  it("skips and reports an update whose gradient is not finite, and goes on as if it had not been", function()
    local good, bad = leaf(1), leaf({ 1, 1 }, "bf16")
    local optimizer = optim.adamw({ good, bad }, { lr = 0.25, max_grad_norm = 1 })
    for _, poison in ipairs({ 0 / 0, math.huge, -math.huge }) do
      give_gradient(good, 1)
      give_gradient(bad, { 1, poison })
      local norm, updated = optimizer:step()
      close({ math.abs(poison), 1, 1, 1, 0 }, { norm, good, bad, optimizer.steps })
      assert.is_false(updated)
    end
    give_gradient(good, 1)
    give_gradient(bad, { 1, -1 })
    optimizer:step()
    close({ 0.75, 0.75, 1.25 }, { good, bad }, 1e-7)
  end)

  it("asks a schedule for each update's rate, from step 0", function()
    local weight = leaf(0)
    local optimizer = optim.adamw({ weight }, { lr = optim.schedule("linear", { lr = 1, steps = 4, warmup = 2 }) })
    for _, expected in ipairs({ 0, -0.5, -1.5, -2, -2 }) do
      weight:backward()
      optimizer:step()
      close(expected, weight, 1e-6)
    end
  end)

  it("keeps an average of the weights, and lends them that for a call, even one that fails", function()
    for _, dtype in ipairs({ "f32", "bf16" }) do
      local function as_weight(value)
        return dtype == "bf16" and plain_rounding(value, "1")[1] or value
      end
      local weight = rille.ones({ 1 }, { dtype = dtype, requires_grad = true })
      local optimizer = rille.optim.adamw({ weight }, { lr = 0.1, average = 0.75 })
      for _ = 1, 2 do
        weight:sum():backward()
        optimizer:step()
      end
      local exact = optimizer:state()["weight.1"]:item()
      assert.near(0.8, exact, 1e-6)
      local average = 0.75 * (0.75 + 0.25 * 0.9) + 0.25 * 0.8
      assert.near(as_weight(average), optimizer:with_average(weight.item, weight), 1e-6)
      assert.has_error(function()
        optimizer:with_average(error, "no luck", 0)
      end, "no luck")
      assert.equal(exact, optimizer:state()["weight.1"]:item())
      assert.near(as_weight(0.8), weight:item(), 1e-6)
    end
  end)

  it("resumes from its saved state to the same bits", function()
    local function start()
      local network = { a = leaf({ 1, 2 }, "bf16"), b = leaf({ 3, 4 }), unused = leaf(1) }
      return network, optim.adamw(network, { lr = optim.schedule("cosine", { lr = 0.01, steps = 6 }) })
    end
    local function three_steps(network, optimizer)
      for _ = 1, 3 do
        network.a:mul(network.b):sin():sum():backward()
        optimizer:step()
      end
      return optimizer:state()
    end
    local network, optimizer = start()
    local path = files.folder() .. "/state.safetensors"
    rille.safetensors.save(path, three_steps(network, optimizer))
    local expected = three_steps(network, optimizer)

    network, optimizer = start()
    optimizer:load_state(rille.safetensors.load(path))
    for name, value in pairs(three_steps(network, optimizer)) do
      close(expected[name], value, 0, name)
    end
    refuses("state has no weight.a[3]", optimizer.load_state, optim.adamw({ a = leaf({ 1, 2, 3 }) }), expected)
  end)

  it("refuses tensors that it could never update, and bad settings", function()
    refuses("adamw: w is computed from other tensors", optim.adamw, { w = leaf(1) * 0.1 })
    refuses("adamw: w is not contiguous", optim.adamw, { w = rille.ones({ 2, 2 }):transpose(1, 2):requires_grad(true) })
    refuses("none of the tensors given requires a gradient", optim.adamw, { tensor(1) })
    refuses("adamw: betas[2] must be a number", optim.adamw, { leaf(1) }, { betas = { 0.9, 1 } })
    refuses('did you mean "weight_decay"?', optim.adamw, { leaf(1) }, { decay = 0.1 })
  end)
end)

describe("a schedule", function()
  it("has the rates of transformers' scheduler of that name", function()
    for _, case in ipairs(FIXTURE.schedules) do
      local options =
        { lr = case.lr, steps = case.steps, warmup = case.warmup, cycles = case.cycles, power = case.power }
      local schedule, rates = optim.schedule(case.name, options), {}
      for step = 0, case.steps - 1 do
        rates[step + 1] = schedule(step)
      end
      close(case.rates, rates, 1e-14 * case.lr, case.name)
    end
  end)

  it("needs a known name, and a length unless it is constant", function()
    refuses("the name must be one of constant, ", optim.schedule, "cos", { lr = 1 })
    refuses("schedule: steps must be an integer", optim.schedule, "linear", { lr = 1 })
  end)
end)
