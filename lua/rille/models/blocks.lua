--- Runs a network's blocks on a batch's rows. Training and rollout differ only in the cache.
local Mixer = require("rille.models.mixer")
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local branches = require("rille.models.branches")
local create = require("rille.tensor.create")
local handle = require("rille.tensor.handle")
local linear = require("rille.nn.ops.linear")
local lora = require("rille.models.lora")
local scope = require("rille.tensor.scope")

local blocks = {}

---@class rille.PassOptions
---@field recompute? boolean|number
---@field adapter? rille.AdapterChoice
---@field products? rille.ProductHook
---@field cache? rille.KvCache has the sequences' past, and takes what the rows add to it
---@field attention? rille.AttentionKernel where the keys are on other ranks too

--- On tensors that are BSND.
---@alias rille.AttentionKernel fun(q: any, k: any, v: any, scale: number, window?: integer): rille.Tensor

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

--- A batch's tensors for a pass with no cache.
---@param network rille.Network
---@param batch rille.Batch
---@param device rille.Device
---@return rille.BatchTensors
function blocks.rows_of(network, batch, device)
  local rows = batch:tensors(device)
  if network.has_fixed_states then
    rows.forks = 0
    local list = branches.of(batch, {}, function()
      rows.forks = rows.forks + 1
      return rows.forks - 1
    end)
    rows.branches = create.indices(list, device, "branches")
  end
  return rows
end

--- Calls a layer's block in a scope, or so that backward recomputes it.
---@param block function
---@param layer integer
---@param options { recompute: (boolean|number)?, adapter: rille.AdapterChoice? }
---@param ... any
---@return any ...
function blocks.run(block, layer, options, ...)
  block = lora.switched(block, options.adapter)
  return (blocks.is_recomputed(options.recompute, layer) and autograd.recompute or scope)(block, ...)
end

--- The rotary cos and sin, by the function that makes them. Layers of one kind share theirs.
---@param network rille.Network
---@param positions rille.Tensor
---@return table<rille.Rope, rille.Tensor[]>
local function rotations_of(network, positions)
  local rotations = {}
  for _, state in ipairs(network.states) do
    local rope = state.attention and state.attention.rope
    if rope then
      rotations[rope] = rotations[rope] or { scope(rope, positions) }
    end
  end
  return rotations
end

local NONE = {}

--- A function that gives a block's result, and frees its input.
---@param network rille.Network
---@param rows rille.BatchTensors
---@param options rille.PassOptions
---@param layer_inputs rille.Tensor[] filled before the first block runs, if the network has any
---@return fun(layer: integer, x: rille.Tensor): rille.Tensor
function blocks.runner(network, rows, options, layer_inputs)
  for _, tensor in pairs(rows) do
    if options.recompute and handle.is_tensor(tensor) then
      tensor:keep() -- for backward
    end
  end
  local rotations = rotations_of(network, rows.positions)
  local shared = {} -- keys and values, by the layer that made them
  return function(layer, x)
    local state = network.states[layer]
    local attention = state.attention or NONE
    -- Whatever passes between blocks is an argument or a result, so that recomputation sees it.
    local function block(input, layer_input, cos, sin, keys, values)
      local mixer = { layer = layer, state = state, rows = rows, options = options, layer_input = layer_input }
      mixer.cos, mixer.sin = cos, sin
      mixer.keys, mixer.values = keys, values
      local output = network.blocks[layer](input, setmetatable(mixer, Mixer))
      if attention.is_shared then
        return output, mixer.keys, mixer.values
      end
      return output
    end
    local cos, sin = unpack(rotations[attention.rope] or NONE)
    local keys, values = unpack(shared[attention.keys_from] or NONE)
    local hook, extra = options.products, layer_inputs[layer]
    local result = { linear.with_hook(hook, blocks.run, block, layer, options, x, extra, cos, sin, keys, values) }
    shared[layer] = { result[2], result[3] }
    x:free()
    async.breathe()
    return result[1]
  end
end

--- A language model's final hidden state of each row.
---@param pass rille.ModelPass
---@param rows rille.BatchTensors
---@param options rille.PassOptions
---@return rille.Tensor
function blocks.hidden(pass, rows, options)
  local network, layer_inputs = pass.network, {}
  local function embed()
    local results = { scope(lora.switched(network.embed, options.adapter), rows.ids, rows.positions) }
    table.move(results, 2, #results, 1, layer_inputs)
    return results[1]
  end
  return network.norm(pass:walk(embed, blocks.runner(network, rows, options, layer_inputs), rows, options))
end

return blocks
