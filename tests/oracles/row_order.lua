-- Usage: rille run row_order.lua ROWS STEPS SEED
-- For trl_losses_fixture.py: prints the rows that a run takes, counted from 0, if each step has them all.
local shuffle = require("rille.tensor.shuffle")

local rows, steps, seed = tonumber(arg[1]), tonumber(arg[2]), tonumber(arg[3])
local position_of = shuffle.passes(rows, seed, 0)
for number = 1, rows * steps do
  print(position_of(number) - 1)
end
