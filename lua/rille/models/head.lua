--- A language model's head: from final hidden states to a distribution over the next token.
local Matrix = require("rille.nn.ops.matrix")
local create = require("rille.tensor.create")
local head = require("rille.nn.ops.head")

---@class rille.Head
---@field weight rille.Tensor [vocabulary, hidden_size], which may be the embedding
---@field soft_cap? number
local Head = {}
Head.__index = Head

---@param weight rille.Tensor
---@param soft_cap? number
---@return rille.Head
function Head.new(weight, soft_cap)
  return setmetatable({ weight = weight, soft_cap = soft_cap }, Head)
end

--- For training: differentiable, and without ever holding all the logits.
---@param hidden rille.Tensor
---@param targets integer[]
---@param temperature number above 0
---@param kept? rille.HeadResults of the rollout
---@return rille.Tensor logprobs
---@return rille.Tensor entropy
function Head:logprobs(hidden, targets, temperature, kept)
  local ids = create.indices(targets, hidden._device, "logprobs: targets")
  return head.logprobs(hidden, self.weight, ids, temperature, self.soft_cap, kept)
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
