-- Given U, R and a device, every rank checks which rows it gets, and split, gather and positions, and prints "ok".
package.path = "tests/?.lua;" .. package.path -- as under busted
local close = require("support.numbers").close
local rille = require("rille")

local ulysses, ring = tonumber(arg[1]), tonumber(arg[2])
rille.device(arg[3])
local world, size = rille.dist.world(), ulysses * ring
local context = require("rille.parallel.context").new(world, { ulysses = ulysses, ring = ring })

-- Of 12 rows, for each rank in order.
local ROWS = {
  ["2 x 1"] = { { 0, 1, 2, 3, 4, 5 }, { 6, 7, 8, 9, 10, 11 } },
  ["1 x 3"] = { { 0, 1, 10, 11 }, { 2, 3, 8, 9 }, { 4, 5, 6, 7 } },
  ["2 x 2"] = { { 0, 1, 2 }, { 3, 4, 5 }, { 9, 10, 11 }, { 6, 7, 8 } },
}
close(ROWS[ulysses .. " x " .. ring][world.rank + 1], context:plan({ length = 12 }):rows())

for length = 0, 4 * size + 1 do
  local plan = context:plan({ length = length })
  local rows = plan:rows()
  assert(math.abs(#rows - length / size) < 2, "the rows are shared out evenly")
  assert(plan:positions():dtype() == "i32")
  close(rows, plan:positions())
  for _, dtype in ipairs({ "f32", "bf16", "i32", "i64", "u8", "bool" }) do
    local whole = rille.arange(2 * length * 3):reshape({ 2, 3, length }):to(dtype):transpose(2, 3)
    local part = plan:split(whole)
    assert(part:dtype() == dtype and plan:gather(part):dtype() == dtype)
    close({ 2, #rows, 3 }, part:shape())
    close(whole:index_select(2, rows):to("f32"), part:to("f32"))
    close(whole:to("f32"), plan:gather(part):to("f32"))
  end

  -- The slope of the sum of w x² is 2 w x, whatever the number of ranks.
  local x, weights = rille.arange(length):unsqueeze(1):requires_grad(true), rille.arange(length) + 1
  local loss = (plan:gather(plan:split(x):square()) * weights):sum()
  loss:backward()
  close(x * weights * 2, x:grad())
end

local packed = context:plan({ length = 11, cu_seqlens = { 0, 3, 3, 4, 11 } })
close({ 0, 1, 2, 0, 0, 1, 2, 3, 4, 5, 6 }, packed:gather(packed:positions():unsqueeze(1)))

-- A sequence never reads another, not even to give it a weight of 0.
local poisoned = rille.randn({ 1, 11, ulysses, 4 }, { seed = 1 })
poisoned:narrow(2, 1, 3):fill_(0 / 0)
for _, causal in ipairs({ true, false }) do
  local x = packed:split(poisoned):requires_grad(true)
  local out = packed:gather(packed:attention(x, x, x, { causal = causal }))
  out:sum():backward()
  for _, result in ipairs({ out, packed:gather(x:grad()) }) do
    close({ 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0 }, result:isnan():to("f32"):reshape({ 11, -1 }):mean(2))
  end
end

-- Every rank refuses before it sends anything, so the group is still in step afterwards.
if ulysses > 1 then
  local x = packed:split(rille.ones({ 1, 11, 9, 4 }))
  local ok, message = pcall(packed.attention, packed, x, x, x)
  assert(not ok and message:find("the 9 query heads do not divide among 2 Ulysses ranks", 1, true), message)
end
local ok, message = pcall(rille.dist.context_parallel, { ring = size + 1 })
assert(not ok and message:find(("needs %d ranks or a multiple of that, but there are %d"):format(size + 1, size)))
close(size, world:all_reduce(rille.ones({})))
io.write("ok\n")
