-- Faults planted in one kernel or one size of tile show that the specs would find them, and which kernel a call takes.
local command = require("support.command")
local json = require("rille.base.json")
local tile_results = require("cuda.tile_results")

local PLUGIN = assert(os.getenv("RILLE_CUDA_PLUGIN"), "run this through make test-cuda-emulated")

local function planted(source, fault)
  return { RILLE_CUDA_PLUGIN = PLUGIN:gsub("[^/]*$", "") .. "planted/" .. source .. ".so", RILLE_PLANTED = fault }
end

local function run_op_table(fault)
  local arguments = { "test", "tests/cuda/kernels_spec.lua", "--tags=attention$" }
  return command.run(arguments, { env = planted("flash_decode", fault) })
end

describe("in the kernel for decoding,", function()
  for name, case in pairs({
    ["a dropped barrier"] = { fault = "barrier", sign = "is nan, not" },
    ["a wait that ends too early"] = { fault = "wait", sign = "is nan, not" },
    ["a window that is not masked"] = { fault = "window", sign = '"window".*element %d+ is %S+, not' },
  }) do
    it("the op table fails on " .. name, function()
      local child = run_op_table(case.fault)
      assert.not_equal(0, child.status)
      assert.matches(case.sign, (child.stdout .. child.stderr):gsub("%-nan", "nan"), nil)
    end)
  end

  it("steps that start elsewhere pass the op table, but have other bits than prefill", function()
    local child = run_op_table("steps")
    assert.equal(0, child.status, child.stdout)
    local results = tile_results.in_child("attention", false, planted("flash_decode", "steps"))
    for _, name in ipairs(json.keys(results)) do
      local has_moved = name:find("^decode.*window") ~= nil
      assert.equal(has_moved, results[name].hash ~= results[name:gsub("^decode", "prefill")].hash, name)
    end
  end)
end)

local function always()
  return true
end

local function never()
  return false
end

local function has_tall_tile(name)
  return not name:find(" 256 ")
end

local function is_decoding(name)
  return name:find("^decode") ~= nil
end

local DECODE = { name = "the kernel for decoding", kernel = "attention", env = planted("flash_decode", "wait") }
local TALL = { name = "attention's tall tile", kernel = "attention", env = planted("flash_forward") }
local GEMM = { name = "the GEMM's large tile", kernel = "matmul", env = planted("gemm") }

describe("a fault in", function()
  for _, case in ipairs({
    { DECODE, tiles = "small", is_spoiled = never },
    { DECODE, tiles = "large", is_spoiled = never },
    { DECODE, tiles = "decode", is_spoiled = always },
    { DECODE, tiles = false, is_spoiled = is_decoding },
    { TALL, tiles = "small", is_spoiled = never },
    { TALL, tiles = "large", is_spoiled = has_tall_tile },
    { GEMM, tiles = "small", is_spoiled = never },
    { GEMM, tiles = "large", is_spoiled = always },
  }) do
    local fault = case[1]
    it(
      ("%s spoils just the calls meant for it, with RILLE_CUDA_TILES=%s"):format(fault.name, case.tiles or ""),
      function()
        local results = tile_results.in_child(fault.kernel, case.tiles, fault.env)
        assert.truthy(next(results))
        for name, result in pairs(results) do
          assert.equal(case.is_spoiled(name), not result.is_sound, name)
        end
      end
    )
  end
end)
