--- FSDP's forward and backward hooks: each block's weights are gathered just before it runs, and its gradients are sent
--- off as soon as its backward ends. Under DDP nothing is sharded, so they only start the gradients' all-reduce.
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local create = require("rille.tensor.create")
local handle = require("rille.tensor.handle")

local hooks = {}

--- Gives x as it is. Backward runs the latest op first, so it calls `fn` once all that came after this is done. The
--- second argument, a number on the CPU, gets a gradient too: so backward reaches an earlier hook, and reaches this one
--- even if x is frozen.
local backward_hook = autograd.op({
  name = "backward_hook",
  forward = function(context, x, _, fn)
    context.fn = fn
    return handle.view(x)
  end,
  backward = function(context, grad)
    context.fn()
    return grad, create.zeros({}, { device = "cpu" })
  end,
})

--- What happens in backward between a block and the one before it. While a block runs, the weights of the next to run
--- are gathered, and the gradients of the last that ran travel.
---@param units rille.FsdpUnits
---@param done integer the unit whose backward has just ended; past the last block at the start
---@return function
local function between_blocks(units, done)
  return function()
    local is_last = async.state().is_last_batch == true
    if units[done] then
      units[done]:send_gradients(is_last)
    end
    if done > 2 then
      units[done - 1]:prefetch()
      units[done - 2]:prefetch()
    end
    if units[done + 1] then
      units[done + 1]:receive_gradients(is_last)
    end
    if done > 0 then
      units[done - 1]:unshard()
    else
      units[0]:receive_gradients(is_last)
    end
  end
end

--- Goes through the blocks, and gathers each one's weights while the one before it runs. The hooks need be on x alone,
--- whatever else goes from block to block, since backward follows the order in which ops were recorded.
---@param units rille.FsdpUnits
---@param embed fun(): rille.Tensor
---@param run_block fun(layer: integer, x: rille.Tensor): rille.Tensor
---@param reshard_after_forward boolean false keeps the weights until backward, as ZeRO-2 does
---@return rille.Tensor
function hooks.walk(units, embed, run_block, reshard_after_forward)
  local anchor = create.zeros({}, { device = "cpu", requires_grad = true })
  local start = backward_hook(anchor, anchor, between_blocks(units, 0))
  local function hooked(x, layer)
    local view = backward_hook(x, start, between_blocks(units, layer))
    x:free()
    return view
  end
  local function unshard(layer)
    units[layer]:prefetch()
    if units[layer + 1] then
      units[layer + 1]:prefetch()
    end
    units[layer]:unshard()
  end
  unshard(0)
  local x = embed()
  for layer = 1, #units do
    x = hooked(x, layer)
    unshard(layer)
    x = run_block(layer, x)
    if reshard_after_forward then
      units[layer]:reshard()
    end
  end
  return hooked(x, #units + 1)
end

--- Every result of a pass goes through this. Another pass may let go of the weights outside the blocks before this
--- one's backward, which gets them back.
---@param units rille.FsdpUnits
---@param result rille.Tensor
---@return rille.Tensor
function hooks.conclude(units, result)
  if not autograd.is_recording() then
    units[0]:reshard()
  end
  return backward_hook(result, nil, function()
    units[0]:unshard()
  end)
end

return hooks
