local heads = require("support.heads")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local ops, tensor, close = rille.ops, rille.tensor, numbers.close

local BETAS = { 0, 0.1, 0.5, 1 }
-- In pieces, that is three chunks of rows, and three whole slices of ids and a short one.
local ROWS, IDS = 11, 203

local function random(shape, seed, dtype)
  return rille.randn(shape, { seed = seed }):to(dtype or "f32")
end

local function plain_logprobs(hidden, weight, cap, temperature)
  local logits = weight._int8 and ops.linear(hidden, weight)
    or hidden:to("f32"):matmul(weight:to("f32"):transpose(1, 2))
  logits = logits:narrow(2, 1, IDS)
  if cap then
    logits = (logits / cap):tanh() * cap
  end
  return (logits / temperature):log_softmax()
end

local function plain_kl(from, to)
  return (from:exp() * (from - to)):sum(2)
end

-- `ops.divergence`, composed from tensor methods.
local function plain(hidden, weight, teacher, options)
  local beta = options.beta
  local p = plain_logprobs(hidden, weight, options.soft_cap, options.temperature)
  local q = plain_logprobs(teacher.hidden, teacher.weight, teacher.soft_cap, options.temperature)
  if beta == 0 or beta == 1 then
    return beta == 0 and plain_kl(q, p) or plain_kl(p, q), plain_kl(p, q)
  end
  local mixture = (p:exp() * (1 - beta) + q:exp() * beta):log()
  return plain_kl(q, mixture) * beta + plain_kl(p, mixture) * (1 - beta), plain_kl(p, q)
end

-- The two results, and the gradients of `hidden` and, unless it is int8, of the weight. Each row counts differently.
local function outcome(compute, hidden, weight, teacher, options)
  hidden = hidden:detach():requires_grad(true)
  weight = weight._int8 and weight or weight:detach():requires_grad(true)
  local values, kl = compute(hidden, weight, teacher, options)
  values:backward(random(values:shape(), 9))
  return { values:detach(), kl:detach(), hidden:grad(), weight:grad() }
end

-- Values may differ by 1e-5 of the largest, as may gradients unless `rounding` says otherwise.
local function agrees(hidden, weight, teacher, options, rounding)
  local expected = outcome(plain, hidden, weight, teacher, options)
  local whole = outcome(ops.divergence, hidden, weight, teacher, options)
  local pieces = heads.in_pieces(outcome, ops.divergence, hidden, weight, teacher, options)
  for i, wanted in ipairs(expected) do
    local allowed = wanted:abs():max():item() * (i > 2 and rounding or 1e-5)
    close(wanted, whole[i], allowed, "in one chunk, result " .. i)
    close(wanted, pieces[i], allowed, "in pieces, result " .. i)
  end
end

local function of_logits(student, teacher, beta)
  local one = rille.ones({ 1, 1 })
  local weight = tensor(student):unsqueeze(2):requires_grad(true)
  local value, kl = ops.divergence(
    one,
    weight,
    { hidden = one, weight = tensor(teacher):unsqueeze(2) },
    { beta = beta }
  )
  value:backward()
  return { value, kl, weight:grad() }
end

