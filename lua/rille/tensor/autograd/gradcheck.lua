--- Compares a function's Jacobian by backward with central differences. In f32 no one step suits every function: a long
--- one crosses curves and kinks, and a short one drowns in rounding. So it halves the step until the two agree, or
--- until rounding would decide.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local task_local = require("rille.base.task_local")

--- The error of a result in f32, as a share of it: a few roundings.
local ROUNDING = 2 ^ -21
--- A step is too short once rounding could make up this share of a slope.
local MOST_NOISE = 0.01
local MOST_HALVINGS = 24
--- What a result's element gets in backward. With 1, a backward that squares it or drops its sign would pass.
local INCOMING = -2

--- How `gradcheck` compares. Two slopes may differ by `atol`, by the rounding of the result, and by `rtol` times the
--- sum of the slope and a tenth of the steepest one between that input and that result.
---@class rille.GradcheckOptions
---@field eps? number the first and longest step, which an element beyond ±1 multiplies; 1/8 by default
---@field rtol? number 1e-3 by default
---@field atol? number 0 by default

--- One element of one result.
---@alias rille.GradcheckOutput { slot: integer, index: integer, shape: integer[], value: number }

---@class rille.Gradcheck
---@field fn function
---@field inputs any[]
---@field checked integer[] the positions of the inputs that require a gradient
---@field outputs rille.GradcheckOutput[]
---@field eps number
---@field rtol number
---@field atol number
local Check = {}
Check.__index = Check

---@param tensor rille.Tensor
---@return number[]
local function elements(tensor)
  return tensor:detach():reshape({ tensor._count }):totable()
end

---@param value any
---@return boolean
local function is_floating(value)
  return handle.is_tensor(value) and dtypes.is_floating(value._dtype)
end

--- Such as "input 2[1, 3]".
---@param name string
---@param shape integer[]
---@param index integer in row-major order
---@return string
local function element_name(name, shape, index)
  local position, rest = {}, index - 1
  for dim = #shape, 1, -1 do
    position[dim] = rest % shape[dim] + 1
    rest = math.floor(rest / shape[dim])
  end
  return shape[1] and name .. shapes.text(position) or name
end

--- The inputs, with a new leaf in place of each that is checked.
---@return any[]
function Check:copies()
  local copies = { unpack(self.inputs, 1, table.maxn(self.inputs)) }
  for _, position in ipairs(self.checked) do
    copies[position] = kernels.copy_of(self.inputs[position]):requires_grad(true)
  end
  return copies
end

--- The floating results, and which of all the results each is.
---@param arguments any[]
---@return rille.Tensor[]
---@return integer[] slots
function Check:call(arguments)
  local all = { self.fn(unpack(arguments, 1, table.maxn(self.inputs))) }
  local results, slots = {}, {}
  for slot = 1, table.maxn(all) do
    local result = all[slot]
    if type(result) == "table" and not handle.is_tensor(result) then
      errors.raise("gradcheck: result %d is a table; return its tensors as separate values", slot)
    elseif is_floating(result) and result._dtype ~= "f32" then
      errors.raise("gradcheck: result %d is bf16, which is too coarse for finite differences; compute it in f32", slot)
    elseif is_floating(result) then
      table.insert(results, result)
      table.insert(slots, slot)
    end
  end
  return results, slots
end

--- Adds the leaves that a gradient would reach from this edge to the set.
---@param edge rille.Edge|false
---@param leaves table<rille.Edge, boolean>
---@param seen table<rille.OpContext, boolean>
local function find_leaves(edge, leaves, seen)
  local waiting = { edge or nil }
  while waiting[1] do
    local next_edge = table.remove(waiting)
    local context = next_edge.context
    if not context then
      leaves[next_edge] = true
    elseif not seen[context] then
      seen[context] = true
      for _, input in pairs(context._inputs or {}) do
        table.insert(waiting, input)
      end
    end
  end
end

