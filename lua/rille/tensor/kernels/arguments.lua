--- Checks the arguments of a kernel call against its signature, and works out the results' dtypes and shapes.
local check = require("rille.base.check")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local shapes = require("rille.tensor.shapes")

local arguments = {}

--- What the letters of a signature stand for in one call: sizes by letter, dtypes by lower-case letter, and under
--- "..." a shape that starts with the leading sizes, with their number under "#".
---@alias rille.Bindings table<string, any>

local TYPE_LETTERS = { E = "e", T = "t", U = "u", V = "v" }

---@param parameter rille.Parameter
---@param dtype rille.Dtype
---@param bound rille.Bindings
---@return boolean
local function bind_dtype(parameter, dtype, bound)
  local letter = TYPE_LETTERS[parameter.dtype]
  if not letter then
    return parameter.dtype == dtype or parameter.dtype == "any"
  elseif not bound[letter] and (letter == "e" or dtypes.is_floating(dtype)) then
    bound[letter] = dtype
  end
  return bound[letter] == dtype
end

---@param dims (string|integer)[]
---@param shape integer[]
---@param bound rille.Bindings
---@return boolean
local function bind_shape(dims, shape, bound)
  local first, skipped = 1, #shape - #dims
  if dims[1] == "..." and skipped >= -1 then
    local count, known = skipped + 1, bound["..."] or shape
    bound["..."], bound["#"] = known, bound["#"] or count
    if bound["#"] ~= count then
      return false
    end
    for d = 1, count do
      if shape[d] ~= known[d] then
        return false
      end
    end
    first = 2
  elseif skipped ~= 0 then
    return false
  end
  for d = first, #dims do
    local dim, size = dims[d], shape[d + skipped]
    if size ~= (type(dim) == "number" and dim or bound[dim] or size) then
      return false
    end
    bound[dim] = size
  end
  return true
end

--- The parameter's type with what is known of its letters, such as "bf16[N, D=576]".
---@param parameter rille.Parameter
---@param bound rille.Bindings
---@return string
local function expectation(parameter, bound)
  local dims, letter = {}, TYPE_LETTERS[parameter.dtype]
  for _, dim in ipairs(parameter.dims) do
    if dim == "..." and bound[dim] then
      dims[#dims + 1] = bound["#"] > 0 and table.concat(bound[dim], ", ", 1, bound["#"]) or nil
    else
      dims[#dims + 1] = type(dim) == "string" and bound[dim] and dim .. "=" .. bound[dim] or dim
    end
  end
  local dtype = letter and (bound[letter] or letter == "e" and "any" or "f32 or bf16") or parameter.dtype
  return dtype .. shapes.text(dims)
end

---@param tensor rille.Tensor
---@param layout string?
---@return boolean
function arguments.has_layout(tensor, layout)
  if layout == "contiguous" then
    return tensor:is_contiguous()
  end
  local last = #tensor._shape
  return layout == "strided" or last == 0 or tensor._strides[last] == 1 or tensor._shape[last] <= 1
end

---@param name string the kernel's
---@param parameter rille.Parameter
---@param tensor rille.Tensor
local function check_writable(name, parameter, tensor)
  if handle.is_broadcast(tensor) then
    errors.raise("%s: %s is written to, so it cannot be a broadcast view", name, parameter.name)
  end
  if not arguments.has_layout(tensor, parameter.layout) then
    errors.raise("%s: %s is written to, so it must be contiguous", name, parameter.name)
  end
end

---@param name string the kernel's
---@param parameter rille.Parameter
---@param value any
---@param bound rille.Bindings
---@param device rille.Device of the body
function arguments.check_tensor(name, parameter, value, bound, device)
  if not (handle.is_tensor(value) and value._storage) then
    handle.checked(value, name .. ": " .. parameter.name)
  elseif value._device ~= device then
    local text = '%s: %s is on %s, but the call runs on %s; move tensors with to("%s")'
    errors.raise(text, name, parameter.name, value._device, device, device)
  end
  if value._storage.is_void then
    local text = "%s: %s is a weight that is quantized or lies across ranks, so only its model can use it"
    errors.raise(text, name, parameter.name)
  end
  if not (bind_dtype(parameter, value._dtype, bound) and bind_shape(parameter.dims, value._shape, bound)) then
    local expected = expectation(parameter, bound)
    errors.raise("%s: %s must be %s, got %s", name, parameter.name, expected, handle.describe(value))
  end
  if parameter.written then
    check_writable(name, parameter, value)
  end
end

--- A scalar argument as the number that C gets.
---@param name string the kernel's
---@param parameter rille.Parameter
---@param value any
---@return number
function arguments.scalar(name, parameter, value)
  if value == nil and parameter.optional then
    return 0
  end
  local kind = parameter.kind
  if kind == "choice" and parameter.places[value] then
    return parameter.places[value]
  end
  local what = name .. ": " .. parameter.name
  if kind == "choice" then
    check.one_of(value, parameter.choices, what)
  elseif kind == "boolean" then
    return check.type(value, "boolean", what) and 1 or 0
  end
  return (kind == "integer" and check.integer or check.number)(value, what)
end

---@param parameter rille.Parameter
---@param bound rille.Bindings
---@param device rille.Device
---@return rille.Tensor
function arguments.new_result(parameter, bound, device)
  local dims = assert(parameter.dims)
  local leading = dims[1] == "..." and bound["#"]
  local shift = leading and leading - 1 or 0
  local shape = shapes.new(#dims + shift)
  for d = 1, #dims + shift do
    local dim = dims[d - shift]
    shape[d] = leading and d <= leading and bound["..."][d] or type(dim) == "number" and dim or bound[dim]
  end
  return handle.empty(shape, bound[TYPE_LETTERS[parameter.dtype]] or parameter.dtype, device)
end

return arguments
