-- An adapter's folder in the place of a model's.
local Source = require("rille.models.source")
local chats = require("support.chats")
local command = require("support.command")
local files = require("support.files")
local fixtures = require("support.models")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local merged = require("support.merged")
local mock_hub = require("support.mock_hub")
local numbers = require("support.numbers")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")
local uv = require("luv")

local ADAPTERS, LLAMA = "tests/fixtures/adapters/", uv.fs_realpath(fixtures.path("llama"))
local SEQUENCES = { { 1, 20, 21, 22, 23, 24, 25 }, { 1, 20, 21, 90, 2 } }
local SFT = { reward = false, ["max-new-tokens"] = false }

local function assert_as_peft(name, model)
  local case = json.read(fixtures.path(name:match("^%w+")) .. "/expected.json")
  local expected = rille.safetensors.load(ADAPTERS .. name .. "/expected.safetensors")
  local logprobs = model:logprobs(case.sequences, { temperature = case.temperature })
  assert.is_true(fixtures.gap(logprobs, expected.logprobs) < 1e-4)
  logprobs:backward(expected.weights)
  fixtures.assert_gradients(model, expected, 1e-4)
end

-- The tiny Llama's adapter with these keys changed, in a new folder or the one given.
local function adapter(changes, folder)
  folder = folder or files.folder()
  local config =
    merged(json.read(ADAPTERS .. "llama/adapter_config.json"), { base_model_name_or_path = LLAMA }, changes)
  fs.write(folder .. "/adapter_config.json", json.encode(config))
  fs.write(folder .. "/adapter_model.safetensors", fs.read(ADAPTERS .. "llama/adapter_model.safetensors"))
  return folder
end

local function load(name)
  return rille.models.load(name, { dtype = "f32" })
end

