-- The tiny models, and edited copies of them.
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local rille = require("rille")

local models = {}

function models.path(name)
  return "tests/fixtures/models/" .. name
end

-- The fixtures of tests/oracles/tiny_families.py.
-- stylua: ignore
models.FAMILIES = {
  "gemma3", "gemma3_text", "gemma4", "gemma4_text", "lfm2", "lfm3", "mistral", "mistral3", "phi3", "phi3_long",
  "qwen3_5", "qwen3_moe", "smollm3",
}

-- For long sequences, which longrope must know of: the fixture phi3_long has them all past its original context.
function models.load(folder, dtype)
  return rille.models.load(folder, { dtype = dtype, max_length = 500 })
end

-- A copy of a fixture. `edits` maps a JSON file's name to a function that changes its value in place.
function models.copy(name, edits)
  local folder = files.folder()
  for _, file in ipairs(fs.list(models.path(name))) do
    local text = fs.read(models.path(name) .. "/" .. file)
    if edits and edits[file] then
      local value = json.decode(text)
      edits[file](value)
      text = json.encode(value)
    end
    fs.append(folder .. "/" .. file, text)
  end
  return folder
end

-- A copy that recipes can run.
function models.with_tokenizer(name, edits)
  local folder = models.copy(name, edits)
  rille.tokenizer.load(models.path("llama")):save(folder)
  return folder
end

-- The fixtures' rows are too narrow to fill a tile or to start a thread, so this one has heads of a real size.
function models.wide()
  local width, head, inner = 136, 64, 200
  local folder = models.copy("llama", {
    ["config.json"] = function(config)
      config.hidden_size, config.head_dim, config.intermediate_size = width, head, inner
      config.num_attention_heads, config.num_key_value_heads, config.num_hidden_layers = 3, 1, 1
    end,
  })
  local weights = {}
  for i, entry in ipairs({
    { "embed_tokens", 272, width },
    { "norm", width },
    { "layers.0.input_layernorm", width },
    { "layers.0.self_attn.q_proj", 3 * head, width },
    { "layers.0.self_attn.k_proj", head, width },
    { "layers.0.self_attn.v_proj", head, width },
    { "layers.0.self_attn.o_proj", width, 3 * head },
    { "layers.0.post_attention_layernorm", width },
    { "layers.0.mlp.gate_proj", inner, width },
    { "layers.0.mlp.up_proj", inner, width },
    { "layers.0.mlp.down_proj", width, inner },
  }) do
    local noise = (rille.rand({ unpack(entry, 2) }, { seed = i }) - 0.5) * 0.4
    weights["model." .. entry[1] .. ".weight"] = entry[3] and noise or noise + 1
  end
  rille.safetensors.save(folder .. "/model.safetensors", weights)
  return folder
end

-- A fixture with four blocks in place of two, so that a split model has a middle.
function models.deep(name)
  local folder = models.copy(name, {
    ["config.json"] = function(config)
      config[config.n_layer and "n_layer" or "num_hidden_layers"], config.layer_types = 4, nil
    end,
  })
  rille.tokenizer.load(models.path("llama")):save(folder)
  local weights = {}
  for _, file in ipairs(fs.list(folder)) do
    for key, weight in
      pairs(file:match("^model.*%.safetensors$") and rille.safetensors.load(folder .. "/" .. file) or {})
    do
      weights[key:gsub("%.([01])%.", { ["0"] = ".2.", ["1"] = ".3." })] = weight:to("f32") * 0.8
      weights[key] = weight
    end
  end
  rille.safetensors.save(folder .. "/model.safetensors", weights)
  return folder
end

-- The model's gradients by name; it is left with none.
function models.take_gradients(model)
  local gradients = {}
  for name, tensor in model:parameters() do
    gradients[name] = tensor:grad()
    tensor:zero_grad()
  end
  return gradients
end

-- The largest absolute difference between two tensors.
function models.gap(a, b)
  return (a - b):abs():max():item()
end

-- Takes the model's gradients, which must be the `grad.NAME` of a fixture, within a share of their largest elements.
function models.assert_gradients(model, expected, tolerance)
  local grads = models.take_gradients(model)
  for key, grad in pairs(expected) do
    local parameter = key:match("^grad%.(.*)")
    if parameter then
      assert(models.gap(grads[parameter], grad) < tolerance * grad:abs():max():item(), parameter)
      grads[parameter] = nil
    end
  end
  assert(next(grads) == nil, next(grads))
end

return models
