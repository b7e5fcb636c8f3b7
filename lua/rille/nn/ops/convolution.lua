--- Convolution and group norm on pictures whose channels come last, so that a pixel is a row of a matrix.
local Matrix = require("rille.nn.ops.matrix")
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local linear = require("rille.nn.ops.linear")
local native = require("rille.base.native")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")

local convolution = {}

local matmul, unfold, fold = kernels.get("matmul"), kernels.get("unfold"), kernels.get("fold")
local operand = Matrix.operand

--- The elements of im2col's matrix that exist at once. All of it would be nine times a large picture.
convolution.WINDOW_ELEMENTS = 2 ^ 25

---@alias rille.Stepping { stride: integer, padding: integer }

---@type rille.Kernel?
local onednn

--- The CPU's kernel, whose plug-in loads on first use.
---@return rille.Kernel
function convolution.onednn()
  onednn = onednn or kernels.get(kernels.load(native.plugin_path("librille_onednn.so"))[1])
  return onednn
end

---@param x rille.Tensor
---@param weight rille.Tensor
---@param step rille.Stepping
---@return integer[]
local function result_shape(x, weight, step)
  local function along(dim)
    return math.floor((x._shape[dim] + 2 * step.padding - weight._shape[dim + 1]) / step.stride) + 1
  end
  return { x._shape[1], along(2), along(3), weight._shape[1] }
end

