-- flow_grpo in each parallel layout against one rank, with real processes, in f32.
local files = require("support.files")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local layouts = require("support.layouts")
local recipes = require("support.recipes")
local rille = require("rille")

-- Seven samples in updates of four: ranks get unequal work, and on four of them one has none in the second update.
local COMMON = flux.flags({ ["batch-size"] = 1, ["group-size"] = 7, ["micro-tokens"] = 40, ["eval-every"] = 2 })

local function run(ranks, ...)
  return layouts.complete(ranks, "flow_grpo", layouts.merged(COMMON, ...))
end

describe("flow_grpo matches one rank, with a ratio of exactly 1, under", function()
  local EVERYTHING = { beta = 0.5, ema = 0.5, advantage = "global" }
  for _, layout in ipairs({
    { "#slow data parallel 2", 2, {}, EVERYTHING },
    { "#slow full sharding 4", 4, { shard = "full" }, EVERYTHING },
    { "#slow hybrid_full 2 x 2", 4, { shard = "hybrid_full", ["shard-size"] = 2 }, { lora = 2, beta = 0.5 } },
    { "hybrid_zero2 with offload", 2, { shard = "hybrid_zero2", offload = true, recompute = true }, EVERYTHING },
    { "#slow Ulysses 2", 2, { ulysses = 2 }, EVERYTHING },
    { "sharding 2 with Ulysses 2", 2, { shard = "full", ulysses = 2, recompute = true }, { lora = 2, beta = 0.5 } },
    {
      "#slow sharding 4 with Ulysses 2",
      4,
      { shard = "full", ulysses = 2, recompute = true },
      { lora = 2, beta = 0.5 },
    },
  }) do
    it(layout[1], function()
      local alone, sharded =
        layouts.alone("flow_grpo", layouts.merged(COMMON, layout[4])), run(layout[2], layout[3], layout[4])
      layouts.assert_alike(alone, sharded)
      for _, line in ipairs(flux.metrics(sharded, "grad_norm")) do
        assert.equal(0, line.logprob_mismatch)
      end
      assert.is_true(fs.read(alone.out .. "/grids/step-0.png") == fs.read(sharded.out .. "/grids/step-0.png"))
      local weights = layouts.tensors(sharded, flux.WEIGHTS)
      for name, weight in pairs(layouts.tensors(alone, flux.WEIGHTS)) do
        assert.is_true((weight - weights[name]):abs():mean():item() < 1e-5, name)
      end
    end)
  end
end)

describe("flow_grpo on several ranks", function()
  it("#slow keeps the ratio at 1 in bf16 under Ulysses, where a rank has no text and its set no sample", function()
    local embeddings, path = flux.expected("embeddings"), files.folder() .. "/short.safetensors"
    for name, tensor in pairs(embeddings) do
      embeddings[name] = name:match("^prompt") and tensor:narrow(1, 1, 1) or tensor
    end
    rille.safetensors.save(path, embeddings)
    local child =
      run(4, { ulysses = 2, dtype = "bf16", embeddings = path, accumulation = 1, ["group-size"] = 2, steps = 1 })
    assert.matches("leave ranks idle", child.stderr)
    assert.equal(0, flux.metrics(child, "grad_norm")[1].logprob_mismatch)
  end)

  it("writes from rank 0 alone", function()
    local path = layouts.watched(
      "flow_grpo",
      [[
        local fs = require("rille.base.fs")
        note("started")
        for _, name in ipairs({ "replace", "append", "make_folder" }) do
          local write = fs[name]
          fs[name] = function(...)
            note(name)
            return write(...)
          end
        end
      ]]
    )
    local child = layouts.complete(2, path, layouts.merged(COMMON, { shard = "full" }))
    assert.is_true(#layouts.notes(path, 0) > 10)
    assert.same({ "started" }, layouts.notes(path, 1))
    assert.equal(1, select(2, child.stdout:gsub("step 1/2", "")))
  end)

  it("resumes on another number of them, with the average of the weights", function()
    local flags = { ema = 0.5, ["eval-every"] = 1 }
    local half = run(2, flags, { shard = "full", steps = 1, ["save-every"] = 1 })
    layouts.assert_alike(
      layouts.alone("flow_grpo", layouts.merged(COMMON, flags)),
      run(3, flags, { out = half.out, resume = true })
    )
  end)

  it("refuses pipeline stages, which only a language model's pass can cross", function()
    local code = [[
      local options = rille.run.options(arg, "", rille.rl.OPTIONS, rille.dist.OPTIONS, {
        { "micro-tokens", "integer", 40, "" },
      })
      rille.rl.load(options).layout:load_model(%q, { kind = "flow" })
    ]]
    local child = layouts.start(2, files.write("grpo.lua", code:format(COMMON.model)), { stages = "1,1" }, {}).wait()
    assert.equal(2, child.status, child.stderr)
    assert.matches("--stages splits language models only", child.stderr, 1, true)
  end)

  it("refuses heads that do not divide, and names the rank whose reward fails", function()
    local child = layouts.start(3, "flow_grpo", layouts.merged(COMMON, { ulysses = 3 })).wait()
    assert.matches(
      "--ulysses 3: the 2 heads of tests/fixtures/flux/transformer do not divide among that many ranks\n",
      child.stderr,
      1,
      true
    )
    local reward = recipes.reward('assert(require("rille.base.launch").rank() == 0, "no luck") return 1')
    child = layouts.start(2, "flow_grpo", layouts.merged(COMMON, { reward = reward })).wait()
    assert.matches("rank 1: .*no luck", child.stderr)
    assert.equal(1, child.status)
  end)
end)
