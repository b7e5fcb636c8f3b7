-- What the rows of the op table make their cases and their tensors from.
local merged = require("support.merged")
local rille = require("rille")
local shapes = require("rille.tensor.shapes")

-- Drawing normal numbers costs more than most kernels do, so inputs are cut from one draw, at a random place.
local NOISE = rille.randn({ 300000 }, { seed = 1 })

local function randn(shape, dtype)
  local count = shapes.count(shape)
  local first = 1 + math.floor(rille.rand({}):item() * (NOISE:numel() - count))
  return rille.kernels.copy_of(NOISE:narrow(1, first, count):reshape(shape), dtype)
end

local function i32(values)
  return rille.tensor(values, { dtype = "i32" })
end

local function indices(shape, limit)
  return (rille.rand(shape) * limit):to("i32")
end

local function values(shape, dtype)
  return (dtype == "f32" or dtype == "bf16") and randn(shape, dtype) or (randn(shape) * 3):round():to(dtype)
end

local function changed(list, index, change)
  local copy = { unpack(list) }
  copy[index] = change
  return copy
end

-- Each gives a random tensor of that shape, and the whole of its storage, in which a stray write would show.
local LAYOUTS = {
  plain = function(shape, dtype)
    local whole = values(shape, dtype)
    return whole, whole
  end,
  padded = function(shape, dtype)
    local whole = values(changed(shape, #shape, shape[#shape] + 3), dtype)
    return whole:narrow(-1, 2, shape[#shape]), whole
  end,
  transposed = function(shape, dtype)
    local whole = values(changed(changed(shape, #shape, shape[#shape - 1]), #shape - 1, shape[#shape]), dtype)
    return whole:transpose(-1, -2), whole
  end,
  heads_first = function(shape, dtype)
    return values({ shape[1], shape[3], shape[2], shape[4] }, dtype):transpose(2, 3)
  end,
  same_rows = function(shape, dtype)
    return values({ shape[#shape] }, dtype):expand(shape)
  end,
  same_columns = function(shape, dtype)
    return values(changed(shape, #shape, 1), dtype):expand(shape)
  end,
}

local function laid_out(layout, shape, dtype)
  return LAYOUTS[layout or "plain"](shape, dtype)
end

-- Each case once per value of `key`.
local function each(key, choices, cases)
  local all = {}
  for _, case in ipairs(cases) do
    for _, choice in ipairs(choices) do
      all[#all + 1] = merged({ [key] = choice }, case)
    end
  end
  return all
end

local function joined(first, second)
  return table.move(second, 1, #second, #first + 1, { unpack(first) })
end

local function words(text)
  local list = {}
  for word in text:gmatch("%S+") do
    list[#list + 1] = word
  end
  return list
end

local DTYPES = words("f32 bf16 i32 i64 u8 bool")
local SHAPES = { { shape = {} }, { shape = { 0, 3 } }, { shape = { 3, 7 } }, { shape = { 2 ^ 14 + 3 } } }

local function reference(name, ...)
  return rille.kernels.get(name).bodies.reference(...)
end

return {
  randn = randn,
  i32 = i32,
  indices = indices,
  values = values,
  changed = changed,
  laid_out = laid_out,
  each = each,
  joined = joined,
  words = words,
  reference = reference,
  DTYPES = DTYPES,
  SHAPES = SHAPES,
}
