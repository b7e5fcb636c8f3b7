local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local memory = require("support.memory")
local refuses = require("support.refuses")
local rille = require("rille")

local gap = fixtures.gap

local function load_f32(folder)
  return fixtures.load(folder, "f32")
end

local function with_config(name, edit)
  return fixtures.copy(name, { ["config.json"] = edit })
end

local function gradients(model, loss)
  loss:backward()
  return fixtures.take_gradients(model)
end

-- f32 rounding through two layers stays near 1e-5; the wrong form of GELU would already show as 8e-4.
local F32_TOLERANCE = 1e-4

for _, name in ipairs({ "llama", "llama3", "qwen2", "qwen3", "gpt2", unpack(fixtures.FAMILIES) }) do
  describe("the " .. name .. " model", function()
    local folder = fixtures.path(name)
    local case = rille.json.read(folder .. "/expected.json")
    local expected = rille.safetensors.load(folder .. "/expected.safetensors")

    for _, recompute in ipairs({ false, true }) do
      it("has transformers' log-probs, entropy and gradients" .. (recompute and " when recomputing" or ""), function()
        local model = load_f32(folder)
        local logprobs, entropy =
          model:logprobs(case.sequences, { temperature = case.temperature, recompute = recompute })
        assert.is_true(gap(logprobs, expected.logprobs) < F32_TOLERANCE)
        assert.is_true(gap(entropy, expected.entropy) < F32_TOLERANCE)
        local loss = (logprobs * expected.weights):sum()
        loss:backward()
        fixtures.assert_gradients(model, expected, F32_TOLERANCE)
      end)
    end

    it("continues a prompt greedily as transformers does", function()
      local options = { temperature = 0, max_new_tokens = #case.greedy.tokens, ignore_eos = true }
      local sample = rille.rollout.new(load_f32(folder)):generate({ case.greedy.prompt }, options)[1]
      assert.same({ unpack(case.greedy.tokens) }, sample.tokens)
    end)

    it("points its bf16 gradients the way of the f32 ones", function()
      local model = fixtures.load(folder)
      local loss = (model:logprobs(case.sequences, { temperature = case.temperature }) * expected.weights):sum()
      local product, ours, theirs = 0, 0, 0
      for parameter, grad in pairs(gradients(model, loss)) do
        local exact = expected["grad." .. parameter]
        product = product + (grad * exact):sum():item()
        ours, theirs = ours + grad:square():sum():item(), theirs + exact:square():sum():item()
      end
      assert.is_true(product / math.sqrt(ours * theirs) > 0.99)
    end)

    it("gives the same log-probs after training, saving and loading", function()
      local model, saved = fixtures.load(folder), files.folder()
      local before = model:logprobs(case.sequences)
      before:sum():backward()
      rille.optim.adamw(model, { lr = 0.01 }):step()
      model:save(saved)
      local after = model:logprobs(case.sequences)
      assert.is_true(after:sum():item() < before:sum():item())
      assert.same(after:totable(), fixtures.load(saved):logprobs(case.sequences):totable())
      assert.equal("bfloat16", rille.json.read(saved .. "/config.json").dtype)
    end)
  end)
end

describe("a model", function()
  local model = load_f32(fixtures.path("llama"))

  it("lists its parameters in name order, and a tied one once", function()
    local names = {}
    for name in model:parameters() do
      assert.is_true(#names == 0 or names[#names] < name)
      assert.not_equal("lm_head.weight", name)
      names[#names + 1] = name
    end
    assert.equal(2 * 9 + 2, #names)
  end)

  it("attends to and trains on tokens that equal the pad and end token", function()
    local whole = model:logprobs({ { 1, 9, 2, 1, 7, 2 } }):totable()
    local completion = model:completion_logprobs({ { prompt = { 1, 9, 2, 1 }, completions = { { 7, 2 } } } }):totable()
    assert.same({ whole[4], whole[5] }, completion)
    local other = model:completion_logprobs({ { prompt = { 1, 9, 3, 1 }, completions = { { 7, 2 } } } }):totable()
    assert.not_same(completion, other)
  end)

  it("gives shared prefixes the log-probs and gradients of separate sequences", function()
    local groups = {
      { prompt = { 5, 6, 7, 8 }, completions = { { 9, 10, 11 }, { 9, 12 }, { 9, 10, 11 }, {}, { 13 } } },
      { prompt = { 5, 6, 20 }, completions = { { 9, 10 } } },
    }
    local apart = {}
    for _, group in ipairs(groups) do
      for _, completion in ipairs(group.completions) do
        apart[#apart + 1] = model:completion_logprobs({ { prompt = group.prompt, completions = { completion } } })
      end
    end
    local shared, weights = model:completion_logprobs(groups), rille.randn({ 11 }, { seed = 1 })
    assert.same(rille.cat(apart):totable(), shared:totable())
    local expected = gradients(model, (rille.cat(apart) * weights):sum())
    for name, grad in pairs(gradients(model, (shared * weights):sum())) do
      assert.is_true(gap(grad, expected[name]) < 1e-5 * expected[name]:abs():max():item(), name)
    end
  end)

  it("keeps fewer activations when it recomputes", function()
    local ids = rille.arange(250):totable()
    local function held(recompute)
      local bytes, logprobs = memory.added_by(function()
        return model:logprobs({ ids }, { recompute = recompute })
      end)
      gradients(model, logprobs:sum())
      return bytes
    end
    held(false) -- packs the weights
    assert.is_true(held(true) < held(false) / 2)
  end)

  it("saves the tokenizer and chat template that it came with", function()
    local saved, messages = files.folder(), { { role = "user", content = "hi" } }
    model:save(saved)
    assert.equal(
      rille.tokenizer.load(fixtures.path("llama")):chat(messages),
      rille.tokenizer.load(saved):chat(messages)
    )
  end)

  it("refuses bad sequences by number", function()
    refuses(
      "sequence 2: token 3 must be an integer from 0 to 271, got 272",
      model.logprobs,
      model,
      { { 1 }, { 1, 2, 272 } }
    )
    refuses("sequence 1 must be a list, got 1", model.logprobs, model, { 1, 2 })
    refuses("sequences must be a list, got a tensor", model.logprobs, model, rille.ones({ 1, 3 }, { dtype = "i32" }))
    refuses("groups must be a list", model.completion_logprobs, model, { prompt = { 1 }, completions = { { 2 } } })
    refuses("call it with a colon", model.logprobs, { { 1, 2 } })
    refuses("sequence 1 is empty", model.logprobs, model, { {} })
    refuses("the model takes at most", model.logprobs, model, { rille.ones({ model.max_length + 1 }):totable() })
    refuses("the prompt is empty", model.completion_logprobs, model, { { prompt = {}, completions = { { 1 } } } })
    refuses('did you mean "temperature"', model.logprobs, model, { { 1, 2 } }, { temprature = 1 })
  end)
end)

describe("loading a model", function()
  local sequences = rille.json.read(fixtures.path("llama3") .. "/expected.json").sequences

  it("reads the older spelling of a config alike", function()
    local older = with_config("llama3", function(config)
      local rope = config.rope_parameters
      config.rope_theta, config.rope_scaling, config.rope_parameters, rope.rope_theta = rope.rope_theta, rope, nil, nil
      config.torch_dtype, config.dtype = config.dtype, nil
    end)
    assert.same(
      load_f32(fixtures.path("llama3")):logprobs(sequences):totable(),
      load_f32(older):logprobs(sequences):totable()
    )
  end)

  it("reads GPT-2's own names, which have no prefix and include a mask", function()
    local folder, weights = fixtures.copy("gpt2"), { ["h.0.attn.bias"] = rille.ones({ 1, 1, 4, 4 }) }
    for name, tensor in pairs(rille.safetensors.load(folder .. "/model.safetensors")) do
      weights[name:match("^transformer%.(.*)")] = tensor
    end
    rille.safetensors.save(folder .. "/model.safetensors", weights)
    assert.same(
      load_f32(fixtures.path("gpt2")):logprobs(sequences):totable(),
      load_f32(folder):logprobs(sequences):totable()
    )
  end)

  for expected, changes in pairs({
    ['rope_type = "dynamic" is not supported'] = { rope_parameters = { rope_type = "dynamic" } },
    ['type = "dynamic" is not supported'] = { rope_scaling = { type = "dynamic" } },
    ['"MambaForCausalLM" (model_type "mamba")'] = { model_type = "mamba", architectures = { "MambaForCausalLM" } },
    ['"LlamaForTokenClassification"'] = { architectures = { "LlamaForTokenClassification" } },
    ['hidden_act = "relu" is not supported'] = { hidden_act = "relu" },
    ["quantized weights"] = { quantization_config = { bits = 4 } },
    ['config.json: hidden_size must be an integer from 1 to 2147483647, got "32"'] = { hidden_size = "32" },
    ["must be a multiple of num_key_value_heads (3)"] = { num_key_value_heads = 3 },
    ["but config.json calls for [41, 32]"] = { intermediate_size = 41 },
    ["the weights lack model.layers.2."] = { num_hidden_layers = 3 },
    ["holds model.layers.1.input_layernorm.weight, for which"] = { num_hidden_layers = 1 },
  }) do
    it("says: " .. expected, function()
      local folder = with_config("llama", function(config)
        for key, value in pairs(changes) do
          config[key] = value
        end
      end)
      refuses(expected, rille.models.load, folder)
    end)
  end

  it("names a file that is missing or cut short", function()
    refuses("has no config.json", rille.models.load, files.folder())
    local folder = fixtures.copy("llama")
    fs.truncate(folder .. "/model.safetensors", 50000)
    refuses("bytes too soon", rille.models.load, folder)
    fs.remove(folder .. "/model.safetensors")
    refuses("has neither model.safetensors nor", rille.models.load, folder)
    folder = fixtures.copy("llama3")
    fs.remove(folder .. "/model-00002-of-00003.safetensors")
    refuses("model-00002-of-00003.safetensors: no such file", rille.models.load, folder)
  end)

  it("names a weight that is not finite", function()
    local folder = fixtures.copy("llama")
    local weights = rille.safetensors.load(folder .. "/model.safetensors")
    weights["model.norm.weight"][3] = 0 / 0
    rille.safetensors.save(folder .. "/model.safetensors", weights)
    refuses("model.norm.weight holds NaN", rille.models.load, folder)
  end)

  it("keeps an index from naming files outside its folder", function()
    local folder = fixtures.copy("llama3", {
      ["model.safetensors.index.json"] = function(index)
        index.weight_map["lm_head.weight"] = "../elsewhere.safetensors"
      end,
    })
    refuses("not a file in its folder", rille.models.load, folder)
  end)
end)