describe("an adapter's folder", function()
  for _, name in ipairs({ "llama", "gpt2", "qwen2-subset" }) do
    it("brings its base, and gives PEFT's log-probs and gradients in " .. name, function()
      assert_as_peft(name, load(ADAPTERS .. name))
    end)
  end

  it("has the model beside it as its base, whichever it names", function()
    local folder = adapter({ base_model_name_or_path = "/no/such/base" }, fixtures.copy("llama"))
    local model, saved = load(folder), files.folder()
    assert_as_peft("llama", model)
    model:save_adapter(saved)
    assert.equal(uv.fs_realpath(folder), json.read(saved .. "/adapter_config.json").base_model_name_or_path)
    assert_as_peft("llama", load(saved)) -- and the base's own adapter is not added a second time
  end)

  it("is not written beside a merged model, in either order", function()
    local model, first, second = load(adapter()), files.folder(), files.folder()
    model:save(first)
    refuses("holds a model, which would become the adapter's base", model.save_adapter, model, first)
    model:save_adapter(second)
    refuses("holds an adapter, which would be added to the saved model", model.save, model, second)
  end)

  it("stays at hand as it was loaded, while it is trained", function()
    local model = rille.models.load(adapter())
    local before, optimizer = model:logprobs(SEQUENCES), rille.optim.adamw(model, { lr = 0.02 })
    before:sum():backward()
    optimizer:step()
    assert.is_true(fixtures.gap(before, (model:logprobs(SEQUENCES))) > 0.1)
    numbers.close(before, (model:logprobs(SEQUENCES, { adapter = "initial" })), 0)
    local base = rille.models.load(LLAMA)
    local plain = base:logprobs(SEQUENCES)
    numbers.close(plain, (model:logprobs(SEQUENCES, { adapter = false })), 0)
    base:load_adapter(adapter())
    numbers.close(plain, (base:logprobs(SEQUENCES, { adapter = "initial" })), 0)
    refuses('adapter must be true, false or "initial"', model.logprobs, model, SEQUENCES, { adapter = "ref" })
  end)

  it("says what to edit where its base does not load", function()
    local quantized = fixtures.copy("llama", {
      ["config.json"] = function(config)
        config.quantization_config = { quant_method = "bitsandbytes" }
      end,
    })
    for cause, base in pairs({
      ["there is no folder ./moved/base"] = "./moved/base",
      ["there is no folder /no/such/base"] = "/no/such/base",
      ["names no base model"] = json.null,
      ["is quantized; name the model that it was made from"] = quantized,
      ["has no config.json"] = adapter(),
    }) do
      local folder = adapter({ base_model_name_or_path = base })
      for _, loader in ipairs({ rille.models.load, rille.tokenizer.load }) do
        refuses(cause, loader, folder)
        refuses(('set "base_model_name_or_path" in %s/adapter_config.json'):format(folder), loader, folder)
      end
    end
  end)

  it("is refused if it is a pickle, or more than plain LoRA", function()
    local folder = adapter()
    fs.rename(folder .. "/adapter_model.safetensors", folder .. "/adapter_model.bin")
    refuses("has its adapter as a pickle", rille.models.load, folder)
    refuses("use_dora = true is not supported", rille.models.load, adapter({ use_dora = true }))
  end)

  it("has its base's tokenizer, under whatever part of one was saved beside it", function()
    local function described(folder)
      local tokenizer = rille.tokenizer.load(folder)
      return { tokenizer:chat({ { role = "user", content = "u" } }), tokenizer.eos_id }
    end
    local function assert_tokenizer(expected, folder)
      local saved = files.folder()
      load(folder):save(saved)
      assert.same({ expected, expected }, { described(folder), described(saved) })
    end
    local folder = adapter()
    assert_tokenizer(described(LLAMA), folder)
    fs.write(folder .. "/chat_template.jinja", "from a file")
    assert_tokenizer({ "from a file", 2 }, folder)
    fs.remove(folder .. "/chat_template.jinja")
    fs.write(folder .. "/tokenizer_config.json", '{"eos_token": "<|endoftext|>", "chat_template": "from the config"}')
    assert_tokenizer({ "from the config", 0 }, folder)
    rille.tokenizer.load(chats.model("whole")):save(folder)
    assert_tokenizer({ "whole", 2 }, folder)
  end)

  it("is decided by its own files and its base's", function()
    local folder, expected = uv.fs_realpath(adapter()), {}
    fs.write(folder .. "/README.md", "no part of the model")
    for _, file in ipairs(fs.list(LLAMA)) do
      if not file:match("^expected") then
        table.insert(expected, LLAMA .. "/" .. file)
      end
    end
    assert.same(expected, Source.files(fixtures.path("llama")))
    table.insert(expected, folder .. "/adapter_config.json")
    table.insert(expected, folder .. "/adapter_model.safetensors")
    table.sort(expected)
    assert.same(expected, Source.files(folder))
  end)
end)

