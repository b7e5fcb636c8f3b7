-- Usage: rille run gpu_ops.lua OP FILE DEVICE SECONDS
-- A worker (see process.py) that times one op on the inputs from gpu_cases.py, once its results agree with PyTorch's.
-- The file holds one slab of each large tensor, and `copies` says how often that is repeated.
local Graph = require("rille.tensor.graph")
local Int8 = require("rille.nn.ops.int8")
local gpu = require("rille.tensor.gpu")
local rille = require("rille")
local uv = require("luv")

local name, round_seconds = arg[1], tonumber(arg[4])
rille.device(arg[3])
local inputs = rille.safetensors.load(arg[2])
local copies = inputs.copies:item()
local kernel = rille.kernels.get

-- Each side rounds to bf16 a few times, by up to 0.4% each time.
local BF16_TOLERANCE, F32_TOLERANCE = 0.02, 1e-4
local MOST_CALLS = 2000

---@param key string
---@return rille.Tensor
local function repeated(key)
  local shape = inputs[key]:shape()
  shape[1] = shape[1] * copies
  return rille.kernels.copy_of(inputs[key]:reshape({ 1, -1 }):expand({ copies, inputs[key]:numel() })):reshape(shape)
end

--- Compares every slab of a result with PyTorch's one.
---@param key string
---@param actual rille.Tensor
local function check_close(key, actual)
  rille.scope(function()
    local expected = inputs[key]:to("f32"):reshape({ 1, -1 })
    local slabs = actual:detach():to("f32"):reshape({ -1, expected:numel() })
    local gap = math.sqrt((slabs - expected):square():mean():item() / expected:square():mean():item())
    local tolerance = inputs[key]:dtype() == "f32" and F32_TOLERANCE or BF16_TOLERANCE
    assert(gap < tolerance, ("%s: %s differs from PyTorch's by %.3g of its norm"):format(name, key, gap))
  end)
end

--- A kernel on fixed arguments, whose results are checked against the tensors of these names.
---@param keys string[]
---@param ... any
---@return table<string, function>
local function checked_call(keys, ...)
  local arguments, count = { ... }, select("#", ...)
  local function call()
    return kernel(name)(unpack(arguments, 1, count))
  end
  local results = { call() }
  for i, key in ipairs(keys) do
    check_close(key, results[i])
  end
  return { call = call }
end

--- Each checks its op, and returns the functions to time, by name.
---@type table<string, fun(): table<string, function>>
local prepare = {}

function prepare.attention()
  local q, k, v, dout, works = repeated("q"), repeated("k"), repeated("v"), repeated("dout"), {}
  local leaves = { dq = q:requires_grad(true), dk = k:requires_grad(true), dv = v:requires_grad(true) }
  local options = { causal = inputs.causal:item() == 1 }
  local function attend()
    return rille.ops.attention(q, k, v, options)
  end
  function works.forward()
    return rille.no_grad(attend)
  end
  function works.with_backward()
    for _, leaf in pairs(leaves) do
      leaf:zero_grad()
    end
    attend():backward(dout)
  end
  check_close("out", works.forward())
  works.with_backward()
  for key, leaf in pairs(leaves) do
    check_close(key, leaf:grad())
  end
  return works
end

function prepare.copy()
  local x = repeated("x")
  local out = rille.zeros(x:shape(), { dtype = x:dtype() })
  local works = checked_call({}, out, x)
  check_close("x", out)
  return works
end

function prepare.binary()
  local a, b = repeated("a"), repeated("b")
  local out = rille.zeros(a:shape(), { dtype = a:dtype() })
  local works = checked_call({}, out, a, b, "add")
  check_close("y", out)
  return works
end

function prepare.rms_norm()
  return checked_call({ "y", "rstd" }, repeated("x"), inputs.weight, inputs.eps:item())
end

function prepare.rms_norm_backward()
  local dweight = rille.zeros(inputs.weight:shape())
  local works = checked_call({ "dx" }, dweight, repeated("dy"), repeated("x"), inputs.weight, repeated("rstd"))
  check_close("dweight", dweight / copies)
  return works
end

function prepare.swiglu()
  return checked_call({ "y" }, repeated("gate"), repeated("up"))
end

function prepare.rope()
  return checked_call({ "y" }, repeated("x"), repeated("cos"), repeated("sin"), false)
