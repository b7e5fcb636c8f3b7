--- The loss of distillation: a divergence between a student's and a teacher's distributions over the next token. As in
--- `head.lua`, forward takes a chunk of the tokens at a time, and backward a slice of the vocabulary.
local Matrix = require("rille.nn.ops.matrix")
local autograd = require("rille.tensor.autograd")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local head = require("rille.nn.ops.head")
local kernels = require("rille.tensor.kernels")
local linear = require("rille.nn.ops.linear")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")

local divergence = {}

local copy = kernels.get("copy")
local compare, compare_backward = kernels.get("divergence"), kernels.get("divergence_backward")

--- The size of `divergence_statistics` in kernels/signatures.h.
local STATISTICS = 5

--- What a teacher's logits are made from. Its width and dtype need not be the student's.
---@class rille.TeacherHead
---@field hidden rille.Tensor [N, Dt]
---@field weight rille.Tensor [Vt, Dt]; rows beyond the student's V are left out
---@field soft_cap? number

--- As in TRL, a beta of 0 is KL(teacher ‖ student), and 1 is KL(student ‖ teacher). Between them is the generalised
--- Jensen-Shannon divergence, with the mixture (1 - beta) · student + beta · teacher.
---@class rille.DivergenceOptions
---@field beta? number from 0 to 1; 1 by default
---@field temperature? number divides the logits of both, after any cap; 1 by default
---@field soft_cap? number the student's. A cap c first turns each logit z into c · tanh(z / c)

---@param hidden any
---@param weight any
---@param teacher rille.TeacherHead
local function check_shapes(hidden, weight, teacher)
  linear.check(hidden, weight, false, "divergence")
  linear.check(teacher.hidden, teacher.weight, false, "divergence: teacher")
  if #hidden._shape ~= 2 or #teacher.hidden._shape ~= 2 or hidden._shape[1] ~= teacher.hidden._shape[1] then
    local got = handle.describe(hidden) .. " and " .. handle.describe(teacher.hidden)
    errors.raise("divergence: needs hidden [N, D] and the teacher's [N, Dt], got %s", got)
  elseif teacher.weight._shape[1] < weight._shape[1] then
    local text = "divergence: the teacher has %d ids, fewer than the student's %d"
    errors.raise(text, teacher.weight._shape[1], weight._shape[1])
  end
end

local op = autograd.op({
  name = "divergence",
  forward = function(context, hidden, weight, teacher, settings)
    check_shapes(hidden, weight, teacher)
    local count, place = hidden._shape[1], weight._device
    local beta, temperature = settings.beta, settings.temperature
    local cap, teacher_cap = settings.soft_cap, teacher.soft_cap
    hidden = raw.contiguous(hidden)
    local teacher_hidden = raw.contiguous(teacher.hidden)
    local matrix, teacher_matrix = Matrix.of(weight), Matrix.of(teacher.weight):outputs(1, weight._shape[1])
    -- Logits that fit one chunk are kept, and backward need not compute them again.
    local kept, teacher_kept
    if count <= head.chunk_rows(weight) then
      kept = head.logits(hidden, matrix, cap)
      teacher_kept = head.logits(teacher_hidden, teacher_matrix, teacher_cap)
    end
    local values, kl = handle.empty({ count }, "f32", place), handle.empty({ count }, "f32", place)
    local statistics = handle.empty({ count, STATISTICS }, "f32", place)
    head.each_chunk(count, weight, function(rows)
      local logits = kept or head.logits(rows(hidden), matrix, cap)
      local teacher_logits = teacher_kept or head.logits(rows(teacher_hidden), teacher_matrix, teacher_cap)
      local some_values, some_kl, some_statistics = compare(logits, teacher_logits, beta, temperature)
      copy(rows(values), some_values)
      copy(rows(kl), some_kl)
      copy(rows(statistics), some_statistics)
    end)
    context.beta, context.temperature = beta, temperature
    context.cap, context.teacher_cap = cap, teacher_cap
    context:save(hidden, weight, kept, teacher_hidden, teacher.weight, teacher_kept, statistics)
    return values, kl
  end,
  backward = function(context, grad)
    local hidden, weight, kept, teacher_hidden, teacher_weight, teacher_kept, statistics = context:saved()
    local student = { hidden = hidden, weight = weight, cap = context.cap, logits = kept }
    local teacher =
      { hidden = teacher_hidden, weight = teacher_weight, cap = context.teacher_cap, logits = teacher_kept }
    grad = raw.contiguous(grad)
    return head.backward(context, student, function(dlogits, logits, first)
      local teacher_logits = head.slice(teacher, first, logits._shape[2])
      compare_backward(dlogits, logits, teacher_logits, context.beta, context.temperature, statistics, grad)
    end)
  end,
})

--- `ops.divergence`, for settings that have been checked.
---@param hidden rille.Tensor [N, D]
---@param weight rille.Tensor [V, D]
---@param teacher rille.TeacherHead
---@param settings { beta: number, temperature: number, soft_cap: number? }
---@return rille.Tensor divergence
---@return rille.Tensor kl the reverse KL, with no gradient
function divergence.apply(hidden, weight, teacher, settings)
  return scope(function()
    local values, kl = op(hidden, weight, teacher, settings)
    return values, kl:detach()
  end)
end

return divergence
