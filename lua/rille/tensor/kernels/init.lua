--- `rille.kernels`: kernels as callable objects. A call checks its arguments against the signature, makes the
--- results, and runs the body for the tensors' device. Kernels know nothing of autograd.
local arguments = require("rille.tensor.kernels.arguments")
local async = require("rille.base.async")
local check = require("rille.base.check")
local clear = require("table.clear")
local device = require("rille.tensor.device")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local fs = require("rille.base.fs")
local gpu = require("rille.tensor.gpu")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local native = require("rille.base.native")
local signature = require("rille.tensor.kernels.signature")
local tables = require("rille.base.tables")

local C = native.declare("kernels")
ffi.cdef("extern const rille_kernel_plugin rille_plugin;")

local kernels = {}

--- Is called like a function: it checks its arguments against the signature, makes the results, and runs the body for
--- the tensors' device. No gradient flows through it.
---@class rille.Kernel
---@field name string
---@field signature string its arguments and results
---@field bodies table<string, function> by name ("reference", an ISA, "cpu", "cuda"), each callable like the kernel
---@field source string "built in", or the path of its plug-in
---@field tally { calls: number, seconds: number } its cost so far; on a GPU only to launch, unless --profile is on
---@field package parsed rille.Signature
---@field package check any
---@field package library any keeps a plug-in loaded
---@overload fun(...): ...
local Kernel = { __name = "kernel" }

---@type table<string, rille.Kernel>
local registry = {}

local MAX_ARGUMENTS = C.RILLE_MAX_ARGUMENTS
---@type any, any
local call, operands = ffi.new("rille_call"), ffi.new("rille_operand[?]", MAX_ARGUMENTS)
call.operands = operands

-- Every call uses these, and pointers that are made once: what a call allocates costs more than all else in it.
---@type rille.Bindings, any[]
local bound, values = {}, {}
local places = { owner = operands } -- pointers keep nothing alive
for i = 1, MAX_ARGUMENTS do
  local operand = operands[i - 1]
  places[i] = { operand = operand, view = operand.view, shape = operand.view.shape, strides = operand.view.strides }
end

---@param place table
---@param parameter rille.Parameter
---@param value any
local function pass(place, parameter, value)
  local operand, view = place.operand, place.view
  if parameter.kind ~= "tensor" or value == nil then
    operand.is_tensor, operand.storage, operand.limit = 0, nil, -1
    operand.value[parameter.kind == "number" and "number" or "integer"] = value or 0
    return
  end
  local shape, strides = value._shape, value._strides
  operand.name, operand.is_tensor, operand.is_written = parameter.name, 1, parameter.written and 1 or 0
  operand.storage, operand.limit = value._storage, bound[parameter.below] or -1
  view.data, view.dtype = handle.address(value), dtypes.INFO[value._dtype].code
  view.rank, view.count = #shape, value._count
  for d = 1, #shape do
    place.shape[d - 1], place.strides[d - 1] = shape[d], strides[d]
  end
end

