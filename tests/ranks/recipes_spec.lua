-- The recipes on several ranks: what is refused, uneven work, failures and resuming.
local chats = require("support.chats")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local layouts = require("support.layouts")
local models = require("support.models")
local recipes = require("support.recipes")

local function count(text, phrase)
  return select(2, text:gsub(phrase:gsub("%p", "%%%0"), ""))
end

local function checkpoint(run, step, file)
  return fs.read(("%s/checkpoints/step-%d/%s.safetensors"):format(run.out, step, file or "optimizer"))
end

describe("a layout that cannot work is refused once, with nothing written:", function()
  local REFUSALS = {
    { 3, { ["tensor-parallel"] = 3 }, "--tensor-parallel 3: the 4 heads of" },
    { 3, { ulysses = 3 }, "--ulysses 3: the 4 heads of" },
    { 4, { stages = "1,3" }, "do not divide among 3 ranks" },
    { 2, { ulysses = 2, ring = 2 }, "need a multiple of 4 ranks, but the job has 2" },
    { 1, { ring = 2 }, "need a multiple of 2 ranks, but the job has 1" },
    { 2, { stages = "1,2" }, "--stages 1,2 adds up to 3 ranks, but the job has 2" },
    { 1, { stages = "2,1" }, "the first stage must have 1 rank" },
    { 1, { stages = "1,x" }, 'a list of widths such as 1,4; got "1,x"' },
    { 2, { stages = "1,1", shard = "full" }, "--stages does not go with --shard" },
    { 2, { stages = "1,1", ["edge-layers"] = 2 }, "the edge takes 4 of the 4 blocks" },
    { 1, { shard = "hybrid_full", ["shard-size"] = 2 }, "--shard-size 2 does not divide the 1 ranks" },
    { 1, { shard = "full", ["shard-size"] = 1 }, "--shard-size needs --shard hybrid_full" },
    { 2, { shard = "full", ["max-staleness"] = 1 }, "--max-staleness needs whole weights on each rank" },
    { 2, { ["keep-activations"] = 100 }, "--keep-activations needs a single rank" },
  }
  for _, case in ipairs(REFUSALS) do
    it(case[3], function()
      local run = layouts.start(case[1], "grpo", case[2]).wait()
      assert.same({ 2, 1 }, { run.status, count(run.stderr, case[3]) }, run.stderr)
      assert.is_nil(fs.kind(run.out))
    end)
  end
end)

