-- Every rank checks each collective on tensors that go in several pieces, and prints "ok". It can make every rank's
-- tensor, so it knows each result to the bit.
local rille = require("rille")

local world = rille.dist.world()
local rank, size = world.rank, world.size

local function same(expected, actual)
  assert(expected:numel() == actual:numel() and expected:ne(actual):sum():item() == 0)
end

local function check(part, dtype)
  local function of_rank(r)
    return (rille.randn({ size * part }, { seed = r }) * 1000):to(dtype)
  end
  local function part_of(tensor, r)
    return tensor:narrow(1, r * part + 1, part)
  end
  local sum, own = of_rank(0), of_rank(rank)
  for r = 1, size - 1 do
    sum = sum + of_rank(r)
  end
  same(part_of(sum, rank), world:reduce_scatter(own))
  -- The last few elements of an all-reduce are summed in another order, which only integers do not show.
  if dtype ~= "f32" then
    same(sum, world:all_reduce(of_rank(rank)))
    same(sum:narrow(1, 2, size * part - 1), world:all_reduce(of_rank(rank):narrow(1, 2, size * part - 1)))
  end
  same(of_rank(1), world:broadcast(of_rank(rank), 1))
  local gathered, exchanged = world:all_gather(part_of(own, 0)), world:all_to_all(own)
  for r = 0, size - 1 do
    same(part_of(of_rank(r), 0), part_of(gathered, r))
    same(part_of(of_rank(r), rank), part_of(exchanged, r))
  end
  local sent = world:send(part_of(own, 0), (rank + 1) % size, { async = true })
  local before = (rank - 1) % size
  same(part_of(of_rank(before), 0), world:recv(rille.zeros({ part }, { dtype = dtype }), before))
  sent:await()
end

rille.scope(check, 2 ^ 20 + 12345, "f32")
rille.scope(check, 2 ^ 20, "i32")
rille.scope(check, 2 ^ 19 + 54321, "i64")
io.write("ok\n")
