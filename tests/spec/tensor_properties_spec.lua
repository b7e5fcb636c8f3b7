-- Random chains of views and random broadcasts, each beside a model in plain Lua. A failure names its seed and calls.
local numbers = require("support.numbers")
local plain = require("support.plain_arrays")
local refuses = require("support.refuses")
local rille = require("rille")

local CASES = 400
local DTYPES = { "f32", "bf16", "i32", "i64" }
local random = math.random

local function pick(list)
  return list[random(#list)]
end

local function copy_of(list)
  return { unpack(list) }
end

local function shuffled(list)
  for i = #list, 2, -1 do
    local j = random(i)
    list[i], list[j] = list[j], list[i]
  end
  return list
end

-- A position, or the same one counted from the end.
local function either_way(position, size)
  return random(2) == 1 and position or position - size - 1
end

-- Some are empty, and some have a dimension that is longer than a vector register.
local function random_shape()
  local shape = {}
  for d = 1, random(0, 4) do
    shape[d] = random(40) == 1 and 0 or random(4)
  end
  if #shape > 0 and random(4) == 1 then
    shape[random(#shape)] = random(15, 35)
  end
  return shape
end

local function tensor_of(array, dtype)
  return rille.tensor(plain.list(array, "value"), { dtype = dtype }):reshape(array.shape)
end

local function permuted(array, order)
  local shape = {}
  for d, from in ipairs(order) do
    shape[d] = array.shape[from]
  end
  return plain.build(shape, function(index)
    local source = {}
    for d, from in ipairs(order) do
      source[from] = index[d]
    end
    return plain.at(array, source)
  end)
end

local function narrowed(array, dim, first, count)
  local shape = copy_of(array.shape)
  shape[dim] = count
  return plain.build(shape, function(index)
    index[dim] = index[dim] + first - 1
    return plain.at(array, index)
  end)
end

local function expanded(array, shape)
  return plain.build(shape, function(index)
    return plain.at(array, index)
  end)
end

local function dimensions(count)
  local order = {}
  for d = 1, count do
    order[d] = d
  end
  return order
end

-- By method: from an array and one of its dimensions, if it has any, to the result and the method's arguments.
-- Nothing, where the method does not apply.
local STEPS = {}

function STEPS.transpose(array, dim)
  local rank = #array.shape
  if dim then
    local order, other = dimensions(rank), random(rank)
    order[dim], order[other] = other, dim
    return permuted(array, order), { either_way(dim, rank), either_way(other, rank) }
  end
end

function STEPS.permute(array)
  local order = shuffled(dimensions(#array.shape))
  return permuted(array, order), { order }
end

function STEPS.narrow(array, dim)
  local size = dim and array.shape[dim] or 0
  if size > 0 then
    local first = random(size)
    local count = random(20) == 1 and 0 or random(size - first + 1)
    return narrowed(array, dim, first, count), { either_way(dim, #array.shape), either_way(first, size), count }
  end
end

function STEPS.select(array, dim)
  local size = dim and array.shape[dim] or 0
  if size > 0 then
    local position = random(size)
    local result = narrowed(array, dim, position, 1)
    table.remove(result.shape, dim)
    return result, { either_way(dim, #array.shape), either_way(position, size) }
  end
end

function STEPS.expand(array)
  local shape = copy_of(array.shape)
  for d, size in ipairs(shape) do
    shape[d] = size == 1 and random(3) or size
  end
  if #shape < 6 and random(3) == 1 then
    table.insert(shape, 1, random(2))
  end
  return expanded(array, shape), { shape }
end

function STEPS.unsqueeze(array)
  local shape, dim = copy_of(array.shape), random(#array.shape + 1)
  table.insert(shape, dim, 1)
  return #shape <= 6 and { shape = shape, cells = array.cells }, { either_way(dim, #shape) }
end

function STEPS.squeeze(array, dim)
  local shape = copy_of(array.shape)
  return dim and table.remove(shape, dim) == 1 and { shape = shape, cells = array.cells }, { dim }
end

function STEPS.contiguous(array)
  return plain.is_contiguous(array) and array or plain.copy(array), {}
end

function STEPS.reshape(array)
  local shape, rest = {}, #array.cells
  for _ = 1, random(0, 3) do
    local size = random(4)
    if rest % size == 0 then
      shape[#shape + 1], rest = size, rest / size
    end
  end
  table.insert(shape, random(#shape + 1), rest)
  local given = copy_of(shape)
  if rest > 0 and random(2) == 1 then
    given[random(#given)] = -1
  end
  return { shape = shape, cells = STEPS.contiguous(array).cells }, { given }
end

local METHODS = rille.json.keys(STEPS)
local calls -- of the case that is running

local function note(name, arguments)
  calls[#calls + 1] = name .. rille.json.encode(rille.json.array(arguments))
end

local function assert_same(array, tensor, field)
  assert.same(array.shape, tensor:shape())
  numbers.close(plain.list(array, field or "value"), tensor)
end

-- Takes the array and its tensor through the same random methods.
local function random_view(array, tensor)
  for _ = 1, random(6) do
    local method = pick(METHODS)
    local result, arguments = STEPS[method](array, array.shape[1] and random(#array.shape))
    if result and #result.cells <= 1000 then
      note(method, arguments)
      array, tensor = result, tensor[method](tensor, unpack(arguments))
    end
  end
  return array, tensor
end

local function random_pair(shape, dtype)
  note("new " .. dtype, copy_of(shape))
  local array = plain.random(shape)
  return array, tensor_of(array, dtype)
end

local function random_leaf(shape)
  local array, tensor = random_pair(shape, "f32")
  return array, tensor:requires_grad(true)
end

-- Runs backward with a random gradient, and gives that as an array.
local function backward(tensor)
  local grad = plain.random(tensor:shape())
  tensor:backward(tensor_of(grad, "f32"))
  return grad
end

local function add_gradient(cell, amount)
  cell.origin.grad = (cell.origin.grad or 0) + amount
end

local function holds(title, property)
  it(title, function()
    for seed = 1, CASES do
      math.randomseed(seed)
      calls = {}
      local ok, failure = pcall(rille.scope, property)
      assert(ok, ok or ("seed %d, after %s: %s"):format(seed, table.concat(calls, " "), tostring(failure)))
    end
  end)
end

describe("a chain of views", function()
  holds("shows the model's elements", function()
    local array, tensor = random_view(random_pair(random_shape(), pick(DTYPES)))
    assert_same(array, tensor)
    if #array.cells > 0 then
      assert.equal(plain.is_contiguous(array), tensor:is_contiguous())
    end
  end)

  holds("writes to the elements that it shows and to no others, also from a source that overlaps", function()
    local base, base_tensor = random_pair(random_shape(), pick(DTYPES))
    local array, tensor = random_view(base, base_tensor)
    local source, source_tensor = random_pair(array.shape, tensor:dtype())
    if array.shape[1] and random(2) == 1 and #array.cells > 0 then
      local dim = random(#array.shape)
      local first = random(array.shape[dim])
      note("source = narrow", { dim, first, 1 })
      source, source_tensor = narrowed(array, dim, first, 1), tensor:narrow(dim, first, 1)
    end
    local method, values, seen = pick({ "copy_", "add_" }), plain.list(expanded(source, array.shape), "value"), {}
    for _, cell in ipairs(array.cells) do
      if seen[cell] then
        refuses("cannot be a broadcast view", tensor[method], tensor, source_tensor)
        return assert_same(base, base_tensor)
      end
      seen[cell] = true
    end
    note(method, {})
    for i, cell in ipairs(array.cells) do
      cell.value = values[i] + (method == "add_" and cell.value or 0)
    end
    tensor[method](tensor, source_tensor)
    assert_same(array, tensor)
    assert_same(base, base_tensor)
  end)

  holds("gives each element the sum of the gradients of the places that show it", function()
    local leaf, leaf_tensor = random_leaf(random_shape())
    for _ = 1, 2 do
      local array, tensor = random_view(leaf, leaf_tensor)
      for i, cell in ipairs(backward(tensor).cells) do
        add_gradient(array.cells[i], cell.value)
      end
    end
    assert_same(leaf, leaf_tensor:grad(), "grad")
  end)
end)

describe("broadcasting", function()
  local function share(a, b)
    return a == b and 0.5 or a > b and 1 or 0
  end

  -- A method, what it computes, and its derivatives by the two operands.
  -- stylua: ignore
  local OPERATIONS = {
    { "add", function(a, b) return a + b, 1, 1 end },
    { "sub", function(a, b) return a - b, 1, -1 end },
    { "mul", function(a, b) return a * b, b, a end },
    { "maximum", function(a, b) return math.max(a, b), share(a, b), share(b, a) end },
    { "lt", function(a, b) return a < b and 1 or 0 end },
  }

  -- NumPy's rule; nil where the shapes do not broadcast.
  local function common_shape(a, b)
    local shape, rank = {}, math.max(#a, #b)
    for d = 1, rank do
      local x, y = a[d - rank + #a] or 1, b[d - rank + #b] or 1
      if x ~= y and x ~= 1 and y ~= 1 then
        return nil
      end
      shape[d] = x == 1 and y or x
    end
    return shape
  end

  -- A shape that mostly broadcasts with this one: its last dimensions, of which some become 1, or grow from 1.
  local function partner_of(shape)
    local partner = { unpack(shape, random(#shape + 1)) }
    for d, size in ipairs(partner) do
      partner[d] = (size == 1 or random(12) == 1) and random(3) or random(3) == 1 and 1 or size
    end
    return partner
  end

  -- Calls a method on a view of `first` and a partner, in either order. Gives the result, if the shapes broadcast,
  -- the function for its cells, and the two operands in its shape.
  local function combine(first, first_tensor, make_partner)
    local a, a_tensor = random_view(first, first_tensor)
    local b, b_tensor = make_partner(partner_of(a.shape))
    if random(2) == 1 then
      a, a_tensor, b, b_tensor = b, b_tensor, a, a_tensor
    end
    local shape, method, compute = common_shape(a.shape, b.shape), unpack(pick(OPERATIONS))
    note(method, { a_tensor:shape(), b_tensor:shape() })
    if not shape then
      refuses("do not broadcast", a_tensor[method], a_tensor, b_tensor)
      return nil
    end
    local result = a_tensor[method](a_tensor, b_tensor)
    assert.same(shape, result:shape())
    return result, compute, expanded(a, shape).cells, expanded(b, shape).cells
  end

  holds("pairs the elements that NumPy's rule pairs, in any dtypes, and refuses other shapes", function()
    local first, first_tensor = random_pair(random_shape(), pick(DTYPES))
    local result, compute, a, b = combine(first, first_tensor, function(shape)
      return random_pair(shape, pick(DTYPES))
    end)
    if result then
      local expected = {}
      for i = 1, #a do
        expected[i] = compute(a[i].value, b[i].value)
      end
      numbers.close(expected, result)
    end
  end)

  holds("sums each operand's gradient over the places that it was repeated in", function()
    local second, second_tensor
    local first, first_tensor = random_leaf(random_shape())
    local result, compute, a, b = combine(first, first_tensor, function(shape)
      second, second_tensor = random_leaf(shape)
      return second, second_tensor
    end)
    if result and result:dtype() ~= "bool" then
      for i, grad in ipairs(backward(result).cells) do
        local _, by_a, by_b = compute(a[i].value, b[i].value)
        add_gradient(a[i], grad.value * by_a)
        add_gradient(b[i], grad.value * by_b)
      end
      assert_same(first, first_tensor:grad(), "grad")
      assert_same(second, second_tensor:grad(), "grad")
    end
  end)
end)
