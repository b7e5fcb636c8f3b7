-- What must hold of an installed Rille, however it got there.
local files = require("support.files")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local succeed = require("support.succeed")
local uv = require("luv")

local installed = {}

installed.BUILD = uv.exepath():match("(.*)/")
installed.VERSION = require("rille.host").version

-- Trains with the command `program`, in an empty folder, and compares with the command in the build.
function installed.assert_trains(program)
  local flags = { model = uv.cwd() .. "/tests/fixtures/models/llama" }
  local theirs = recipes.start("grpo", flags, { program = program, cwd = files.folder() })
  local ours = recipes.complete("grpo", flags)
  assert(theirs.wait().status == 0, theirs.stderr)
  local weights = "/final/model.safetensors"
  assert(fs.read(theirs.out .. weights) == fs.read(ours.out .. weights), "the trained weights differ")
end

-- The file is pandas.DataFrame({"prompt": ["a", "b"]}).to_parquet(...).
function installed.assert_reads_parquet(program)
  local code = 'print(rille.data.load("tests/fixtures/prompts.parquet"):get(2).prompt)'
  assert(succeed({ program, "-e", code }) == "b\n", "the row differs")
end

-- The files of ours that `program` has mapped once it has convolved, in order of name.
function installed.libraries_loaded(program)
  local code = 'require("rille.nn.ops.convolution").onednn() io.write(io.open("/proc/self/maps"):read("*a"))'
  local paths, seen = {}, {}
  for path in succeed({ program, "-e", code }):gmatch(" (/[^\n]*/librille[^\n]*)") do
    paths[#paths + 1], seen[path] = not seen[path] and path or nil, true
  end
  table.sort(paths)
  return paths
end

return installed
