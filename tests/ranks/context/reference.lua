-- Given U, R, a device, a file of inputs and one rank's results, and the options as JSON: rank 0 prints, for each
-- layout and result, the largest error as a share of what the tolerance allows that element.
local rille = require("rille")

local RTOL, ATOL = 1e-2, 1e-3

rille.device(arg[3])
local context = rille.dist.context_parallel({ ulysses = tonumber(arg[1]), ring = tonumber(arg[2]) })
local given, options = rille.safetensors.load(arg[4]), rille.json.decode(arg[5])
local plan = context:plan({ length = given.q:size(2), cu_seqlens = options.cu_seqlens })

local function worst_share(name, part)
  local actual = plan:gather(part)
  if context.group.rank == 0 then
    local expected = given[name]:to(rille.device()):to("f32")
    return ((actual - expected):abs() / (expected:abs() * RTOL + ATOL)):max():item()
  end
end

local function shares_in(layout)
  local function turned(x)
    return layout:sub(2, 2) == "N" and x:transpose(2, 3):contiguous() or x
  end
  local function part(name)
    return plan:split(given[name]:to(rille.device()))
  end
  local q, k, v = turned(part("q")), turned(part("k")), turned(part("v"))
  q, k, v = q:requires_grad(true), k:requires_grad(true), v:requires_grad(true)
  local out = plan:attention(q, k, v, { causal = options.causal, layout = layout })
  out:backward(part("dout"))
  local shares = { out = rille.scope(worst_share, "out", out:detach()) }
  for _, leaf in ipairs({ { "dq", q }, { "dk", k }, { "dv", v } }) do
    shares[leaf[1]] = rille.scope(worst_share, leaf[1], turned(leaf[2]:grad()))
  end
  return shares
end

local report = {}
for _, layout in ipairs(options.cu_seqlens and { "1TND", "1NTD" } or { "BSND", "BNSD" }) do
  report[layout] = rille.scope(shares_in, layout)
end
if context.group.rank == 0 then
  print(rille.json.encode(report))
end
