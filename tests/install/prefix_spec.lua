-- `make install` and `make uninstall`. Run this with make test-install, whose settings the inner makes inherit.
local async = require("rille.base.async")
local files = require("support.files")
local fs = require("rille.base.fs")
local installed = require("install.installed")
local succeed = require("support.succeed")
local uv = require("luv")

local VERSION = installed.VERSION

local PROGRAM = [[
#include <stdio.h>
%s
int main(void) {
    char name[] = "rille", flag[] = "-e", code[] = "print(rille.ones({ 2, 3 }):sum():item())";
    char *arguments[] = {name, flag, code};
    rille_host *host = rille_host_create();
    int status = rille_host_command(host, 3, arguments);
    rille_host_destroy(host);
    puts(rille_version());
    return status;
}
]]

local function make(...)
  return { "make", "--no-print-directory", "--assume-old=all", ... }
end

local function tree(folder)
  return succeed({ "sh", "-c", "find . -mindepth 1 -printf '%P\\n' | LC_ALL=C sort" }, { cwd = folder })
end

local function pkg_config(libdir, ...)
  local variables = { PKG_CONFIG_LIBDIR = libdir .. "/pkgconfig", PKG_CONFIG_PATH = false }
  return (succeed({ "pkg-config", "rille", ... }, { env = variables }):gsub("%s+$", ""))
end

-- Builds a program that includes every installed header, and returns what it prints.
local function build_and_run(compiler, name, prefix, flags)
  local includes = table.concat(fs.list(prefix .. "/include"), "\n"):gsub("[^\n]+", "#include <%0>")
  local folder = files.write(name, PROGRAM:format(includes)):match("(.*)/")
  local line = ("%s -Wall -Wextra -pedantic -Werror %s %s && ./a.out"):format(compiler, name, flags)
  return succeed({ "sh", "-c", line }, { cwd = folder, env = { LD_LIBRARY_PATH = false } })
end

local function exported(library)
  local names = {}
  for name in succeed({ "nm", "--dynamic", "--defined-only", library }):gmatch("(%S+)\n") do
    names[name] = true
  end
  return names
end

-- The functions that headers declare, by the compiler's own account.
local function declared(headers, ...)
  local source = files.write("all.c", (table.concat(headers, "\n"):gsub("[^\n]+", "#include <%0>")))
  succeed({ "gcc", "-fsyntax-only", "-aux-info", source .. ".txt", source, ... })
  local names = {}
  for name in fs.read(source .. ".txt"):gmatch("%*/ extern [^(\n]-(rille_[%w_]+) %(") do
    names[name] = true
  end
  return names
end

describe("a prefix with a space", function()
  local prefix = files.folder() .. "/my tools"
  local lib = prefix .. "/lib"
  succeed(make("install", "PREFIX=" .. prefix))

  it("has a command that trains as the build's does", function()
    installed.assert_trains(prefix .. "/bin/rille")
  end)

  it("reads Parquet", function()
    installed.assert_reads_parquet(prefix .. "/bin/rille")
  end)

  it("has a library under its version, its soname and its plain name", function()
    local soname = "librille.so." .. VERSION:match("%d+")
    assert.equal(soname, uv.fs_readlink(lib .. "/librille.so"))
    assert.equal("librille.so." .. VERSION, uv.fs_readlink(lib .. "/" .. soname))
    assert.equal(soname, succeed({ "objdump", "-p", lib .. "/librille.so" }):match("SONAME +(%S+)"))
    assert.equal(VERSION, pkg_config(lib, "--modversion"))
  end)

  for name, compiler in pairs({ ["main.c"] = "cc -std=c99", ["main.cc"] = "c++ -std=c++11" }) do
    it("builds " .. name .. " with pkg-config's flags alone", function()
      local printed = build_and_run(compiler, name, prefix, pkg_config(lib, "--cflags", "--libs"))
      assert.equal("6\n" .. VERSION .. "\n", printed)
    end)
  end

  it("has a library that exports the functions of the installed headers, and nothing else", function()
    local functions = declared(fs.list(prefix .. "/include"), "-I" .. prefix .. "/include")
    assert.is_true(functions.rille_version)
    assert.same(functions, exported(lib .. "/librille.so"))
  end)

  it("has the plug-ins that were built, and each exports only its entry points", function()
    local function entry_points(header, stem)
      local names = declared({ header }, "-Ihost/include", "-Ikernels/include")
      for name in pairs(names) do
        names[name] = name:find(stem, 1, true) == 1 or nil
      end
      return names
    end
    local expected = {
      ["librille_onednn.so"] = { rille_plugin = true },
      ["librille_cuda.so"] = { rille_gpu_backend = true },
      ["librille_mpi.so"] = entry_points("ffi/mpi.h", "rille_mpi_"),
      ["librille_nccl.so"] = entry_points("ffi/nccl.h", "rille_nccl_"),
      ["librille_server.so"] = entry_points("ffi/server.h", "rille_"),
    }
    local found = {}
    for _, name in ipairs(fs.list(lib .. "/rille")) do
      if name ~= "share" and name ~= "parquet" then
        found[name] = exported(lib .. "/rille/" .. name)
      end
    end
    for name in pairs(expected) do
      expected[name] = fs.kind(installed.BUILD .. "/" .. name) and expected[name] or nil
    end
    assert.same(expected, found)
  end)

  it("has the pages of help, and the image demonstration", function()
    local code = 'print(require("rille.tools.help").text(rille.async.sleep))'
    assert.matches("^rille.async.sleep%(seconds: number%)", succeed({ prefix .. "/bin/rille", "-e", code }))
    local demo = { prefix .. "/bin/rille", "run", "flow_grpo", "--out", files.folder() }
    local child = require("rille").async.exec(demo, { cwd = "/", env = { RILLE_FASHION_MNIST = "nowhere" } })
    assert.matches("needs Fashion-MNIST, and nowhere lacks it", child.stderr, 1, true)
  end)

  it("runs several ranks", function()
    local script = files.write("sum.lua", "local t = rille.ones({}) rille.dist.world():all_reduce(t) print(t:item())")
    local variables = { OMPI_MCA_pml = "ob1", OMPI_MCA_btl = "self,vader" }
    assert.equal("2\n2\n", succeed({ prefix .. "/bin/rille", "run", "-n", "2", script }, { env = variables }))
  end)

  it("nowhere names the checkout", function()
    local result = async.exec({ "grep", "-rlP", "(?<![\\w.])\\Q" .. uv.cwd() .. "\\E[/\\0]", "--text", prefix })
    assert.same({ 1, "" }, { result.status, result.stdout })
  end)

  it("has a manual page with every command", function()
    local page, count = fs.read(prefix .. "/share/man/man1/rille.1"):gsub("\\%-", "-"), 0
    for name in succeed({ prefix .. "/bin/rille", "--help" }):gmatch("\n  (rille %S+)") do
      assert.is_number(page:find(name, 1, true), name)
      count = count + 1
    end
    assert.is_true(count > 5)
  end)
end)

