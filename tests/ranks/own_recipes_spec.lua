-- What a user's recipe may do with a layout, and the mistakes that must not pass in silence.
local files = require("support.files")
local layouts = require("support.layouts")

local OPENING = [[
  local options = rille.run.options(arg, "", rille.rl.OPTIONS, rille.dist.OPTIONS, {
    { "micro-tokens", "integer", 40, "" }, { "shard", { "none", "full" }, "none", "With a default of its own" },
  })
  local job = rille.rl.load(options)
  local layout, model = job.layout, job.model
  local groups = job:roll_out(job:batch(1), { step = 1 })
  local function train(batch)
    model:completion_logprobs(batch.groups):sum():backward()
  end
]]

local function run(ranks, body, flags)
  return layouts.start(ranks, files.write("grpo.lua", OPENING .. body), flags or {}, {}).wait()
end

local function succeeds(...)
  local child = run(...)
  assert.equal(0, child.status, child.stderr)
end

describe("examples/custom_loss", function()
  it("matches one rank when a step has a pair for only one of two", function()
    local recipe, flags = "examples/custom_loss/best_and_worst.lua", { ["batch-size"] = 1 }
    layouts.assert_alike(layouts.alone(recipe, flags), layouts.complete(2, recipe, flags))
  end)
end)

describe("a recipe", function()
  it("has the same layout for a copy of its options, and saves its shards after parsing others", function()
    local body = [[
      local copy = rille.json.decode(rille.json.encode(options))
      assert(rille.rl.load(copy).layout == layout and layout.size == 2)
      local optimizer = layout:adamw(model, { lr = 0.01 })
      rille.run.options(arg, "", rille.rl.OPTIONS, rille.dist.OPTIONS, { { "micro-tokens", "integer", 40, "" } })
      rille.run.start(copy, optimizer):finish(function(folder)
        job:save(folder)
      end)
      layout:on_first_rank(function()
        rille.models.load(copy.out .. "/final")
      end)
    ]]
    succeeds(2, body, { shard = "full" })
  end)

  it("exchanges a field that every rank had already, and gathers nil and false", function()
    succeeds(
      2,
      [[
        local batches = job:micro_batches(groups)
        for _, batch in ipairs(batches) do
          for _, sample in ipairs(batch.samples) do
            sample.reward = 100 + layout.rank
          end
        end
        job:exchange(groups, batches, { "reward" })
        local samples = rille.rl.samples(groups)
        assert(samples[1].reward == 100 and samples[#samples].reward == 101)
        assert(layout:gather(nil)[2] == nil and layout:gather(false)[2] == false)
      ]]
    )
  end)

  it("that trains only some weights keeps its memory flat", function()
    succeeds(
      4,
      [[
        local some, live = {}, {}
        for name, weight in model:parameters() do
          some[name] = name:find("self_attn") and weight or nil
        end
        local optimizer = layout:adamw(some, { lr = 1e-3 })
        for step = 1, 6 do
          layout:each(job:micro_batches(groups), train)
          assert(optimizer:step() > 0)
          collectgarbage()
          collectgarbage()
          live[step] = rille.memory().live
        end
        assert(live[6] == live[3], live[6] - live[3])
      ]],
      { ["tensor-parallel"] = 2 }
    )
  end)

  local MISTAKES = {
    { "layout:each(rille.rl.micro_batches(groups, 40), train)", "take them from job:micro_batches" },
    {
      "layout:each(job:micro_batches(groups, function(sample) return sample == groups[1].samples[1] end),"
        .. "function(batch) if batch.samples[1] then train(batch) end end)",
      "an empty batch must go through the model too",
    },
    {
      "layout:each(job:micro_batches({ { prompt = groups[1].prompt, samples = { groups[1].samples[1] } } }), "
        .. "function(batch) rille.stack(batch.samples[1] and { rille.zeros({}) } or {}) train(batch) end)",
      "on an empty micro-batch, which a rank with less work than the others gets",
    },
    {
      "for _, weight in model:parameters() do weight:square() end",
      "is a weight that is quantized or lies across ranks",
    },
    { "layout:on_first_rank(function() model:logprobs({ { 1, 2 } }) end)", "rank 0 cannot make one alone" },
    { "job:sample(job:batch(1), { step = 1 })", "all must sample together" },
    { "rille.optim.adamw(model)", "its optimizer must come from layout:adamw" },
    {
      "rille.run.start(options, rille.optim.adamw({ w = rille.zeros({ 1 }, { requires_grad = true }) }))",
      "optimizer would see only this rank's gradients",
    },
  }
  for _, mistake in ipairs(MISTAKES) do
    it("is told: " .. mistake[2], function()
      local child = run(2, mistake[1], { shard = "full" })
      assert.equal(1, child.status)
      assert.matches(mistake[2], child.stderr, 1, true)
    end)
  end
end)
