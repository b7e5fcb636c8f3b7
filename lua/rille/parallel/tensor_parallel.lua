--- Tensor parallelism, as in Megatron: each rank has some of a block's heads, and some of its MLP. A block's first
--- linear layers are column parallel (split by their outputs) and its last ones row parallel (by their inputs), so
--- attention and the MLP each end in one all-reduce. A linear layer says how it splits where it is made. Convolutions,
--- recurrences and experts do not split, and each rank runs them whole.
local differentiable = require("rille.parallel.differentiable")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local lora = require("rille.models.lora")
local nn = require("rille.nn")

local tensor_parallel = {}

--- How a weight is split. With fewer pieces than ranks, as GQA's key heads may be, neighbours hold the same one.
---@class rille.TensorSplit
---@field pieces integer
---@field dim? integer
---@field sections? integer
---@field is_partial? boolean the ranks that hold a piece each have only a term of its gradient

--- Refuses a width among which the model's blocks do not divide.
---@param model rille.BaseModel
---@param width integer
---@param flag string that asks for it
function tensor_parallel.check(model, width, flag)
  if width == 1 then
    return
  elseif model.kind == "flow" then
    errors.usage("%s splits language models only, and %s is not one; use --shard full", flag, model._name)
  end
  for _, state in ipairs(model._network.states) do
    local attention = state.attention
    if attention and attention.is_split then
      if attention.heads % width ~= 0 then
        errors.usage("%s: the %d heads of %s do not divide among %d ranks", flag, attention.heads, model._name, width)
      elseif attention.kv_heads % width ~= 0 and width % attention.kv_heads ~= 0 then
        local text = "%s: of the %d key and value heads of %s and %d ranks, neither divides the other"
        errors.usage(text, flag, attention.kv_heads, model._name, width)
      end
    end
  end
  for _, name in ipairs(json.keys(model._linears)) do
    local inputs, split = lora.sizes(model._linears[name]), model._linears[name].split
    if split and split.style == "row" and inputs % width ~= 0 then
      errors.usage("%s: the %d inputs of %s do not divide among %d ranks", flag, inputs, name, width)
    end
  end
end

---@param model rille.BaseModel
---@param name string of a block's weight
---@param width integer
---@return rille.TensorSplit
function tensor_parallel.split_of(model, name, width)
  local owner, kind = name:match("^(.*)%.(lora_[AB])%.weight$")
  if not owner then
    owner, kind = name:match("^(.*)%.([^.]+)$")
  end
  local layer = model._linears[owner]
  local split = layer and layer.split
  if width == 1 or not split then
    return { pieces = 1, is_partial = model._weights[name]._is_per_head }
  end
  local dims = split.style == "column" and { weight = layer.in_out and 2 or 1, bias = 1, lora_B = 1 }
    or { weight = layer.in_out and 1 or 2, lora_A = 2 }
  if not dims[kind] then
    return { pieces = 1, is_partial = kind ~= "bias" }
  end
  local pieces = math.min(width, split.heads or width)
  return { pieces = pieces, dim = dims[kind], sections = split.sections or 1, is_partial = true }
end

--- A function that gives the ranks which hold the same piece of a weight, if they must add up its gradient.
---@param group rille.ProcessGroup
---@return fun(split: rille.TensorSplit): rille.ProcessGroup?
function tensor_parallel.peer_finder(group)
  local by_pieces = { group }
  return function(split)
    local pieces = split.pieces
    if split.is_partial and pieces < group.size then
      by_pieces[pieces] = by_pieces[pieces] or group:split(math.floor(group.rank * pieces / group.size))
      return by_pieces[pieces]
    end
  end
end

--- By a layer's input, so that q, k and v, or gate and up, add up their gradients before those go between the ranks.
---@type table<rille.Tensor, rille.Tensor>
local shared_inputs = setmetatable({}, { __mode = "k" })

local ColumnParallel = nn.layer(function(layer, x)
  shared_inputs[x] = shared_inputs[x] or differentiable.sum_of_gradients(x, layer.group)
  return layer.piece(shared_inputs[x])
end)

local RowParallel = nn.layer(function(layer, x)
  local y = differentiable.sum_of_results(layer.piece(x), layer.group)
  return layer.bias and y + layer.bias or y
end)

--- Makes a rank's piece of a linear layer act as the whole.
---@param split? rille.LinearSplit
---@param piece rille.Layer
---@param group rille.ProcessGroup
---@return rille.Layer
function tensor_parallel.wrap(split, piece, group)
  if group.size == 1 or not split then
    return piece
  elseif split.style == "column" then
    return ColumnParallel({ piece = piece, group = group })
  end
  local bias = piece.bias
  piece.bias = nil
  return RowParallel({ piece = piece, bias = bias, group = group })
end

return tensor_parallel
