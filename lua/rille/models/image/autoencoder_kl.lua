--- The decoder of diffusers' AutoencoderKL, on pictures whose channels come last.
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local ops = require("rille.nn.ops")
local scope = require("rille.tensor.scope")

---@class rille.DecoderNetwork
---@field decode fun(z: rille.Tensor): rille.Tensor from [B, h, w, channels] to [B, H, W, colours]
---@field channels integer of a latent
---@field colours integer
---@field enlargement integer the pixels across that each latent one becomes
---@field scaling number
---@field shift number

local EPS = 1e-6

--- Each pixel twice in both directions.
---@param x rille.Tensor
---@return rille.Tensor
local function doubled(x)
  local batch, height, width, channels = unpack(x:shape())
  local repeated = x:reshape({ batch, height, 1, width, 1, channels }):expand({ batch, height, 2, width, 2, channels })
  return repeated:reshape({ batch, 2 * height, 2 * width, channels })
end

--- Applies each in turn, and frees what lies between: at full size, one tensor is a gigabyte.
---@param layers function[]
---@return fun(x: rille.Tensor): rille.Tensor
local function chain(layers)
  return function(first)
    local x = first
    for _, layer in ipairs(layers) do
      local before = x
      x = scope(layer, before)
      if before ~= first then
        before:free()
      end
      async.breathe()
    end
    return x
  end
end

---@param config rille.ModelConfig
---@param weights rille.Weights
---@return rille.DecoderNetwork
return function(config, weights)
  local widths = check.list(config:get("block_out_channels", { 64 }), config.place .. ": block_out_channels")
  local groups = config:size("norm_num_groups", 32)
  local channels = config:size("latent_channels", 4)
  for i = 1, math.max(1, #widths) do
    check.integer(widths[i], config.place .. ": block_out_channels", 1, 2 ^ 31 - 1)
    config:require_multiple("block_out_channels", widths[i], "norm_num_groups", groups)
  end
  for _, kind in ipairs(check.list(config:get("up_block_types", {}), config.place .. ": up_block_types")) do
    if kind ~= "UpDecoderBlock2D" then
      errors.raise("%s: up_block_types has %s, which is not supported", config.place, check.describe(kind))
    end
  end
  config:expect("act_fn", "silu", "swish")
  config:expect("latents_mean")
  config:expect("latents_std")
  weights:set_aside("^encoder%.")
  weights:set_aside("^quant_conv%.")

  local function convolution(name, inputs, outputs, size)
    local weight = weights:take(name .. ".weight", { outputs, inputs, size, size })
    local bias = weights:take(name .. ".bias", { outputs })
    return function(x)
      return ops.conv2d(x, weight, bias, { padding = (size - 1) / 2 })
    end
  end

  local function norm(name, width)
    local weight, bias = weights:take(name .. ".weight", { width }), weights:take(name .. ".bias", { width })
    return function(x)
      return ops.group_norm(x, groups, weight, bias, EPS)
    end
  end

  local function silu(x)
    return x:silu()
  end

  local function resnet(name, inputs, outputs)
    -- stylua: ignore
    local branch = chain({
      norm(name .. ".norm1", inputs), silu, convolution(name .. ".conv1", inputs, outputs, 3),
      norm(name .. ".norm2", outputs), silu, convolution(name .. ".conv2", outputs, outputs, 3),
    })
    local shortcut = inputs ~= outputs and convolution(name .. ".conv_shortcut", inputs, outputs, 1)
    return function(x)
      return branch(x) + (shortcut and shortcut(x) or x)
    end
  end

  --- One head, over all pixels.
  local function attention(name, width)
    local normalize, layers = norm(name .. ".group_norm", width), {}
    for i, part in ipairs({ "to_q", "to_k", "to_v", "to_out.0" }) do
      layers[i] = weights:linear(name .. "." .. part, width, width, { bias = true })
    end
    return function(x)
      local pixels = normalize(x):reshape({ x:size(1), x:size(2) * x:size(3), 1, width })
      return x + layers[4](ops.attention(layers[1](pixels), layers[2](pixels), layers[3](pixels))):reshape(x:shape())
    end
  end

  local layers = {}
  local width = widths[#widths]
  local colours = config:size("out_channels", 3)
  local function add(layer)
    table.insert(layers, layer)
  end
  if config:flag("use_post_quant_conv", true) then
    add(convolution("post_quant_conv", channels, channels, 1))
  end
  add(convolution("decoder.conv_in", channels, width, 3))
  add(resnet("decoder.mid_block.resnets.0", width, width))
  if config:flag("mid_block_add_attention", true) then
    add(attention("decoder.mid_block.attentions.0", width))
  end
  add(resnet("decoder.mid_block.resnets.1", width, width))
  for level = 1, #widths do
    local name = ("decoder.up_blocks.%d"):format(level - 1)
    local outputs = widths[#widths + 1 - level]
    for i = 0, config:size("layers_per_block", 1) do
      add(resnet(("%s.resnets.%d"):format(name, i), width, outputs))
      width = outputs
    end
    if level < #widths then
      add(doubled)
      add(convolution(name .. ".upsamplers.0.conv", width, width, 3))
    end
  end
  add(norm("decoder.conv_norm_out", width))
  add(silu)
  add(convolution("decoder.conv_out", width, colours, 3))

  return {
    decode = chain(layers),
    channels = channels,
    colours = colours,
    enlargement = 2 ^ (#widths - 1),
    scaling = check.number(config:get("scaling_factor", 0.18215), config.place .. ": scaling_factor", 1e-30),
    shift = check.number(config:get("shift_factor", 0), config.place .. ": shift_factor"),
  }
end