--- Fills in `outputs`, and gives the leaves whose gradients backward could change, such as a layer's weights.
---@return table<rille.Edge, boolean>
function Check:survey()
  local results, slots = self:call(self:copies())
  local leaves, seen = {}, {}
  for i, result in ipairs(results) do
    find_leaves(result._edge, leaves, seen)
    for index, value in ipairs(elements(result)) do
      if not check.is_finite(value) then
        local name = element_name("result " .. slots[i], result._shape, index)
        errors.raise("gradcheck: %s is %s, which has no slope; choose other inputs", name, tostring(value))
      end
      table.insert(self.outputs, { slot = slots[i], index = index, shape = result._shape, value = value })
    end
  end
  if not self.outputs[1] then
    errors.raise("gradcheck: the function returned no f32 tensor with elements")
  end
  for _, position in ipairs(self.checked) do
    local edge = self.inputs[position]._edge
    if leaves[edge] or seen[edge.context] then
      errors.raise("gradcheck: the function uses input %d as an upvalue; it must use its argument, a copy", position)
    end
    leaves[edge] = true -- `recompute` hides its upvalues until backward
  end
  return leaves
end

--- The slopes of one output by backward: for each checked input, a list over its elements.
---@param output rille.GradcheckOutput
---@return table<integer, number[]>
function Check:backward_slopes(output)
  local arguments = self:copies()
  local results, slots = self:call(arguments)
  local loss
  for i, result in ipairs(results) do
    local weights = create.zeros(result._shape, { device = result._device })
    if slots[i] == output.slot then
      weights:reshape({ -1 })[output.index] = INCOMING
    end
    local term = (result * weights):sum()
    loss = loss and loss + term or term
  end
  if loss:requires_grad() then
    loss:backward()
  end
  local slopes = {}
  for _, position in ipairs(self.checked) do
    local grad = arguments[position]:grad()
    slopes[position] = elements(grad and grad / INCOMING or create.zeros(arguments[position]._shape))
  end
  return slopes
end

