-- The package that `make deb` wrote, unpacked but not installed.
local files = require("support.files")
local fs = require("rille.base.fs")
local installed = require("install.installed")
local succeed = require("support.succeed")

local VERSION = installed.VERSION

local function architecture(variable)
  return succeed({ "dpkg-architecture", "--query", variable }):match("%S+")
end

describe("the Debian package", function()
  local package = ("%s/rille_%s_%s.deb"):format(installed.BUILD, VERSION, architecture("DEB_HOST_ARCH"))
  local root = files.folder() .. "/root"
  local lib = root .. "/usr/lib/" .. architecture("DEB_HOST_MULTIARCH")
  succeed({ "dpkg-deb", "--raw-extract", package, root })

  it("has a command that trains as the build's does", function()
    installed.assert_trains(root .. "/usr/bin/rille")
  end)

  it("reads Parquet, and has DuckDB's licence", function()
    installed.assert_reads_parquet(root .. "/usr/bin/rille")
    assert.matches("DuckDB", fs.read(lib .. "/rille/parquet/licenses/libduckdb.txt"))
  end)

  it("loads its own library and plug-ins", function()
    local expected = { lib .. "/librille.so." .. VERSION, lib .. "/rille/librille_onednn.so" }
    assert.same(expected, installed.libraries_loaded(root .. "/usr/bin/rille"))
  end)

  it("depends on what the library loads, and only recommends busted and MPI", function()
    local depends = succeed({ "dpkg-deb", "--field", package, "Depends" })
    for _, name in ipairs({
      "libluajit",
      "lua%-luv",
      "lua%-lpeg",
      "libdnnl",
      "lua%-yaml",
      "libmicrohttpd",
      "ca%-certificates",
    }) do
      assert.matches(name, depends)
    end
    for _, name in ipairs({ "mpi", "busted", "%-dev", "cu[bd]" }) do
      assert.not_matches(name, depends)
    end
    assert.matches("lua%-busted, openmpi%-bin, libopenmpi", succeed({ "dpkg-deb", "--field", package, "Recommends" }))
  end)

  it("gives every file to root, and lets all read it", function()
    local others = succeed({ "dpkg-deb", "--contents", package }):gsub("[-dl]rw.r..r.. root/root [^\n]*\n", "")
    assert.equal("", others)
  end)

  it("has a pkg-config file for /usr, with no run path", function()
    local text = fs.read(lib .. "/pkgconfig/rille.pc")
    assert.matches("^prefix=/usr\n", text)
    assert.not_matches("rpath", text)
  end)
end)
