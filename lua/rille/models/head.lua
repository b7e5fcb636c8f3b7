--- A model's head: from final hidden states to a distribution over the next token, or to a reward model's score.
local Matrix = require("rille.nn.ops.matrix")
local create = require("rille.tensor.create")
local divergence = require("rille.nn.ops.divergence")
local head = require("rille.nn.ops.head")

---@class rille.Head
---@field weight rille.Tensor [vocabulary, hidden_size], which may be the embedding
---@field soft_cap? number
---@field is_score? boolean it has one output, and trains even where the rest of the model is frozen
local Head = { SCORE = "score.weight" }
Head.__index = Head

--- The head of a network that is being built.
---@param source rille.NetworkSource
---@param embedding rille.Tensor
---@param soft_cap? number
---@return rille.Head
function Head.of(source, embedding, soft_cap)
  if source.has_score_head then
    return setmetatable({ weight = source.weights:take(Head.SCORE, { 1, embedding:size(2) }), is_score = true }, Head)
  end
  local weight = source.is_tied and embedding or source.weights:take("lm_head.weight", embedding._shape)
  return setmetatable({ weight = weight, soft_cap = soft_cap }, Head)
end

--- For training: differentiable, and without ever holding all the logits.
---@param hidden rille.Tensor
---@param targets integer[]
---@param temperature number above 0
---@param kept? rille.HeadResults of the rollout
---@return rille.Tensor logprobs
---@return rille.Tensor entropy
---@return rille.Tensor is_top1
function Head:logprobs(hidden, targets, temperature, kept)
  local ids = create.indices(targets, hidden._device, "logprobs: targets")
  return head.logprobs(hidden, self.weight, ids, temperature, self.soft_cap, kept)
end

--- All the f32 logits. Differentiable.
---@param hidden rille.Tensor
---@return rille.Tensor
function Head:logits(hidden)
  return head.all_logits(hidden, self.weight, self.soft_cap)
end

--- Each row's divergence from a teacher's distribution, and its reverse KL.
---@param hidden rille.Tensor
---@param teacher rille.Head
---@param teacher_hidden rille.Tensor
---@param beta number
---@param temperature number above 0
---@return rille.Tensor
---@return rille.Tensor
function Head:divergence(hidden, teacher, teacher_hidden, beta, temperature)
  local target = { hidden = teacher_hidden, weight = teacher.weight, soft_cap = teacher.soft_cap }
  return divergence.apply(
    hidden,
    self.weight,
    target,
    { beta = beta, temperature = temperature, soft_cap = self.soft_cap }
  )
end

--- For sampling: gives `visit` the f32 logits of some rows at a time, and what cuts those rows out of any tensor.
---@param hidden rille.Tensor
---@param sources rille.Tensor the rows of `hidden` that are wanted
---@param visit fun(logits: rille.Tensor, rows: fun(t: rille.Tensor): rille.Tensor)
function Head:each_chunk(hidden, sources, visit)
  local matrix = Matrix.of(self.weight)
  head.each_chunk(sources._count, self.weight, function(rows)
    visit(head.logits(hidden:index_select(1, rows(sources)), matrix, self.soft_cap), rows)
  end)
end

return Head