--- All outputs with one element of an input set to `value`, and what f32 has made of that.
---@param position integer
---@param index integer
---@param value number
---@return number[]
---@return number
function Check:outputs_at(position, index, value)
  local arguments = self:copies()
  local flat = arguments[position]:detach():reshape({ -1 })
  flat[index] = value
  local rounded, values = flat[index]:item(), {}
  for _, result in ipairs((autograd.no_grad(self.call, self, arguments))) do
    table.move(elements(result), 1, result._count, #values + 1, values)
  end
  return values, rounded
end

--- A function from a number of halvings to the step and every output's central difference; nil past the shortest step.
---@param position integer
---@param index integer
---@param value number of that element
---@return fun(halvings: integer): { step: number, slopes: number[] }?
function Check:differences(position, index, value)
  local known = {}
  return function(halvings)
    if not known[halvings] and halvings <= MOST_HALVINGS then
      local step = self.eps * math.max(1, math.abs(value)) / 2 ^ halvings
      local above, high = scope(self.outputs_at, self, position, index, value + step)
      local below, low = scope(self.outputs_at, self, position, index, value - step)
      local slopes = {}
      for i = 1, #above do
        slopes[i] = (above[i] - below[i]) / (high - low)
      end
      known[halvings] = high > low and { step = step, slopes = slopes } or nil
    end
    return known[halvings]
  end
end

--- Whether two steps in a row, or the shortest, bear out backward's slope of an output: a long step alone could match a
--- wrong slope by chance. Also gives the difference that changed least from the one before, as the likeliest.
---@param differences fun(halvings: integer): { step: number, slopes: number[] }?
---@param row integer of the output
---@param slope number by backward
---@param steepest number between that input and that result
---@return boolean
---@return number
function Check:agrees(differences, row, slope, steepest)
  local rounding = ROUNDING * math.abs(self.outputs[row].value)
  local allowed, size, previous
  local was_close = false
  local best, least_change = 0 / 0, math.huge
  for halvings = 0, math.huge do
    local at = differences(halvings)
    if not at or size and rounding / at.step > MOST_NOISE * size then
      break
    end
    local difference = at.slopes[row]
    if check.is_finite(difference) then -- a long step may leave the function's domain
      if not previous then
        allowed = self.atol + self.rtol * (math.abs(slope) + steepest / 10) + rounding / at.step
        size = math.max(steepest, math.abs(difference))
        best = difference
      elseif math.abs(difference - previous) + rounding / at.step < least_change then
        least_change = math.abs(difference - previous) + rounding / at.step
        best = difference
      end
      local is_close = check.is_finite(slope) and math.abs(difference - slope) <= allowed
      if is_close and was_close then
        break
      end
      was_close = is_close
      previous = difference
    end
  end
  return was_close, best
end

--- Raises at the first element of an input at which the slopes differ.
---@param position integer
---@param jacobian table<integer, number[]>[] by output, as `backward_slopes` gives them
function Check:compare(position, jacobian)
  local input, steepest = self.inputs[position], {}
  for row, output in ipairs(self.outputs) do
    steepest[output.slot] = steepest[output.slot] or 0
    for _, slope in ipairs(jacobian[row][position]) do
      if check.is_finite(slope) then
        steepest[output.slot] = math.max(steepest[output.slot], math.abs(slope))
      end
    end
  end
  for index, value in ipairs(elements(input)) do
    local differences = self:differences(position, index, value)
    for row, output in ipairs(self.outputs) do
      local slope = jacobian[row][position][index]
      local agrees, difference = self:agrees(differences, row, slope, steepest[output.slot])
      if not agrees then
        errors.raise(
          "gradcheck: at %s = %.6g, the slope of %s is %.5g by backward, but %.5g by finite differences",
          element_name("input " .. position, input._shape, index),
          value,
          element_name("result " .. output.slot, output.shape, output.index),
          slope == 0 and 0 or slope, -- and not -0
          difference
        )
      end
    end
  end
end

function Check:run()
  local leaves, earlier = scope(self.survey, self), {}
  for edge in pairs(leaves) do
    earlier[edge] = edge.grad
    edge.grad = nil
  end
  local function restore()
    for edge in pairs(leaves) do
      edge.grad = earlier[edge]
    end
  end
  errors.finally(restore, function()
    local jacobian = {}
    for row, output in ipairs(self.outputs) do
      jacobian[row] = scope(self.backward_slopes, self, output)
    end
    for _, position in ipairs(self.checked) do
      scope(self.compare, self, position, jacobian)
    end
  end)
end

--- As `torch.autograd.gradcheck`: raises unless backward agrees with central differences, for each element of each f32
--- result and of each input that requires a gradient. `fn` gets copies of those, so their values and gradients stay as
--- they are. It is called several times for each element, so keep the tensors small.
---@param fn function must give the same results each time
---@param inputs any[] its arguments
---@param options? rille.GradcheckOptions
---@return true
function autograd.gradcheck(fn, inputs, options)
  check.type(fn, "function", "gradcheck: its first argument")
  if type(inputs) ~= "table" or handle.is_tensor(inputs) then
    errors.raise("gradcheck: the inputs must be a list of arguments, such as { x }; got %s", check.describe(inputs))
  end
  options = check.options(options, { "eps", "rtol", "atol" }, "gradcheck")
  local self = setmetatable({ fn = fn, inputs = inputs, checked = {}, outputs = {} }, Check)
  self.eps = check.number(options.eps or 0.125, "gradcheck: eps", 1e-6)
  self.rtol = check.number(options.rtol or 1e-3, "gradcheck: rtol", 0, 0.1)
  self.atol = check.number(options.atol or 0, "gradcheck: atol", 0)
  for position = 1, table.maxn(inputs) do
    local input = inputs[position]
    if handle.is_tensor(input) and input:requires_grad() then
      if input._dtype ~= "f32" then
        errors.raise(
          "gradcheck: input %d is bf16, which is too coarse for finite differences; give it in f32",
          position
        )
      end
      table.insert(self.checked, position)
    end
  end
  if not self.checked[1] then
    errors.raise("gradcheck: no input requires a gradient; call requires_grad(true) on those to check")
  end
  task_local.with("no_grad", false, self.run, self)
  return true
end
