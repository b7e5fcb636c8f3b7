--- The experts of a mixture (MoE): gated MLPs whose matrices are stacked. LoRA adapts them, and not their router.
local errors = require("rille.base.errors")
local joining = require("rille.tensor.joining")
local ops = require("rille.nn.ops")

--- Each has its names made before a weight could contradict the config.
local MOST = 2 ^ 16

---@class rille.ExpertOptions
---@field count integer
---@field picks integer for each token
---@field size integer of each one's middle
---@field activation? function SwiGLU by default
---@field are_stored_apart? boolean files have three matrices for each

--- A function of x [N, hidden_size] and of what `experts.route` gives.
---@param layer rille.Parts
---@param name string
---@param options rille.ExpertOptions
---@return fun(x: rille.Tensor, picks: rille.Tensor, weights: rille.Tensor): rille.Tensor
return function(layer, name, options)
  local hidden_size, size = layer.model.hidden_size, options.size
  if options.picks > options.count then
    errors.raise("%s: a token cannot have %d of %d experts", layer.model.config.place, options.picks, options.count)
  elseif layer.model.layers * options.count > MOST then
    errors.raise("%s: its layers have more than %d experts in all", layer.model.config.place, MOST)
  end
  local function stacked(stack, parts, outputs, inputs, peft_name)
    local pieces = {}
    for expert = 0, options.count - 1 do
      for _, part in ipairs(parts) do
        local stored = ("%s%s.%d.%s.weight"):format(layer.prefix, name, expert, part)
        table.insert(pieces, { name = stored, shape = { outputs, inputs } })
      end
    end
    local settings = { pieces = options.are_stored_apart and pieces or nil, fan_in = inputs }
    local start, shape = layer.prefix .. name, { options.count, #parts * outputs, inputs }
    return layer.model.weights:stack(start .. "." .. stack, shape, settings, start .. peft_name)
  end
  -- PEFT wraps the module once for each stack, the first innermost.
  local gate_up = stacked("gate_up_proj", { "gate_proj", "up_proj" }, size, hidden_size, ".base_layer")
  local down = stacked("down_proj", { "down_proj" }, hidden_size, size, "")
  local activation = options.activation or ops.swiglu
  layer.saved = layer.saved + options.picks * (2 * size + hidden_size)
  return function(x, picks, weights)
    local middle = activation(joining.split(gate_up(x, picks), { size, size }, 2))
    local each = down(middle, picks):reshape({ x:size(1), options.picks, hidden_size })
    return (each * weights:unsqueeze(3)):sum(2):to(x:dtype())
  end
end
