-- A model of tensors that has no strides: an array is a shape and a list of cells, in row-major order. A view lists
-- the same cells as its source. A cell has a `value`, a `place` in its storage, and the `origin` that it copies.
local plain = {}

function plain.count(shape)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count
end

-- The array whose cell at each index is cell_at(index).
function plain.build(shape, cell_at)
  local cells = {}
  for number = 1, plain.count(shape) do
    local index, rest = {}, number - 1
    for d = #shape, 1, -1 do
      index[d], rest = rest % shape[d] + 1, math.floor(rest / shape[d])
    end
    cells[number] = cell_at(index)
  end
  return { shape = shape, cells = cells }
end

-- The cell at an index, which may be one of a shape that the array broadcasts to.
function plain.at(array, index)
  local number, added = 0, #index - #array.shape
  for d, size in ipairs(array.shape) do
    number = number * size + (size == 1 and 0 or index[d + added] - 1)
  end
  return array.cells[number + 1]
end

-- Small whole numbers, so that sums and products are exact in f32.
function plain.random(shape)
  local cells = {}
  for place = 1, plain.count(shape) do
    cells[place] = { value = math.random(-9, 9), place = place }
    cells[place].origin = cells[place]
  end
  return { shape = shape, cells = cells }
end

function plain.copy(array)
  local cells = {}
  for place, cell in ipairs(array.cells) do
    cells[place] = { value = cell.value, place = place, origin = cell.origin }
  end
  return { shape = array.shape, cells = cells }
end

function plain.is_contiguous(array)
  for i, cell in ipairs(array.cells) do
    if cell.place ~= array.cells[1].place + i - 1 then
      return false
    end
  end
  return true
end

-- A field of each cell, 0 where it has none.
function plain.list(array, field)
  local values = {}
  for i, cell in ipairs(array.cells) do
    values[i] = cell[field] or 0
  end
  return values
end

return plain
