--- FLUX, as diffusers' FluxTransformer2DModel. Image and text tokens attend together. In the double blocks each kind
--- has weights of its own, and in the single blocks after them they are one sequence, text first. Every block's norms
--- and residuals are steered by one condition, made of the timestep, the guidance and the pooled prompt.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local nn = require("rille.nn")
local ops = require("rille.nn.ops")
local raw = require("rille.tensor.raw")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")

--- Tokens are [B, S, hidden_size], the condition is [B, hidden_size], and q, k and v are [B, S, heads, head_dim]. A
--- block gives the new x and text; once they are one sequence, that is x, and text is nil.
---@class rille.FluxNetwork
---@field embed fun(inputs: rille.FlowInputs): rille.Tensor, rille.Tensor, rille.Tensor x, text and the condition
---@field rotary fun(ids: rille.Tensor): rille.Tensor, rille.Tensor the cos and sin
---@field blocks (fun(x: rille.Tensor, text: rille.Tensor?, condition: rille.Tensor, attend: function, ...): ...)[]
---@field finish fun(x: rille.Tensor, condition: rille.Tensor, image_tokens: integer): rille.Tensor
---@field block_of fun(name: string): integer the block that a weight belongs to; 0 if none
---@field heads integer
---@field hidden_size integer
---@field saved_per_token number the elements that a token leaves on the tape in a block, on average
---@field sizes { latents: integer, text: integer, pooled: integer, velocity: integer } the features of each
---@field takes_guidance boolean

local FREQUENCIES, LONGEST_PERIOD, MLP_RATIO = 128, 10000, 4

--- `count` frequencies that fall from 1 towards that of the longest period.
---@param count integer
---@return number[]
local function frequencies(count)
  local list = {}
  for i = 1, count do
    list[i] = LONGEST_PERIOD ^ (-(i - 1) / count)
  end
  return list
end

