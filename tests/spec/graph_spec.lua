local Graph = require("rille.tensor.graph")
local fixtures = require("support.models")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local close = numbers.close

describe("a graph", function()
  it("runs nothing while it is recorded, and reads its inputs anew in each replay", function()
    local x, total = rille.tensor({ 1, 2 }), rille.zeros({ 2 })
    local graph, y = Graph.capture(Graph.new_pool(), function()
      total:add_(x)
      return (x * 3 + 1) * rille.tensor({ 1, -1 })
    end)
    close({ 0, 0 }, total)
    graph:replay()
    close({ 4, -7, 1, 2 }, { y, total })
    x:fill_(2)
    graph:replay()
    close({ 7, -7, 3, 4 }, { y, total })
  end)

  it("owns its buffers: it outlives the handles of its inputs, and spares tensors made later", function()
    local x = rille.full({ 1000 }, 2)
    local graph, y = Graph.capture(Graph.new_pool(), function()
      return (x * 2 + 1):sum()
    end)
    x:free()
    collectgarbage()
    local later = {}
    for i = 1, 20 do
      later[i] = rille.ones({ 1000 })
    end
    graph:replay()
    close({ 5000, 20000 }, { y, rille.stack(later):sum() })
  end)

  it("sees a write to a weight, and counts its own writes", function()
    local x, weight = rille.ones({ 1, 2 }), rille.tensor({ { 1, 2 } })
    local product, y = Graph.capture(Graph.new_pool(), rille.ops.linear, x, weight)
    local doubling = Graph.capture(Graph.new_pool(), weight.mul_, weight, 2)
    for _, expected in ipairs({ 3, 6, 12 }) do
      product:replay()
      close({ expected }, y)
      doubling:replay()
    end
  end)

  it("checks indices in each replay", function()
    local values, index = rille.tensor({ 5, 6 }), rille.zeros({ 3 }, { dtype = "i32" })
    local graph = Graph.capture(Graph.new_pool(), values.index_select, values, 1, index)
    for _, stray in ipairs({ 2, -1 }) do
      index:narrow(1, 2, 1):fill_(stray)
      refuses(("gather: index holds %d, which is not from 0 to 1"):format(stray), graph.replay, graph)
    end
  end)

  it("refuses to read a tensor or to wait while it is recorded", function()
    local x = rille.ones({})
    refuses("cannot be read while a graph is recorded", Graph.capture, Graph.new_pool(), x.item, x)
    refuses("cannot wait while it records a graph", Graph.capture, Graph.new_pool(), rille.async.sleep, 0)
    assert.equal(2, (x + 1):item())
  end)
end)

describe("an engine with graph capture", function()
  local function engines(name)
    local model = rille.models.load(fixtures.path(name))
    return rille.rollout.new(model, nil, { use_graph_capture = true }), rille.rollout.new(model), model
  end

  for _, name in ipairs({ "llama", "qwen2", "qwen3", "gpt2" }) do
    it("draws the very samples of one without, as rows end and the cache grows, in " .. name, function()
      local captured, plain = engines(name)
      for _, n in ipairs({ 1, 19 }) do
        local options = { n = n, max_new_tokens = 40, top_p = 0.95, stop_ids = rille.arange(12):totable(), seed = n }
        local prompts = { { 20, 21, 22 }, { 20, 21, 30, 31 } }
        assert.same(plain:generate(prompts, options), captured:generate(prompts, options))
      end
      assert.equal(captured:stats().passes - 2, captured:stats().graph_replays)
      assert.equal(0, plain:stats().graph_replays)
    end)
  end

  it("takes each call's min_p, and not the one that was recorded", function()
    local captured, plain = engines("llama")
    for _, min_p in ipairs({ 0, 0.8, 1, 0 }) do
      local options = { n = 3, max_new_tokens = 8, ignore_eos = true, min_p = min_p }
      assert.same(plain:generate({ { 5, 6 } }, options), captured:generate({ { 5, 6 } }, options))
    end
    assert.is_true(captured:stats().graph_replays > 0)
  end)

  it("samples from the live weights", function()
    local captured, plain, model = engines("llama")
    local options = { n = 3, max_new_tokens = 8, ignore_eos = true }
    local before = captured:generate({ { 5, 6 } }, options)
    for _, weight in model:parameters() do
      rille.no_grad(weight.mul_, weight, 1.5)
    end
    local after = captured:generate({ { 5, 6 } }, options)
    assert.not_same(before, after)
    assert.same(plain:generate({ { 5, 6 } }, options), after)
  end)

  it("allocates no tensor and no workspace in a decode step", function()
    local captured = engines("llama")
    local function allocations(length)
      local before = rille.memory().allocations
      captured:generate({ { 5, 6 } }, { n = 4, max_new_tokens = length, ignore_eos = true })
      return rille.memory().allocations - before
    end
    allocations(50)
    assert.equal(allocations(1), allocations(50))
  end)
end)
