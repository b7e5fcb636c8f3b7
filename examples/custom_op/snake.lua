-- An op with its own gradient: the Snake activation, x + sin²(ax) / a, whose frequencies a are learned.
-- This checks the gradient against finite differences, and then fits a wave with it. From the repository's root:
--
--   build/rille run examples/custom_op/snake.lua
--
-- Autograd could differentiate the formula, but would keep each of its intermediate tensors; the op keeps only its
-- arguments. examples/custom_kernel has an op whose two halves are in C.
local rille = require("rille")
local nn = rille.nn

-- x is [rows, width], and a is [width].
local snake = rille.autograd.op({
  name = "snake",
  forward = function(context, x, a)
    context:save(x, a)
    return x + (a * x):sin():square() / a
  end,
  backward = function(context, grad)
    local x, a = context:saved()
    local wave = (a * x * 2):sin()
    local by_a = (x * wave - (a * x):sin():square() / a) / a
    return grad * (wave + 1), (grad * by_a):sum(1) -- every row used a, so it gets the sum of their gradients
  end,
})

--- The largest gap between a leaf's gradient and central differences of the loss.
---@param loss fun(): rille.Tensor
---@param leaf rille.Tensor
---@return number
local function gradient_error(loss, leaf)
  local STEP = 0.01 -- much smaller, and f32's rounding would swamp the difference
  leaf:zero_grad()
  loss():backward()
  local elements, grads, worst = leaf:detach():reshape({ -1 }), leaf:grad():reshape({ -1 }), 0
  for i = 1, leaf:numel() do
    local value = elements[i]:item()
    local function loss_at(changed)
      elements[i] = changed
      return rille.no_grad(loss):item()
    end
    local slope = (loss_at(value + STEP) - loss_at(value - STEP)) / (2 * STEP)
    elements[i] = value
    worst = math.max(worst, math.abs(slope - grads[i]:item()))
  end
  return worst
end

local function check()
  local x, a = rille.randn({ 4, 3 }, { seed = 1 }):requires_grad(true), rille.tensor({ 0.5, 1, 2 }):requires_grad(true)
  local weights = rille.randn({ 4, 3 }, { seed = 2 }) -- a plain sum would not notice a backward that ignores `grad`
  local function loss()
    return (snake(x, a) * weights):sum()
  end
  local worst = math.max(gradient_error(loss, x), gradient_error(loss, a))
  print(("the gradient is within %.1e of finite differences"):format(worst))
  assert(worst < 2e-3, "backward does not match forward")
end

local function train()
  local Snake = nn.layer(function(self, x)
    return snake(x, self.frequencies)
  end)
  local network = nn.Sequential({
    nn.Linear(1, 32, { seed = 1 }),
    Snake({ frequencies = rille.ones({ 32 }, { requires_grad = true }) }),
    nn.Linear(32, 1, { seed = 2 }),
  })
  local optimizer = rille.optim.adamw(network, { lr = 0.02 })
  local x = rille.rand({ 128, 1 }, { seed = 3 }) * 6 - 3
  local y = (x * 3):sin()
  for step = 1, 400 do
    rille.scope(function()
      local loss = (network(x) - y):square():mean()
      loss:backward()
      optimizer:step()
      if step == 1 or step % 100 == 0 then
        print(("step %d  loss %.4f"):format(step, loss:item()))
      end
    end)
  end
end

check()
train()