--- The weight as [outputs, a window's elements].
---@param weight rille.Tensor
---@return rille.Tensor
local function filters_of(weight)
  return raw.reshaped(weight:permute({ 1, 3, 4, 2 }), { weight._shape[1], shapes.count(weight._shape, 2, 4) })
end

--- Calls `visit` for each stretch of the result's pixels, with room for their windows, also seen as a matrix.
---@param y rille.Tensor contiguous: the result, or its gradient
---@param weight rille.Tensor
---@param visit fun(pixels: rille.Tensor, windows: rille.Tensor, matrix: rille.Tensor, first: integer)
local function each_stretch(y, weight, visit)
  local outputs, channels, rows, columns = unpack(weight._shape)
  local total, width = y._count / outputs, rows * columns * channels
  local pixels = handle.view(y, { total, outputs })
  local most = math.ceil(convolution.WINDOW_ELEMENTS / width)
  for first = 0, total - 1, most do
    scope(function()
      local count = math.min(most, total - first)
      local windows = handle.empty({ count, rows, columns, channels }, weight._dtype, weight._device)
      visit(raw.narrowed(pixels, 1, first + 1, count), windows, handle.view(windows, { count, width }), first)
    end)
  end
end

--- By im2col and the device's matrix product: the GPU's way.
---@param x rille.Tensor
---@param weight rille.Tensor
---@param bias rille.Tensor
---@param step rille.Stepping
---@return rille.Tensor
function convolution.by_windows(x, weight, bias, step)
  local y = handle.empty(result_shape(x, weight, step), x._dtype, x._device)
  local filters = filters_of(weight)
  each_stretch(y, weight, function(pixels, windows, matrix, first)
    unfold(windows, x, first, step.stride, step.padding)
    pixels = operand(pixels)
    matmul(pixels, operand(matrix), operand(filters, true), raw.expanded(bias, pixels._shape, "conv2d"))
  end)
  return y
end

--- In f32, since oneDNN refuses bf16 on most processors.
---@param x rille.Tensor
---@param weight rille.Tensor
---@param bias rille.Tensor
---@param step rille.Stepping
---@return rille.Tensor
local function by_onednn(x, weight, bias, step)
  local y = handle.empty(result_shape(x, weight, step), "f32", "cpu")
  convolution.onednn()(y, x:to("f32"), weight:to("f32"), bias:to("f32"), step.stride, step.padding)
  return y:to(x._dtype)
end

--- Backward goes by windows on the CPU too: its sums then have one order, whatever the number of threads.
local convolve = autograd.op({
  name = "conv2d",
  forward = function(context, x, weight, bias, step)
    x = x:contiguous()
    context.step = step
    context:save(x, weight)
    bias = bias or raw.full(0, { weight._shape[1] }, x._dtype, x._device)
    return (x._device == "cpu" and by_onednn or convolution.by_windows)(x, weight, bias, step)
  end,
  backward = function(context, grad)
    local x, weight = context:saved()
    local step = context.step
    local filters = filters_of(weight)
    local outputs, channels, rows, columns = unpack(weight._shape)
    local dx = context:grad_buffer(1)
    local dfilters = context:needs(2) and raw.full(0, filters._shape, "f32", x._device)
    grad = grad:contiguous()
    each_stretch(grad, weight, function(dy, windows, matrix, first)
      if dfilters then
        unfold(windows, x, first, step.stride, step.padding)
        linear.accumulate(dfilters, dy, matrix)
      end
      if dx then
        Matrix.of(filters):project_back(matrix, dy, {})
        fold(windows, dx, first, step.stride, step.padding)
      end
    end)
    return nil,
      dfilters and dfilters:reshape({ outputs, rows, columns, channels }):permute({ 1, 4, 2, 3 }),
      context:needs(3) and grad:reshape({ -1, outputs }):sum(1, { dtype = "f32" })
  end,
})

--- Raises unless the tensor has that shape, and x's dtype and device.
---@param tensor any
---@param shape integer[]
---@param x rille.Tensor
---@param what string
local function check_beside(tensor, shape, x, what)
  if not shapes.equal(handle.checked(tensor, what)._shape, shape) or tensor._dtype ~= x._dtype then
    errors.raise("%s must be %s%s, got %s", what, x._dtype, shapes.text(shape), handle.describe(tensor))
  elseif tensor._device ~= x._device then
    errors.raise("%s is on %s, but the input is on %s", what, tensor._device, x._device)
  end
end

---@param x any
---@param what string
---@return integer channels
local function check_images(x, what)
  if #handle.checked(x, what .. ": the input")._shape ~= 4 or not dtypes.is_floating(x._dtype) then
    errors.raise("%s: the input must be f32 or bf16 [B, H, W, C], got %s", what, handle.describe(x))
  end
  return x._shape[4]
end

--- Convolves pictures whose channels come last. The stride is 1 and the padding 0 by default. On the CPU this is
--- oneDNN's, in f32, so its bits follow the processor and not RILLE_ISA.
---@param x rille.Tensor [B, H, W, C]
---@param weight rille.Tensor [outputs, C, rows, columns], as PyTorch has it
---@param bias? rille.Tensor
---@param options? { stride: integer?, padding: integer? }
---@return rille.Tensor y [B, H', W', outputs]
function convolution.conv2d(x, weight, bias, options)
  options = check.options(options, { "stride", "padding" }, "conv2d")
  local step = {
    stride = check.integer(options.stride or 1, "conv2d: stride", 1, 32767),
    padding = check.integer(options.padding or 0, "conv2d: padding", 0, 32767),
  }
  local channels = check_images(x, "conv2d")
  local shape = handle.checked(weight, "conv2d: weight")._shape
  if #shape ~= 4 or weight._count == 0 then
    errors.raise("conv2d: weight must be [outputs, channels, rows, columns], got %s", handle.describe(weight))
  end
  check_beside(weight, shapes.with(shape, 2, channels), x, "conv2d: weight")
  if bias ~= nil then
    check_beside(bias, { shape[1] }, x, "conv2d: bias")
  end
  if math.min(x._shape[2], x._shape[3], unpack(result_shape(x, weight, step), 2, 3)) < 1 then
    errors.raise("conv2d: the weight %s is larger than the input %s", handle.describe(weight), handle.describe(x))
  end
  return convolve(x, weight, bias, step)
end

--- Normalises each group of neighbouring channels over a whole picture.
---@param x rille.Tensor [B, H, W, C]
---@param groups integer
---@param weight rille.Tensor [C]
---@param bias rille.Tensor [C]
---@param eps? number 1e-5 by default
---@return rille.Tensor
function convolution.group_norm(x, groups, weight, bias, eps)
  local channels = check_images(x, "group_norm")
  if channels % check.integer(groups, "group_norm: groups", 1) ~= 0 then
    errors.raise("group_norm: the %d channels do not divide into %d groups", channels, groups)
  end
  check_beside(weight, { channels }, x, "group_norm: weight")
  check_beside(bias, { channels }, x, "group_norm: bias")
  eps = check.number(eps or 1e-5, "group_norm: eps", 0)
  local batch, pixels, each = x._shape[1], x._shape[2] * x._shape[3], channels / groups
  local function group_means(values)
    local means = values:reshape({ batch, pixels, channels }):sum(2):reshape({ batch, groups, each }):sum(3)
      / (pixels * each)
    return means:unsqueeze(3):expand({ batch, groups, each }):reshape({ batch, 1, 1, channels })
  end
  -- Plain ops will do, since this costs little beside the convolution that follows it.
  return scope(function()
    local wide = x:to("f32")
    local centred = wide - group_means(wide)
    local variance = scope(function()
      return group_means(centred * centred)
    end)
    return (centred * ((variance + eps):rsqrt() * weight) + bias):to(x._dtype)
  end)
end

return convolution
