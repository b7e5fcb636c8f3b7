-- Given U, R and a device, every rank compares plan:attention and its gradients with one rank's, and prints "ok".
package.path = "tests/?.lua;" .. package.path -- as under busted
local Batch = require("rille.models.batch")
local close = require("support.numbers").close
local rille = require("rille")

local ulysses, ring = tonumber(arg[1]), tonumber(arg[2])
rille.device(arg[3])
local context = rille.dist.context_parallel({ ulysses = ulysses, ring = ring })
local NAMES = { "out", "dq", "dk", "dv" }

-- Copies of the layout get inputs of their own, so that a message that strays between them shows.
local seed = math.floor(rille.dist.world().rank / (ulysses * ring))

local function random(case, heads, stream)
  local shape = { case.batch or 1, case.length, heads, case.width or 8 }
  return rille.randn(shape, { seed = seed, stream = stream, dtype = case.dtype })
end

-- The output of attend(q, k, v), and the gradients of a weighted sum of it.
local function results(case, attend)
  local heads = case.heads or 2 * ulysses
  local q, k, v =
    random(case, heads, 1), random(case, case.kv_heads or heads, 2), random(case, case.kv_heads or heads, 3)
  local out = attend(q:requires_grad(true), k:requires_grad(true), v:requires_grad(true))
  local loss = (out * random(case, heads, 4)):sum()
  loss:backward()
  return { out:detach(), q:grad(), k:grad(), v:grad() }
end

local function in_layout(case, x)
  return case.layout and case.layout:sub(2, 2) == "N" and x:transpose(2, 3):contiguous() or x
end

-- A run's rows are the last queries on its own keys.
local function run_by_run(case, q, k, v)
  local outs = {}
  for i, run in ipairs(case.runs) do
    local keys, values = k:index_select(2, run.keys), v:index_select(2, run.keys)
    outs[i] = rille.ops.attention(q:narrow(2, run.first + 1, run.count), keys, values, { causal = true })
  end
  return rille.cat(outs, 2)
end

local function on_one_rank(case)
  return results(case, function(q, k, v)
    local options = { causal = case.causal, scale = case.scale, cu_seqlens = case.cu_seqlens }
    return case.runs and run_by_run(case, q, k, v) or rille.ops.attention(q, k, v, options)
  end)
end

local function on_all_ranks(case)
  return results(case, function(...)
    -- The plan's first use is in a scope that has ended by the time of backward.
    return rille.scope(function(q, k, v)
      local plan = context:plan({ length = case.length, cu_seqlens = case.cu_seqlens, runs = case.runs })
      local function attend(...)
        return plan:attention(...)
      end
      local function part(x)
        x = in_layout(case, plan:split(x))
        return case.is_strided and rille.cat({ x * 2, x }, 4):narrow(4, x:size(4) + 1, x:size(4)) or x
      end
      local options = { causal = case.causal, layout = case.layout, scale = case.scale }
      local call = case.recomputes and rille.autograd.recompute or rille.scope
      local out = call(attend, part(q), part(k), part(v), options)
      assert(out:dtype() == q:dtype())
      close(out, rille.no_grad(attend, part(q), part(k), part(v), options), 0, "without recording")
      return plan:gather(out)
    end, ...)
  end)
end

-- In bf16 one rank and several round differently, each by up to 2⁻⁸ of terms that may then cancel.
local function tolerance(case, expected)
  local largest = case.length > 0 and expected:abs():max():item() or 0
  return (case.dtype == "bf16" and 2 ^ -6 or case.f32_tolerance or 4e-6) * math.max(largest, 1)
end

local function check(label, case)
  rille.scope(function()
    local expected, actual, again = on_one_rank(case), on_all_ranks(case), on_all_ranks(case)
    for i, name in ipairs(NAMES) do
      local what = ("%s of %s (%s, %s)"):format(name, label, case.causal and "causal" or "full", case.dtype or "f32")
      close(expected[i]:shape(), actual[i]:shape(), 0, "the shape of " .. what)
      close(expected[i], actual[i], tolerance(case, expected[i]), what)
      close(actual[i], again[i], 0, "the repeat of " .. what)
    end
    if ring == 1 then
      close(expected[1], actual[1], 0, "the bits of " .. label .. " without a ring")
    end
  end)
end

local CASES = {
  { "even lengths", length = 4 * ulysses * ring },
  { "a batch", length = 23, batch = 3 },
  { "heads first", length = 17, batch = 2, layout = "BNSD" },
  { "several tiles of keys", length = 301, heads = ulysses, width = 16 },
  { "a scale", length = 13, scale = 0.05 },
  { "packed", length = 29, cu_seqlens = { 0, 1, 12, 12, 26, 29 }, layout = "1TND" },
  { "packed, heads first", length = 24, cu_seqlens = { 0, 6, 12, 18, 24 }, layout = "1NTD" },
  { "a packed batch", length = 14, cu_seqlens = rille.tensor({ 0, 9, 14 }, { dtype = "i32" }), batch = 2 },
  { "sequences of one token", length = 5, cu_seqlens = { 0, 1, 2, 3, 4, 5 } },
  { "grouped heads", length = 15, heads = 4 * ulysses, kv_heads = 2 * ulysses },
  { "one key head", length = 15, batch = 2, kv_heads = 1 },
  { "key heads coprime to U", length = 11, heads = ulysses * (ulysses + 1), kv_heads = ulysses + 1 },
  { "strided views", length = 16, kv_heads = 2, is_strided = true },
  { "recomputation", length = 21, cu_seqlens = { 0, 15, 21 }, kv_heads = 1, recomputes = true },
}
for length = 0, ulysses * ring + 1 do
  table.insert(CASES, { ("%d tokens"):format(length), length = length, batch = 2 })
end
for _, case in ipairs(CASES) do
  for _, dtype in ipairs({ "f32", "bf16" }) do
    for _, causal in ipairs({ true, false }) do
      case.dtype, case.causal = dtype, causal
      check(case[1], case)
    end
  end
end

-- Scores near 300 are 3e-5 apart in f32. In bf16 such a scale leaves even one rank's gradients without a sure digit.
for _, causal in ipairs({ true, false }) do
  check("scores whose exponentials overflow", { length = 19, scale = 30, causal = causal, f32_tolerance = 2e-4 })
end

-- Sequences over few ids branch off each other at every depth.
for count = 1, 12 do
  local batch, state = Batch.new(), count
  for _ = 1, count do
    local ids = {}
    for i = 1, 9 do
      state = state * 48271 % (2 ^ 31 - 1)
      ids[i] = state % 7 < 2 and 1 or 0
    end
    batch:add(ids, 3 + state % 7)
  end
  local case = { length = #batch.ids, runs = batch.segments, causal = true, kv_heads = 2, recomputes = count % 2 == 0 }
  case.dtype = count % 3 == 0 and "bf16" or "f32"
  check(("%d sequences that share prefixes"):format(count), case)
  local plan = context:plan({ length = case.length, runs = case.runs })
  close(batch.positions, plan:gather(plan:positions():unsqueeze(1)), 0, "positions in a batch")
end
io.write("ok\n")