describe("on several ranks", function()
  it("only the first prints and writes", function()
    local alone, run = layouts.alone("grpo", {}), layouts.complete(3, "grpo", {})
    assert.same({ count(alone.stdout, "\n"), 1 }, { count(run.stdout, "\n"), count(run.stderr, "on 3 ranks") })
    assert.equal(count(alone.stderr, "\n"), count(run.stderr, "\n"))
    assert.same(fs.list(alone.out), fs.list(run.out))
  end)

  it("one prompt's 8 samples differ, and are those of one rank", function()
    local flags = { ["batch-size"] = 1, ["group-size"] = 8, steps = 1, ["max-new-tokens"] = 12 }
    local run, seen = layouts.complete(2, "grpo", flags), {}
    layouts.assert_alike(layouts.alone("grpo", flags), run)
    local samples = recipes.lines(run.out .. "/samples.jsonl")
    for _, sample in ipairs(samples) do
      assert.is_nil(seen[table.concat(sample.tokens, " ")])
      seen[table.concat(sample.tokens, " ")] = true
    end
    assert.equal(8, #samples)
  end)

  it("the rollout recipe gives the samples of one rank", function()
    local flags = { steps = false, ["batch-size"] = 2 }
    local alone = fs.read(layouts.alone("rollout", flags).out .. "/samples.jsonl")
    for ranks, layout in pairs({ [2] = { shard = "full" }, [3] = {} }) do
      local run = layouts.complete(ranks, "rollout", layouts.merged(flags, layout))
      assert.equal(alone, fs.read(run.out .. "/samples.jsonl"))
    end
  end)

  local function for_one_prompt(otherwise)
    return recipes.reward('if sample.prompt ~= "hello" then return ' .. otherwise .. " end " .. recipes.LETTERS)
  end
  local UNEVEN = {
    ["a rank whose rollout ends late"] = {
      reward = recipes.reward(
        'if sample.prompt == "hello" then require("rille").async.sleep(0.3) end ' .. recipes.LETTERS
      ),
    },
    ["a single group with a gradient"] = { reward = for_one_prompt(1), ["batch-size"] = 5 },
    ["a single group that is scored"] = { reward = for_one_prompt("nil"), ["batch-size"] = 5 },
    ["fewer samples than ranks"] = { ["batch-size"] = 1, ["group-size"] = 2 },
    ["groups that are drawn again"] = { reward = for_one_prompt(1), ["dynamic-sampling"] = true },
  }
  for name, flags in pairs(UNEVEN) do
    it(name .. " changes nothing", function()
      layouts.assert_alike(
        layouts.alone("grpo", flags),
        layouts.complete(3, "grpo", layouts.merged(flags, { shard = "full" }))
      )
    end)
  end

  for _, case in ipairs({ { "grpo", {} }, { "grpo", { stages = "1,1" } } }) do
    it(("%s goes on when every group is skipped, with %s"):format(case[1], next(case[2]) or "no flag"), function()
      local flags = { reward = recipes.reward("return 1") }
      local run = layouts.complete(2, case[1], layouts.merged(flags, case[2]))
      assert.same(layouts.metrics(layouts.alone(case[1], flags)), layouts.metrics(run))
      assert.is_true(checkpoint(layouts.alone(case[1], flags), 2) == checkpoint(run, 2))
    end)
  end

  for recipe, layout in pairs({ grpo = { stages = "1,1" }, ppo = { shard = "full" } }) do
    it(recipe .. " goes through steps that score nothing, and fails once at its end", function()
      local flags = layouts.merged({ reward = recipes.reward("return nil") }, layout)
      local run = layouts.start(2, recipe, flags).wait()
      assert.same({ 1, 1 }, { run.status, count(run.stderr, "no training sample was scored") }, run.stderr)
      assert.equal(2, #layouts.metrics(run))
    end)
  end

  it("episodes with several turns train as on one rank", function()
    local episode = files.write(
      "episode.lua",
      "return function(e) e:generate({ max_new_tokens = 2 }) e:append({ 7, 8 }) e:generate() end"
    )
    local flags = { episode = episode, ["max-new-tokens"] = 8 }
    for ranks, layout in pairs({ [2] = { shard = "full", ring = 2 }, [3] = { stages = "1,2" } }) do
      layouts.assert_alike(layouts.alone("grpo", flags), layouts.complete(ranks, "grpo", layouts.merged(flags, layout)))
    end
  end)

  it("sampling runs ahead by no more than --max-staleness, and each prompt is trained on once", function()
    local run = layouts.complete(2, "grpo", { ["max-staleness"] = 2, steps = 5, ["batch-size"] = 3 })
    local uses, stalest = {}, 0
    for _, sample in ipairs(recipes.lines(run.out .. "/samples.jsonl")) do
      uses[sample.prompt], stalest = (uses[sample.prompt] or 0) + 1, math.max(stalest, sample.staleness)
    end
    assert.same({ hello = 12, ["wide world"] = 12, three = 12, ["four more"] = 12, five = 12 }, uses)
    assert.is_true(stalest >= 1 and stalest <= 2, stalest)
  end)
end)

describe("--resume", function()
  local COMMON = { steps = 3, beta = 0.05 }

  for _, case in ipairs({ { 2, { shard = "full", dtype = "bf16" } }, { 3, { stages = "1,2" } } }) do
    it(("on the same %d ranks gives the bits of an unbroken run"):format(case[1]), function()
      local flags = layouts.merged(COMMON, case[2])
      local whole = layouts.complete(case[1], "ppo", flags)
      local part = layouts.complete(case[1], "ppo", layouts.merged(flags, { steps = 1 }))
      layouts.complete(case[1], "ppo", layouts.merged(flags, { out = part.out, resume = true }))
      assert.same(layouts.metrics(whole), layouts.metrics(part))
      assert.is_true(checkpoint(whole, 3) == checkpoint(part, 3))
      assert.is_true(checkpoint(whole, 3, "critic") == checkpoint(part, 3, "critic"))
    end)
  end

  local JOURNEYS = {
    { "grpo", { 4, { shard = "full" } }, { 1, {} }, { 3, { stages = "1,2" } } },
    { "ppo", { 3, { stages = "1,2" } }, { 2, { ["tensor-parallel"] = 2 } }, { 3, { shard = "full" } } },
  }
  for _, journey in ipairs(JOURNEYS) do
    it(
      (journey[1] == "ppo" and "#slow " or "") .. journey[1] .. " goes on with another number of ranks at each step",
      function()
        local out, run = files.folder() .. "/run", nil
        for step = 1, 3 do
          local ranks, layout = unpack(journey[step + 1])
          run = layouts.complete(
            ranks,
            journey[1],
            layouts.merged(COMMON, layout, { steps = step, out = out, resume = step > 1 })
          )
        end
        assert.matches("the number of ranks changes from %d to 3", run.stderr)
        layouts.assert_alike(layouts.alone(journey[1], COMMON), run)
      end
    )
  end

  it("#slow takes another layout on the same ranks", function()
    local run = layouts.complete(3, "grpo", layouts.merged(COMMON, { steps = 1, stages = "1,2" }))
    run = layouts.complete(3, "grpo", layouts.merged(COMMON, { out = run.out, resume = true, shard = "full" }))
    layouts.assert_alike(layouts.alone("grpo", COMMON), run)
  end)
end)

describe("a run's layout", function()
  local staged
  lazy_setup(function()
    staged = layouts.complete(2, "grpo", { stages = "1,1", steps = 1 })
  end)

  it("gives way to another number of ranks when its config.json is --config", function()
    local run = layouts.complete(1, "grpo", { config = staged.out .. "/config.json" })
    assert.matches("--stages 1,1 no longer holds", run.stderr, 1, true)
  end)

  it("gives way to --shard none", function()
    local run = layouts.complete(2, "grpo", { out = staged.out, resume = true, shard = "none" })
    assert.matches("--stages 1,1 no longer holds", run.stderr, 1, true)
    layouts.assert_alike(layouts.alone("grpo", {}), run)
  end)
end)

describe("prompts that an asynchronous run has passed over", function()
  it("are trained on a batch at a time when it resumes under sharding", function()
    local flags = { ["batch-size"] = 1, steps = 1 }
    local out = layouts.complete(1, "grpo", flags).out
    local path = out .. "/checkpoints/step-1/state.json"
    local state = json.read(path)
    state.values.rollouts.passed_over = { 1, 2, 3 }
    fs.write(path, json.encode(state))
    local more = { out = out, resume = true, shard = "full", steps = 3, ["save-every"] = 1 }
    layouts.complete(2, "grpo", layouts.merged(flags, more))
    assert.same({ 2, 3 }, json.read(out .. "/checkpoints/step-2/state.json").values.rollouts.passed_over)
    assert.same({ 3 }, json.read(out .. "/checkpoints/step-3/state.json").values.rollouts.passed_over)
  end)
end)

describe("a file that differs on one rank", function()
  local function assert_refused(name, change, flags)
    local folders = { files.folder(), files.folder() }
    for _, folder in ipairs(folders) do
      fs.write(folder .. "/rows.csv", fs.read(recipes.DATA))
      for _, file in ipairs(fs.list(layouts.model("llama"))) do
        fs.write(folder .. "/" .. file, fs.read(layouts.model("llama") .. "/" .. file))
      end
    end
    fs.write(folders[2] .. "/" .. name, change(fs.read(folders[2] .. "/" .. name)))
    local recipe = layouts.watched("sft", ('require("luv").chdir(rank == 0 and %q or %q)'):format(unpack(folders)))
    local run = layouts.start(2, recipe, layouts.merged({ model = ".", data = "rows.csv" }, flags)).wait()
    assert.same({ 1, 1 }, { run.status, count(run.stderr, name .. " on rank 1 is not the same") }, run.stderr)
  end

  it("is refused if it is the data", function()
    assert_refused("rows.csv", function(text)
      return (text:gsub("five,e", "five,f"))
    end, {})
  end)

  it("or a later file of the data, or one that only that rank has", function()
    local rows = fs.read(recipes.DATA)
    for cause, texts in pairs({
      ["b.csv on rank 1 is not the same"] = { ["a.csv"] = rows, ["b.csv"] = rows .. "six,f\n" },
      ["rank 1 finds 3 files to read, and rank 0 finds 2"] = { ["a.csv"] = rows, ["b.csv"] = rows, ["c.csv"] = rows },
    }) do
      local folders = { files.tree({ ["a.csv"] = rows, ["b.csv"] = rows }), files.tree(texts) }
      local recipe = layouts.watched("sft", ('require("luv").chdir(rank == 0 and %q or %q)'):format(unpack(folders)))
      local run = layouts.start(2, recipe, { model = fs.real_path(layouts.model("llama")), data = "*.csv" }).wait()
      assert.same({ 1, 1 }, { run.status, count(run.stderr, cause) }, run.stderr)
    end
  end)

  it("or the weights, also on a middle stage", function()
    assert_refused("model.safetensors", function(bytes)
      return bytes:sub(1, -4097) .. ("\0"):rep(4096)
    end, { stages = "1,1" })
  end)
end)

describe("when rank 1, in step 3,", function()
  local FLAGS = { steps = 4, shard = "full", ["save-every"] = 2 }
  local AT_THIRD_UPDATE = [[
    local Optimizer = require("rille.parallel.fsdp.optimizer")
    local step = Optimizer.step
    function Optimizer:step()
      if rank == 1 and self.steps == 2 then
        local uv = require("luv")
        %s
      end
      return step(self)
    end
  ]]
  local unbroken

  local function assert_resumes(run)
    unbroken = unbroken or layouts.complete(2, "grpo", FLAGS)
    layouts.complete(2, "grpo", layouts.merged(FLAGS, { out = run.out, resume = true }))
    assert.same(layouts.metrics(unbroken), layouts.metrics(run))
    assert.is_true(checkpoint(unbroken, 4) == checkpoint(run, 4))
  end

  local FAULTS = {
    { "raises", 'error("a planted fault")', "rank 1: [^\n]*a planted fault" },
    { "is killed", 'uv.kill(uv.os_getpid(), "sigkill")', "rank 1 [^\n]*signal 9" },
    { "stalls", "uv.sleep(600000)", "RILLE_DIST_TIMEOUT", { RILLE_DIST_TIMEOUT = "5" } },
  }
  for _, fault in ipairs(FAULTS) do
    it(fault[1] .. ", the job ends with the cause, and resumes to the same bits", function()
      local run = layouts.start(2, layouts.watched("grpo", AT_THIRD_UPDATE:format(fault[2])), FLAGS, fault[4]).wait()
      assert.is_true(run.status ~= 0)
      assert.matches(fault[3], run.stderr)
      assert.matches("rank 1", run.stderr)
      assert.same({ "step-2" }, fs.list(run.out .. "/checkpoints"))
      assert_resumes(run)
    end)
  end

  it("alone gets an interrupt, all finish the step and save it", function()
    local recipe = layouts.watched("grpo", AT_THIRD_UPDATE:format('uv.kill(uv.os_getpid(), "sigint")'))
    local run = layouts.start(2, recipe, FLAGS).wait()
    assert.same({ 130, 1 }, { run.status, count(run.stderr, "interrupted after step 3") }, run.stderr)
    assert_resumes(run)
  end)
end)

describe("a run whose tool hangs on one rank", function()
  -- The signal reaches only the rank that waits.
  local EPISODE = files.write(
    "episode.lua",
    [[
    return function(episode)
      episode:generate()
      if episode.step == 3 and episode.key == 2 and episode.member == 1 and os.getenv("TRAP") then
        require("luv").kill(require("luv").os_getpid(), "sigint")
        require("rille").async.sleep(1e5)
      end
    end]]
  )

  for name, layout in pairs({ ["when sharded"] = { shard = "full" }, ["#slow when split"] = { stages = "1,1" } }) do
    it(("%s saves at a signal, and has the best/ of an unbroken run"):format(name), function()
      local flags = layouts.merged(layout, { episode = EPISODE, steps = 4, ["eval-data"] = recipes.DATA })
      flags["eval-every"], flags["save-minutes"], flags.model = 1, 1e-9, layouts.model("llama")
      local stopped = layouts.start(2, "grpo", flags, { TRAP = "1" }).wait()
      assert.same({ 130, 1 }, { stopped.status, count(stopped.stderr, "Step 2 is saved") }, stopped.stderr)
      assert.same({ "step-1", "step-2" }, fs.list(stopped.out .. "/checkpoints"))
      layouts.complete(2, "grpo", layouts.merged(flags, { out = stopped.out, resume = true }))
      local whole = layouts.complete(2, "grpo", flags)
      assert.is_true(checkpoint(whole, 4) == checkpoint(stopped, 4))
      assert.same(files.contents(whole.out .. "/best"), files.contents(stopped.out .. "/best"))
    end)
  end
end)

describe("a reward", function()
  it("that never answers stops three ranks in the same step as one", function()
    local flags = { reward = recipes.reward('require("rille").async.sleep(60)'), steps = 9, ["reward-retries"] = 0 }
    local run = layouts.start(3, "grpo", layouts.merged(flags, { ["reward-timeout"] = 0.02 })).wait()
    assert.matches("in a row could not be scored", run.stderr)
    assert.equal(1, #layouts.metrics(run))
  end)

  it("that fails on one rank ends the job with the steps before it saved", function()
    local body = 'if calls > 4 and require("rille.base.launch").rank() == 1 then error("no verdict") end return calls'
    local run = layouts.start(2, "grpo", { reward = recipes.reward(body), ["batch-size"] = 2, shard = "full" }).wait()
    assert.same({ 1, 1 }, { run.status, count(run.stderr, "no verdict") }, run.stderr)
    assert.matches("rank 1", run.stderr)
    assert.matches("Step 1 is saved", run.stderr)
    local start = require("rille").safetensors.load(layouts.model("llama") .. "/model.safetensors")
    assert.is_true(models.gap(start["model.norm.weight"], layouts.state(run, 1)["weight.model.norm.weight"]) > 0)
  end)
end)

describe("an untrained end token", function()
  it("is refused once under LoRA, with sharded weights", function()
    local flags = { model = chats.with_untrained_end(), lora = 4, shard = "full" }
    flags.reward, flags["max-new-tokens"] = false, false
    local run = recipes.run("sft", flags, { ranks = 2 })
    assert.same({ 1, 1 }, { run.status, count(run.stderr, "<|im_end|> is untrained") }, run.stderr)
  end)
end)
