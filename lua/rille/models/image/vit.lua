--- The Vision Transformer, as transformers' ViTForImageClassification.
local errors = require("rille.base.errors")
local nn = require("rille.nn")
local ops = require("rille.nn.ops")
local patches = require("rille.models.image.patches")
local scope = require("rille.tensor.scope")
local tensors = require("rille.tensor")

---@class rille.ClassifierNetwork
---@field logits fun(values: rille.Tensor): rille.Tensor from [B, colours, side, side] to [B, labels]
---@field labels string[]
---@field side integer
---@field colours integer

---@param x rille.Tensor
---@return rille.Tensor
local function exact_gelu(x)
  return x * ((x * math.sqrt(0.5)):erf() + 1) * 0.5
end

---@param config rille.ModelConfig
---@return string[]
local function labels_of(config)
  local names, labels = config:section("id2label"), {}
  while names and type(names:get(tostring(#labels))) == "string" do
    labels[#labels + 1] = names:get(tostring(#labels))
  end
  if not labels[1] then
    errors.raise("%s has no id2label, which names the classes", config.place)
  end
  return labels
end

---@param config rille.ModelConfig
---@param weights rille.Weights
---@return rille.ClassifierNetwork
return function(config, weights)
  local hidden_size = config:size("hidden_size", 768)
  local heads = config:size("num_attention_heads", 12)
  local side = config:size("image_size", 224)
  local patch = config:size("patch_size", 16)
  local colours = config:size("num_channels", 3)
  local intermediate_size = config:size("intermediate_size", 3072)
  local labels = labels_of(config)
  config:require_multiple("hidden_size", hidden_size, "num_attention_heads", heads)
  config:require_multiple("image_size", side, "patch_size", patch)
  config:expect("head_dim", hidden_size / heads)
  config:expect("num_labels", #labels)
  config:expect("num_channels", 1, 3)
  config:expect("hidden_act", "gelu", "gelu_new", "gelu_pytorch_tanh")
  local activation = config:get("hidden_act", "gelu") == "gelu" and exact_gelu or "gelu"

  local function norm(name)
    local weight = weights:take(name .. ".weight", { hidden_size })
    local bias = weights:take(name .. ".bias", { hidden_size })
    return nn.wrap.LayerNorm({ weight = weight, bias = bias, eps = config:number("layer_norm_eps", 1e-12) })
  end

  local function block(prefix)
    local before = norm(prefix .. "layernorm_before")
    local after = norm(prefix .. "layernorm_after")
    local projections = {}
    for i, name in ipairs({ "query", "key", "value" }) do
      projections[i] = weights:linear(
        prefix .. "attention.attention." .. name,
        hidden_size,
        hidden_size,
        { bias = config:flag("qkv_bias", true) }
      )
    end
    local output = weights:linear(prefix .. "attention.output.dense", hidden_size, hidden_size, { bias = true })
    local up = nn.Sequential({
      after,
      weights:linear(prefix .. "intermediate.dense", hidden_size, intermediate_size, { bias = true }),
      activation,
    })
    local down = weights:linear(prefix .. "output.dense", intermediate_size, hidden_size, { bias = true })
    return function(x)
      local normed = before(x)
      local split = {}
      for i, project in ipairs(projections) do
        split[i] = project(normed):reshape({ x:size(1), x:size(2), heads, hidden_size / heads })
      end
      x = nn.add(x, output, ops.attention(split[1], split[2], split[3]):reshape(x:shape()))
      return nn.add(x, down, up(x))
    end
  end

  local projection = "vit.embeddings.patch_embeddings.projection"
  local filters = weights:take(projection .. ".weight", { hidden_size, colours, patch, patch })
  local bias, class_token =
    weights:take(projection .. ".bias", { hidden_size }),
    weights:take("vit.embeddings.cls_token", { 1, 1, hidden_size })
  local positions = weights:take("vit.embeddings.position_embeddings", { 1, (side / patch) ^ 2 + 1, hidden_size })
  local blocks = {}
  for layer = 1, config:size("num_hidden_layers", 12) do
    blocks[layer] = block(("vit.encoder.layer.%d."):format(layer - 1))
  end
  local final_norm = norm("vit.layernorm")
  local head = nn.wrap.Linear({
    weight = weights:take("classifier.weight", { #labels, hidden_size }),
    bias = weights:take("classifier.bias", { #labels }),
  })

  return {
    logits = function(values)
      local x = ops.linear(patches.pack(values, patch), filters:reshape({ hidden_size, -1 }), bias)
      x = tensors.cat({ class_token:expand({ x:size(1), 1, hidden_size }), x }, 2) + positions
      for _, run_block in ipairs(blocks) do
        local before = x
        x = scope(run_block, before)
        before:free()
      end
      return head(final_norm(x:select(2, 1)))
    end,
    labels = labels,
    side = side,
    colours = colours,
  }
end
