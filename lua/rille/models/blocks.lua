--- Runs a network's blocks on a batch's rows. Training and rollout differ only in the cache.
local async = require("rille.base.async")
local attention = require("rille.nn.ops.attention")
local autograd = require("rille.tensor.autograd")
local linear = require("rille.nn.ops.linear")
local lora = require("rille.models.lora")
local scope = require("rille.tensor.scope")

local blocks = {}

---@class rille.PassOptions
---@field recompute? boolean|number
---@field adapter? rille.AdapterChoice
---@field products? rille.ProductHook
---@field cache? rille.KvCache takes the rows' keys and values, and gives all that it holds
---@field slots? rille.Tensor where in the cache they go
---@field attention? rille.AttentionKernel

--- On tensors that are BSND.
---@alias rille.AttentionKernel fun(q: rille.Tensor, k: rille.Tensor, v: rille.Tensor, scale: number): rille.Tensor

--- Gradient checkpointing (--recompute). A fraction picks evenly spaced blocks, the first among them.
---@param recompute? boolean|number
---@param layer integer
---@return boolean?
function blocks.is_recomputed(recompute, layer)
  if type(recompute) ~= "number" then
    return recompute
  end
  return math.ceil(layer * recompute - 1e-9) > math.ceil((layer - 1) * recompute - 1e-9)
end

---@param rows rille.BatchTensors
---@param is_called_in_backward? boolean|number
---@return rille.AttentionKernel
local function attention_over(rows, is_called_in_backward)
  local segments, key_rows = rows.segments, rows.key_rows
  if is_called_in_backward then
    segments:keep()
    key_rows:keep()
  end
  return function(q, k, v, scale)
    return attention.segmented(q, k, v, segments, key_rows, scale, true)
  end
end

--- Calls a block in a scope, or so that backward recomputes it.
---@param network { blocks: function[] }
---@param layer integer
---@param options { recompute: (boolean|number)?, adapter: rille.AdapterChoice? }
---@param ... any
---@return any ...
function blocks.run(network, layer, options, ...)
  local block = lora.switched(network.blocks[layer], options.adapter)
  return (blocks.is_recomputed(options.recompute, layer) and autograd.recompute or scope)(block, ...)
end

--- A function that gives a block's result, and frees its input.
---@param network rille.Network
---@param rows rille.BatchTensors
---@param options rille.PassOptions
---@return fun(layer: integer, x: rille.Tensor): rille.Tensor
function blocks.runner(network, rows, options)
  local kernel = options.attention or attention_over(rows, options.recompute)
  local scale = 1 / math.sqrt(network.head_dim)
  local cos_sin = network.rotary and { scope(network.rotary, rows.positions) } or {}
  return function(layer, x)
    local function attend(q, k, v)
      if options.cache then
        k, v = options.cache:store(layer, k, v, options.slots)
      end
      return kernel(q:unsqueeze(1), k:unsqueeze(1), v:unsqueeze(1), scale):reshape({ q:size(1), -1 })
    end
    local result = linear.with_hook(options.products, blocks.run, network, layer, options, x, attend, unpack(cos_sin))
    x:free()
    async.breathe()
    return result
  end
end

--- A language model's final hidden state of each row.
---@param pass rille.ModelPass
---@param rows rille.BatchTensors
---@param options rille.PassOptions
---@return rille.Tensor
function blocks.hidden(pass, rows, options)
  local network = pass.network
  local function embed()
    return scope(network.embed, rows.ids, rows.positions)
  end
  return network.norm(pass:walk(embed, blocks.runner(network, rows, options), rows, options))
end

return blocks
