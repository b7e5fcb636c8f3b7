-- Usage: rille run -n RANKS rille_all_reduce.lua BYTES REPEATS
-- Prints the seconds of the fastest sum of f32 over all ranks. A sum lasts until the slowest rank has its result.
local rille = require("rille")
local uv = require("luv")

local world, count, repeats = rille.dist.world(), tonumber(arg[1]) / 4, tonumber(arg[2])
local terms, tensor = rille.full({ count }, world.rank + 1), rille.zeros({ count })
local expected, seconds = world.size * (world.size + 1) / 2, {}
for i = 1, repeats do
  tensor:copy_(terms)
  world:barrier()
  local start = uv.hrtime()
  world:all_reduce(tensor)
  seconds[i] = (uv.hrtime() - start) / 1e9
end
assert(tensor:eq(expected):all():item() == 1, "the sum is wrong")
local fastest = world:all_reduce(rille.tensor(seconds), "max"):min():item()
if world.rank == 0 then
  print(rille.json.encode({ seconds = fastest }))
end
