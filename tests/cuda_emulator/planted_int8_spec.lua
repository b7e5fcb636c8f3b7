-- The specs of the int8 products fail on planted faults.
local command = require("support.command")

local PLUGIN = assert(os.getenv("RILLE_CUDA_PLUGIN"), "run this through make test-cuda-emulated")

local function assert_fails(arguments, case)
  local planted = PLUGIN:gsub("[^/]*$", "") .. "planted/" .. (case.source or "int8_matmul") .. ".so"
  local child = command.run(arguments, { env = { RILLE_CUDA_PLUGIN = planted, PLANTED = case.planted } })
  assert.not_equal(0, child.status)
  assert.matches(case.sign, child.stdout .. child.stderr)
end

describe("the op table's int8 products fail on", function()
  local WRONG_VALUE = "result 1.* is %S+, not"
  for fault, case in pairs({
    ["a dropped barrier"] = { planted = "barrier", sign = WRONG_VALUE },
    ["a stage that is read before its copies are done"] = { planted = "wait", sign = WRONG_VALUE },
    ["a sum that is too long for 32 bits"] = { planted = "overflow", sign = "mma: the sum at .* overflows 32 bits" },
    ["a count of splits that is not cleared"] = { source = "int8_activations", sign = WRONG_VALUE },
  }) do
    it(fault, function()
      assert_fails({ "test", "tests/cuda/kernels_spec.lua", "--tags=int8_matmul" }, case)
    end)
  end
end)

describe("the comparison of int8's tiles fails on", function()
  it("one rounding in the large ones", function()
    local arguments = { "test", "tests/cuda/int8_tiles_spec.lua", "--filter=backward" }
    assert_fails(arguments, { planted = "tiles", sign = "large tiles.* is %S+, not" })
  end)
end)
