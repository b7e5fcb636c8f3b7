-- The text job, the trainer and the units of micro-batches, as a user's own recipe meets them.
local files = require("support.files")
local fs = require("rille.base.fs")
local ranks = require("rille.tasks.text.ranks")
local recipes = require("support.recipes")
local rille = require("rille")
local units = require("rille.tasks.text.training.units")

local rl = rille.rl

local NO_SAMPLING = { reward = false, ["max-new-tokens"] = false }

local function complete(source, flags)
  return recipes.complete(files.write("own.lua", source), flags)
end

local function metrics_of(child, key)
  return recipes.lines(child.out .. "/metrics.jsonl", key)
end

local function weights_of(child)
  return fs.read(child.out .. "/final/model.safetensors")
end

describe("a recipe that declares no options of its own", function()
  local TRAIN = [[
    local function train(job, optimizer, groups, weight)
      local metrics = { loss = 0, batches = #job:micro_batches(groups) }
      job.layout:each(job:micro_batches(groups), function(batch)
        local loss = -(job.model:completion_logprobs(batch.groups) * batch:per_token(weight)):sum()
        loss:backward()
        metrics.loss = metrics.loss + loss:item()
      end)
      metrics.grad_norm, metrics.updated = optimizer:step()
      return metrics
    end
  ]]

  local function assert_trained(child)
    local lines = metrics_of(child, "loss")
    assert.equal(2, #lines)
    for _, line in ipairs(lines) do
      assert.same({ 1, true }, { line.batches, line.updated })
      assert.is_true(line.grad_norm > 0)
    end
    assert.equal("language", rille.models.load(child.out .. "/final").kind)
  end

  it("samples, trains, evaluates and saves on rl.OPTIONS alone", function()
    local child = complete(TRAIN .. [[
      local rl = rille.rl
      local options = rille.run.options(arg, "", rl.OPTIONS)
      local job = rl.load(options)
      local rollouts, optimizer = rl.rollouts(job), job.layout:adamw(job.model, { lr = options.lr })
      local run = rille.run.start(options, optimizer, { rollouts = rollouts.state })
      local report = rl.report(run, job)
      for _ in run:steps() do
        local groups = rollouts:take(run)
        report:step(groups, train(job, optimizer, groups, "reward"))
        report:evaluate_if_due()
      end
      run:finish(function(folder) job:save(folder) end)
    ]], { ["eval-data"] = recipes.DATA })
    assert_trained(child)
    assert.equal(1, #metrics_of(child, "eval_reward"))
  end)

  it("trains and saves on sft.OPTIONS alone", function()
    assert_trained(complete(TRAIN .. [[
      local options = rille.run.options(arg, "", rille.sft.OPTIONS)
      local job = rille.sft.load(options)
      local optimizer = job.layout:adamw(job.model, { lr = options.lr })
      local run = rille.run.start(options, optimizer)
      for step in run:steps() do
        run:log(train(job, optimizer, job:batch(step), function() return 1 end))
      end
      run:finish(function(folder) job:save(folder) end)
    ]], NO_SAMPLING))
  end)

  it("gets the defaults of the built-in sft from run.adamw and the trainer", function()
    local own = complete(
      [[
        local options = rille.run.options(arg, "", rille.sft.OPTIONS)
        local job = rille.sft.load(options)
        local optimizer = rille.run.adamw(job.layout, job.model, options, { lr = options.lr, updates = options.steps })
        local run = rille.run.start(options, optimizer)
        local trainer = rille.rl.trainer(run, job)
        for step in run:steps() do
          run:log(trainer:update(optimizer, (job:batch(step)), function(batch, totals, sums)
            local logprobs, _, is_top1 = trainer:logprobs(batch)
            sums.token_accuracy = is_top1:sum():item() / totals.tokens
            return -logprobs:sum() / totals.tokens
          end))
        end
        run:finish(function(folder) job:save(folder) end)
      ]],
      NO_SAMPLING
    )
    local built_in = recipes.complete("sft", NO_SAMPLING)
    assert.same(metrics_of(built_in), metrics_of(own))
    assert.is_true(weights_of(built_in) == weights_of(own))
  end)
end)

describe("a job on examples", function()
  for name, lora in pairs({ ["a second copy"] = false, ["the model without its adapter"] = 2 }) do
    it("has a reference that stays as the model started: " .. name, function()
      local child = complete(
        [[
          local options = rille.run.options(arg, "", rille.sft.OPTIONS)
          local job = rille.sft.load(options, { reference = true })
          local optimizer = job.layout:adamw(job.model, { lr = options.lr })
          local run = rille.run.start(options, optimizer)
          local trainer, groups = rille.rl.trainer(run, job), job:batch(1)
          for _ in run:steps() do
            run:log(trainer:update(optimizer, groups, function(batch, _, sums)
              sums.reference = -job:reference_logprobs(batch.groups):sum():item()
              return -trainer:logprobs(batch):sum()
            end))
          end
        ]],
        { reward = false, ["max-new-tokens"] = false, lora = lora }
      )
      local first, second = unpack(metrics_of(child))
      assert.same({ first.loss, first.loss }, { first.reference, second.reference })
      assert.is_true(second.loss < first.loss)
    end)
  end
end)

describe("a trainer", function()
  it("reports how far the trained log-probs are from the sampled ones, anew in each step", function()
    local child = complete([[
      local rl = rille.rl
      local options = rille.run.options(arg, "", rl.OPTIONS)
      local job = rl.load(options)
      local optimizer = job.layout:adamw(job.model, { lr = options.lr })
      local run = rille.run.start(options, optimizer)
      local trainer = rl.trainer(run, job)
      for step in run:steps() do
        local groups = job:roll_out(job:batch(step), { step = step })
        local sampled = groups[2].samples[3].logprobs
        sampled[1] = sampled[1] + (step == 1 and 0.25 or 0)
        local observed = trainer:observe(groups, function(batch)
          return { old_logprobs = job.model:completion_logprobs(batch.groups) }
        end)
        local metrics = trainer:update(optimizer, groups, function(batch)
          return trainer:logprobs(batch):sum()
        end, { updates = 2 })
        run:log({ observed = observed.logprob_mismatch, trained = metrics.logprob_mismatch })
      end
    ]])
    local first, second = unpack(metrics_of(child))
    assert.same({ 0.25, 0.25, 0, 0 }, { first.observed, first.trained, second.observed, second.trained })
  end)
end)

describe("an indivisible group", function()
  local groups = {}
  for g, lengths in ipairs({ { 1, 9 }, { 4, 4 }, { 7, 1 }, { 2, 3 }, { 6, 6 } }) do
    groups[g] = { prompt = { g, g }, samples = {}, indivisible = true }
    for i, length in ipairs(lengths) do
      groups[g].samples[i] = { tokens = rille.ones({ length }):totable(), name = g .. ("ab"):sub(i, i) }
    end
  end

  -- Each list holds whole pairs. Gives the names of all their samples.
  local function names_in_pairs(lists)
    local names = {}
    for _, samples in ipairs(lists) do
      assert.equal(0, #samples % 2)
      for i = 1, #samples, 2 do
        assert.equal(samples[i].name:gsub("a", "b"), samples[i + 1].name)
        table.insert(names, samples[i].name)
      end
    end
    table.sort(names)
    return table.concat(names, " ")
  end

  it("is in one micro-batch on one rank, however small and many those are", function()
    for shares = 1, 6 do
      for max_tokens = 1, 30 do
        local lists = {}
        for share = 1, shares do
          local layout = { shares = shares, share = share }
          for _, batch in ipairs(ranks.micro_batches(layout, units.of(groups), max_tokens)) do
            assert.is_true(batch.tokens <= max_tokens or #batch.samples == 2)
            table.insert(lists, batch.samples)
          end
        end
        assert.equal("1a 2a 3a 4a 5a", names_in_pairs(lists))
      end
    end
  end)

  it("counts its prompt once, and is taken whole if any of its samples is wanted", function()
    local batches = rl.micro_batches(groups, 1, function(sample)
      return sample.name == "3b"
    end)
    assert.same({ 1, 2 + 7 + 1 }, { #batches, batches[1].tokens })
    assert.equal("3a", names_in_pairs({ batches[1].samples }))
  end)

  it("is in one minibatch, and stays indivisible there", function()
    local lists = {}
    for _, minibatch in ipairs(rl.minibatches(groups, { epochs = 1, minibatches = 3, seed = 1 }, 1)) do
      for _, batch in ipairs(rl.micro_batches(minibatch, 1)) do
        table.insert(lists, batch.samples)
      end
    end
    assert.equal("1a 2a 3a 4a 5a", names_in_pairs(lists))
  end)
end)
