-- Given the number of ranks and a device, every rank checks each collective against values worked out from the ranks'
-- numbers, and prints "ok".
package.path = "tests/?.lua;" .. package.path -- as under busted
local close = require("support.numbers").close
local rille = require("rille")

rille.device(arg[2])

local function check(group)
  local rank, size = group.rank, group.size
  local function of_each(fn)
    local list = {}
    for r = 0, size - 1 do
      list[r + 1] = fn(r)
    end
    return list
  end
  local rank_sum = size * (size - 1) / 2

  for _, dtype in ipairs({ "f32", "bf16", "i32", "i64", "u8" }) do
    local function tensor(values)
      return rille.tensor(values, { dtype = dtype })
    end
    local own = tensor({ rank, 1 })
    assert(group:all_reduce(own, "sum") == own)
    close({ rank_sum, size }, own)
    close({ size - 1, 0 }, { group:all_reduce(tensor(rank), "max"), group:all_reduce(tensor(rank), "min") })
    close({ size - 1, 7 }, group:broadcast(tensor({ rank, 7 }), size - 1))
    local gathered = group:all_gather(tensor({ { rank, 9 } }))
    assert(gathered:dtype() == dtype and gathered:size(1) == size and gathered:size(2) == 2)
    close(
      of_each(function(r)
        return { r, 9 }
      end),
      gathered
    )
    local parts = tensor(of_each(function(r)
      return { rank, r }
    end))
    local summed = group:reduce_scatter(parts)
    assert(summed:dtype() == dtype and summed:size(1) == 1)
    close({ rank_sum, rank * size }, summed)
    close(
      of_each(function(r)
        return { r, rank }
      end),
      group:all_to_all(parts)
    )
  end

  local is_first, is_last = rille.tensor(rank):eq(0), rille.tensor(rank):eq(size - 1)
  close(
    { 1, size == 1 and 1 or 0 },
    { group:all_reduce(is_first, "max"):to("u8"), group:all_reduce(is_last, "min"):to("u8") }
  )

  -- 256 + 1 + 1 is a bf16 number, which hop by hop would stay 256.
  local rounded = rille.tensor(rank == 0 and 256 or 1, { dtype = "bf16" })
  close(rille.tensor(255 + size):to("bf16"), group:all_reduce(rounded))

  local grid = rille.full({ 2, 2 }, rank)
  group:all_reduce(grid:select(2, 1))
  close({ rank_sum, rank, rank_sum, rank }, grid)
  close({}, group:all_gather(rille.zeros({ 0 })))
  group:barrier()

  -- Handles outlive the scope that made them and their tensors' handles, and may be awaited in any order.
  local large = rille.full({ 300000 }, rank)
  local first = group:all_reduce(large, { async = true })
  local second = rille.scope(function()
    local work = group:all_gather(rille.full({ 200000 }, rank), { async = true })
    return function()
      return work:await()
    end
  end)
  collectgarbage()
  close(200000 * rank_sum, second():sum())
  assert(first:await() == large and first:await() == large)
  close({ rank_sum, rank_sum }, { large:min(), large:max() })

  if size > 1 then
    local after, before = (rank + 1) % size, (rank - 1) % size
    local sent = group:send(rille.full({ 100000 }, rank), after, { async = true })
    group:send(rille.tensor(rank + 0.5), after, { async = true })
    close(before, group:recv(rille.zeros({ 100000 }), before):mean())
    close(before + 0.5, group:recv(rille.zeros({}), before))
    sent:await()
  end
end

local ASYNC = { async = true }

local function await_all(works)
  for i, work in ipairs(works) do
    works[i] = work:await() or false
  end
  return works
end

-- The group's other ranks make no call at all.
local function check_lone_message(group)
  if group.rank == group.size - 1 then
    group:send(rille.tensor({ 4, 2 }), 0)
  elseif group.rank == 0 then
    close({ 4, 2 }, group:recv(rille.zeros({ 2 }), group.size - 1))
  end
end

-- All sends come before any receive, and the tensors are too large for a buffer on the way.
local function check_ring(group)
  local after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
  local sends, receives = {}, {}
  for i, dtype in ipairs({ "f32", "bf16", "i64" }) do
    sends[i] = group:send(rille.full({ 70000 }, 10 * group.rank + i, { dtype = dtype }), after, ASYNC)
  end
  for i, dtype in ipairs({ "f32", "bf16", "i64" }) do
    receives[i] = group:recv(rille.zeros({ 70000 }, { dtype = dtype }), before, ASYNC)
  end
  await_all(sends)
  for i, received in ipairs(await_all(receives)) do
    close({ 10 * before + i, 10 * before + i }, { received:min(), received:max() })
  end
end

-- A receive whose message depends on later calls is not in their way.
local function check_receive_ahead(group)
  local after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
  local ahead = group:recv(rille.zeros({}), after, ASYNC)
  local total = group:all_reduce(rille.ones({}))
  group:send(total + group.rank, before, ASYNC)
  close(group.size + after, ahead:await())
end

-- Many calls are under way on two groups, and among them some with tensors on the CPU, whatever the device.
local function check_many(groups)
  local works, expected = {}, {}
  for i = 1, 24 do
    local group, name = groups[i % 2 + 1], ({ "all_gather", "reduce_scatter", "all_reduce" })[i % 3 + 1]
    local tensor = rille.full({ group.size }, i * (group.rank + 1), { device = i % 5 == 0 and "cpu" or nil })
    works[i] = group[name](group, tensor, ASYNC)
    expected[i] = i * group.size * (group.size + 1) / 2 * (name == "reduce_scatter" and 1 or group.size)
  end
  for i, result in ipairs(await_all(works)) do
    assert(result:device() == (i % 5 == 0 and "cpu" or rille.device()))
    close(expected[i], result:sum())
  end
end

local world = rille.dist.world()
assert(world.size == tonumber(arg[1]) and rille.dist.world() == world)
if world.size > 1 then
  check_lone_message(world)
  check_ring(world)
  check_receive_ahead(world)
end
check(world)
local half = world:split(world.rank % 2)
assert(half.rank == math.floor(world.rank / 2) and half.size == math.ceil((world.size - world.rank % 2) / 2))
check(half)
check(half:split(0))
check_many({ world, half })
io.write("ok\n")
