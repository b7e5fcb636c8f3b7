local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local close, gae, tensor = numbers.close, rille.ops.gae, rille.tensor

local function example(changes)
  local arguments = { rewards = { 1, 2 }, values = { 0.5, 1, 4 }, cu_seqlens = { 0, 2 }, gamma = 0.9, lambda = 0.5 }
  for name, value in pairs(changes) do
    arguments[name] = value
  end
  return arguments
end

describe("gae", function()
  it("gives values worked by hand, with and without bootstrap", function()
    close({ 3.47, 4.6, 3.97, 5.6 }, { gae(example({ bootstrap = { true } })) }, 1e-6)
    close({ 1.85, 1, 2.35, 2 }, { gae(example({ bootstrap = { 0 } })) }, 1e-6)
    close({ 1.85, 1 }, (gae(example({}))), 1e-6)
  end)

  it("bootstraps at a time limit, ignores the last value at a true end, and lets no trace cross a boundary", function()
    local values = { 0.5, 2, 7, 0.5, 0 / 0 }
    local two = { rewards = { 1, 1 }, values = values, cu_seqlens = { 0, 1, 1, 2 }, bootstrap = { 1, 1, 0 } }
    close({ 2.3, 0.5 }, (gae(example(two))), 1e-6)
  end)

  it("gives the discounted sum of rewards as the return when lambda is 1", function()
    local rewards, values = rille.randn({ 512 }, { seed = 1 }), rille.randn({ 513 }, { seed = 2 })
    local _, returns = gae({ rewards = rewards, values = values, cu_seqlens = { 0, 512 }, gamma = 0.9, lambda = 1 })
    local expected = rewards:totable()
    for t = 511, 1, -1 do
      expected[t] = expected[t] + 0.9 * expected[t + 1]
    end
    close(expected, returns, 1e-6)
  end)

  it("takes tensors of any dtype, leaves them unchanged, and passes no gradient", function()
    local values = tensor({ 0.5, 1, 4 }, { requires_grad = true })
    local rewards = tensor({ 1, 2 }, { dtype = "bf16" })
    local advantages =
      gae(example({ rewards = rewards, values = values, cu_seqlens = tensor({ 0, 2 }), bootstrap = tensor({ 1 }) }))
    close({ 3.47, 4.6, 1, 2, 0.5, 1, 4 }, { advantages, rewards, values }, 1e-6)
    assert.is_false(advantages:requires_grad())
  end)

  it("refuses what does not fit", function()
    refuses("2 rewards in 1 sequences need 3 values, one more in each; got 2", gae, example({ values = { 1, 2 } }))
    refuses("cu_seqlens must run from 0 to the number of rewards", gae, example({ cu_seqlens = { 1, 2 } }))
    refuses("cu_seqlens must run from 0 to the number of rewards", gae, example({ cu_seqlens = { 0, 3 } }))
    refuses("cu_seqlens must not decrease", gae, example({ cu_seqlens = { 0, 5, 2 }, values = { 1, 2, 3, 4 } }))
    refuses("i32 cannot hold 1.5", gae, example({ cu_seqlens = tensor({ 0, 1.5 }) }))
    refuses("bootstrap must have one flag for each sequence", gae, example({ bootstrap = { true, true } }))
    refuses("gae: gamma must be", gae, example({ gamma = 1.1 }))
    refuses("gae: rewards must be", gae, { values = { 1 }, cu_seqlens = { 0 } })
    refuses("lambda", gae, example({ lam = 1 }))
  end)
end)
