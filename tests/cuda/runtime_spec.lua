-- Devices, transfers, memory, waiting and graphs, on a real or an emulated GPU.
local Graph = require("rille.tensor.graph")
local command = require("support.command")
local files = require("support.files")
local fixtures = require("support.models")
local gpu = require("rille.tensor.gpu")
local handle = require("rille.tensor.handle")
local memory = require("support.memory")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local close = numbers.close
local CUDA = { device = "cuda" }

local function i32(values)
  return rille.tensor(values, { dtype = "i32", device = "cuda" })
end

local function run(code, env)
  return command.run({ "-e", code }, { env = env })
end

describe("a tensor on the GPU", function()
  it("comes back as it went, in every dtype and layout", function()
    for _, dtype in ipairs({ "f32", "bf16", "i32", "i64", "u8", "bool" }) do
      local original = (rille.rand({ 3, 5 }) * 2):to(dtype):transpose(1, 2)
      local moved = original:to("cuda")
      assert.same({ "cuda", dtype, { 5, 3 } }, { moved:device(), moved:dtype(), moved:shape() })
      close(original, moved)
      close(original:narrow(2, 2, 2), moved:narrow(2, 2, 2):to("cpu"))
    end
    assert.same({}, rille.zeros({ 0 }):to("cuda"):totable())
    assert.equal("tensor f32[2] on cuda [1, 2]", tostring(rille.tensor({ 1, 2 }, CUDA)))
  end)

  it("survives more uploads than the pinned buffers hold, from a source that changes at once", function()
    local source, copies = rille.zeros({ 700001 }), {}
    for i = 1, 9 do
      copies[i] = source:fill_(i):to("cuda")
    end
    local whole = rille.rand({ 1300000 })
    assert.equal(0, whole:to("cuda"):to("cpu"):ne(whole):sum():item())
    for i, copy in ipairs(copies) do
      assert.equal(0, copy:to("cpu"):ne(i):sum():item())
    end
  end)

  it("is written from the CPU and into it with copy_", function()
    local near, far = rille.zeros({ 2, 2 }), rille.zeros({ 2, 2 }, { device = "cuda", dtype = "bf16" })
    far:transpose(1, 2):copy_(rille.tensor({ 1, 2 }))
    close({ 1, 1, 2, 2 }, near:copy_(far))
  end)

  it("sends its gradient back to the device that it came from", function()
    local x = rille.tensor({ 1, 2 }, { requires_grad = true })
    x:to("cuda"):square():sum():backward()
    assert.equal("cpu", x:grad():device())
    close({ 2, 4 }, x:grad())
  end)

  it("is never copied unasked", function()
    local near, far = rille.ones({ 2 }), rille.ones({ 2 }, CUDA)
    refuses('binary: b is on cpu, but the call runs on cuda; move tensors with to("cuda")', far.add, far, near)
    refuses("unary: x is on cuda, but the call runs on cpu", rille.kernels.get("unary").bodies.reference, far, "exp")
    refuses("a gradient is on cpu, but its tensor is on cuda", far.backward, far:requires_grad(true), near)
    local env = rille.env.open("CartPole-v1", { count = 1 })
    refuses("must be on the CPU here", env.reset, env, rille.zeros({ 1, 4 }, CUDA))
  end)

  it("is what new tensors, layers and files become once the default device says so", function()
    local path = files.folder() .. "/x.safetensors"
    rille.safetensors.save(path, { x = rille.tensor({ { 1, 2 }, { 3, 4 } }, CUDA):transpose(1, 2) })
    assert.equal("cuda", rille.device("cuda"))
    finally(function()
      rille.device("cpu")
    end)
    local loaded = rille.safetensors.load(path).x
    close({ 1, 3, 2, 4 }, loaded)
    for _, tensor in ipairs({ loaded, rille.ones({ 1 }), rille.randn({ 1 }), rille.nn.Linear(2, 2).weight }) do
      assert.equal("cuda", tensor:device())
    end
    assert.equal("cpu", rille.safetensors.load(path, { device = "cpu" }).x:device())
  end)

  it("draws the CPU's random numbers", function()
    close(rille.rand({ 999 }, { seed = 3 }), rille.rand({ 999 }, { seed = 3, device = "cuda" }))
  end)
end)