--- Checks the arguments, and leaves them in `values`.
---@param kernel rille.Kernel
---@param place rille.Device
---@param ... any
---@return integer? first argument that must be copied to have its layout
local function bind(kernel, place, ...)
  local inputs, misfit = kernel.parsed.inputs, nil
  if select("#", ...) > #inputs then
    errors.raise("%s takes %d arguments, got %d: %s", kernel.name, #inputs, select("#", ...), kernel.signature)
  end
  clear(bound)
  for i = 1, #inputs do
    local parameter, value = inputs[i], select(i, ...)
    if parameter.kind ~= "tensor" then
      value = arguments.scalar(kernel.name, parameter, value)
    elseif value ~= nil or not parameter.optional then
      arguments.check_tensor(kernel.name, parameter, value, bound, place)
      misfit = misfit or not arguments.has_layout(value, parameter.layout) and i
    end
    values[i] = value
  end
  return misfit or nil
end

--- `values` keeps the collector from the arguments until the body has run, and must then let go of them.
---@param ... any
---@return any ...
local function emptied(...)
  clear(values)
  return ...
end

---@param copy rille.Tensor
---@param ... any
---@return any ...
local function after_freeing(copy, ...)
  copy:free()
  return ...
end

---@param kernel rille.Kernel
---@param body any
---@param place rille.Device
---@param ... any
---@return rille.Tensor ...
local function launch(kernel, body, place, ...)
  async.check_interrupt()
  local inputs, results, misfit = kernel.parsed.inputs, kernel.parsed.results, bind(kernel, place, ...)
  if misfit then
    local given = { ... }
    given[misfit] = kernels.copy_of(given[misfit])
    return after_freeing(given[misfit], launch(kernel, body, place, unpack(given, 1, #inputs)))
  end
  local count = #inputs + #results
  for i = #inputs + 1, count do
    values[i] = arguments.new_result(results[i - #inputs], bound, place)
  end
  for i = 1, count do
    pass(places[i], inputs[i] or results[i - #inputs], values[i])
  end
  call.name, call.check, call.body = kernel.name, kernel.check, body
  call.tally, call.device, call.count = kernel.tally, handle.DEVICES[place].code, count
  local graph = async.state().graph
  if graph then
    graph:record(kernel, call)
  else
    native.check(C.rille_kernel_launch(native.host, call, device.team_size()))
  end
  return emptied(unpack(values, #inputs + 1, count))
end

--- That of the first tensor, or the default one if there is none.
---@param ... any
---@return rille.Device
local function device_of(...)
  for i = 1, select("#", ...) do
    if handle.is_tensor((select(i, ...))) then
      return select(i, ...)._device
    end
  end
  return device.default()
end

---@param ... any
---@return rille.Tensor ...
function Kernel:__call(...)
  local first, bodies = ..., self.bodies
  local is_on_cpu = (handle.is_tensor(first) and first._device or device_of(...)) == "cpu"
  local body = is_on_cpu and (bodies[device.isa()] or bodies.cpu or bodies.reference) or not is_on_cpu and bodies.cuda
  if not body then
    errors.raise("%s has no body for %s", self.name, is_on_cpu and "the CPU" or "cuda")
  end
  ---@cast body function
  return body(...)
end

---@return string
function Kernel:__tostring()
  return ("kernel %s(%s)"):format(self.name, self.signature)
end

---@param definition any a C struct with a name and a signature
---@param source string
---@return rille.Kernel
local function new_kernel(definition, source)
  local name, text = ffi.string(definition.name), ffi.string(definition.signature)
  local parsed = errors.at(("%s: kernel %s"):format(source, name), signature.parse, text)
  if #parsed.inputs + #parsed.results > MAX_ARGUMENTS then
    errors.raise("%s: kernel %s has more than %d arguments", source, name, MAX_ARGUMENTS)
  end
  local kernel = { name = name, signature = text, bodies = {}, source = source, parsed = parsed }
  kernel.tally = ffi.new("rille_tally")
  return setmetatable(kernel, Kernel --[[@as table]])
end

---@param kernel rille.Kernel
---@param name string
---@param body any
---@param obstacle? string why it cannot run here
local function add_body(kernel, name, body, obstacle)
  if body ~= nil then
    kernel.bodies[name] = function(...)
      if obstacle then
        errors.raise("%s: cannot run its %s body: %s", kernel.name, name, obstacle)
      end
      return launch(kernel, body, "cpu", ...)
    end
  end
end

---@param kernel rille.Kernel
---@param body any a function pointer, or the slot of a built-in kernel, whose body comes with the GPU's plug-in
local function add_gpu_body(kernel, body)
  if body ~= nil then
    kernel.bodies.cuda = function(...)
      if gpu.obstacle() then
        errors.raise("%s: cannot run its cuda body: %s", kernel.name, gpu.obstacle())
      end
      body = type(body) == "number" and gpu.body(body) or body
      return launch(kernel, body, "cuda", ...)
    end
  end
end

for slot = 0, math.huge do
  local entry = C.rille_builtin_kernel_at(slot)
  if entry == nil then
    break
  end
  local kernel = new_kernel(entry, "built in")
  assert(#kernel.parsed.inputs + #kernel.parsed.results == entry.argument_count, "signature and struct differ")
  kernel.check = C.rille_builtin_kernel_check(slot)
  for index, isa in ipairs(device.isas) do
    local obstacle = not isa.supported and "the processor lacks it" or nil
    add_body(kernel, isa.name, C.rille_isa_body(index - 1, slot), obstacle)
  end
  add_gpu_body(kernel, slot)
  registry[kernel.name] = kernel
end

--- The kernels' names, sorted.
---@return string[]
function kernels.list()
  return json.keys(registry)
end

--- The kernel of that name, built in or loaded.
---@param name string
---@return rille.Kernel
function kernels.get(name)
  if not registry[check.type(name, "string", "kernels.get: the name")] then
    errors.raise('no kernel named "%s"; did you mean "%s"?', name, check.nearest(name, kernels.list()))
  end
  return registry[name]
end

--- A contiguous copy, outside autograd.
---@param tensor rille.Tensor
---@param dtype? rille.Dtype
---@return rille.Tensor
function kernels.copy_of(tensor, dtype)
  local copy = handle.empty(tensor._shape, dtype or tensor._dtype, tensor._device)
  registry.copy(copy, tensor)
  return copy
end

--- Adds the kernels of a shared library that exports `rille_plugin`, and returns their names.
---@param path string
---@return string[]
function kernels.load(path)
  if fs.kind(check.type(path, "string", "kernels.load: the path")) ~= "file" then
    errors.raise("cannot load %s: no such file", path)
  end
  local opened, library = pcall(ffi.load, path:find("/", 1, true) and path or "./" .. path)
  if not opened then
    errors.raise("cannot load %s: %s", path, library)
  end
  local exported, plugin = pcall(function()
    return library.rille_plugin
  end)
  if not exported or plugin.abi ~= C.RILLE_KERNEL_ABI then
    errors.raise("%s is not a kernel plug-in: it must export rille_plugin, with abi = RILLE_KERNEL_ABI", path)
  end
  local added, names = {}, {}
  for i = 0, plugin.count - 1 do
    local definition = plugin.kernels[i]
    if definition.name == nil or definition.signature == nil then
      errors.raise("%s: kernel number %d lacks a name or a signature", path, i + 1)
    end
    local kernel = new_kernel(definition, path)
    local taken = added[kernel.name] or registry[kernel.name]
    if taken and (added[kernel.name] or taken.source ~= path) then
      errors.raise("%s: a kernel named %s exists already (%s)", path, kernel.name, taken.source)
    end
    kernel.library = library
    add_body(kernel, "reference", definition.reference)
    add_body(kernel, "cpu", definition.cpu)
    add_gpu_body(kernel, definition.cuda)
    added[kernel.name] = kernel
    names[i + 1] = kernel.name
  end
  tables.overlay(registry, added)
  return names
end

return kernels
