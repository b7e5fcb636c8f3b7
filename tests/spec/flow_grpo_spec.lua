local base64 = require("rille.base.digest").base64
local files = require("support.files")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local http_server = require("support.http_server")
local json = require("rille.base.json")
local numbers = require("support.numbers")
local png = require("support.png")
local recipes = require("support.recipes")
local rille = require("rille")

local function samples_of(run, key)
  return recipes.lines(run.out .. "/samples.jsonl", key)
end

local function assert_same_run(first, second)
  assert.same(flux.metrics(first), flux.metrics(second))
  assert.same(samples_of(first), samples_of(second))
  assert.is_true(fs.read(first.out .. flux.WEIGHTS) == fs.read(second.out .. flux.WEIGHTS))
end

local function first_weight(name)
  return rille.models.load(flux.FOLDER, { dtype = "f32" })._weights[name]:detach()
end

describe("flow_grpo", function()
  for _, oracle in ipairs(json.read(flux.FOLDER .. "/runs.json")) do
    it("has the metrics and updates of PyTorch and diffusers as " .. oracle.options.variant, function()
      local flags = {}
      for name, value in pairs(oracle.options) do
        flags[name:gsub("_", "-")] = value
      end
      local run = flux.complete(flags)
      for step, line in ipairs(flux.metrics(run)) do
        for name, value in pairs(oracle.metrics[step]) do
          numbers.close(value, line[name], 2e-6 + 1e-3 * math.abs(value), name)
        end
      end
      local change = rille.safetensors.load(run.out .. flux.WEIGHTS)["x_embedder.weight"]
        - first_weight("x_embedder.weight")
      -- Adam magnifies rounding in the few gradients near 0, so the changes are compared as a whole.
      assert.is_true(
        (change - rille.tensor(oracle.x_embedder_change)):abs():mean():item() < 0.005 * change:abs():mean():item()
      )
    end)
  end

  it("makes 540 evaluations of 12 samples, 16 steps, a fraction of 0.6 and 5 iterations", function()
    local counting = [[
      local FlowModel, count = require("rille.models.image.flow_model"), 0
      local forward = FlowModel.forward
      function FlowModel:forward(inputs, options)
        count = count + (rille.autograd.is_recording() and inputs.latents:size(1) or 0)
        return forward(self, inputs, options)
      end
    ]]
    local path =
      files.write("counting.lua", counting .. fs.read("recipes/flow_grpo.lua") .. 'print("evaluations", count)')
    local usual = { steps = 5, ["batch-size"] = false, ["group-size"] = false, ["sampling-steps"] = false, height = 4 }
    local run, orders = recipes.complete(path, flux.flags(usual)), {}
    assert.matches("evaluations\t540\n", run.stdout, 1, true)
    for _, sample in ipairs(samples_of(run)) do
      local steps = {}
      for _, t in ipairs(sample.timesteps) do
        steps[t] = true
      end
      assert.equal(9, #json.keys(steps))
      assert.is_nil(steps[16])
      orders[table.concat(sample.timesteps, " ")] = true
    end
    assert.equal(60, #json.keys(orders))
    assert.equal(15, rille.safetensors.load(run.out .. "/checkpoints/step-5/optimizer.safetensors").steps:item())
    local config = json.read(run.out .. "/config.json")
    assert.same(
      { 0.3, 3, 4, 3.5, 1 },
      { config.eta, config.shift, config.accumulation, config.guidance, config.max_grad_norm }
    )
  end)

  for _, model in ipairs({ { dtype = "f32" }, { dtype = "bf16" }, { dtype = "bf16", lora = 2, recompute = true } }) do
    it("has a ratio of exactly 1 before an update, whatever the batches: " .. json.encode(model), function()
      local rewards = {}
      for i, sizes in ipairs({ { 1, 1000, 1 }, { 1000, 1, 2 }, { 72, 90, 3 } }) do
        local flags = { ["rollout-tokens"] = sizes[1], ["micro-tokens"] = sizes[2], threads = sizes[3] }
        local lines = flux.metrics(flux.complete(flux.flags(model, flags, { accumulation = 6, epsilon = 0 })))
        for _, line in ipairs(lines) do
          assert.same({ 0, 0 }, { line.logprob_mismatch, line.clipped })
          assert.is_true(line.grad_norm > 0)
        end
        rewards[i] = lines[1].reward
      end
      assert.same({ rewards[1], rewards[1], rewards[1] }, rewards)
    end)
  end

  it("raises the reward, and draws the same prompts and seeds at each evaluation", function()
    local run = flux.complete({ steps = 20, ["eval-every"] = 10, ["group-size"] = 6, accumulation = 12, lr = 3e-3 })
    local evaluations = flux.metrics(run, "eval_reward")
    assert.is_true(evaluations[3].eval_reward > evaluations[1].eval_reward + 0.02, json.encode(evaluations))
    assert.same({ "step-0.png", "step-10.png", "step-20.png" }, fs.list(run.out .. "/grids"))
    local grid = rille.tensor(png.decode(fs.read(run.out .. "/grids/step-20.png")))
    assert.same({ 3 * 14 + 2, 4 * 22 + 2, 3 }, grid:shape())
    local samples, squares = samples_of(run, "evaluation"), 0
    local function tile(row, column)
      return grid:narrow(1, 14 * row - 11, 12):narrow(2, 22 * column - 19, 20) / 255
    end
    assert.near(samples[#samples].reward, tile(3, 4):select(3, 1):mean():item(), 1e-6)
    for row = 1, 3 do
      local total = 0
      for pair = 0, 15 do
        total = total + (tile(row, pair % 4 + 1) - tile(row, math.floor(pair / 4) + 1)):square():mean():item()
      end
      squares = squares + math.sqrt(total / 12)
    end
    assert.near(squares / 3, evaluations[3].eval_diversity, 1e-5)
    local frozen = flux.complete({ lr = 0, ["eval-every"] = 1 }).out .. "/grids/"
    assert.is_true(fs.read(frozen .. "step-0.png") == fs.read(frozen .. "step-2.png"))
  end)

  it("starts a prompt's samples from one noise, or each from its own", function()
    for first_noise, different in pairs({ shared = 2, own = 6 }) do
      local rewards = {}
      for _, sample in ipairs(samples_of(flux.complete({ steps = 1, eta = 1e-12, ["first-noise"] = first_noise }))) do
        rewards[sample.reward] = true
      end
      assert.equal(different, #json.keys(rewards))
    end
  end)

  for _, flags in ipairs({ { ema = 0.5, dtype = "bf16" }, { lora = 2, beta = 0.1, ["lr-schedule"] = "constant" } }) do
    it("resumes to the same bits: " .. json.encode(flags), function()
      flags = flux.flags(flags, { steps = 4, ["eval-every"] = 2, ["save-every"] = 2 })
      local half = flux.complete(flux.flags(flags, { steps = 2 }))
      assert_same_run(flux.complete(flags), flux.complete(flux.flags(flags, { out = half.out, resume = true })))
      assert.equal(flags.lora ~= nil, fs.kind(half.out .. "/final/adapter/pytorch_lora_weights.safetensors") ~= nil)
    end)
  end

  it("evaluates and saves the average of the weights, and trains as it would without", function()
    local flags = { accumulation = 6, ["eval-every"] = 1, ["save-every"] = 1 }
    local plain, averaged, name =
      flux.complete(flags), flux.complete(flux.flags(flags, { ema = 0.75 })), "x_embedder.weight"
    assert.same(flux.metrics(plain, "loss"), flux.metrics(averaged, "loss"))
    assert.are_not.same(flux.metrics(plain, "eval_reward")[3], flux.metrics(averaged, "eval_reward")[3])
    local average = first_weight(name)
    for step = 1, 2 do
      local path = ("%s/checkpoints/step-%d/optimizer.safetensors"):format(plain.out, step)
      average = average * 0.75 + rille.safetensors.load(path)["weight." .. name] * 0.25
    end
    numbers.close(average, rille.safetensors.load(averaged.out .. flux.WEIGHTS)[name], 1e-7)
  end)

  it("has a library that needs none of its own options, and logs the means of a loss's figures", function()
    local recipe = files.write(
      "mine.lua",
      [[
        local options = rille.run.options(arg, "", rille.flow.OPTIONS, { { "steps", "integer", 1, "" } })
        local job = rille.flow.load(options)
        local optimizer = job.layout:adamw(job.model, { lr = 0.25 })
        local run = rille.run.start(options, optimizer)
        local report = rille.flow.report(run, job)
        for step in run:steps() do
          local rollout = job:roll_out(step, run)
          rille.rl.advantages(rollout.samples)
          rollout:update(rollout.samples, optimizer, function(batch)
            local losses = job.model:forward(batch.inputs):sum(3):sum(2) * 0 + 2
            return losses, batch.logprobs - 0.5, { three = losses + 1 }
          end)
          report:step(rollout)
        end
      ]]
    )
    local run = recipes.complete(recipe, flux.flags({ lr = false, epsilon = false, steps = 1 }))
    local line = json.decode(fs.read(run.out .. "/metrics.jsonl"))
    assert.same({ 2, 3, 0.25, 6 * 3 }, { line.loss, line.three, line.lr, line.trained_timesteps })
    assert.near(0.5, line.logprob_mismatch, 1e-6)
    assert.is_number(line.time_forward and line.time_backward and line.time_optimizer)
  end)

  it("can save its adapter alone, and leave advantages unclamped", function()
    local run = flux.complete({ lora = 2, ["adapter-only"] = true, ["max-advantage"] = 0, steps = 1 })
    assert.same({ "adapter", "written.json" }, fs.list(run.out .. "/final"))
    assert.is_true(flux.metrics(run)[1].grad_norm > 0)
  end)

  it("goes on from a run's model, with the pipeline's decoder", function()
    local final = flux.complete({ steps = 0 }).out .. "/final"
    assert_same_run(flux.complete({}), flux.complete({ model = final, vae = flux.FOLDER }))
  end)
end)

describe("a picture's reward", function()
  local start = http_server.per_spec(before_each, after_each)

  local function rewards_by(flags)
    local list = {}
    for i, sample in ipairs(samples_of(flux.complete(flux.flags({ steps = 1 }, flags)))) do
      list[i] = sample.reward
    end
    return list
  end

  it("can be its size as a JPEG", function()
    local by_hand = recipes.reward("return -#rille.image.jpeg(sample.picture, 95) / 1000")
    assert.same(rewards_by({ reward = by_hand }), rewards_by({ reward = false }))
  end)

  it("can be a classifier's probability of the row's answer", function()
    local folder = flux.FOLDER .. "/classifier"
    local by_hand = recipes.reward(([[
      local logits = rille.models.load(%q, { dtype = "f32" }):logits(sample.picture:unsqueeze(1))
      return logits:softmax()[1][({ fox = 1, sea = 2, cup = 3 })[sample.row.answer] ]:item()]]):format(folder))
    assert.same(rewards_by({ reward = by_hand }), rewards_by({ reward = "classifier", classifier = folder }))
  end)

  it("can come from a server that is sent the PNG, the prompt and the row", function()
    local server = start(function(request)
      return { body = json.encode({ reward = #json.decode(request.body).png }) }
    end)
    local folder = files.folder()
    local keeping = recipes.reward(("rille.image.save(%q .. calls, sample.picture) return 0"):format(folder .. "/"))
    rewards_by({ reward = keeping })
    local rewards, prompts = rewards_by({ reward = server.url }), {}
    for _, request in ipairs(server.requests) do
      local sent = json.decode(request.body)
      assert.equal(sent.prompt, sent.row.prompt)
      prompts[sent.png] = sent.prompt
    end
    for i, reward in ipairs(rewards) do
      local text = base64(fs.read(folder .. "/" .. i))
      assert.same({ #text, "string" }, { reward, type(prompts[text]) })
    end
  end)

  it("that fails leaves the steps before it saved", function()
    local run = flux.run({ reward = recipes.reward('assert(calls < 8, "too many") return calls') })
    assert.equal(1, run.status)
    assert.matches("prompts.jsonl:%d: the reward .* failed: .*too many", run.stderr)
    assert.equal("directory", fs.kind(run.out .. "/checkpoints/step-1"))
  end)

  it("that never differs gets a warning", function()
    assert.matches(
      "every group has equal rewards.*a higher %-%-eta",
      flux.complete({ reward = recipes.reward("return 1") }).stderr
    )
  end)
end)

describe("before it trains, flow_grpo refuses", function()
  local function embeddings_with(name, tensor)
    local tensors, path = flux.expected("embeddings"), files.folder() .. "/changed.safetensors"
    tensors[name] = tensor
    rille.safetensors.save(path, tensors)
    return { embeddings = path }
  end

  local twice = files.folder()
  for _, name in ipairs({ "a", "b" }) do
    rille.safetensors.save(("%s/%s.safetensors"):format(twice, name), flux.expected("embeddings"))
  end

  local TEXT, POOLED = "prompt_embeds/the sea at night", "pooled_prompt_embeds/the sea at night"
  -- stylua: ignore
  for _, case in ipairs({
    { 'prompts.jsonl:2: .* has no embedding of the prompt "the sea at night"', 1, embeddings_with(TEXT) },
    { "a tensor named pooled_prompt_embeds/PROMPT", 1, embeddings_with(POOLED) },
    { "is F32%[3, 11%], but the model takes floats %[3, 10%]", 1, embeddings_with(TEXT, rille.ones({ 3, 11 })) },
    { "is F32%[1, 3, 10%], but the model takes floats %[3, 10%]", 1, embeddings_with(TEXT, rille.ones({ 1, 3, 10 })) },
    { "is F32%[4, 10%], but prompts must be equally long", 1, embeddings_with(TEXT, rille.ones({ 4, 10 })) },
    { "is I32%[6%], but the model takes floats %[6%]", 1,
      embeddings_with(POOLED, rille.ones({ 6 }, { dtype = "i32" })) },
    { "%-%-eta 0 adds no noise", 2, { eta = 0 } },
    { "%-%-group%-size 1 leaves an image nothing to be compared with", 2, { ["group-size"] = 1 } },
    { "%-%-timestep%-fraction 0.1 of the 5 steps before the last leaves none", 2, { ["timestep-fraction"] = 0.1 } },
    { "%-%-height 13 and %-%-width 20 must be multiples of 4", 2, { height = 13 } },
    { "%-%-model needs %-%-data and %-%-embeddings", 2, { embeddings = false } },
    { "%-%-data needs %-%-model", 2, { model = false } },
    { "is no whole pipeline, so give %-%-vae too", 2, { model = flux.FOLDER .. "/transformer" } },
    { "the 8 features of .* are no square patch of 1 or 3 colours", 1, { vae = "none" } },
    { "describes a language model, where a flow", 1, { model = "tests/fixtures/models/llama", vae = "none" } },
    { 'no column "caption"; columns are "prompt", "answer" %(use %-%-prompt%)', 1, { prompt = "caption" } },
    { '"exact" is not jpeg, classifier, a URL or a Lua file', 2, { reward = "exact" } },
    { "%-%-reward classifier needs %-%-classifier", 2, { reward = "classifier" } },
    { 'prompts.jsonl:1: .* has no class named "a red fox"; did you mean', 1,
      { reward = "classifier", classifier = flux.FOLDER .. "/classifier", answer = "prompt" } },
    { "%-%-classifier needs %-%-reward classifier", 2, { classifier = flux.FOLDER .. "/classifier" } },
    { "%-%-pretrain%-steps is for the demonstration", 2, { ["pretrain-steps"] = 5 } },
    { "%-%-adapter%-only needs %-%-lora", 2, { ["adapter-only"] = true } },
    { "%-%-ema must be a number from 0 to 0.999999", 2, { ema = 1 } },
    { "a.safetensors and .*b.safetensors both hold", 1, { embeddings = twice } },
    { 'unknown option "%-%-ring"', 2, { ring = 2 } },
  }) do
    it(case[1], function()
      local run = flux.run(case[3])
      assert.matches(case[1], run.stderr)
      assert.not_matches("traceback", run.stderr)
      assert.equal(case[2], run.status)
      assert.is_nil(fs.kind(run.out))
    end)
  end

  it("and a language recipe refuses an image model", function()
    local run = recipes.run("grpo", { model = flux.FOLDER })
    assert.matches("describes a flow-matching transformer, where a language model is needed", run.stderr, 1, true)
  end)
end)

describe("the demonstration", function()
  local function idx_files(count)
    local folder, pixels = files.folder(), {}
    for i = 1, count * 784 do
      pixels[i] = string.char(i * 7 % 251)
    end
    for _, split in ipairs({ "train", "t10k" }) do
      local size, stem = string.char(0, 0, 0, count), folder .. "/" .. split
      fs.write(stem .. "-images-idx3-ubyte.gz", "\0\0\8\3" .. size .. ("\0\0\0\28"):rep(2) .. table.concat(pixels))
      fs.write(stem .. "-labels-idx1-ubyte.gz", "\0\0\8\1" .. size .. ("\0\1\2\3\4\5\6\7\8\9"):rep(count / 10))
    end
    return folder
  end

  local function demo(folder, flags)
    local small = { ["pretrain-steps"] = 2, ["eval-samples"] = 2, ["group-size"] = 2, ["sampling-steps"] = 3 }
    for _, name in ipairs({ "model", "data", "embeddings", "reward", "height", "width", "dtype", "eval-every" }) do
      small[name] = false
    end
    return flux.run(flux.flags(small, flags or {}), { env = { RILLE_FASHION_MNIST = folder } })
  end

  it("makes its models once, has a judge, and resumes to the same bits", function()
    local folder = idx_files(20)
    local whole, half = demo(folder), demo(folder, { steps = 1, ["eval-every"] = 2 })
    assert.same({ 0, 0 }, { whole.status, half.status })
    local rest = demo("nowhere", { out = half.out, resume = true })
    assert.equal(0, rest.status, rest.stderr)
    assert.same(flux.metrics(whole, "eval_judged")[2], flux.metrics(rest, "eval_judged")[3])
    assert.is_true(fs.read(whole.out .. flux.WEIGHTS) == fs.read(rest.out .. flux.WEIGHTS))
  end)

  it("says where its images come from, and what is wrong with them", function()
    assert.matches(
      "needs Fashion%-MNIST, and nowhere lacks it.*apt%-get install dataset%-fashion%-mnist",
      demo("nowhere").stderr
    )
    local folder = idx_files(20)
    fs.truncate(folder .. "/t10k-images-idx3-ubyte.gz", 1000)
    assert.matches("t10k-images-idx3-ubyte.gz ends too soon", demo(folder).stderr, 1, true)
    fs.write(folder .. "/train-labels-idx1-ubyte.gz", "<html>")
    assert.matches("is not an IDX file of bytes [count]", demo(folder).stderr, 1, true)
  end)
end)