describe("a model on the GPU, with the CPU as the default device,", function()
  it("samples, scores and learns as on the CPU, with LoRA too", function()
    local results = {}
    for _, device in ipairs({ "cpu", "cuda" }) do
      local model = rille.models.load(fixtures.path("llama"), { dtype = "f32", device = device })
      model:add_lora({ rank = 2 })
      local sample = rille.rollout.new(model):generate({ { 5, 6 } }, { max_new_tokens = 4, ignore_eos = true })[1]
      local groups, optimizer = { { prompt = { 5, 6 }, completions = { sample.tokens } } }, rille.optim.adamw(model)
      model:completion_logprobs(groups):sum():backward()
      results[device] = { sample.tokens, sample.logprobs, (optimizer:step()), (model:completion_logprobs(groups)) }
      assert.equal(device, results[device][4]:device())
    end
    close(results.cpu, results.cuda, 1e-4)
  end)

  it("has its stale tokens weighed and its critic saved", function()
    local model, folder = rille.models.load(fixtures.path("llama"), CUDA), files.folder()
    local groups = { { prompt = { 5 }, samples = { { tokens = { 1, 2 }, logprobs = { -1, -2 } } } } }
    close({ 1, 0 }, rille.rl.micro_batches(groups, 9)[1]:staleness_weights(rille.tensor({ -1, 0 }, CUDA), 5))
    rille.rl.critic(model):save(folder, rille.rl.moments())
    close({ 0 }, rille.safetensors.load(folder .. "/value_head.safetensors").bias)
  end)
end)

describe("a product at a real model's sizes", function()
  local matmul = rille.kernels.get("matmul")

  local function count_terms(m, k, n, is_gradient)
    local ones = { dtype = "bf16", device = "cuda" }
    local a = is_gradient and rille.ones({ 1, k, m }, ones):transpose(2, 3) or rille.ones({ 1, m, k }, ones)
    local b = is_gradient and rille.ones({ 1, k, n }, ones) or rille.ones({ 1, n, k }, ones):transpose(2, 3)
    local out = rille.zeros({ 1, m, n }, CUDA)
    matmul(out, a, b)
    assert.same({ k, k }, { out:min():item(), out:max():item() })
  end

  it("sums every term, and cuBLASLt declines none", function()
    for _, tokens in ipairs({ 1, 1025, 2048, 4097, 11528 }) do
      rille.scope(count_terms, 64, tokens, 64, true)
      rille.scope(count_terms, 192, math.min(tokens, 4097), 576, true)
    end
    for _, rows in ipairs({ 1, 7, 32, 513 }) do
      rille.scope(count_terms, rows, 1536, 576, false)
    end
    assert.equal(0, gpu.declined_products())
  end)
end)

describe("the delta rule", function()
  it("refuses heads that do not fit into registers", function()
    local q, gates, states =
      rille.ones({ 1, 1, 129 }, CUDA), rille.ones({ 1, 1 }, CUDA), rille.ones({ 0, 1, 129, 129 }, CUDA)
    local text = "delta_rule: on a GPU, a head's keys and values can be at most 128 wide"
    refuses(text, rille.kernels.get("delta_rule"), states, q, q, q, gates, gates, i32({ { 0, 1, -1, -1, 0 } }))
  end)
end)

