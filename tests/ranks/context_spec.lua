-- Context parallelism on real processes. The ranks' scripts are in context/, and use this process's device.
local command = require("support.command")
local ranks = require("support.ranks")
local refuses = require("support.refuses")
local rille = require("rille")

local function passes(count, script, widths, env)
  local arguments = { unpack(widths) }
  table.insert(arguments, rille.device())
  ranks.assert_passes(count, "context/" .. script, arguments, env)
end

local function on_each(layouts, script)
  for _, widths in ipairs(layouts) do
    it(("on Ulysses %d x ring %d"):format(unpack(widths)), function()
      passes(widths[1] * widths[2], script, widths)
    end)
  end
end

describe("attention over ranks equals one rank's, with its gradients, and repeats to the bit", function()
  on_each({ { 1, 1 }, { 2, 1 }, { 3, 1 }, { 1, 2 }, { 1, 3 }, { 2, 2 } }, "attention")

  it("in two copies of a ring, whose ranks make the same collective calls", function()
    passes(4, "attention", { 1, 2 }, { RILLE_DIST_CHECK = "1" })
  end)
end)

describe("a plan shares rows out in zig-zag, and gathers them and their gradients", function()
  on_each({ { 2, 1 }, { 1, 3 }, { 2, 2 } }, "plan")
end)

describe("a ring", function()
  it(
    "computes a block between starting a transfer and awaiting it, in memory that its length does not raise",
    function()
      passes(6, "ring", {})
    end
  )
end)

describe("context parallelism in a single process", function()
  local context = rille.dist.context_parallel()

  it("loads no MPI", function()
    local code = [[
      local x = rille.ones({ 1, 3, 1, 4 })
      print(rille.dist.context_parallel():plan({ length = 3 }):attention(x, x, x):sum():item())
      io.write(io.open("/proc/self/maps"):read("*a"))]]
    local child = command.run({ "-e", code })
    assert.matches("^12\n", child.stdout)
    assert.is_nil(child.stdout:find("libmpi", 1, true))
  end)

  it("refuses a layout that does not fit the ranks", function()
    local new, among = require("rille.parallel.context").new, rille.dist.context_parallel
    refuses("ulysses 2 x ring 3 needs 6 ranks or a multiple of that, but there are 1", among, { ulysses = 2, ring = 3 })
    refuses("ulysses 1 x ring 2 needs 2 ranks, but the group has 1", new, rille.dist.world(), { ring = 2 })
    refuses("context_parallel: ring must be an integer of at least 1, got 0", among, { ring = 0 })
    refuses('unknown option "ulyses"; did you mean "ulysses"?', among, { ulyses = 1 })
  end)

  it("refuses a bad plan", function()
    local function refuses_plan(text, options)
      refuses(text, context.plan, context, options)
    end
    local function refuses_runs(text, ...)
      refuses_plan(text, { length = 3, runs = { { first = 0, count = 2, keys = { 0, 1 } }, ... } })
    end
    refuses_plan("plan: length must be an integer", {})
    refuses_plan("plan: cu_seqlens must run from 0 to the 5 tokens, got 0 to 4", { length = 5, cu_seqlens = { 0, 4 } })
    refuses_plan("plan: cu_seqlens must not decrease", { length = 5, cu_seqlens = { 0, 4, 3, 5 } })
    refuses_plan("give cu_seqlens or runs, not both", { length = 0, cu_seqlens = { 0, 0 }, runs = {} })
    refuses_runs("the runs cover 2 rows, but the length is 3")
    refuses_runs("run 2 must start at row 2, got 1", { first = 1, count = 1, keys = { 1 } })
    refuses_runs("run 2: keys must be ascending rows from 0, got 0", { first = 2, count = 1, keys = { 1, 0, 2 } })
    refuses_runs("run 2: keys must end with its own rows, 2 to 2", { first = 2, count = 1, keys = { 0, 1 } })
    refuses("call it with a colon", context.plan, { length = 3 })
  end)

  it("refuses tensors that do not fit the plan or each other", function()
    local plan, x = context:plan({ length = 3 }), rille.ones({ 1, 3, 4, 8 })
    local function refuses_attention(text, ...)
      refuses(text, plan.attention, plan, ...)
    end
    local shorter, fewer = x:narrow(2, 1, 2), x:narrow(3, 1, 3)
    refuses("split: the tensor must be [B, 3, ...], got f32[3]", plan.split, plan, rille.ones({ 3 }))
    refuses("gather: this rank has 3 of the 3 rows", plan.gather, plan, shorter)
    refuses_attention("this rank has 3 of the 3 rows, but q has 2", shorter, shorter, shorter)
    refuses_attention("q is [1, 3, 4, 8], k [1, 3, 4, 8] and v [1, 3, 3, 8]", x, x, fewer)
    refuses_attention("the 4 query heads must be a multiple of the 3 key heads", x, fewer, fewer)
    refuses_attention("must be all f32 or all bf16, got f32, bf16 and f32", x, x:to("bf16"), x)
    refuses_attention("attention: v must be a tensor, got nil", x, x)
    refuses_attention("the packed layout 1TND needs cu_seqlens", x, x, x, { layout = "1TND" })
    refuses_attention("attention: scale must be a number", x, x, x, { scale = "1" })
    refuses_attention("attention: causal must be a boolean", x, x, x, { causal = 1 })
    plan = context:plan({ length = 3, runs = { { first = 0, count = 3, keys = { 0, 1, 2 } } } })
    refuses_attention("a plan of runs needs causal = true", x, x, x)
  end)
end)