describe("divergence", function()
  local hidden, weight, teacher
  before_each(function()
    hidden, weight = random({ ROWS, 5 }, 1), random({ IDS, 5 }, 2)
    teacher = { hidden = random({ ROWS, 7 }, 3), weight = random({ IDS + 53, 7 }, 4) }
  end)

  it("is the forward KL at a beta of 0, the reverse KL at 1 and by default, and Jensen-Shannon between", function()
    local log = math.log
    local even, skewed = { 0, 0 }, { log(0.9), log(0.1) }
    local reverse = 0.5 * log(0.5 / 0.9) + 0.5 * log(0.5 / 0.1)
    close({ 0.9 * log(1.8) + 0.1 * log(0.2), reverse, -0.4, 0.4 }, of_logits(even, skewed, 0), 3e-7)
    close({ reverse, reverse, -log(9) / 4, log(9) / 4 }, of_logits(even, skewed), 3e-7)
    -- The mixture is (0.6, 0.4).
    local between = 0.25 * (0.9 * log(1.5) + 0.1 * log(0.25)) + 0.75 * (0.5 * log(5 / 6) + 0.5 * log(1.25))
    local slope = 0.75 * log(1.5) / 4
    close({ between, reverse, -slope, slope }, of_logits(even, skewed, 0.25), 3e-7)
  end)

  for _, beta in ipairs(BETAS) do
    describe("at a beta of " .. beta, function()
      it("has the values and gradients of the plain formula, without the teacher's extra ids", function()
        agrees(hidden, weight, teacher, { beta = beta, temperature = 1 })
      end)

      it("caps each side's logits by itself, before the temperature", function()
        teacher.soft_cap = 4
        agrees(hidden, weight, teacher, { beta = beta, temperature = 0.7, soft_cap = 3 })
      end)

      it("takes int8 weights", function()
        teacher.weight = heads.quantized(teacher.weight)
        local options = { beta = beta, temperature = 2 }
        agrees(hidden, weight, teacher, options)
        -- Backward rounds the logits' gradient to 8 bits, where two close values may become neighbours.
        agrees(hidden, heads.quantized(weight), teacher, options, 1 / 127)
      end)

      it("takes a student and a teacher of different dtypes", function()
        local options = { beta = beta, temperature = 1 }
        agrees(hidden, weight, { hidden = teacher.hidden:to("bf16"), weight = teacher.weight:to("bf16") }, options)
        -- The logits' gradient is rounded to bf16.
        agrees(hidden:to("bf16"), weight:to("bf16"), teacher, options, 2 ^ -7)
      end)

      it("is exactly 0, with no gradient, where the teacher equals the student", function()
        local same, options = { hidden = hidden, weight = weight, soft_cap = 5 }, { beta = beta, soft_cap = 5 }
        local whole = outcome(ops.divergence, hidden, weight, same, options)
        local pieces = heads.in_pieces(outcome, ops.divergence, hidden, weight, same, options)
        for i = 1, 4 do
          close({ 0, 0 }, { whole[i]:abs():max(), pieces[i]:abs():max() })
        end
      end)

      it("gives a row the same bits alone, in a batch and in a chunk", function()
        local options = { beta = beta }
        local values, kl = ops.divergence(hidden, weight, teacher, options)
        close({ values, kl }, { heads.in_pieces(ops.divergence, hidden, weight, teacher, options) })
        teacher.hidden = teacher.hidden:narrow(1, 6, 1)
        close({ values[6], kl[6] }, { ops.divergence(hidden:narrow(1, 6, 1), weight, teacher, options) })
      end)
    end)
  end

  it("is right where each side is certain of a token that the other rules out", function()
    local student, other = { 3e4, 0, -math.huge }, { 0, 2e4, -math.huge }
    close({ 3e4, 2e4, 1, -1, 0 }, of_logits(student, other, 0))
    close({ 2e4, 2e4, 0, 0, 0 }, of_logits(student, other, 1))
    for _, beta in ipairs({ 1e-60, 1e-9, 0.25, 1 - 1e-9 }) do
      local entropy = -beta * math.log(beta) - (1 - beta) * math.log(1 - beta)
      close({ entropy, 2e4, 0, 0, 0 }, of_logits(student, other, beta), 1e-6 * entropy + 1e-15)
    end
  end)

  it("sends no gradient to the teacher or from the KL, and takes no rows", function()
    teacher.hidden:requires_grad(true)
    teacher.weight:requires_grad(true)
    assert.is_false(ops.divergence(hidden, weight, teacher):requires_grad())
    local values, kl = ops.divergence(hidden:requires_grad(true), weight, teacher)
    values:sum():backward()
    assert.is_false(kl:requires_grad())
    assert.same({}, { teacher.hidden:grad(), teacher.weight:grad() })
    teacher.hidden = rille.zeros({ 0, 7 })
    close(rille.zeros({ IDS, 5 }), outcome(ops.divergence, rille.zeros({ 0, 5 }), weight, teacher))
  end)

  it("refuses a teacher or options that do not fit", function()
    local function refused(message, changes, options)
      local changed = { hidden = changes.hidden or teacher.hidden, weight = changes.weight or teacher.weight }
      refuses(message, ops.divergence, hidden, weight, changed, options)
    end
    refused("the teacher has 9 ids, fewer than the student's 203", { weight = rille.ones({ 9, 7 }) })
    refused("the teacher's [N, Dt], got f32[11, 5] and f32[2, 7]", { hidden = rille.ones({ 2, 7 }) })
    refused("divergence: teacher: the input f32[11, 5] does not fit the weight", { hidden = hidden })
    refused("divergence: beta must be a number from 0 to 1, got 2", {}, { beta = 2 })
    refused("divergence: temperature must be a number of at least", {}, { temperature = 0 })
    refuses("divergence: teacher must be { hidden", ops.divergence, hidden, weight, teacher.weight)
  end)
end)
