local convolution = require("rille.nn.ops.convolution")
local flux = require("support.flux")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local ops, close, expected = rille.ops, numbers.close, flux.expected()

local function assert_like_pytorch(name, layer)
  local leaves = {}
  for i, key in ipairs({ "x", name .. ".weight", name .. ".bias" }) do
    leaves[i] = expected[key]:clone():requires_grad(true)
  end
  local y = layer(unpack(leaves))
  y:backward(expected[name .. ".dy"])
  assert.same(expected[name .. ".y"]:shape(), y:shape())
  for key, got in pairs({ y = y, dx = leaves[1]:grad(), dweight = leaves[2]:grad(), dbias = leaves[3]:grad() }) do
    close(expected[name .. "." .. key], got, 2e-5, key)
  end
end

describe("conv2d", function()
  local function strided(x, weight, bias)
    return ops.conv2d(x, weight, bias, { stride = 2, padding = 1 })
  end

  it("has PyTorch's values and gradients", function()
    assert_like_pytorch("conv", strided)
  end)

  it("has them too when its windows come a few at a time", function()
    local usual = convolution.WINDOW_ELEMENTS
    convolution.WINDOW_ELEMENTS = 250
    finally(function()
      convolution.WINDOW_ELEMENTS = usual
    end)
    assert_like_pytorch("conv", strided)
    local step = { stride = 2, padding = 1 }
    close(
      expected["conv.y"],
      convolution.by_windows(expected.x, expected["conv.weight"], expected["conv.bias"], step),
      2e-6
    )
  end)

  it("takes bf16, no bias and no pictures", function()
    local x, weight = expected.x:to("bf16"), expected["conv.weight"]:to("bf16")
    local y = strided(x, weight)
    assert.equal("bf16", y:dtype())
    close(strided(x:to("f32"), weight:to("f32")), y, 2 ^ -7)
    assert.same({ 0, 4, 5, 5 }, strided(x:narrow(1, 1, 0), weight):shape())
  end)

  it("gives a picture the same bits in any batch and on any number of threads #cpu", function()
    local threads = rille.threads()
    finally(function()
      rille.threads(threads)
    end)
    for _, size in ipairs({ 1, 3 }) do
      local x, weight = rille.randn({ 3, 20, 24, 96 }, { seed = 1 }), rille.randn({ 80, 96, size, size }, { seed = 2 })
      rille.threads(3)
      local together = ops.conv2d(x, weight)
      rille.threads(1)
      assert.equal(0, (together[2] - ops.conv2d(x:narrow(1, 2, 1), weight)):abs():max():item())
    end
  end)

  it("refuses what does not fit", function()
    local x, weight = expected.x, expected["conv.weight"]
    refuses(
      "conv2d: weight must be f32[5, 9, 3, 2], got f32[5, 6, 3, 2]",
      ops.conv2d,
      x:permute({ 1, 4, 2, 3 }),
      weight
    )
    refuses("conv2d: bias must be f32[5], got f32[6]", ops.conv2d, x, weight, rille.ones({ 6 }))
    refuses("is larger than the input f32[2, 2, 9, 6]", ops.conv2d, x:narrow(2, 1, 2), weight)
    refuses("conv2d: stride must be an integer from 1", ops.conv2d, x, weight, nil, { stride = 0 })
    refuses(
      "unfold: the pictures do not have these windows",
      rille.kernels.get("unfold"),
      rille.ones({ 2, 3, 3, 6 }),
      x,
      69,
      1,
      0
    )
  end)
end)

describe("group_norm", function()
  it("has PyTorch's values and gradients", function()
    assert_like_pytorch("norm", function(x, weight, bias)
      return ops.group_norm(x, 3, weight, bias)
    end)
    refuses("the 6 channels do not divide into 4 groups", ops.group_norm, expected.x, 4)
  end)
end)
