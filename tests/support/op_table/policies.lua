-- Rows for log-probs, divergences, sampling, advantages and flow steps. Logits are always f32.
local inputs = require("support.op_table.inputs")
local rille = require("rille")

local randn, i32, indices, each = inputs.randn, inputs.i32, inputs.indices, inputs.each
local joined, reference = inputs.joined, inputs.reference

local rows = {}

local INF = math.huge

local LOGITS = {
  { shape = { 0, 5 } },
  { shape = { 2, 1 } },
  { shape = { 5, 19 }, masked = true },
  { shape = { 16, 1031 } },
}

local GPU_LOGITS = { { shape = { 3, 49152 } }, { shape = { 3, 50257 }, masked = true } }

local function logits_of(case)
  local logits = randn(case.shape) * 3
  if case.masked then
    logits:narrow(2, 2, 3):fill_(-INF)
  end
  return logits
end

local function scoring_inputs(case)
  local count = { case.shape[1] }
  return logits_of(case), indices(count, case.shape[2]), rille.rand(count) + 0.5
end

-- Logits of up to 20 after the temperature are rounded three times on their way into exp.
local LOGPROB_UNITS = 16

rows.token_logprobs = {
  dtypes = { "f32" },
  units = LOGPROB_UNITS,
  cases = LOGITS,
  gpu_cases = GPU_LOGITS,
  run = function(k, _, case)
    return k.token_logprobs(scoring_inputs(case))
  end,
}

rows.token_logprobs_backward = {
  units = LOGPROB_UNITS,
  cases = each("entropy", { true, false }, LOGITS),
  run = function(k, T, case)
    local logits, targets, temperature = scoring_inputs(case)
    local _, entropy, scale = reference("token_logprobs", logits, targets, temperature)
    local dlogprobs, dentropy = randn(targets:shape()), case.entropy and randn(targets:shape()) or nil
    local first_id = case.entropy and math.floor(case.shape[2] / 3) or 0
    local some = logits:narrow(2, first_id + 1, case.shape[2] - first_id)
    local dlogits = randn(some:shape(), T)
    k.token_logprobs_backward(dlogits, some, first_id, targets, temperature, entropy, scale, dlogprobs, dentropy)
    return dlogits
  end,
}

rows.divergence = {
  dtypes = { "f32" },
  units = LOGPROB_UNITS,
  cases = each("beta", { 0, 0.1, 0.5, 1 }, LOGITS),
  gpu_cases = each("beta", { 0, 0.3 }, GPU_LOGITS),
  run = function(k, _, case)
    return k.divergence(logits_of(case), logits_of(case), case.beta, 0.8)
  end,
}

local SLICES = each("is_slice", { true, false }, LOGITS)

rows.divergence_backward = {
  units = LOGPROB_UNITS,
  -- Jensen-Shannon's slope is a log-ratio less its mean. Far from the teacher, both are near -log(1 - beta), and
  -- they cancel; hence the floor.
  floor = { jensen_shannon = 0.1 },
  cases = joined(each("beta", { 0, 1 }, SLICES), each("op", { "jensen_shannon" }, each("beta", { 0.1, 0.5 }, SLICES))),
  run = function(k, T, case)
    local student, teacher = logits_of(case), logits_of(case)
    local _, _, statistics = reference("divergence", student, teacher, case.beta, 0.8)
    local skipped = case.is_slice and math.floor(case.shape[2] / 3) or 0
    student = student:narrow(2, skipped + 1, case.shape[2] - skipped)
    teacher = teacher:narrow(2, skipped + 1, case.shape[2] - skipped):contiguous()
    local dstudent = randn(student:shape(), T)
    k.divergence_backward(dstudent, student, teacher, case.beta, 0.8, statistics, randn({ case.shape[1] }))
    return dstudent
  end,
}

rows.sample = {
  dtypes = { "f32" },
  cases = each(
    "settings", -- temperature, top_p, top_k, and perhaps min_p
    {
      { 0, 1, 0 },
      { 1, 1, 0 },
      { 0.7, 0.6, 0 },
      { 2, 1, 4 },
      { 2, 0.8, 600 },
      { 2, 1, 0, 0.1 },
      { 3, 0.7, 9, 0.4 },
      { 1, 1, 3, 1 },
    },
    joined(LOGITS, { { shape = { 32, 37 }, ties = true } })
  ),
  gpu_cases = each(
    "settings",
    { { 0, 1, 0 }, { 1, 0.5, 0 }, { 2, 0.9, 300 }, { 2, 0.9, 0, 0.05 } },
    joined(GPU_LOGITS, { { shape = { 4, 5003 }, ties = true } })
  ),
  run = function(k, _, case)
    local count, logits = { case.shape[1] }, logits_of(case)
    local temperature, top_p, top_k, min_p = unpack(case.settings)
    local streams = indices({ count[1], 5 }, 2 ^ 30):to("i64")
    temperature, top_p, top_k = rille.full(count, temperature), rille.full(count, top_p), i32(top_k):expand(count)
    min_p = rille.full(count, min_p or 0)
    return k.sample(case.ties and (logits / 3):round() or logits, temperature, top_p, top_k, min_p, streams)
  end,
}

rows.gae = {
  dtypes = { "f32" },
  units = 1, -- both sum in double
  cases = {
    { lengths = {} },
    { lengths = { 0, 1, 0, 7 } },
    { lengths = { 2, 3, 4, 5, 8, 9 } },
    { lengths = { 512, 3, 128, unpack(rille.full({ 60 }, 300):totable()) } },
  },
  run = function(k, _, case)
    local offsets, count = { 0 }, #case.lengths
    for i, length in ipairs(case.lengths) do
      offsets[i + 1] = offsets[i] + length
    end
    local total, bootstrap = offsets[count + 1], rille.rand({ count }):lt(0.5)
    return k.gae(randn({ total }), randn({ total + count }), i32(offsets), bootstrap, 0.9, 0.5)
  end,
}

local PATHS = { { shape = { 0, 4 } }, { shape = { 3, 1 } }, { shape = { 3, 19 } }, { shape = { 2, 8300 } } }

local function step_inputs(T, case)
  return randn(case.shape), randn(case.shape, T), rille.rand({ case.shape[1], 4 }) * 0.5 + 0.5, randn(case.shape)
end

rows.flow_step = {
  units = 16, -- the mean's rounding is in each gap, and the squares are summed 32 at a time
  cases = each("given", { false, true }, PATHS),
  run = function(k, T, case)
    local latents, velocity, terms, draw = step_inputs(T, case)
    return k.flow_step(latents, velocity, terms, draw, case.given)
  end,
}

rows.flow_step_backward = {
  units = 8, -- the mean, the gap and three factors
  cases = PATHS,
  run = function(k, T, case)
    local latents, velocity, terms, following = step_inputs(T, case)
    return k.flow_step_backward(latents, velocity, terms, following, randn({ case.shape[1] }))
  end,
}

return rows
