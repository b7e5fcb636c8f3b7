-- The archive that `make dist` wrote, unpacked elsewhere. `make test-dist` names it in RILLE_DIST.
local async = require("rille.base.async")
local files = require("support.files")
local fs = require("rille.base.fs")
local succeed = require("support.succeed")
local uv = require("luv")

local ARCHIVE = assert(os.getenv("RILLE_DIST"), "run this with make test-dist")
local PLACE = "/moved here"

describe("the archive", function()
  local root = files.folder()
  local folder = root .. PLACE .. "/rille"
  fs.make_folder(root .. PLACE)
  succeed({ "tar", "--extract", "--file", ARCHIVE, "--directory", root .. PLACE })

  it("is under 60 MB", function()
    assert.is_true(fs.size(ARCHIVE) < 60e6)
  end)

  it("can leave out the Parquet reader, which its doctor then misses", function()
    local build, small = uv.exepath():match("(.*)/"), files.folder() .. "/rille"
    local words =
      { "scripts/dist", small, build .. "/rille", build .. "/librille.so.0", build .. "/librille_server.so" }
    succeed(words, { env = { PARQUET = false } })
    assert.is_nil(fs.kind(small .. "/lib/parquet"))
    assert.matches("Parquet +missing", succeed({ small .. "/rille", "doctor" }))
  end)

  it("takes only glibc and cuBLASLt from the host, unless there are several ranks", function()
    local glibc = succeed({ "dpkg-query", "--listfiles", "libc6" })
    local listing =
      succeed({ "find", folder .. "/lib", "-regex", ".*/librille\\(_cuda\\|_server\\)?.so", "-exec", "ldd", "{}", "+" })
    for name, path in listing:gmatch("(%S+) => ([^\n]*)") do
      local is_ours = path:sub(1, #folder) == folder
      assert.is_true(is_ours ~= (glibc:find("/" .. name, 1, true) ~= nil or name:match("^libcublasLt") ~= nil), name)
    end
    assert.matches("libluajit", listing)
  end)

  it("runs several ranks on the host's MPI", function()
    local variables = { OMPI_MCA_btl = "self,vader", RILLE_DIST_TIMEOUT = "60" }
    local command = { folder .. "/rille", "run", "-n", "2", "tests/ranks/collectives.lua", "2" }
    assert.equal("ok\nok\n", succeed(command, { env = variables, cwd = folder }))
  end)

  it("has the NCCL plug-in if the build has, and leaves NCCL itself to the host", function()
    assert.equal(fs.kind(require("rille.comm.nccl").plugin_path()), fs.kind(folder .. "/lib/librille_nccl.so"))
    assert.equal("", succeed({ "find", folder, "-name", "libnccl*", "-o", "-name", "libmpi*" }))
  end)

  it("has a licence for each package that it takes files from", function()
    local list = fs.read(folder .. "/licenses/PACKAGES")
    for name in list:gmatch("(%S+) [^\n]*") do
      assert.is_true(fs.size(("%s/licenses/%s.txt"):format(folder, name)) > 0, name)
    end
    assert.matches("libluajit.*lua%-busted", list)
    assert.equal(fs.kind(folder .. "/lib/librille_cuda.so"), fs.kind(folder .. "/licenses/cuda-runtime.txt"))
  end)

  it("runs through a link, and gives other programs none of its libraries", function()
    local link = files.folder() .. "/rille"
    succeed({ "ln", "-s", folder .. "/rille", link })
    local code = "print(package.searchpath('busted.core', package.path), os.getenv('LD_LIBRARY_PATH'))"
    local printed = succeed({ link, "-e", code }, { env = { LD_LIBRARY_PATH = false } })
    assert.equal(folder .. "/lib/lua/busted/core.lua\tnil\n", printed)
  end)

  describe("on a host with only glibc and a shell", function()
    if
      async.exec({ "unshare", "--map-root-user", "--mount", "mount", "--rbind", "/proc", files.folder() }).status ~= 0
    then
      return pending("needs mount namespaces")
    end

    local function on_bare_host(...)
      return { "tests/dist/on-bare-host", root, "env", "--chdir", PLACE .. "/rille", ... }
    end

    it("runs specs, and those that start the command", function()
      local specs = { "tests/spec/command_spec.lua", "tests/spec/utf8_spec.lua", "tests/spec/http_spec.lua" }
      specs[#specs + 1] = "tests/spec/convolution_spec.lua" -- which loads oneDNN
      assert.matches("0 failures / 0 errors", succeed(on_bare_host("./rille", "test", unpack(specs))))
    end)

    it("reads Parquet, and YAML", function()
      local code = 'print(rille.data.load("tests/fixtures/prompts.parquet"):count(), require("lyaml").load("a: b").a)'
      assert.equal("2\tb\n", succeed(on_bare_host("./rille", "-e", code)))
    end)

    it("loads the server's plug-in", function()
      local code = 'print(type(require("ffi").load(require("rille.base.native").plugin_path("librille_server.so"))))'
      assert.equal("userdata\n", succeed(on_bare_host("./rille", "-e", code)))
    end)

    it("learns", function()
      local printed = succeed(on_bare_host("./rille", "run", "tests/bench/gpu_learning.lua", "cpu"))
      assert.matches("logprob_mismatch 0\n$", printed)
    end)

    it("fails gpu-check, which says why and passes nothing", function()
      local result = async.exec(on_bare_host("./gpu-check", "--out", "/tmp/out"))
      local report = fs.read(root .. "/tmp/out/report.md")
      assert.equal(1, result.status, result.stderr)
      assert.matches("| doctor | FAILED | %d+ | missing: [^\n]* |\n", report)
      assert.matches("| bench | SKIPPED |  | there is no usable GPU |", report)
      assert.matches("\n0 passed, 1 failed", report)
    end)
  end)
end)