--- Three-axis rotary positions: each pair of a head turns with one of a token's ids.
---@param config rille.ModelConfig
---@param head_dim integer
---@return fun(ids: rille.Tensor): rille.Tensor, rille.Tensor
local function rotary(config, head_dim)
  local axes, speeds = {}, {}
  local sizes = check.list(config:get("axes_dims_rope", { 16, 56, 56 }), config.place .. ": axes_dims_rope")
  for axis = 1, math.min(#sizes, 3) do
    local size = check.integer(sizes[axis], config.place .. ": axes_dims_rope", 0, head_dim)
    for _, speed in ipairs(frequencies(math.floor(size / 2))) do
      -- As ops.norm_rope wants them: the cosine is even and the sine odd, so the first of a pair turns backwards.
      tables.extend(axes, { axis - 1, axis - 1 })
      tables.extend(speeds, { -speed, speed })
    end
  end
  if #sizes ~= 3 or #speeds ~= head_dim or sizes[1] + sizes[2] + sizes[3] ~= head_dim then
    errors.raise("%s: axes_dims_rope must be three even numbers that add up to %d", config.place, head_dim)
  end
  return function(ids)
    local angles = ids:index_select(2, axes) * tensors.tensor(speeds, { device = ids:device() })
    return angles:cos(), angles:sin()
  end
end

--- The cosines and sines of 1000 times each number.
---@param numbers rille.Tensor f32 [B], or [1] for all samples
---@return rille.Tensor
local function waves(numbers)
  local angles = (numbers * 1000):unsqueeze(2) * tensors.tensor(frequencies(FREQUENCIES), { device = numbers:device() })
  return tensors.cat({ angles:cos(), angles:sin() }, 2)
end

--- The `count` equal parts of x [B, count · hidden_size], each contiguous. A block has up to twelve, and as one op they
--- take a third of the kernel calls that `narrow` would.
---@type fun(x: rille.Tensor, count: integer): rille.Tensor, ...
local chunks = autograd.op({
  name = "chunks",
  forward = function(context, x, count)
    context.shape = { x:size(1), count, x:size(2) / count }
    local all = x:reshape(context.shape):transpose(1, 2):contiguous()
    local parts = {}
    for i = 1, count do
      parts[i] = handle.view(raw.narrowed(all, 1, i, 1), { x:size(1), context.shape[3] })
    end
    return unpack(parts)
  end,
  backward = function(context, ...)
    local grads = { ... }
    local some = select(2, next({ ... }))
    for i = 1, context.shape[2] do
      grads[i] = grads[i] or raw.full(0, some._shape, some._dtype, some._device)
    end
    return tensors.cat(grads, 2)
  end,
})

---@param config rille.ModelConfig
---@param weights rille.Weights
---@return rille.FluxNetwork
return function(config, weights)
  local heads = config:size("num_attention_heads", 24)
  local head_dim = config:size("attention_head_dim", 128)
  local hidden_size = heads * head_dim
  local channels = config:size("in_channels", 64)
  local sizes = { latents = channels, velocity = config:size("out_channels", channels) }
  sizes.text = config:size("joint_attention_dim", 4096)
  sizes.pooled = config:size("pooled_projection_dim", 768)
  local doubles, singles = config:count("num_layers", 19), config:count("num_single_layers", 38)
  config:expect("patch_size", 1)

  --- Outside the blocks, so it gets no adapter.
  local function plain(name, inputs, outputs)
    local weight = weights:take(name .. ".weight", { outputs, inputs })
    return nn.wrap.Linear({ weight = weight, bias = weights:take(name .. ".bias", { outputs }) })
  end

  local function linear(name, inputs, outputs)
    return weights:linear(name, inputs, outputs, { bias = true })
  end

  --- A function from the condition to `count` shifts, scales or gates.
  local function modulation(project, count)
    return function(condition)
      return chunks(project(condition), count)
    end
  end

  --- A function from tokens to their q, k and v. The names have a %s for that letter.
  local function projections(layer_name, norm_name)
    local layers, norms = {}, {}
    for i, letter in ipairs({ "q", "k", "v" }) do
      layers[i] = linear(layer_name:format(letter), hidden_size, hidden_size)
      norms[i] = letter ~= "v" and weights:take(norm_name:format(letter) .. ".weight", { head_dim }) or nil
    end
    return function(x, cos, sin)
      local results = {}
      for i, layer in ipairs(layers) do
        local split = layer(x):reshape({ x:size(1), x:size(2), heads, head_dim })
        results[i] = norms[i] and ops.norm_rope(split, norms[i], cos, sin) or split
      end
      return unpack(results)
    end
  end

  --- One kind of tokens in a double block. It gives their q, k and v, and a function that finishes with the attention.
  local function stream(norm_name, project, output_name, mlp_name)
    local steer, output =
      modulation(linear(norm_name .. ".linear", hidden_size, 6 * hidden_size), 6),
      linear(output_name, hidden_size, hidden_size)
    local up = linear(mlp_name .. ".net.0.proj", hidden_size, MLP_RATIO * hidden_size)
    local down = linear(mlp_name .. ".net.2", MLP_RATIO * hidden_size, hidden_size)
    return function(x, condition, cos, sin)
      local shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = steer(condition)
      return { project(ops.modulate(x, shift, scale), cos, sin) }, function(attended)
        local mixed = ops.gated_add(x, gate, output(attended))
        return ops.gated_add(mixed, mlp_gate, down(up(ops.modulate(mixed, mlp_shift, mlp_scale)):gelu()))
      end
    end
  end

  local function double_block(prefix)
    local attn = prefix .. "attn."
    local of_image =
      stream(prefix .. "norm1", projections(attn .. "to_%s", attn .. "norm_%s"), attn .. "to_out.0", prefix .. "ff")
    local added = projections(attn .. "add_%s_proj", attn .. "norm_added_%s")
    local of_text = stream(prefix .. "norm1_context", added, attn .. "to_add_out", prefix .. "ff_context")
    return function(x, text, condition, attend, cos, sin)
      local lengths = { text:size(2), x:size(2) }
      local joint = {}
      local cosines, sines = cos:split(lengths), sin:split(lengths)
      local text_heads, finish_text = of_text(text, condition, cosines[1], sines[1])
      local image_heads, finish_image = of_image(x, condition, cosines[2], sines[2])
      for i = 1, 3 do
        joint[i] = tensors.cat({ text_heads[i], image_heads[i] }, 2)
      end
      local attended = attend(unpack(joint)):split(lengths, 2)
      return finish_image(attended[2]:contiguous()), finish_text(attended[1]:contiguous())
    end
  end

  local function single_block(prefix)
    local steer = modulation(linear(prefix .. "norm.linear", hidden_size, 3 * hidden_size), 3)
    local project = projections(prefix .. "attn.to_%s", prefix .. "attn.norm_%s")
    local up = linear(prefix .. "proj_mlp", hidden_size, MLP_RATIO * hidden_size)
    local output = linear(prefix .. "proj_out", (1 + MLP_RATIO) * hidden_size, hidden_size)
    return function(x, text, condition, attend, cos, sin)
      x = text and tensors.cat({ text, x }, 2) or x
      local shift, scale, gate = steer(condition)
      local normed = ops.modulate(x, shift, scale)
      return ops.gated_add(x, gate, output(tensors.cat({ attend(project(normed, cos, sin)), up(normed):gelu() }, 3)))
    end
  end

  local function embedder(name, inputs)
    name = "time_text_embed." .. name
    local first = plain(name .. ".linear_1", inputs, hidden_size)
    return nn.Sequential({ first, "silu", plain(name .. ".linear_2", hidden_size, hidden_size) })
  end

  local of_timestep = embedder("timestep_embedder", 2 * FREQUENCIES)
  local of_pooled = embedder("text_embedder", sizes.pooled)
  local of_guidance = config:flag("guidance_embeds", false) and embedder("guidance_embedder", 2 * FREQUENCIES)
  local embed_image = plain("x_embedder", channels, hidden_size)
  local embed_text = plain("context_embedder", sizes.text, hidden_size)
  local blocks = {}
  for i = 1, doubles + singles do
    blocks[i] = i <= doubles and double_block(("transformer_blocks.%d."):format(i - 1))
      or single_block(("single_transformer_blocks.%d."):format(i - doubles - 1))
  end
  local steer_output = modulation(plain("norm_out.linear", hidden_size, 2 * hidden_size), 2)
  local output = plain("proj_out", hidden_size, sizes.velocity)

  return {
    embed = function(inputs)
      local dtype = inputs.latents:dtype()
      local sum = of_timestep(waves(inputs.timestep):to(dtype))
      sum = of_guidance and sum + of_guidance(waves(inputs.guidance):to(dtype)) or sum
      return embed_image(inputs.latents), embed_text(inputs.text), (sum + of_pooled(inputs.pooled)):silu()
    end,
    rotary = rotary(config, head_dim),
    blocks = blocks,
    finish = function(x, condition, image_tokens)
      local scale, shift = steer_output(condition)
      return output(ops.modulate(x:narrow(2, x:size(2) - image_tokens + 1, image_tokens):contiguous(), shift, scale))
    end,
    block_of = function(name)
      local single, number = name:match("^(.-)transformer_blocks%.(%d+)%.")
      return number and tonumber(number) + 1 + (single ~= "" and doubles or 0) or 0
    end,
    heads = heads,
    hidden_size = hidden_size,
    -- Beside GELU's input and output, a double block saves 13 tensors of hidden_size, and a single one 10.
    saved_per_token = hidden_size * (2 * MLP_RATIO + (13 * doubles + 10 * singles) / math.max(1, #blocks)),
    sizes = sizes,
    takes_guidance = of_guidance ~= false,
  }
end
