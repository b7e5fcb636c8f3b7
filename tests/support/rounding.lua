-- Stochastic rounding to bf16 in plain Lua, by arithmetic on values where the kernels work on bits.
local digest = require("rille.base.digest")
local numbers = require("support.numbers")

local function product(a, b)
  local low, high = a % 2 ^ 16, math.floor(a % 2 ^ 32 / 2 ^ 16)
  return (low * b + high * b % 2 ^ 16 * 2 ^ 16) % 2 ^ 32
end

-- In [0, 1).
local function noise(counter)
  local word = bit.tobit(counter % 2 ^ 32)
  word = bit.tobit(product(bit.bxor(word, bit.rshift(word, 16)), 0x85ebca6b))
  return math.floor(product(bit.bxor(word, bit.rshift(word, 13)), 0xc2b2ae35) / 2 ^ 16) / 2 ^ 16
end

-- rounded(values, name): the elements of the whole parameter of that name, as a list. They must be finite.
return function(values, name)
  local key, rounded = tonumber(digest.of("sha256", name):sub(1, 8), 16), {}
  for i, value in ipairs(numbers.flat(values)) do
    local step = 2 ^ math.max(select(2, math.frexp(value)) - 8, -133)
    local size = math.floor(math.abs(value) / step + noise(key + i - 1)) * step
    rounded[i] = value < 0 and -size or size
  end
  return rounded
end