end

function prepare.token_logprobs()
  return checked_call({ "logprobs", "entropy" }, repeated("logits"), repeated("targets"), repeated("temperature"))
end

function prepare.adamw()
  local master, mean, variance = repeated("master"), repeated("mean"), repeated("variance")
  local weight, remainder = master:to("bf16"), master:to("bf16")
  kernel("stochastic_round")(weight, master, 0, 0, 0, 0, remainder)
  local works = checked_call({}, weight, remainder, mean, variance, repeated("grad"), unpack(inputs.settings:totable()))
  master = kernel("join_master")(weight, remainder)
  for key, tensor in pairs({ weight = weight, master = master, mean = mean, variance = variance }) do
    check_close("new_" .. key, tensor)
  end
  return works
end

--- As in decoding, a graph goes through many weights, so neither launches nor the cache decide the time.
function prepare.matmul()
  local x, weights = inputs.x:reshape({ 1, unpack(inputs.x:shape()) }), repeated("weight")
  local outputs, depth = unpack(inputs.weight:shape())
  local y = rille.zeros({ 1, x:size(2), outputs }, { dtype = "bf16" })
  local function products()
    for i = 1, copies do
      kernel("matmul")(y, x, weights:reshape({ copies, outputs, depth }):narrow(1, i, 1):transpose(2, 3))
    end
  end
  local graph = Graph.capture(Graph.new_pool(), products)
  graph:replay()
  check_close("y", y)
  return {
    call = function()
      graph:replay()
    end,
  }
end

--- Likewise. Backward has the transposed weight, so both ways give the same product.
function prepare.int8_matmul()
  local works, transposed = {}, rille.kernels.copy_of(inputs.weight:transpose(1, 2))
  for way, weight in pairs({ forward = inputs.weight, backward = transposed }) do
    local int8 = Int8.empty(copies, weight:size(1), weight:size(2), arg[3])
    local y = rille.zeros(inputs.y:shape(), { dtype = "bf16" })
    for i = 1, copies do
      int8:set(i, 1, weight)
    end
    local graph = Graph.capture(Graph.new_pool(), function()
      for i = 1, copies do
        kernel("int8_matmul")(y, inputs.x, int8.codes:narrow(1, i, 1), int8.scales:narrow(1, i, 1), way == "backward")
      end
    end)
    graph:replay()
    check_close("y", y)
    works[way] = function()
      graph:replay()
    end
  end
  return works
end

function prepare.sample()
  local rows, streams = { inputs.logits:size(1) }, {}
  for row = 1, rows[1] do
    streams[row] = { 1, 0, 0, row, 0 }
  end
  local temperature, top_p, top_k = rille.ones(rows), inputs.top_p:expand(rows), rille.zeros(rows, { dtype = "i32" })
  local min_p, keys = rille.zeros(rows), rille.tensor(streams, { dtype = "i64" })
  local works = checked_call({}, inputs.logits, temperature, top_p, top_k, min_p, keys)
  local is_inside = inputs.nucleus:gather(2, works.call():reshape({ -1, 1 }))
  assert(is_inside:all():item() == 1, "sample: a token is from outside the nucleus")
  return works
end

function prepare.gae()
  local keys, gamma, lambda = { "advantages", "returns" }, unpack(inputs.factors:totable())
  return checked_call(keys, inputs.rewards, inputs.values, inputs.cu_seqlens, inputs.bootstrap, gamma, lambda)
end

---@param work function
---@param calls integer
---@return number
local function seconds_per_call(work, calls)
  local function discard()
    work()
  end
  gpu.block()
  local start = uv.hrtime()
  for _ = 1, calls do
    rille.scope(discard)
  end
  gpu.block()
  return (uv.hrtime() - start) / 1e9 / calls
end

---@param record table
local function answer(record)
  io.stdout:write(rille.json.encode(record), "\n")
  io.stdout:flush()
end

local works, calls = prepare[name](), {}
for key, work in pairs(works) do
  seconds_per_call(work, 1)
  calls[key] = math.min(MOST_CALLS, 1 + math.floor(round_seconds / seconds_per_call(work, 1)))
end
answer(calls)
while io.read() do
  local record = {}
  for key, work in pairs(works) do
    record[key] = seconds_per_call(work, calls[key])
  end
  answer(record)
end
