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

local function check()
  local x = rille.randn({ 4, 3 }, { seed = 1 }):requires_grad(true)
  local a = rille.tensor({ 0.5, 1, 2 }):requires_grad(true)
  rille.autograd.gradcheck(snake, { x, a })
  print("the gradient agrees with finite differences")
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
