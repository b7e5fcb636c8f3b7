--- Tensor parallelism, as in Megatron: each rank has some of a block's heads, and some of its MLP. A block's first
--- linear layers are column parallel (split by their outputs) and its last ones row parallel (by their inputs), so
--- attention and the MLP each end in one all-reduce.
local differentiable = require("rille.parallel.differentiable")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local lora = require("rille.models.lora")
local nn = require("rille.nn")

local tensor_parallel = {}

--- By the last part of a linear layer's name. `sections` lie side by side, and each is split: GPT-2's q, k and v.
---@type table<string, { style: "column"|"row", sections: integer?, is_kv: boolean? }>
local RULES = {
  q_proj = { style = "column" },
  k_proj = { style = "column", is_kv = true },
  v_proj = { style = "column", is_kv = true },
  c_attn = { style = "column", sections = 3 },
  gate_proj = { style = "column" },
  up_proj = { style = "column" },
  c_fc = { style = "column" },
  o_proj = { style = "row" },
  down_proj = { style = "row" },
  c_proj = { style = "row" },
}

--- How a weight is split. With fewer pieces than ranks, as GQA's key heads may be, neighbours hold the same one.
---@class rille.TensorSplit
---@field pieces integer
---@field dim? integer
---@field sections? integer
---@field is_partial? boolean the ranks that hold a piece each have only a term of its gradient

---@param name string of a linear layer
---@return table
local function rule_for(name)
  return RULES[name:match("[^.]+$")] or errors.raise("tensor parallelism has no rule for the layer %s", name)
end

--- Refuses a width among which the model's blocks do not divide.
---@param model rille.BaseModel
---@param width integer
---@param flag string that asks for it
function tensor_parallel.check(model, width, flag)
  local heads, kv_heads = model._network.heads, model._network.kv_heads
  if width == 1 then
    return
  elseif heads % width ~= 0 then
    errors.usage("%s: the %d heads of %s do not divide among %d ranks", flag, heads, model._name, width)
  elseif kv_heads % width ~= 0 and width % kv_heads ~= 0 then
    local text = "%s: of the %d key and value heads of %s and %d ranks, neither divides the other"
    errors.usage(text, flag, kv_heads, model._name, width)
  end
  for _, name in ipairs(json.keys(model._linears)) do
    local inputs = lora.sizes(model._linears[name])
    if rule_for(name).style == "row" and inputs % width ~= 0 then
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
  if width == 1 or not layer then
    return { pieces = 1, is_partial = owner:match("%.[qk]_norm$") ~= nil }
  end
  local rule = rule_for(owner)
  local dims = rule.style == "column" and { weight = layer.in_out and 2 or 1, bias = 1, lora_B = 1 }
    or { weight = layer.in_out and 1 or 2, lora_A = 2 }
  if not dims[kind] then
    return { pieces = 1, is_partial = kind ~= "bias" }
  end
  local pieces = rule.is_kv and math.min(width, model._network.kv_heads) or width
  return { pieces = pieces, dim = dims[kind], sections = rule.sections or 1, is_partial = true }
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
---@param name string
---@param piece rille.Layer
---@param group rille.ProcessGroup
---@return rille.Layer
function tensor_parallel.wrap(name, piece, group)
  if group.size == 1 then
    return piece
  elseif rule_for(name).style == "column" then
    return ColumnParallel({ piece = piece, group = group })
  end
  local bias = piece.bias
  piece.bias = nil
  return RowParallel({ piece = piece, bias = bias, group = group })
end

return tensor_parallel
