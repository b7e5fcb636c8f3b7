-- What `make` does with each toolkit and each choice of architectures.
local async = require("rille.base.async")
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local uv = require("luv")

local OLDEST = uv.exepath():gsub("[^/]*$", "") .. "cuda-oldest/"

-- Makes the object of one small kernel.
local function make(build, ...)
  local words = { "make", "--no-print-directory", "BUILD=" .. build, build .. "/obj/cuda/gae.o", ... }
  return async.exec(words, { env = { MAKEFLAGS = false, CUDA_ARCHS = false } })
end

local function architectures_in(log)
  local found = {}
  for name in fs.read(log):gmatch("entry function '%S+' for '(%S+)'") do
    found[name] = true
  end
  return found
end

-- An nvcc that says what it is, and prints the arguments of anything else as its failure.
local function mock_nvcc(release, architectures)
  local text = [[#!/bin/sh
    case $1 in
    --version) echo "Cuda compilation tools, release 0.0, V%s" ;;
    --list-gpu-code) printf 'sm_%%s\n' %s ;;
    *) echo "$@" >&2; exit 1 ;;
    esac]]
  local path = files.write("nvcc", text:format(release, architectures))
  assert(uv.fs_chmod(path, tonumber("755", 8)))
  return "NVCC=" .. path
end

describe("CUDA_ARCHS", function()
  it("chooses the native code, and compiles again only when it changes", function()
    local build = files.folder()
    for _, case in ipairs({ { "80", true }, { "80", false }, { "90", true } }) do
      local result = make(build, "CUDA_ARCHS=" .. case[1])
      assert.equal(0, result.status, result.stdout .. result.stderr)
      assert.equal(case[2], result.stdout:find("nvcc kernels/cuda/gae.cu", 1, true) ~= nil)
      assert.same({ ["sm_" .. case[1]] = true }, architectures_in(build .. "/obj/cuda/gae.log"))
    end
  end)

  it("is by default what nvcc knows of the four, with PTX of the newest", function()
    for known, expected in pairs({
      ["50 75 80 86 90"] = "sm_80 sm_90 compute_90 ",
      ["80 90 100 120 121 103"] = "sm_80 sm_90 sm_100 sm_120 compute_120 ",
    }) do
      local codes = ""
      for code in make(files.folder(), mock_nvcc("12.9.1", known)).stdout:gmatch(",code=(%S+ )") do
        codes = codes .. code
      end
      assert.equal(expected, codes)
    end
  end)

  it("is refused if nvcc or Rille cannot build for it", function()
    for _, choice in ipairs({ "90 120", "75", "sm_90", "" }) do
      local result = make(files.folder(), mock_nvcc("12.4.1", "75 80 90"), "CUDA_ARCHS=" .. choice)
      assert.equal(2, result.status)
      assert.matches(
        ("CUDA_ARCHS is '%s', but with nvcc 12.4.1 it takes some of: 80 90\n"):format(choice),
        result.stderr
      )
    end
  end)
end)

describe("the oldest CUDA", function()
  it("makes plug-ins that load with its libraries, and get as far as the driver", function()
    assert.matches("^CUDA 12%.0%.", fs.read(OLDEST .. "obj/cuda/choice"))
    local code = [[require("ffi").load(arg[1])
      local obstacle = require("rille.tensor.gpu").obstacle()
      print(obstacle, io.open("/proc/self/maps"):read("*a"):match("libcublasLt%.so%.%d+"))]]
    local env = { RILLE_CUDA_PLUGIN = OLDEST .. "librille_cuda.so", CUDA_VISIBLE_DEVICES = "" }
    local child = command.run({ "-e", code, OLDEST .. "librille_nccl.so" }, { env = env })
    assert.matches("driver.*\tlibcublasLt%.so%.12\n", child.stdout .. child.stderr)
  end)

  it("is 12.0, and make says so to an older one", function()
    local result = make(files.folder(), mock_nvcc("11.8.89", "80 90"))
    assert.equal(2, result.status)
    assert.matches("Rille needs nvcc 12.0 or later, and %S+ is 11.8.89", result.stderr)
  end)
end)
