local files = require("support.files")
local fixtures = require("support.models")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local limits = require("rille.train.memory_plan.limits")
local machines = require("support.machines")
local memory = require("support.memory")
local merged = require("support.merged")
local mock_hub = require("support.mock_hub")
local recipes = require("support.recipes")
local rille = require("rille")

local MODEL = machines.model()

-- Eight rows of about 100 tokens, which share only the template's start.
local ROWS = "prompt,answer\n"
for i = 1, 8 do
  ROWS = ROWS .. ("%d %s,%s\n"):format(i, ("qz "):rep(15), ("xj "):rep(10 + i))
end
local DATA = files.write("rows.csv", ROWS)

local SFT = { model = MODEL, data = DATA, ["batch-size"] = 8, reward = false, ["max-new-tokens"] = false }
local RL = { model = MODEL, data = DATA, ["ignore-eos"] = true, ["max-new-tokens"] = 17, ["group-size"] = 4 }
RL.reward = recipes.reward("return calls % 2")

local function run_in(bytes, recipe, ...)
  return recipes.run(machines.recipe(recipe, machines.container(bytes)), merged({ threads = 1 }, ...))
end

local function assert_refused(child)
  assert.equal(1, child.status, child.stderr)
  assert.matches("not enough memory: this run needs %d", child.stderr)
  assert.is_nil(fs.kind(child.out))
end

-- The offers of a refusal, each as flags for `recipes.run`.
local function offers(child)
  local list = {}
  for line in child.stderr:gmatch("\n  (%-%-[^(,]+)  %(") do
    local flags = {}
    for name, value in (line .. " "):gmatch("%-%-(%S+) (%w*)") do
      flags[name] = value == "" or value
    end
    table.insert(list, flags)
  end
  return list
end

