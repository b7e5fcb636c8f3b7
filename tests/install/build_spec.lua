-- What `make` checks before it compiles, and what it leaves out.
local async = require("rille.base.async")
local files = require("support.files")
local fs = require("rille.base.fs")

local function make(words, env)
  env.MAKEFLAGS = false
  return async.exec({ "make", "--no-print-directory", "BUILD=" .. files.folder(), unpack(words) }, { env = env })
end

describe("the build", function()
  it("names every library that is too old, and compiles nothing", function()
    local folder = files.folder()
    local package = "Name: old\nDescription: old\nVersion: %s\nCflags: -I%s\n"
    fs.write(folder .. "/luajit.pc", package:format("2.1.0-beta3", folder))
    fs.write(folder .. "/lualib.h", "int luaopen_string(void *state);\n")
    fs.write(folder .. "/libuv.pc", package:format("1.9.0", folder))
    local result = make({}, { PKG_CONFIG_PATH = folder })
    assert.equal(2, result.status)
    assert.matches("LuaJIT 2.1 with string.buffer", result.stderr, 1, true)
    assert.matches("libuv 1.40 or later; this is 1.9.0", result.stderr, 1, true)
    assert.not_matches("jansson", result.stderr)
    assert.equal("", result.stdout)
  end)

  it("has the GPU's plug-ins, but for `make run` only on a machine with a GPU", function()
    local function plans_plugin(target, gpu)
      local result = make({ "--dry-run", target, "NVIDIA_DRIVER=" .. gpu }, { NVCC = "nvcc", NCCL_HOME = "/usr" })
      assert.equal(0, result.status, result.stderr)
      return { result.stdout:find("librille_cuda.so") ~= nil, result.stdout:find("librille_nccl.so") ~= nil }
    end
    assert.same({ true, true }, plans_plugin("all", ""))
    for _, target in ipairs({ "run", "run-flow" }) do
      assert.same({ false, false }, plans_plugin(target, ""))
      assert.same({ true, true }, plans_plugin(target, "/dev/nvidiactl"))
    end
  end)
end)