describe("bad contents", function()
  it("are reported by the next read, once, and harm nothing else", function()
    local values = rille.tensor({ 5, 6 }, CUDA)
    local picked = values:index_select(1, { 0, 7 })
    local text = "gather: index holds 7, which is not from 0 to 1 (in an earlier call on the GPU)"
    refuses(text, picked.totable, picked)
    close({ 5, 6 }, values)
    refuses("scatter: index holds -1", values.scatter_add, values, 1, { 1, -1 }, 1)
  end)

  it("fail a script that never reads again, and the REPL's entry that met them", function()
    local code = 'x = rille.ones({ 2 }, { device = "cuda" }) y = x:index_select(1, { 7 })'
    local script, repl = run(code), command.run({}, { input = code .. "\nx:sum():item()\n" })
    for _, child in ipairs({ script, repl }) do
      assert.equal(1, child.status)
      assert.matches("gather: index holds 7", child.stderr, 1, true)
    end
    assert.equal("2\n", repl.stdout)
  end)

  for _, dtype in ipairs({ "f32", "bf16" }) do
    it("of segments and key rows keep " .. dtype .. " attention inside its tensors", function()
      local q = rille.ones({ 1, 2, 2, 64 }, { device = "cuda", dtype = dtype })
      local lse = rille.ones({ 1, 2, 2 }, CUDA)
      for _, case in ipairs({
        { "the segments must cover all queries", { { 0, 1, 0, 1 } } },
        { "the segments must cover all queries", { { 0, 2 ^ 31 - 1, 0, 2 } }, causal = false },
        { "each segment's queries must follow", { { -2 ^ 31, 1, 0, 1 }, { 0, 2, 0, 2 } } },
        { "a segment's keys lie outside", { { 0, 2, 1, 2 } } },
        { "a segment's keys lie outside", { { 0, 2, -5, 2 } } },
        { "a query has no key", { { 0, 2, 0, 1 } } },
        { "key_rows holds 2, which is not from 0 to 1", { { 0, 2, 0, 2 } }, rows = { 0, 2 } },
        { "key_rows holds -2147483648", { { 0, 2, 0, 2 } }, rows = { -2 ^ 31, 1 } },
      }) do
        local inputs = { q, q, q, i32(case[2]), case.rows and i32(case.rows), 1, case.causal ~= false, 0, q, lse, q }
        refuses("attention: " .. case[1], rille.kernels.get("attention"), unpack(inputs, 1, 8))
        refuses("attention_backward: " .. case[1], rille.kernels.get("attention_backward"), unpack(inputs, 1, 11))
      end
    end)
  end

  local function call(name, text, ...)
    refuses(name .. ": " .. text, rille.kernels.get(name), ...)
  end

  it("of branches keep the layers that carry a state inside their tensors", function()
    local x, tails, states = rille.ones({ 2, 2 }, CUDA), rille.ones({ 1, 1, 2 }, CUDA), rille.ones({ 1, 2, 1, 1 }, CUDA)
    local heads, text = x:unsqueeze(3), "a branch's rows or slots lie outside those given"
    local FLAWED = { { 1, 2 ^ 31 - 1, 0, -1, 1 }, { -1, 1, 0, -1, 0 }, { 1, 1, 1, -1, 1 }, { 1, 1, 0, 1, 1 } }
    for _, flawed in ipairs(FLAWED) do
      local branches = i32({ { 0, 1, -1, 0, 0 }, flawed })
      call("short_conv", text, tails, x, x, branches)
      call("short_conv_backward", text, tails, x, x, branches, x, x:clone())
      call("delta_rule", text, states, heads, heads, heads, x, x, branches)
      call("delta_rule_backward", text, states, heads, heads, heads, x, x, branches, heads)
    end
  end)

  it("of experts keep their kernels inside their tensors", function()
    for _, stray in ipairs({ 2, -1, 2 ^ 31 - 1 }) do
      local x, weights, experts = rille.ones({ 2, 2 }, CUDA), rille.ones({ 2, 2, 2 }, CUDA), i32({ 1, stray })
      local text, ones = ("experts holds %d, which is not from 0 to 1"):format(stray), rille.ones({ 2, 1 }, CUDA)
      call("grouped_matmul", text, x, experts, weights)
      call("grouped_outer", text, x, experts, weights, x)
      local codes, scales = rille.zeros({ 2, 64, 64 }, { dtype = "u8", device = "cuda" }), rille.ones({ 2, 64 }, CUDA)
      call("int8_matmul", text, x:clone(), x, codes, scales, false, experts)
      call("route_backward", text, experts:unsqueeze(2), x, false, ones, ones)
    end
  end)

  it("of logits leave a router's picks in range", function()
    local experts, logits =
      i32({ { -1, -1 }, { -1, -1 } }), rille.tensor({ { 0 / 0, 0 / 0 }, { -1 / 0, -1 / 0 } }, CUDA)
    rille.kernels.get("route")(experts, logits, true)
    close({ 0, 1, 0, 1 }, experts)
  end)
end)

describe("the GPU's memory", function()
  it("is used again once it is freed, by later work only", function()
    local child = run(
      [[rille.device("cuda")
      local sums = {}
      for i = 1, 200 do sums[i] = rille.scope(function() return (rille.full({ 40000 }, i) + 1):sum() end) end
      for i, sum in ipairs(sums) do assert(sum:item() == 40000 * (i + 1)) end
      local memory = rille.memory()
      io.write(memory.peak, " ", memory.cached)]],
      { RILLE_CUDA_CACHE = false }
    )
    local peak, cached = child.stdout:match("^(%d+) (%d+)$")
    assert(peak, child.stderr)
    -- 64 MB are made in all. How many of the 160 kB tensors are alive at once depends on the collector.
    assert.is_true(tonumber(peak) < 2e6 and tonumber(cached) > 0)
  end)

  it("holds one merged layer at a time while a model with adapters is saved", function()
    local model, save = rille.models.load(fixtures.path("llama"), CUDA), rille.safetensors.save
    model:add_lora({ rank = 2 })
    local during
    rille.safetensors.save = function(...)
      during = rille.memory("cuda").live
      return save(...)
    end
    finally(function()
      rille.safetensors.save = save
    end)
    memory.uncollected(function(before)
      model:save(files.folder())
      assert.is_true(during <= before)
    end, "cuda")
  end)

  it("names the size and the option when it runs out, and goes on", function()
    local text = "out of memory: cannot add a tensor of 4398047 MB to the "
    assert.matches("on cuda (in a recipe, lower --micro-tokens)", refuses(text, rille.zeros, { 2 ^ 40 }, CUDA), 1, true)
    assert.equal(3, rille.ones({ 3 }, CUDA):sum():item())
  end)

  it("leaves no update half done when the optimizer's state does not fit", function()
    local options = { device = "cuda", requires_grad = true }
    local weights = { a = rille.ones({ 2 }, options), b = rille.ones({ 3 }, options) }
    local optimizer, empty = rille.optim.adamw(weights, { lr = 0.5, weight_decay = 0 }), handle.empty
    local loss = weights.a:sum() + weights.b:sum()
    loss:backward()
    handle.empty = function(shape, ...)
      return empty(shape[1] == 3 and { 2 ^ 40 } or shape, ...)
    end
    local ok, failure = pcall(optimizer.step, optimizer)
    handle.empty = empty
    assert.is_false(ok)
    assert.matches("the optimizer's state does not fit", tostring(failure), 1, true)
    close({ 1, 1 }, weights.a)
    optimizer:step()
    close({ 0.5, 0.5, 0.5, 0.5, 0.5 }, rille.cat({ weights.a, weights.b }), 1e-6)
  end)
end)

