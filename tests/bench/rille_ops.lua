-- Usage: rille run rille_ops.lua OP FILE THREADS REPEATS
-- A worker (see process.py) that times one op on the inputs that torch_ops.py wrote, once its results agree.
local rille = require("rille")
local uv = require("luv")

local name, inputs, repeats = arg[1], rille.safetensors.load(arg[2]), tonumber(arg[4])
rille.threads(tonumber(arg[3]))

-- Each side rounds to bf16 a few times, by up to 0.4% each time.
local TOLERANCE = 0.02

---@param key string of PyTorch's result
---@param actual rille.Tensor
---@param tolerance? number
local function check_close(key, actual, tolerance)
  local expected = inputs[key]:to("f32")
  local gap = ((actual:detach():to("f32") - expected):square():sum() / expected:square():sum()):sqrt():item()
  assert(gap < (tolerance or TOLERANCE), ("%s: %s differs from PyTorch's by %.3g of its norm"):format(name, key, gap))
end

--- Each checks its op, and returns the functions to time, by name.
---@type table<string, fun(): table<string, function>>
local prepare = {}

function prepare.matmul()
  local function product()
    return rille.ops.linear(inputs.x, inputs.weight)
  end
  check_close("y", product())
  return { product = product }
end

function prepare.calls()
  local scale, weight = inputs.scale:requires_grad(true), inputs.weight:requires_grad(true)
  local layers = inputs.layers:item()
  local function train()
    local y = inputs.x
    for _ = 1, layers do
      y = rille.ops.linear(rille.ops.rms_norm(y, scale, 1e-6), weight)
    end
    y:backward(inputs.dout)
    return y
  end
  check_close("y", train(), 1e-4)
  check_close("dweight", weight:grad(), 1e-4)
  return { train = train }
end

function prepare.attention()
  local q, k, v = inputs.q:requires_grad(true), inputs.k:requires_grad(true), inputs.v:requires_grad(true)
  local function attend()
    return rille.ops.attention(q, k, v, { causal = true })
  end
  local function forward()
    return rille.no_grad(attend)
  end
  local function with_backward()
    q:zero_grad()
    k:zero_grad()
    v:zero_grad()
    attend():backward(inputs.dout)
  end
  rille.scope(function()
    check_close("out", forward())
    with_backward()
    check_close("dq", q:grad())
    check_close("dk", k:grad())
    check_close("dv", v:grad())
  end)
  return { forward = forward, with_backward = with_backward }
end

function prepare.top_p()
  local top_p, seed = inputs.top_p:item(), 0
  local function sample()
    seed = seed + 1
    return rille.ops.sample(inputs.logits, { top_p = top_p, seed = seed })
  end
  for _ = 1, repeats do
    assert(inputs.nucleus:gather(2, sample()):all():item() == 1, "top_p: a token is from outside the nucleus")
  end
  return { sample = sample }
end

function prepare.gae()
  local arguments = { rewards = inputs.rewards, values = inputs.values, cu_seqlens = inputs.cu_seqlens }
  arguments.bootstrap, arguments.gamma, arguments.lambda = inputs.bootstrap, unpack(inputs.factors:totable())
  local function estimate()
    return rille.ops.gae(arguments)
  end
  local advantages, returns = estimate()
  check_close("advantages", advantages, 1e-5)
  check_close("returns", returns, 1e-5)
  return { estimate = estimate }
end

---@param work function
---@return number
local function fastest_seconds(work)
  local fastest = math.huge
  for _ = 1, repeats do
    local start = uv.hrtime()
    rille.scope(function()
      work()
    end)
    fastest = math.min(fastest, (uv.hrtime() - start) / 1e9)
  end
  return fastest
end

---@return integer
local function kernel_calls()
  local count = 0
  for _, kernel in ipairs(rille.kernels.list()) do
    count = count + tonumber(rille.kernels.get(kernel).tally.calls)
  end
  return count
end

---@param record table
local function answer(record)
  io.stdout:write(rille.json.encode(record), "\n")
  io.stdout:flush()
end

local works = prepare[name]()
answer({ isa = rille.isa() })
while io.read() do
  local record = {}
  for key, work in pairs(works) do
    local before = kernel_calls()
    record[key] = fastest_seconds(work)
    record[key .. "_calls"] = (kernel_calls() - before) / repeats
  end
  answer(record)
end
