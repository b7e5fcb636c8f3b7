-- The models of an image run: the transformer, the decoder and the classifier.
local files = require("support.files")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local http_server = require("support.http_server")
local json = require("rille.base.json")
local mock_hub = require("support.mock_hub")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")
local uv = require("luv")

local models, close, expected = rille.models, numbers.close, flux.expected()

local function gap(first, second)
  return (first:to("f32") - second):abs():max():item()
end

local function shapes_of(model)
  local lines = {}
  for name, weight in model:parameters() do
    lines[#lines + 1] = name .. " " .. table.concat(weight:shape(), " ")
  end
  return lines
end

-- The full-size config, and diffusers' parameters of those that match.
local function full_size(name, pattern)
  local config, rest = fs.read(("%s/full_%s.txt"):format(flux.FOLDER, name)):match("^(.-)\n(.*)$")
  local lines = {}
  for line in rest:gmatch("[^\n]+") do
    lines[#lines + 1] = line:match(pattern) and line or nil
  end
  return json.decode(config), lines
end

describe("the FLUX transformer", function()
  local case = flux.expected("transformer")

  local function load(dtype)
    return models.load(flux.FOLDER .. "/transformer", { dtype = dtype or "f32" })
  end

  local function inputs(first, count)
    local all = { image_ids = case.image_ids, text_ids = case.text_ids }
    for _, name in ipairs({ "latents", "text", "pooled", "timestep", "guidance" }) do
      all[name] = case[name]:narrow(1, first or 1, count or 3):clone()
    end
    return all
  end

  local function gradients(model, options)
    local given, grads = inputs(), {}
    local leaves = { latents = given.latents, text = given.text, pooled = given.pooled }
    for _, leaf in pairs(leaves) do
      leaf:requires_grad(true)
    end
    for name, weight in model:parameters() do
      leaves[name] = weight
    end
    local velocity = model:forward(given, options)
    velocity:backward(case.weights)
    for name, leaf in pairs(leaves) do
      grads[name] = leaf:grad()
    end
    return velocity, grads
  end

  it("has the output and every gradient of diffusers", function()
    local velocity, grads = gradients(load())
    close(case.velocity, velocity, 2e-4)
    for name, wanted in pairs(case) do
      local grad = name:match("^grad%.") and grads[name:sub(6)]
      assert.is_true(grad == nil and not name:match("^grad%.") or gap(wanted, grad) < 1e-3, name)
    end
  end)

  it("is close to that in bf16", function()
    local velocity = load("bf16"):forward(inputs())
    assert.equal("bf16", velocity:dtype())
    assert.is_true(gap(velocity, case.velocity) < 0.03 * case.velocity:abs():max():item())
  end)

  it("has the same gradients when it recomputes", function()
    local _, kept = gradients(load())
    for _, recompute in ipairs({ true, 0.5 }) do
      for name, grad in pairs(select(2, gradients(load(), { recompute = recompute }))) do
        assert.equal(0, gap(kept[name], grad), name)
      end
    end
  end)

  it("gives a sample the same bits alone and in a batch, with gradients or without", function()
    for _, dtype in ipairs({ "f32", "bf16" }) do
      local model = load(dtype)
      local together = model:forward(inputs())
      for i = 1, 3 do
        close(together[i], rille.no_grad(model.forward, model, inputs(i, 1)))
      end
    end
  end)

  it("takes numbers and lists, and zeros for the text's positions by default", function()
    local model, given, plain = load(), inputs(), inputs()
    given.timestep, given.guidance, given.text_ids =
      rille.full({ 3 }, 0.5), rille.tensor({ 1, 2, 3 }), rille.zeros({ 5, 3 })
    plain.timestep, plain.guidance, plain.text_ids, plain.image_ids = 0.5, { 1, 2, 3 }, nil, case.image_ids:totable()
    close(model:forward(given), model:forward(plain))
  end)

  it("has the names and shapes of diffusers at FLUX.1's size", function()
    local config, lines = full_size("transformer", ".")
    local model = models._outline_new(config)
    assert.same(lines, shapes_of(model))
    assert.matches("11.9B parameters", tostring(model), 1, true)
  end)

  it("is saved whole or in shards, which replace each other", function()
    local model, folder = load(), files.folder()
    for _, way in ipairs({ { 6, { shard_bytes = 9e4 } }, { 2 }, { 4, { shard_bytes = 2e5 } } }) do
      model:save(folder, way[2])
      assert.equal(way[1], #fs.list(folder))
      close(model:forward(inputs()), models.load(folder, { dtype = "f32" }):forward(inputs()))
    end
  end)

  it("learns through adapters alone, which can be switched off, merged and saved", function()
    local model, folder = load(), files.folder()
    local before = model:forward(inputs())
    model:add_lora({ rank = 2 })
    close(before, model:forward(inputs()), 1e-6)
    for name in pairs(select(2, gradients(model))) do
      assert.truthy(name:match("transformer_blocks.*lora_[AB]") or case[name], name)
    end
    rille.optim.adamw(model, { lr = 0.05 }):step()
    local after = model:forward(inputs())
    assert.is_true(gap(before, after) > 0.05)
    close(before, model:forward(inputs(), { adapter = false }))
    model:save(folder)
    model:save_adapter(folder)
    close(after, models.load(folder, { dtype = "f32" }):forward(inputs()), 1e-4)
    local adapter, name =
      rille.safetensors.load(folder .. "/pytorch_lora_weights.safetensors"), "transformer_blocks.1.attn.to_q"
    local change =
      adapter["transformer." .. name .. ".lora_B.weight"]:matmul(adapter["transformer." .. name .. ".lora_A.weight"])
    close(
      models.load(folder, { dtype = "f32" })._weights[name .. ".weight"],
      load()._weights[name .. ".weight"] + change,
      1e-6
    )
  end)

  it("is made from a config and a seed", function()
    local config = load().config
    local first, again, other =
      models.new(config, { seed = 1 }), models.new(config, { seed = 1 }), models.new(config, { seed = 2 })
    close(first:forward(inputs()), again:forward(inputs()))
    assert.is_true(gap(first:forward(inputs()), other:forward(inputs())) > 0.1)
  end)

  it("names the input that does not fit", function()
    local model = load()
    for message, change in pairs({
      ["latents must be [B, S, 8], got f32[3, 7, 9]"] = { "latents", rille.ones({ 3, 7, 9 }) },
      ["text must be [3, T, 10], got f32[5, 10]"] = { "text", rille.ones({ 5, 10 }) },
      ["pooled must be [3, 6], got f32[2, 6]"] = { "pooled", rille.ones({ 2, 6 }) },
      ["timestep must be [3], got f32[2]"] = { "timestep", { 0.5, 0.5 } },
      ["timestep must be a number from 0 to 1, got 900"] = { "timestep", 900 },
      ["timestep must be a number from 0 to 1, got 978"] = { "timestep", { 1, 978, 1 } },
      ["image_ids must be [7, 3], got f32[6, 3]"] = { "image_ids", rille.flow.image_ids(2, 3) },
      ["needs guidance, such as 3.5"] = { "guidance" },
      ['unknown option "img_ids"; did you mean "image_ids"?'] = { "img_ids", 1 },
    }) do
      local given = inputs()
      given[change[1]] = change[2]
      refuses(message, model.forward, model, given)
    end
  end)

  it("refuses a config that is not its own", function()
    for message, change in pairs({
      ["axes_dims_rope must be three even numbers that add up to 12"] = { "axes_dims_rope", { 4, 4, 6 } },
      ["patch_size = 2 is not supported"] = { "patch_size", 2 },
      ['(_class_name "SD3Transformer2DModel") is not supported'] = { "_class_name", "SD3Transformer2DModel" },
    }) do
      local config = load().config
      config[change[1]] = change[2]
      refuses(message, models.new, config)
    end
    refuses(
      "describes an image classifier, where a flow-matching transformer is needed",
      models.load,
      flux.FOLDER .. "/classifier",
      { kind = "flow" }
    )
  end)
end)

describe("the decoder", function()
  local function load(folder)
    return models.load(folder or flux.FOLDER, { dtype = "f32", kind = "decoder" })
  end

  it("has the output of diffusers", function()
    assert.same({ 2, 3, 10, 6 }, load():decode(expected.z):shape())
    close(expected.decoded, load():decode(expected.z), 1e-4)
    refuses("decode: the latents must be [B, 2, h, w], got f32[2, 3, 4, 6]", load().decode, load(), expected.latents)
  end)

  it("makes pictures from z / scaling_factor + shift_factor", function()
    local pixels = ((expected.decoded:permute({ 1, 3, 4, 2 }) + 1) * 127.5):clamp(0, 255)
    close(pixels, load():pictures((expected.z - 0.2) * 0.6), 0.52)
  end)

  it("has the names and shapes of diffusers at FLUX.1's size", function()
    local config, lines = full_size("vae", "^decoder%.")
    assert.same(lines, shapes_of(models._outline_new(config)))
  end)

  it("is saved with the encoder that came with it, also over its own files", function()
    local folder = files.folder()
    load():save(folder, { shard_bytes = 5e4 })
    load(folder):save(folder)
    local saved = rille.safetensors.load(folder .. "/diffusion_pytorch_model.safetensors")
    local index = json.read(flux.FOLDER .. "/vae/diffusion_pytorch_model.safetensors.index.json")
    for name, file in pairs(index.weight_map) do
      assert.equal(0, gap(rille.safetensors.open(flux.FOLDER .. "/vae/" .. file):read(name), saved[name]), name)
    end
  end)
end)

describe("the classifier", function()
  local model = models.load(flux.FOLDER .. "/classifier", { dtype = "f32" })
  local corner = expected.pictures:narrow(2, 1, 8):narrow(3, 1, 8)

  it("has the logits of transformers and its preprocessor", function()
    assert.same({ "fox, red fox", "sea", "cup", "dog" }, model.labels)
    close(expected.logits_of_corner, model:logits(corner), 1e-4)
    close(expected.logits, model:logits(expected.pictures), 0.05) -- a few resized pixels are one level off
  end)

  it("takes grey as three equal colours, and is saved with its preprocessor", function()
    local grey, folder = corner:narrow(4, 1, 1), files.folder()
    model:save(folder)
    close(model:logits(grey:expand({ 2, 8, 8, 3 })), models.load(folder, { dtype = "f32" }):logits(grey))
  end)
end)

describe("a pipeline on the hub #cpu", function()
  it("gives each model from its folder, and nothing else is fetched", function()
    local served = { ["model_index.json"] = "{}", ["text_encoder/model.safetensors"] = "large" }
    for _, part in ipairs({ "transformer", "vae" }) do
      for _, name in ipairs(fs.list(flux.FOLDER .. "/" .. part)) do
        served[part .. "/" .. name] = fs.read(("%s/%s/%s"):format(flux.FOLDER, part, name))
      end
    end
    local restore, hub = http_server.clean_environment(), mock_hub.start(served)
    finally(function()
      restore()
      hub.close()
    end)
    function hub.alter(_, reply) -- as some mirrors do, which answer alike for a missing file and a missing model
      return reply.status == 404 and { status = 404 } or reply
    end
    uv.os_setenv("HF_ENDPOINT", hub.server.url)
    uv.os_setenv("HF_HOME", files.folder())
    assert.matches("org/model/transformer (FluxTransformer2DModel", tostring(models.load("org/model")), 1, true)
    close(expected.decoded, models.load("org/model", { subfolder = "vae", dtype = "f32" }):decode(expected.z), 1e-4)
    for _, request in ipairs(hub.server.requests) do
      assert.not_matches("text_encoder", request.path)
    end
  end)
end)
