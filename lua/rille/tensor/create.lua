--- New tensors: from Lua values, constants and random numbers.
local check = require("rille.base.check")
local device = require("rille.tensor.device")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local shapes = require("rille.tensor.shapes")
local transfer = require("rille.tensor.transfer")

local create = {}

---@class rille.TensorOptions
---@field dtype? rille.Dtype f32 by default
---@field device? rille.Device `rille.device()` by default
---@field requires_grad? boolean

---@class rille.RandomOptions: rille.TensorOptions
---@field seed? integer
---@field stream? integer another sequence of the same seed

local OPTIONS = { "dtype", "device", "requires_grad" }
local RANDOM_OPTIONS = { "dtype", "device", "requires_grad", "seed", "stream" }

--- Checks the options, makes the tensor in their dtype, and makes it a leaf if they say so.
---@param what string
---@param options? rille.TensorOptions
---@param known string[]
---@param make fun(dtype: rille.Dtype, place: rille.Device): rille.Tensor
---@return rille.Tensor
local function with_options(what, options, known, make)
  options = check.options(options, known, what)
  local place = device.require(options.device, what .. ": device")
  local tensor = make(check.one_of(options.dtype or "f32", dtypes.NAMES, what .. ": dtype"), place)
  return options.requires_grad and tensor:requires_grad(options.requires_grad) or tensor
end

--- A Lua value as an element; an integer dtype takes only what it can hold exactly.
---@param value any
---@param dtype rille.Dtype
---@param what string
---@return number
function create.element(value, dtype, what)
  local info = dtypes.INFO[dtype]
  if type(value) == "boolean" then
    return value and 1 or 0
  elseif type(value) ~= "number" then
    errors.raise("%s: an element must be a number, got %s", what, check.describe(value))
  elseif info.low and not (value % 1 == 0 and value >= info.low and value <= info.high) then
    errors.raise("%s: %s cannot hold %s", what, dtype, check.describe(value))
  end
  return value
end

---@param values any
---@param dtype rille.Dtype
---@param place rille.Device
---@return rille.Tensor
local function from_lists(values, dtype, place)
  local shape, inner = {}, values
  while type(inner) == "table" and not handle.is_tensor(inner) and #shape <= shapes.MAX_RANK do
    shape[#shape + 1] = #inner
    inner = inner[1]
  end
  if handle.is_tensor(inner) then
    errors.raise("tensor: takes numbers, not tensors; use rille.stack for a list of tensors, or t:clone() for a copy")
  end
  local tensor, elements = handle.to_fill(shape, dtype == "bf16" and "f32" or dtype)
  local next_index = 0
  local function fill(value, dim)
    if dim > #shape then
      elements[next_index] = create.element(value, dtype, "tensor")
      next_index = next_index + 1
    elseif type(value) ~= "table" or #value ~= shape[dim] or #value == 0 and next(value) then
      local got = type(value) == "table" and "a table with a list of " .. #value or check.describe(value)
      errors.raise("tensor: each entry at depth %d must be a list of %d, got %s", dim, shape[dim], got)
    else
      for i = 1, #value do
        fill(value[i], dim + 1)
      end
    end
  end
  fill(values, 1)
  tensor = transfer.placed(tensor, place)
  local result = raw.contiguous(tensor, dtype)
  tensor:free()
  return result
end

--- A tensor from a number or from nested lists.
---@param values number|boolean|table
---@param options? rille.TensorOptions
---@return rille.Tensor
function create.tensor(values, options)
  return with_options("tensor", options, OPTIONS, function(dtype, place)
    return from_lists(values, dtype, place)
  end)
end

---@param what string
---@param shape integer[]
---@param value number|boolean
---@param options? rille.TensorOptions
---@return rille.Tensor
local function filled(what, shape, value, options)
  shape = shapes.checked(shape, what)
  return with_options(what, options, OPTIONS, function(dtype, place)
    return raw.full(create.element(value, dtype, what), shape, dtype, place)
  end)
end

--- A tensor that is full of one value.
---@param shape integer[]
---@param value number|boolean
---@param options? rille.TensorOptions
---@return rille.Tensor
function create.full(shape, value, options)
  return filled("full", shape, value, options)
end

--- A tensor of zeros.
---@param shape integer[]
---@param options? rille.TensorOptions
---@return rille.Tensor
function create.zeros(shape, options)
  return filled("zeros", shape, 0, options)
end

--- A tensor of ones.
---@param shape integer[]
---@param options? rille.TensorOptions
---@return rille.Tensor
function create.ones(shape, options)
  return filled("ones", shape, 1, options)
end

--- The vector 0, 1, ..., count - 1.
---@param count integer
---@param options? rille.TensorOptions
---@return rille.Tensor
function create.arange(count, options)
  if type(options) == "number" then
    errors.raise("arange: takes a count, not a range; write arange(count) * step + first")
  end
  local values = {}
  for i = 1, check.integer(count, "arange: count", 0, 2 ^ 26) do
    values[i] = i - 1
  end
  return create.tensor(values, options --[[@as rille.TensorOptions?]])
end

local default_seed, default_draws = 0, 0

--- Sets the seed of the draws that name none, and starts their sequence again.
---@param seed integer
function create.seed(seed)
  default_seed, default_draws = check.integer(seed, "seed"), 0
end

--- The Philox seed and stream for one draw. Without a seed of its own, each draw takes the default seed's next stream.
---@param options { seed: integer?, stream: integer? }
---@param what string
---@return integer seed
---@return integer stream
function create.random_stream(options, what)
  if options.seed == nil and options.stream == nil then
    default_draws = default_draws + 1
    return default_seed, default_draws
  end
  return check.integer(options.seed or default_seed, what .. ": seed"),
    check.integer(options.stream or 0, what .. ": stream", 0)
end

---@param what string
---@param distribution string
---@return fun(shape: integer[], options?: rille.RandomOptions): rille.Tensor
local function random(what, distribution)
  return function(shape, options)
    shape = shapes.checked(shape, what)
    return with_options(what, options, RANDOM_OPTIONS, function(dtype, place)
      check.one_of(dtype, { "f32", "bf16" }, what .. ": dtype")
      local tensor = handle.empty(shape, dtype, place)
      local seed, stream = create.random_stream(options or {}, what)
      kernels.get("random")(tensor, seed, stream, distribution)
      return tensor
    end)
  end
end

--- A tensor of standard normal draws.
create.randn = random("randn", "normal")
--- A tensor of draws that are uniform on [0, 1).
create.rand = random("rand", "uniform")

--- Indices as an i32 tensor, from a tensor of any integer dtype or from Lua lists.
---@param indices rille.Tensor|table
---@param place rille.Device for lists; a tensor stays where it is
---@param what string
---@return rille.Tensor
function create.indices(indices, place, what)
  if type(indices) == "table" and not handle.is_tensor(indices) then
    return errors.at(what, from_lists, indices, "i32", place)
  elseif dtypes.is_floating(handle.checked(indices, what)._dtype) or indices._dtype == "bool" then
    errors.raise('%s must hold integers, got %s (make it with { dtype = "i32" })', what, handle.describe(indices))
  end
  return raw.contiguous(indices, "i32")
end

return create
