-- A flow model's adapters: those that Rille saved, and those that diffusers did.
local files = require("support.files")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local LORAS, FILE = "tests/fixtures/flux_loras/", "/pytorch_lora_weights.safetensors"
local case, close = flux.expected("transformer"), numbers.close
local expected = rille.safetensors.load(LORAS .. "expected.safetensors")

local function load(name, dtype)
  return rille.models.load(name or flux.FOLDER, { dtype = dtype or "f32" })
end

local function adapted(name, dtype)
  local model = load(nil, dtype)
  model:load_adapter(name)
  return model
end

local function velocity(model, options)
  local inputs = {}
  for _, name in ipairs({ "latents", "text", "pooled", "timestep", "guidance", "image_ids", "text_ids" }) do
    inputs[name] = case[name]
  end
  return model:forward(inputs, options)
end

local function gap(first, second)
  return (first:to("f32") - second):abs():max():item()
end

describe("a FLUX adapter that Rille saved", function()
  for _, way in ipairs({ { "f32", 4, 0 }, { "f32", 3.3, 1e-5 }, { "bf16", 3.3, 0 } }) do
    local dtype, alpha, allowed = unpack(way)
    it(("gives the outputs of its model, in %s with alpha %g"):format(dtype, alpha), function()
      local model, folder = load(nil, dtype), files.folder()
      model:add_lora({ rank = 2, alpha = alpha })
      velocity(model):to("f32"):backward(case.weights)
      rille.optim.adamw(model, { lr = 0.05 }):step()
      local saved = velocity(model)
      assert.is_true(gap(saved, case.velocity) > 0.2)
      model:save_adapter(folder)
      for _, again in ipairs({ adapted(folder, dtype), load(folder, dtype) }) do
        assert.same(model.lora, again.lora)
        close(saved, velocity(again), allowed)
      end
    end)
  end

  it("loads from a run's final/adapter and its checkpoint, with the outputs of the merged model", function()
    local flags = { lora = 2, lr = 0.02, steps = 1 }
    local whole = flux.complete(flags).out
    local alone = flux.complete(flux.flags(flags, { ["adapter-only"] = true })).out
    local merged = velocity(load(whole .. "/final"))
    assert.is_true(gap(merged, case.velocity) > 0.05)
    for _, name in ipairs({ whole .. "/final/adapter", alone .. "/final/adapter", alone .. "/checkpoints/step-1" }) do
      close(merged, velocity(adapted(name)), 1e-4)
      close(merged, velocity(load(name)), 1e-4)
    end
    close(merged, velocity(adapted(alone .. "/final/adapter" .. FILE)), 1e-4)
    local continued = flux.complete({ model = alone .. "/final/adapter", steps = 0 }).out
    close(merged, velocity(load(continued .. "/final")))
    refuses("only an adapter; give " .. alone .. "/final/adapter", load, alone .. "/final")
    refuses("a run keeps its adapter in final/adapter", adapted, alone .. "/final")
  end)
end)

describe("a LoRA that diffusers saved", function()
  for _, name in ipairs({ "plain", "metadata", "bare" }) do
    it("gives its outputs from a folder or a file, and when saved again or merged: " .. name, function()
      local model, again, merged = adapted(LORAS .. name), files.folder(), files.folder()
      model:save_adapter(again)
      model:save(merged)
      local renamed = files.write("style.safetensors", fs.read(LORAS .. name .. FILE))
      for _, each in ipairs({ model, adapted(renamed), adapted(again), load(again), load(merged) }) do
        close(expected[name], velocity(each), 2e-4)
      end
      close(case.velocity, velocity(model, { adapter = false }), 2e-4)
    end)
  end

  it("keeps its outputs beside an adapter_config.json, which diffusers does not read", function()
    for _, name in ipairs({ "plain", "metadata" }) do
      local folder = files.folder()
      fs.write(folder .. FILE, fs.read(LORAS .. name .. FILE))
      fs.write(folder .. "/adapter_config.json", '{"r": 2, "lora_alpha": 16, "rank_pattern": {"to_k": 3}}')
      close(expected[name], velocity(adapted(folder)), 2e-4)
    end
  end)

  it("is trained on by flow_grpo once it names its base, in its own layers alone", function()
    local folder = files.folder()
    adapted(LORAS .. "metadata"):save_adapter(folder)
    local run = flux.complete({ model = folder, beta = 0.1, accumulation = 6, steps = 1, lr = 0.02 })
    assert.equal(0, flux.metrics(run, "kl")[1].kl)
    local before, after = rille.safetensors.load(folder .. FILE), run.out .. "/final/adapter"
    for name, weight in pairs(rille.safetensors.load(after .. FILE)) do
      assert.is_true(gap(weight, before[name]) > 0, name)
    end
    close(velocity(load(run.out .. "/final")), velocity(adapted(after)), 1e-4)
  end)

  it("is refused with the cause if a tensor would be left out, and the model stays as it was", function()
    local model, query, ones = load(), "transformer.transformer_blocks.0.attn.to_q", rille.ones({ 2, 24 })
    for _, refusal in ipairs({
      { "a text encoder's layer", "text_encoder.text_model.encoder.layers.0.self_attn.q_proj.lora_A.weight", ones },
      { "a text encoder's layer", "lora_te1_text_model_encoder_layers_0_mlp_fc1.lora_down.weight", ones },
      { "kohya's name", "lora_unet_double_blocks_0_img_attn_proj.lora_down.weight", ones },
      { "kohya's name", query .. ".lora_down.weight", ones },
      { "alpha as kohya stores it", query .. ".alpha", rille.tensor(4) },
      { "the original FLUX code", "diffusion_model.double_blocks.0.img_attn.qkv.lora_A.weight", ones },
      { "part of DoRA", query .. ".lora_magnitude_vector", ones },
      { "an adapter's bias", query .. ".lora_B.bias", ones },
      { "adapts proj_out, and Rille adapts only the blocks'", "transformer.proj_out.lora_A.weight", ones },
      { "adapts transformer_blocks.9.attn.to_q, which", query:gsub("0", "9") .. ".lora_A.weight", ones },
      { "no LoRA matrix", "transformer.transformer_blocks.0.attn.norm_q.weight", ones },
      { "no LoRA matrix", "transformer_blocks.0.attn.to_v.lora_A.weight", ones },
      { "lacks " .. query .. ".lora_A.weight", query .. ".lora_A.weight" },
      { "lacks " .. query .. ".lora_B.weight", query .. ".lora_B.weight" },
      { "is F32[2, 25], but this model and rank call for", query .. ".lora_A.weight", rille.ones({ 2, 25 }) },
      { "holds NaN", query .. ".lora_A.weight", ones * (0 / 0) },
    }) do
      local tensors, folder = rille.safetensors.load(LORAS .. "plain" .. FILE), files.folder()
      tensors[refusal[2]] = refusal[3]
      rille.safetensors.save(folder .. FILE, tensors)
      refuses(refusal[1], model.load_adapter, model, folder)
    end
    local dora = fs.read(LORAS .. "metadata" .. FILE):gsub('use_dora\\": false', 'use_dora\\": true ')
    refuses("use_dora = true is not supported", model.load_adapter, model, files.write("dora.safetensors", dora))
    refuses("absent.safetensors", model.load_adapter, model, "absent.safetensors")
    refuses("names no base; load that, and call its load_adapter", load, LORAS .. "plain")
    assert.is_nil(model.lora)
    close(velocity(load()), velocity(model))
  end)
end)
