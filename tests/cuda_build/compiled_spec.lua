-- What nvcc made of the kernels: ptxas's account of registers, and the instructions in the PTX.
local fs = require("rille.base.fs")
local uv = require("luv")

local OBJECTS = uv.exepath():gsub("[^/]*$", "") .. "obj/cuda/"

local function read(name)
  assert(fs.kind(OBJECTS .. name), "the CUDA plug-in was not built; is nvcc on PATH?")
  return fs.read(OBJECTS .. name)
end

-- The PTX of each version of a kernel, for each architecture.
local function versions(source, kernel)
  local found = {}
  for name, code in read(source .. ".ptx"):gmatch("%.entry (%S+)%((.-)\n}") do
    if name:find(#kernel .. kernel, 1, true) then
      table.insert(found, { name = name, code = code })
    end
  end
  assert(next(found), "there is no kernel " .. kernel)
  return found
end

local TENSOR_CORES = {
  "mma%.sync%.aligned%.m16n8k16%.row%.col%.f32%.bf16%.bf16%.f32",
  "ldmatrix%.sync%.aligned%.m8n8%.x4",
  "cp%.async%.cg%.shared%.global [^\n]*, 16,",
}
local INT8_CORES = { "mma%.sync%.aligned%.m16n8k32%.row%.col%.s32%.s8%.s8%.s32", unpack(TENSOR_CORES) }
local WIDE_LOAD, WIDE_STORE = "ld%.global[.%a]*%.v4%.[ubf]32", "st%.global[.%a]*%.v4%.[ubf]32"
local WIDE = { WIDE_LOAD, WIDE_STORE }

-- Each is a source file, a kernel, and what every version of it must hold.
local HOT = {
  { "flash_forward", "flash_attend", { WIDE_STORE, "ex2%.approx", unpack(TENSOR_CORES) } },
  { "flash_backward", "flash_query_gradients", TENSOR_CORES },
  { "flash_backward", "flash_key_gradients", TENSOR_CORES },
  { "flash_decode", "flash_attend_few", { "ex2%.approx", unpack(TENSOR_CORES) } },
  { "gemm", "multiply_bf16", { WIDE_STORE, unpack(TENSOR_CORES) } },
  { "int8_matmul", "multiply_int8", { WIDE_STORE, unpack(INT8_CORES) } },
  { "int8_matmul", "multiply_int8_backward", { WIDE_STORE, "prmt%.b32", unpack(INT8_CORES) } },
  { "int8_activations", "quantize_rows", { WIDE_LOAD, "shfl%.sync%.bfly" } },
  { "grouped_matmul", "multiply_groups_bf16", TENSOR_CORES },
  { "short_conv", "convolve_rows", WIDE },
  { "short_conv", "convolve_rows_backward", WIDE },
  { "delta_rule", "run_trees", { WIDE_LOAD, "shfl%.sync%.bfly" } },
  { "attention", "find_expected", { WIDE_LOAD } },
  { "norm", "normalize", { "shfl%.sync%.bfly", unpack(WIDE) } },
  { "norm", "normalize_backward", { "shfl%.sync%.bfly", unpack(WIDE) } },
  { "rope", "turn_pairs", WIDE },
  { "norm_rope", "turn_heads", { "shfl%.sync%.bfly", unpack(WIDE) } },
  { "norm_rope", "turn_heads_backward", { "shfl%.sync%.bfly", unpack(WIDE) } },
  { "gated_add", "add_gated", WIDE },
  { "gated_add", "add_gated_backward", WIDE },
  { "gelu_backward", "apply_slopes", WIDE },
  { "flow_step", "take_step", WIDE },
  { "flow_step", "take_step_backward", WIDE },
  { "windows", "copy_windows", WIDE },
  { "glu", "apply_gate", WIDE },
  { "glu", "apply_gate_backward", WIDE },
  { "logprobs", "score_rows", { WIDE_LOAD } },
  { "logprobs", "score_rows_backward", WIDE },
  { "divergence", "compare_rows", { WIDE_LOAD } },
  { "divergence", "compare_rows_backward", WIDE },
  { "sample", "sample_rows", { WIDE_LOAD } },
  { "adamw", "update", WIDE },
  { "rounding", "convert_masters", WIDE },
  { "elementwise", "map_floats", WIDE },
  { "reduce", "sum_packs", WIDE },
  { "indexing", "scatter_in_order", WIDE },
  { "gae", "scan_traces", { "shfl%.sync%.down" } },
}

describe("the PTX", function()
  for _, row in ipairs(HOT) do
    it("of " .. row[2] .. " has the instructions intended", function()
      for _, version in ipairs(versions(row[1], row[2])) do
        for _, instruction in ipairs(row[3]) do
          assert(version.code:find(instruction), version.name .. " lacks " .. instruction)
        end
      end
    end)
  end
end)

describe("every kernel", function()
  for _, file in ipairs(fs.list("kernels/cuda")) do
    local source = file:match("^(.*)%.cu$")
    if source and fs.read("kernels/cuda/" .. file):find("__global__", 1, true) then
      it("of " .. file .. " is built for all four architectures with no spill and no floating-point atomic", function()
        local targets, pattern = {}, "entry function '(%S+)' for '(%S+)'.-(%d+) bytes spill stores, (%d+) bytes"
        for name, target, stores, loads in read(source .. ".log"):gmatch(pattern) do
          targets[target] = true
          assert(stores == "0" and loads == "0", ("%s spills %s bytes on %s"):format(name, stores, target))
        end
        assert.same(
          { sm_80 = true, sm_90 = true, sm_100 = true, sm_120 = true },
          targets,
          "this needs CUDA 12.8 or later"
        )
        assert.is_nil(read(source .. ".ptx"):match("%s[ar][te][od]m?%.[%w.]*%.b?f%d+"))
      end)
    end
  end
end)