describe("the memory that is available", function()
  -- Less what this process can use again, which is the same on any machine.
  local function host(texts)
    limits.root = machines.root({ ["/proc/meminfo"] = "MemAvailable: 0 kB\n" })
    local reusable = limits.host()[1].bytes
    limits.root = machines.root(texts)
    local list = limits.host()
    limits.root = ""
    return math.floor((list[1].bytes - reusable) / 1e8 + 0.5) / 10, list[1].swap / 1e9, list[1].source, list
  end
  local WITH_SWAP = { ["/proc/meminfo"] = "MemFree: 9 kB\nMemAvailable:    7812500 kB\nSwapFree:  3906250 kB\n" }
  local V2 = {
    ["/proc/self/cgroup"] = "0::/jobs/7\n",
    ["/sys/fs/cgroup/jobs/7/memory.max"] = "max\n",
    ["/sys/fs/cgroup/jobs/memory.max"] = 4e9,
    ["/sys/fs/cgroup/jobs/memory.current"] = 3e9,
    ["/sys/fs/cgroup/jobs/memory.stat"] = "file 2000000000\ninactive_file 700000000\nactive_file 500000000\n",
  }
  local V1 = {
    ["/proc/self/cgroup"] = "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/\n",
    ["/sys/fs/cgroup/memory/memory.limit_in_bytes"] = 2e9,
    ["/sys/fs/cgroup/memory/memory.usage_in_bytes"] = 1.5e9,
    ["/sys/fs/cgroup/memory/memory.stat"] = "inactive_file 1\ntotal_inactive_file 800000000\ntotal_active_file 0\n",
  }

  it("is the machine's, with its file cache and its swap", function()
    assert.same({ 8, 4, "on this machine" }, { unpack({ host(WITH_SWAP) }, 1, 3) })
  end)

  it("is what a cgroup above the process's leaves, with the cache but not shared memory", function()
    local source = "under the container's limit (/sys/fs/cgroup/jobs/memory.max)"
    assert.same({ 2.2, 0, source }, { unpack({ host(V2) }, 1, 3) })
  end)

  it("is what a container of cgroup v1 leaves, which sees its own group as the root", function()
    local source = "under the container's limit (/sys/fs/cgroup/memory/memory.limit_in_bytes)"
    assert.same({ 1.3, 0, source }, { unpack({ host(V1) }, 1, 3) })
    local unlimited = { ["/sys/fs/cgroup/memory/memory.limit_in_bytes"] = "9223372036854771712\n" }
    assert.equal(64, (host(merged(V1, unlimited))))
  end)

  it("has as much swap as both the container and the machine allow", function()
    assert.equal(4, (select(2, host(merged(V2, WITH_SWAP)))))
    assert.equal(0, (select(2, host(merged(V2, WITH_SWAP, { ["/sys/fs/cgroup/jobs/memory.swap.max"] = 0 })))))
    local both = {
      ["/sys/fs/cgroup/memory/memory.memsw.limit_in_bytes"] = 3e9,
      ["/sys/fs/cgroup/memory/memory.memsw.usage_in_bytes"] = 1.5e9,
    }
    assert.equal(1, (select(2, host(merged(V1, WITH_SWAP, both)))))
  end)

  it("is limited by ulimit -v", function()
    memory.live() -- no garbage is left that could join the cached bytes between their two readings
    local list = select(
      4,
      host({
        ["/proc/self/limits"] = "Max data size  unlimited  unlimited\nMax address space   3024000000  unlimited",
        ["/proc/self/status"] = "VmSize:\t 1000000 kB\n",
      })
    )
    assert.same({ 2, "under ulimit -v", 2e9 }, { #list, list[1].source, list[1].bytes - rille.memory().cached })
  end)

  it("has no limit where the kernel's files cannot be read", function()
    assert.equal(math.huge, (host({ ["/proc/meminfo"] = "" })))
  end)
end)

describe("the memory plan", function()
  -- The bytes that one more token keeps alive until backward, in all blocks.
  for name, key in pairs({ llama = "num_hidden_layers", qwen3 = "num_hidden_layers", gpt2 = "n_layer" }) do
    it("knows what a token leaves on the tape of " .. name, function()
      local function saved(layers, tokens)
        local config, ids = json.read(fixtures.path(name) .. "/config.json"), {}
        config[key], config.layer_types = layers, nil
        for i = 1, tokens do
          ids[i] = i
        end
        local model = rille.models.new(config, { dtype = "f32" })
        return model._network.saved_per_token * 4,
          rille.scope(function()
            local before = memory.live()
            local logprobs = model:logprobs({ ids })
            return logprobs and memory.live() - before
          end)
      end
      local function per_token(layers)
        return (select(2, saved(layers, 49)) - select(2, saved(layers, 17))) / 32
      end
      local declared = saved(1, 2)
      assert.near(per_token(3) - per_token(2), declared, 0.05 * declared)
    end)
  end

  for name, case in pairs({
    ["sft"] = { "sft", SFT },
    ["sft in several micro-batches"] = { "sft", SFT, { ["micro-tokens"] = 500 } },
    ["sft with LoRA"] = { "sft", SFT, { lora = 8 } },
    ["sft in f32, recomputing half"] = { "sft", SFT, { dtype = "f32", lora = 8, ["recompute-fraction"] = 0.5 } },
    ["grpo with a reference"] = { "grpo", RL, { beta = 0.1 } },
    ["grpo with kept activations"] = { "grpo", RL, { lora = 8, ["keep-activations"] = 600 } },
    ["ppo with a critic"] = { "ppo", RL, { critic = MODEL } },
    ["rollout"] = { "rollout", RL },
  }) do
    it("is within 15% of the tensors of " .. name, function()
      local child = run_in(1e9, unpack(case))
      assert.equal(0, child.status, child.stderr)
      local peak, planned = machines.peak_and_plan(child)
      assert.near(peak, planned, 0.15 * peak)
    end)
  end

  it("keeps the rollout's activations where there is room, and never at the cost of fitting", function()
    local function products(bytes, flags)
      local child = run_in(bytes, "grpo", RL, { profile = true, steps = 2 }, flags)
      assert.equal(0, child.status, child.stderr)
      return tonumber(child.stdout:match("\nforward +matmul +(%d+)")), child
    end
    local without, child = products(1e9, { ["keep-activations"] = 0 })
    local _, needed = machines.peak_and_plan(child)
    assert.is_true(products(1e9, {}) < without)
    assert.equal(without, (products(1.1 * needed, {})))
    assert.equal(without, (products(1e9, { recompute = true })))
  end)

  it("takes little memory itself for a step of many samples", function()
    local script = files.write(
      "large_step.lua",
      [[
        local rille = require("rille")
        local options = rille.run.options(arg, "", rille.rl.OPTIONS, rille.rl.TRAINING_OPTIONS, { { "lr", "number" } })
        collectgarbage("stop")
        local before = collectgarbage("count")
        rille.rl.load(options)
        print("kilobytes", collectgarbage("count") - before)
      ]]
    )
    local function kilobytes(group_size)
      local flags = { ["batch-size"] = 256, ["group-size"] = group_size, ["micro-tokens"] = 64, steps = 1 }
      return tonumber(recipes.complete(script, flags).stdout:match("kilobytes\t(%S+)"))
    end
    assert.is_true(kilobytes(512) < kilobytes(8) + 10000)
  end)

  it("refuses a model too large for its container before any weight is requested", function()
    local served = {}
    for _, name in ipairs(fs.list(fixtures.path("llama"))) do
      served[name] = fs.read(fixtures.path("llama") .. "/" .. name)
    end
    -- The shape of Llama 2 with 7 billion parameters, but for its vocabulary: 6.48 billion.
    local config = json.decode(served["config.json"])
    config.hidden_size, config.head_dim, config.intermediate_size, config.num_hidden_layers = 4096, 128, 11008, 32
    config.num_attention_heads, config.num_key_value_heads = 32, 32
    served["config.json"] = json.encode(config)
    local hub, asked = mock_hub.start(served), {}
    finally(hub.close)
    function hub.alter(request, reply)
      table.insert(asked, request.path)
      return reply
    end
    local env = { HF_ENDPOINT = hub.server.url, HF_HUB_CACHE = files.folder(), HF_HUB_OFFLINE = false }
    local function run(bytes, flags)
      local recipe = machines.recipe("grpo", machines.container(bytes))
      return recipes.run(recipe, merged({ model = "org/model" }, flags), { env = env })
    end
    local child = run(40e9)
    assert_refused(child)
    assert.matches("needs 10[345]%.%d GB, with 40%.%d GB available under the container's limit", child.stderr)
    assert.matches("optimizer 64.8 GB", child.stderr, 1, true)
    assert.same({ { lora = "16" } }, offers(child))
    assert.matches("No option would make it fit", run(8e9).stderr)
    local previewed = run(40e9, { preview = true })
    assert.equal(0, previewed.status, previewed.stderr)
    assert.matches("^Memory: 10[345]%.%d GB.*%-%-lora 16", previewed.stderr)
    assert.matches("config.json", table.concat(asked), 1, true)
    assert.not_matches("safetensors", table.concat(asked), 1, true)
  end)

  for name, case in pairs({
    ["the optimizer"] = { 20e6, SFT, { dtype = "f32" } },
    ["the activations"] = { 14e6, SFT, { lora = 8 } },
  }) do
    it("offers options that do fit, where it is " .. name, function()
      local bytes = case[1]
      local child = run_in(bytes, "sft", case[2], case[3], { ["batch-size"] = 16 })
      assert_refused(child)
      assert.is_table(offers(child)[1], child.stderr)
      for _, flags in ipairs(offers(child)) do
        local again = run_in(bytes, "sft", case[2], case[3], { ["batch-size"] = 16 }, flags)
        assert.equal(0, again.status, again.stderr)
        assert.not_matches("may run out", again.stderr)
        assert.is_true(machines.peak_and_plan(again) < bytes, again.stdout)
      end
    end)
  end

  it("only warns where the longest replies would not fit, or swap is needed", function()
    local flags = { ["ignore-eos"] = false, ["max-new-tokens"] = 900, stop = "e", lora = 8, steps = 1 }
    local child = run_in(20e6, "grpo", RL, flags)
    assert.equal(0, child.status, child.stderr)
    assert.matches("Memory: %d+ MB to %d+ MB.*warning: this run may run out of memory", child.stderr)
    assert_refused(run_in(20e6, "grpo", RL, flags, { ["ignore-eos"] = true }))

    local swapping = { ["/proc/meminfo"] = "MemAvailable: 1000 kB\nSwapFree: 1000000 kB\n" }
    child = recipes.complete(machines.recipe("sft", swapping), merged(SFT, { steps = 1 }))
    assert.matches("on this machine, and 1.02 GB of swap.*may run out of memory", child.stderr)
  end)

  it("lets a run go ahead with --memory-check off", function()
    local child = run_in(1e6, "sft", SFT, { steps = 1 })
    assert_refused(child)
    assert.matches("add --memory-check off", child.stderr, 1, true)
    assert.equal(0, run_in(1e6, "sft", SFT, { steps = 1, ["memory-check"] = "off" }).status)
  end)

  it("counts a long row that comes after the first steps", function()
    local rows = ("prompt,answer\n%s%s,b\n"):format(("a,b\n"):rep(200), ("qz "):rep(320))
    local flags = { data = files.write("long.csv", rows), lora = 8, steps = 1e6, preview = true }
    assert.matches("It would fit with any of:\n  %-%-recompute ", run_in(20e6, "sft", SFT, flags).stderr)
  end)

  it("plans for a recipe that has none of the options of training", function()
    local code = 'rille.rl.load(rille.run.options(arg, "", rille.rl.OPTIONS))'
    local child = recipes.complete(files.write("mine.lua", code))
    assert.matches("^Memory without training: %d+ MB, with ", child.stderr)
  end)

  it("refuses FLUX at its real size from the configs alone, and offers LoRA", function()
    local folder = files.folder()
    fs.make_folder(folder .. "/transformer")
    fs.make_folder(folder .. "/vae")
    fs.append(folder .. "/model_index.json", "{}")
    fs.append(folder .. "/vae/config.json", fs.read(flux.FOLDER .. "/vae/config.json"))
    local config = json.read(flux.FOLDER .. "/transformer/config.json")
    config.num_attention_heads, config.attention_head_dim, config.axes_dims_rope = 24, 128, { 16, 56, 56 }
    config.num_layers, config.num_single_layers = 19, 38
    fs.append(folder .. "/transformer/config.json", json.encode(config))
    local child = run_in(64e9, "flow_grpo", flux.flags({ model = folder, dtype = "bf16" }))
    assert_refused(child)
    -- 16 bytes for each of 11.9 billion parameters.
    assert.matches("needs 19%d%.%d GB", child.stderr)
    assert.equal("16", offers(child)[1].lora)
  end)
end)
