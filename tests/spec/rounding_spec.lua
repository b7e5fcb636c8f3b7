local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local numbers = require("support.numbers")
local plain_rounding = require("support.rounding")
local refuses = require("support.refuses")
local rille = require("rille")
local rounding = require("rille.tensor.rounding")

local close, stochastic_round = numbers.close, rille.kernels.get("stochastic_round")

local SEQUENCES = { { 1, 20, 21, 22, 23, 24, 25 }, { 1, 20, 21, 90, 2 } }

local function rounded(values, name)
  return rounding.to(values, "bf16", name or "w"):to("f32")
end

local function train(model, optimizer)
  for _ = 1, 2 do
    model:logprobs(SEQUENCES):sum():backward()
    optimizer:step()
  end
end

describe("stochastic rounding", function()
  it("agrees with plain Lua, at every size of value", function()
    local values = rille.randn({ 5, 421 }, { seed = 1 }) * ((rille.rand({ 5, 421 }, { seed = 2 }) - 0.55) * 180):exp()
    close(plain_rounding(values, "model.norm.weight"), rounded(values, "model.norm.weight"))
  end)

  -- Checkpoints hold only the f32 weights, so these bits must stay as they are. The name's SHA-256 starts with
  -- 50e721e4, and the first eight elements get the bits 7f1b db07 12d8 8984 8c47 65fc cd26 76e7.
  it("has the bits that were worked out for the name w", function()
    close({ 0, 1, 0, 1, 1, 0, 1, 0 }, (rounded(rille.full({ 8 }, 1 + 2 ^ -8)) - 1) * 2 ^ 7)
  end)

  it("goes up in the share of elements that makes it unbiased, in each row and column too", function()
    local SIDE = 256
    for _, share in ipairs({ 1 / 64, 0.3, 0.5, 0.95 }) do
      for _, sign in ipairs({ 1, -1 }) do
        local went_up = (rounded(rille.full({ SIDE, SIDE }, sign * (1 + share * 2 ^ -7))) * sign - 1) * 2 ^ 7
        local deviation = math.sqrt(share * (1 - share) / SIDE)
        assert.equal(0, (went_up * (1 - went_up)):abs():max():item())
        assert.near(share, went_up:mean():item(), 4 * deviation / math.sqrt(SIDE))
        for dim = 1, 2 do
          assert.near(deviation, (went_up:mean(dim) - share):square():mean():sqrt():item(), 0.2 * deviation)
        end
      end
    end
  end)

  it("rounds two parameters independently", function()
    local halfway = rille.full({ 2 ^ 14 }, 1 + 2 ^ -8)
    local agree = rounded(halfway, "layers.0.weight"):eq(rounded(halfway, "layers.1.weight"))
    assert.near(0.5, agree:to("f32"):mean():item(), 0.02)
  end)

  it("leaves each bf16 as it is, NaN and the infinities too", function()
    local values = { 0 / 0, math.huge, -math.huge }
    for exponent = -133, 120 do
      for _, digits in ipairs({ 0, 1, -1, 127, 128, -129, 255, -255 }) do
        values[#values + 1] = digits * 2 ^ exponent
      end
    end
    close(values, rounded(rille.tensor(values)))
  end)

  it("keeps the largest f32 finite, and a NaN of any bits a NaN", function()
    local largest = rille.tensor({ 1, -1 }):expand({ 50, 2 })
    close(largest * (255 * 2 ^ 120), rounded(largest * (2 ^ 128 - 2 ^ 104)))
    local path = files.folder() .. "/nan.safetensors"
    rille.safetensors.save(path, { x = rille.zeros({ 40 }) })
    fs.write(path, fs.read(path):sub(1, -161) .. ("\1\0\128\127\255\255\255\255"):rep(20))
    close(rille.full({ 40 }, 0 / 0), rounded(rille.safetensors.load(path).x))
  end)

  it("gives a shard of any columns the bits that they have in the whole", function()
    local whole, key = rille.randn({ 70, 57 }, { seed = 3 }), rounding.keys("w").key
    for _, width in ipairs({ 1, 19, 57 }) do
      local function shard_of(tensor)
        return tensor:narrow(2, 58 - width, width):reshape({ 70 * width }):narrow(1, 24, 69 * width - 30)
      end
      local out = rille.zeros(shard_of(whole):shape(), { dtype = "bf16" })
      stochastic_round(out, shard_of(whole), key + 57 - width, 23, width, 57 - width)
      close(shard_of(rounded(whole)), out)
    end
  end)

  it("refuses a place that no weight has", function()
    local out = rille.zeros({ 2 }, { dtype = "bf16" })
    refuses("must not be negative", stochastic_round, out, rille.ones({ 2 }), 0, 0, -1)
  end)
end)

describe("a bf16 weight under AdamW", function()
  it("follows its master on average from the first update, which is far below half a step", function()
    local weight = rille.full({ 2 ^ 14 }, 1.5, { dtype = "bf16", requires_grad = true })
    weight:sum():backward()
    rille.optim.adamw({ weight }, { lr = 2 ^ -11 }):step()
    assert.near(2 ^ -11, (1.5 - weight:to("f32")):mean():item(), 2 ^ -11 * 0.1)
  end)

  it("stays near 0 after an application has cleared its memory", function()
    local weight = rille.full({ 1000 }, 1.5, { dtype = "bf16", device = "cpu", requires_grad = true })
    local optimizer = rille.optim.adamw({ weight }, { lr = 2 ^ -8 })
    for _ = 1, 2 do
      weight:sum():backward()
      optimizer:step()
      assert.equal(1, weight:isfinite():all():item())
      require("ffi").fill(require("rille.tensor.handle").pointer(weight), 2000)
    end
    assert.is_true(optimizer:state()["weight.1"]:abs():max():item() < 1e-38)
  end)

  it("is rounded by its name in the model, whatever the optimizer calls it", function()
    local model = rille.models.load(fixtures.path("llama"))
    local weight = model._weights["model.norm.weight"]
    local optimizer = rille.optim.adamw({ mine = weight }, { lr = 1e-3 })
    train(model, optimizer)
    close(plain_rounding(optimizer:state()["weight.mine"], "model.norm.weight"), weight)
  end)

  it("has the same bits when it is trained, restored, and loaded from its masters", function()
    local model, folder = rille.models.load(fixtures.path("gpt2")), fixtures.copy("gpt2")
    local optimizer, masters = rille.optim.adamw(model, { lr = 1e-4 }), {}
    train(model, optimizer)
    for key, tensor in pairs(optimizer:state()) do
      if key:match("^weight%.") then
        masters[key:gsub("^weight%.transformer%.", "")] = tensor -- as GPT-2's own files name them
      end
    end
    rille.safetensors.save(folder .. "/model.safetensors", masters)
    local loaded, restored = rille.models.load(folder), rille.models.load(fixtures.path("gpt2"))
    rille.optim.adamw(restored):load_state(optimizer:state())
    for name, weight in model:parameters() do
      close(plain_rounding(optimizer:state()["weight." .. name], name), weight, 0, name)
      close(weight, loaded._weights[name], 0, name)
      close(weight, restored._weights[name], 0, name)
    end
  end)

  it("is its average's rounding during with_average, and its master's again afterwards", function()
    local weight = rille.ones({ 99 }, { dtype = "bf16", requires_grad = true })
    local optimizer = rille.optim.adamw({ w = weight }, { lr = 0.003, average = 0.5 })
    weight:sum():backward()
    optimizer:step()
    close(plain_rounding(optimizer:state()["average.w"], "w"), optimizer:with_average(numbers.flat, weight))
    close(plain_rounding(optimizer:state()["weight.w"], "w"), weight)
  end)
end)

describe("f32 weights that are loaded as bf16", function()
  it("have the same bits in a range as in the whole", function()
    local model, weights = rille.models._outline(fixtures.path("llama"))
    local name = "model.layers.1.mlp.up_proj.weight"
    local stored = rille.safetensors.load(fixtures.path("llama") .. "/model.safetensors")[name]
    local expected = plain_rounding(stored, name)
    assert.same({ "f32", "bf16" }, { stored:dtype(), model.dtype })
    close(expected, weights:read(name))
    close({ unpack(expected, 38, 137) }, weights:read(name, { skipped = 37, count = 100 }))
  end)

  it("are rounded by the model's names for them in an adapter, and so when they are trained on", function()
    local model, adapter = rille.models.load(fixtures.path("llama")), "tests/fixtures/adapters/llama"
    model:load_adapter(adapter)
    for key, matrix in pairs(rille.safetensors.load(adapter .. "/adapter_model.safetensors")) do
      local name = key:gsub("^base_model%.model%.", "")
      close(plain_rounding(matrix, name), model._weights[name], 0, name)
    end
    local name = "model.layers.0.self_attn.q_proj.lora_B.weight"
    local optimizer = rille.optim.adamw({ mine = model._weights[name] })
    train(model, optimizer)
    close(plain_rounding(optimizer:state()["weight.mine"], name), model._weights[name])
  end)
end)