describe("a prefix that was moved", function()
  local first, prefix = files.folder() .. "/first", files.folder() .. "/second"
  succeed(make("install", "PREFIX=" .. first))
  assert(uv.fs_rename(first, prefix))

  it("loads its own library and plug-ins, also through a link", function()
    local link = files.folder() .. "/rille"
    assert(uv.fs_symlink(prefix .. "/bin/rille", link))
    local expected = { prefix .. "/lib/librille.so." .. VERSION, prefix .. "/lib/rille/librille_onednn.so" }
    assert.same(expected, installed.libraries_loaded(link))
  end)

  it("builds programs", function()
    local flags = pkg_config(prefix .. "/lib", "--define-prefix", "--cflags", "--libs")
    assert.equal("6\n" .. VERSION .. "\n", build_and_run("cc", "main.c", prefix, flags))
  end)

  it("is empty after make uninstall", function()
    succeed(make("uninstall", "PREFIX=" .. prefix))
    assert.equal("", tree(prefix))
  end)
end)

describe("DESTDIR", function()
  local root, prefix = files.folder(), files.folder() .. "/final"
  local lib = prefix .. "/lib64"
  succeed(make("install", "DESTDIR=" .. root, "PREFIX=" .. prefix, "LIBDIR=" .. lib))

  it("takes every file, and none names it", function()
    assert.is_nil(fs.kind(prefix))
    assert.equal(1, async.exec({ "grep", "-rqF", root .. "/", root }).status)
    assert.equal(lib, pkg_config(root .. lib, "--variable=libdir"))
  end)

  it("has a command that finds LIBDIR", function()
    local expected = { root .. lib .. "/librille.so." .. VERSION, root .. lib .. "/rille/librille_onednn.so" }
    assert.same(expected, installed.libraries_loaded(root .. prefix .. "/bin/rille"))
  end)

  it("is empty after make uninstall", function()
    succeed(make("uninstall", "DESTDIR=" .. root, "PREFIX=" .. prefix))
    assert.equal("", tree(root .. prefix))
  end)
end)

describe("a prefix that has other files", function()
  it("loses an earlier installation to a new one, and keeps the rest to the end", function()
    local prefix = files.folder()
    fs.make_folder(prefix .. "/bin")
    succeed(make("install", "PREFIX=" .. prefix, "LIBDIR=old"))
    fs.write(prefix .. "/share/doc/rille/notes.txt", "mine")
    succeed(make("install", "PREFIX=" .. prefix))
    assert.is_nil(fs.kind(prefix .. "/old"))
    succeed(make("uninstall", "PREFIX=" .. prefix))
    assert.equal("bin\nshare\nshare/doc\nshare/doc/rille\nshare/doc/rille/notes.txt\n", tree(prefix))
  end)
end)

describe("a wrong prefix", function()
  for target, advice in pairs({ install = "cannot write to .*PREFIX=", uninstall = "not installed in .*PREFIX" }) do
    it("fails make " .. target .. ", with advice", function()
      local result = async.exec(make(target, "PREFIX=" .. files.write("a file", "")))
      assert.equal(2, result.status)
      assert.matches(advice, result.stderr)
    end)
  end
end)
