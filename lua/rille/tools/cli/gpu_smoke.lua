--- The smoke tests of `rille doctor`: a kernel, a product and a graph on the open GPU. Their inputs are small whole
--- numbers, so the results are exact in any order of summation.
local Graph = require("rille.tensor.graph")
local Matrix = require("rille.nn.ops.matrix")
local errors = require("rille.base.errors")
local gpu = require("rille.tensor.gpu")
local scope = require("rille.tensor.scope")
local tensors = require("rille.tensor")

local gpu_smoke = {}

--- What the names of NVIDIA's errors mean for Rille.
local ADVICE = {
  cudaErrorNoKernelImageForDevice = "this build has no code for this GPU's architecture; add that to make's CUDA_ARCHS",
  cudaErrorUnsupportedPtxVersion = "the driver is too old for this build; update it, or add this GPU to CUDA_ARCHS",
  cudaErrorJitCompilerNotFound = "the driver lacks its PTX compiler; add this GPU to make's CUDA_ARCHS",
}

--- Made on the host and copied, so that no kernel of the GPU has a part in it.
---@param values number[]|number[][]
---@param dtype rille.Dtype
---@return rille.Tensor
local function uploaded(values, dtype)
  return tensors.tensor(values, { dtype = dtype, device = "cpu" }):to("cuda")
end

---@param expected number[]
---@param result rille.Tensor
local function compare(expected, result)
  local values = result:to("cpu"):reshape({ #expected }):totable()
  for i, value in ipairs(expected) do
    if values[i] ~= value then
      errors.raise("its result is wrong: element %d is %g, not %g", i, values[i], value)
    end
  end
end

local function kernel()
  compare({ 4, -10, 18 }, uploaded({ 1, 2, 3 }, "f32") * uploaded({ 4, -5, 6 }, "f32"))
end

---@param rows integer
---@param columns integer
---@param period integer
---@return number[][]
local function pattern(rows, columns, period)
  local values = {}
  for i = 1, rows do
    values[i] = {}
    for j = 1, columns do
      values[i][j] = (2 * i + j) % period - 1
    end
  end
  return values
end

--- In bf16, and aligned, as a model's are: it goes to cuBLASLt or to the tensor cores of our own GEMM.
local function product()
  local inputs = 64
  local x, weight, expected = pattern(3, inputs, 3), pattern(64, inputs, 5), {}
  for _, row in ipairs(x) do
    for _, weights in ipairs(weight) do
      local sum = 0
      for i = 1, inputs do
        sum = sum + row[i] * weights[i]
      end
      table.insert(expected, sum)
    end
  end
  compare(expected, Matrix.of(uploaded(weight, "bf16")):project(uploaded(x, "bf16"), "bf16"))
end

local function graph()
  local x = uploaded({ 1, 2, 3 }, "f32")
  local recording, y = Graph.capture(Graph.new_pool(), function()
    return x * x + x
  end)
  errors.finally(function()
    recording:free()
  end, function()
    -- The first replay launches each kernel and captures them. Only the second launches a CUDA graph.
    recording:replay()
    x:copy_(tensors.tensor({ 4, 5, 6 }, { dtype = "f32", device = "cpu" }))
    recording:replay()
    compare({ 20, 30, 42 }, y)
  end)
end

---@type { name: string, run: function }[]
gpu_smoke.TESTS = {
  { name = "kernel", run = kernel },
  { name = "product", run = product },
  { name = "graph", run = graph },
}

--- Runs one of the tests, and says how it went: "passed", or "failed: " and why.
---@param test { name: string, run: function }
---@return string
function gpu_smoke.outcome(test)
  local declined = gpu.declined_products()
  local _, cause = errors.attempt(scope, test.run)
  if cause then
    local advice = ADVICE[cause:match("cudaError%a+")]
    return "failed: " .. (advice and ("%s (%s)"):format(advice, cause) or cause)
  elseif gpu.declined_products() > declined then
    return "passed, but cuBLASLt declined it and Rille's own GEMM ran; a newer cuBLASLt may know this GPU"
  end
  return "passed"
end

return gpu_smoke