describe("waiting for the GPU", function()
  it("lets other tasks run, and is ended by the GPU and not by a timer", function()
    local has_run, real_timer = false, require("luv").new_timer
    rille.ones({ 1000 }, CUDA):sum()
    rille.async.spawn(function()
      has_run = true
    end)
    -- The watchdog's timer is made to take an hour.
    require("luv").new_timer = function()
      local timer = real_timer()
      return {
        start = function(_, _, _, fn)
          timer:start(3600000, 0, fn)
        end,
        close = function()
          timer:close()
        end,
      }
    end
    local ok, failure = pcall(gpu.wait)
    require("luv").new_timer = real_timer
    assert(ok and has_run, failure)
  end)

  if os.getenv("RILLE_EMULATOR_PROBE") then
    it("raises a failure that it sees, though the next look would see none", function()
      local code = [[rille.device("cuda")
        rille.async.spawn(function() while true do coroutine.yield() end end)
        for _ = 1, 1000 do rille.synchronize() end]]
      assert.matches("cudaStreamQuery failed", run(code, { RILLE_EMULATOR_FAIL = "cudaStreamQuery:1" }).stderr)
    end)
  end

  it("can be cancelled, and done by several tasks at once", function()
    local tasks = {}
    for i = 1, 4 do
      tasks[i] = rille.async.spawn(function()
        local sum = rille.full({ 100 }, i, CUDA):sum()
        rille.synchronize()
        return sum:item()
      end)
    end
    rille.async.spawn(tasks[2].cancel, tasks[2])
    assert.same({ 100, 300, 400 }, { tasks[1]:await(), tasks[3]:await(), tasks[4]:await() })
    assert.has_error(function()
      tasks[2]:await()
    end, "task cancelled")
  end)
end)

describe("a graph on the GPU", function()
  it("follows lengths and positions that change in device memory", function()
    local q, k = rille.randn({ 1, 2, 2, 64 }, CUDA):to("bf16"), rille.randn({ 1, 150, 1, 64 }, CUDA):to("bf16")
    local segments, attention = i32({ { 0, 1, 0, 1 }, { 1, 1, 0, 1 } }), rille.kernels.get("attention").bodies.cuda
    local graph, out = Graph.capture(Graph.new_pool(), attention, q, k, k, segments, nil, 0.1, true)
    for _, keys in ipairs({ 1, 70, 149, 3 }) do
      segments:copy_(rille.tensor({ { 0, 1, 0, keys }, { 1, 1, 1, keys } }))
      graph:replay()
      close(attention(q, k, k, segments, nil, 0.1, true), out)
    end
  end)

  it("refuses kernels of the CPU, and transfers", function()
    local near, far = rille.ones({ 1 }), rille.ones({ 1 }, CUDA)
    refuses("a graph cannot hold kernels of two devices", Graph.capture, Graph.new_pool(), function()
      return near + 1, far + 1
    end)
    refuses("or moved to another device", Graph.capture, Graph.new_pool(), near.to, near, "cuda")
  end)
end)

describe("opening the GPU", function()
  it("says what is wrong", function()
    for reason, env in pairs({
      ["CUDA_VISIBLE_DEVICES names no GPU"] = { CUDA_VISIBLE_DEVICES = "" },
      ["RILLE_CUDA_GEMM must be cublaslt or own, got fast"] = { RILLE_CUDA_GEMM = "fast" },
    }) do
      local child = run('rille.device("cuda")', env)
      assert.equal(1, child.status)
      assert.matches('"cuda" is not available: ' .. reason, child.stderr, 1, true)
    end
  end)

  it("waits for the first use", function()
    local code = 'rille.ones({ 2 }):sum():item() io.write(io.open("/proc/self/maps"):read("*a"))'
    assert.is_nil(run(code).stdout:find("librille_cuda", 1, true))
    assert.is_number(run('rille.device("cuda") ' .. code).stdout:find("librille_cuda", 1, true))
  end)
end)
