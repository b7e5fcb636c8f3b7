-- Loads two kernels from a C plug-in and makes a differentiable op of them. From the repository's root:
--
--   cc -O2 -shared -fPIC -Ikernels/include examples/custom_kernel/softcap.c -o build/softcap.so -lm
--   build/rille run examples/custom_kernel/softcap.lua build/softcap.so
local rille = require("rille")

rille.kernels.load(arg[1] or "build/softcap.so")
local forward, backward = rille.kernels.get("softcap"), rille.kernels.get("softcap_backward")

local softcap = rille.autograd.op({
  name = "softcap",
  forward = function(context, x, cap)
    local y = forward(x, cap)
    context:save(y, cap)
    return y
  end,
  backward = function(context, dy)
    return backward(dy, context:saved())
  end,
})

local x = rille.tensor({ -30, 0, 1, 2 }, { requires_grad = true })
local y = softcap(x, 2)
y:sum():backward()
print(forward)
print(y)
print(x:grad())