describe("an adapter and the hub", function()
  local SCRIPT = [[
    local model = rille.models.load(arg[1], { dtype = "f32" })
    rille.tokenizer.load(arg[1])
    model:save_adapter(arg[2])
    local paths = require("rille.models.source").files(arg[1])
    print(rille.json.encode({ model:logprobs(rille.json.decode(arg[3])):totable(), #paths }))
  ]]

  -- Loads `name` while the hub has the files of `folder`, and gives the config that its adapter is saved with.
  local function assert_loads(name, folder, revision)
    local served, saved = {}, files.folder()
    for _, file in ipairs(fs.list(folder)) do
      served[file] = fs.read(folder .. "/" .. file)
    end
    local hub = mock_hub.start(served)
    finally(hub.close)
    if revision then
      hub.refs[revision], hub.main = hub.main, mock_hub.SECOND
      hub.commits[hub.main] = {}
    end
    local env =
      { HF_ENDPOINT = hub.server.url, HF_HUB_CACHE = files.folder(), HF_HUB_OFFLINE = false, HF_TOKEN = false }
    local child = command.run({ "-e", SCRIPT, name, saved, json.encode(SEQUENCES) }, { env = env })
    assert.equal(0, child.status, child.stderr)
    local logprobs, count = unpack(json.decode(child.stdout))
    numbers.close(logprobs, (load(adapter()):logprobs(SEQUENCES)), 1e-5)
    assert.equal(#Source.files(adapter()), count)
    return json.read(saved .. "/adapter_config.json")
  end

  it("loads by its hub name", function()
    assert.equal(LLAMA, assert_loads("org/model", adapter()).base_model_name_or_path)
  end)

  it("loads its base by its hub name", function()
    local config = assert_loads(adapter({ base_model_name_or_path = "org/model" }), LLAMA)
    assert.equal("org/model", config.base_model_name_or_path)
  end)

  it("loads its base at the revision that it names, and names that again", function()
    local config = assert_loads(adapter({ base_model_name_or_path = "org/model", revision = "v1" }), LLAMA, "v1")
    assert.same({ "org/model", "v1" }, { config.base_model_name_or_path, config.revision })
  end)

  it("goes onto a model offline, from a cache in which PEFT has put only its two files", function()
    local cache = files.folder()
    local repository = cache .. "/models--org--model"
    fs.make_folder(repository .. "/refs")
    fs.write(repository .. "/refs/main", mock_hub.FIRST)
    fs.make_folder(repository .. "/snapshots/" .. mock_hub.FIRST)
    adapter({}, repository .. "/snapshots/" .. mock_hub.FIRST)
    local script = 'rille.models.load(arg[1]):load_adapter("org/model")'
    local child = command.run({ "-e", script, LLAMA }, { env = { HF_HUB_CACHE = cache, HF_HUB_OFFLINE = "1" } })
    assert.equal(0, child.status, child.stderr)
  end)
end)

describe("--model ADAPTER", function()
  local function config_of(run)
    return json.read(run.out .. "/config.json")
  end

  for _, recipe in ipairs({ "grpo", "ppo" }) do
    it("trains that adapter on from no KL, and resumes to the bit, in " .. recipe, function()
      local flags = { model = adapter(), beta = 0.05, steps = 4, ["save-every"] = 2 }
      flags["keep-activations"] = recipe == "grpo" and 0
      local whole = recipes.complete(recipe, flags).out
      local lines = recipes.lines(whole .. "/metrics.jsonl", "kl")
      assert.equal(0, lines[1].kl)
      assert.is_true(math.abs(lines[4].kl) > 1e-3)
      assert.equal(0, lines[4].logprob_mismatch)
      local config = json.read(whole .. "/final/adapter/adapter_config.json")
      assert.same({ LLAMA, 4, 6 }, { config.base_model_name_or_path, config.r, config.lora_alpha })

      local out = recipes.complete(recipe, merged(flags, { steps = 2 })).out
      recipes.complete(recipe, merged(flags, { out = out, resume = true }))
      recipes.assert_same_run(whole, out, 4)
    end)
  end

  it("has LoRA's learning rate, and starts from the adapter's own matrices", function()
    for recipe, flags in pairs({ sft = SFT, grpo = {}, ppo = {} }) do
      local run = recipes.complete(recipe, merged(flags, { model = adapter(), lr = false, steps = 0, dtype = "f32" }))
      assert.same({ 2e-4, 4, 6 }, { config_of(run).lr, config_of(run).lora, config_of(run).lora_alpha })
      assert_as_peft("llama", load(run.out .. "/final/adapter"))
    end
  end)

  it("keeps the layers and the scale of a rank-stabilised adapter on some layers", function()
    local folder = files.folder()
    for _, file in ipairs({ "/adapter_config.json", "/adapter_model.safetensors" }) do
      fs.write(folder .. file, fs.read(ADAPTERS .. "qwen2-subset" .. file))
    end
    rille.tokenizer.load(LLAMA):save(folder)
    local flags = merged(SFT, { model = folder, lr = 0, dtype = "f32", steps = 1 })
    local out = recipes.complete("sft", flags).out
    recipes.complete("sft", merged(flags, { out = out, resume = true, steps = 2 }))
    assert_as_peft("qwen2-subset", load(out .. "/final/adapter"))
    assert_as_peft("qwen2-subset", load(out .. "/checkpoints/step-2"))
  end)

  it("refuses another --lora or --lora-alpha, and takes the same", function()
    for text, flags in pairs({
      ["--lora 8 does not fit .* whose rank is 4"] = { lora = 8 },
      ["--lora%-alpha 8 does not fit .* is 6"] = { ["lora-alpha"] = 8 },
    }) do
      local child = recipes.run("grpo", merged(flags, { model = adapter() }))
      assert.equal(2, child.status)
      assert.matches(text, child.stderr)
    end
    recipes.complete("grpo", { model = adapter(), lora = 4, steps = 0 })
    recipes.complete("grpo", { model = adapter(), ["lora-alpha"] = 6, steps = 0 })
  end)

  it("samples in rollout what the merged model does", function()
    local folder, tokens = files.folder(), {}
    load(adapter()):save(folder)
    for i, model in ipairs({ adapter(), folder, LLAMA }) do
      local out = recipes.complete("rollout", { model = model, dtype = "f32", steps = 1 }).out
      tokens[i] = {}
      for j, sample in ipairs(recipes.lines(out .. "/samples.jsonl")) do
        tokens[i][j] = sample.tokens
      end
    end
    assert.same(tokens[2], tokens[1])
    assert.are_not.same(tokens[3], tokens[1])
  end)

  it("is refused for training, but not for sampling, where it could not learn its end token", function()
    local base = chats.with_untrained_end()
    fs.write(base .. "/generation_config.json", '{"eos_token_id": 2}')
    fs.write(base .. "/tokenizer_config.json", '{"eos_token": "<|im_end|>"}')
    local folder = adapter({ base_model_name_or_path = base })
    assert.matches("is untrained in .* the merged model", recipes.run("sft", merged(SFT, { model = folder })).stderr)
    recipes.complete("rollout", { model = folder, steps = 1 })
  end)

  it("serves as PPO's critic", function()
    local out = recipes.complete("ppo", { critic = adapter(), steps = 1 }).out
    assert.is_true(recipes.lines(out .. "/metrics.jsonl")[1].critic_grad_norm > 0)
  end)

  it("goes on in flow_grpo from no KL, with its base pipeline's decoder", function()
    local first = flux.complete({ lora = 2, ["lora-alpha"] = 3, ["adapter-only"] = true, lr = 0.02, steps = 1 }).out
    local trained = rille.safetensors.load(first .. "/checkpoints/step-1/optimizer.safetensors")
    for name, weight in load(first .. "/final/adapter"):parameters() do
      assert.equal(weight:requires_grad(), trained["weight." .. name] ~= nil)
      if weight:requires_grad() then
        numbers.close(trained["weight." .. name], weight, 1e-7)
      end
    end
    local flags =
      { model = first .. "/final/adapter", ["adapter-only"] = true, beta = 0.1, accumulation = 6, lr = false }
    local run = flux.complete(flags)
    local lines, config = flux.metrics(run, "kl"), json.read(run.out .. "/final/adapter/adapter_config.json")
    assert.same({ 0, 3e-4 }, { lines[1].kl, lines[1].lr })
    assert.is_true(lines[2].kl > 0)
    assert.same({ uv.fs_realpath(flux.FOLDER), 2, 3 }, { config.base_model_name_or_path, config.r, config.lora_alpha })

    fs.remove(first .. "/final/adapter/adapter_config.json")
    refuses("holds a LoRA adapter for diffusers, which names no base", load, first .. "/final/adapter")
  end)
end)
