-- A scratch folder that looks like a built checkout, in which a page's examples run without a network.
local async = require("rille.base.async")
local files = require("support.files")
local fs = require("rille.base.fs")
local uv = require("luv")

local Workplace = {}
Workplace.__index = Workplace

-- All that an example finds on its PATH, beside `rille`. Nothing here downloads, installs or needs Python.
local PROGRAMS = "sh cat cp cut grep head tail ls mkdir sed wc cc as ld mpirun"
local LINKED = { "host", "kernels", "recipes", "tests" }
local HUB_MODELS = {
  ["HuggingFaceTB/SmolLM2-135M-Instruct"] = "tests/fixtures/models/llama",
  ["HuggingFaceTB/SmolLM2-360M-Instruct"] = "tests/fixtures/models/llama",
  ["openai-community/gpt2"] = "tests/fixtures/models/llama",
  ["black-forest-labs/FLUX.1-dev"] = "tests/fixtures/flux",
}
local SECONDS = 120

local function link(target, path)
  fs.make_folder(path:match("^(.*)/"))
  assert(uv.fs_symlink(assert(uv.fs_realpath(target)), path))
end

local function located(program)
  for folder in os.getenv("PATH"):gmatch("[^:]+") do
    if fs.kind(folder .. "/" .. program) == "file" then
      return folder .. "/" .. program
    end
  end
  error(program .. " is not on PATH")
end

local function make_programs()
  local folder = files.folder()
  link("tests/docs/small-rille", folder .. "/rille")
  for program in PROGRAMS:gmatch("%S+") do
    link(located(program), folder .. "/" .. program)
  end
  return folder
end

local function make_hub_cache()
  local cache, commit = files.folder(), ("0"):rep(40)
  for name, fixture in pairs(HUB_MODELS) do
    local folder = cache .. "/models--" .. name:gsub("/", "--")
    link(fixture, folder .. "/snapshots/" .. commit)
    fs.make_folder(folder .. "/refs")
    fs.append(folder .. "/refs/main", commit)
  end
  return cache
end

local VARIABLES = {
  RILLE = uv.exepath(),
  PATH = make_programs(),
  HF_HUB_CACHE = make_hub_cache(),
  HF_HUB_OFFLINE = "1",
  OMP_NUM_THREADS = "1",
  -- Ranks talk through shared memory, and mpirun looks for no ssh.
  OMPI_MCA_pml = "ob1",
  OMPI_MCA_btl = "self,vader",
  OMPI_MCA_plm = "isolated",
}

-- The text, with the mock server in place of every server on this machine.
function Workplace:redirected(text)
  return (text:gsub("http://localhost:%d+", self.server_url):gsub("http://127%.0%.0%.1:%d+", self.server_url))
end

function Workplace:copy(from, to)
  fs.make_folder(to)
  for _, name in ipairs(fs.list(from)) do
    if fs.kind(from .. "/" .. name) == "directory" then
      self:copy(from .. "/" .. name, to .. "/" .. name)
    else
      fs.append(to .. "/" .. name, self:redirected(fs.read(from .. "/" .. name)))
    end
  end
end

function Workplace.new(server_url)
  local self = setmetatable({ folder = files.folder(), server_url = server_url }, Workplace)
  self:copy("tests/docs/given", self.folder)
  self:copy("examples", self.folder .. "/examples")
  link("tests/docs/small-rille", self.folder .. "/build/rille")
  link("tests/fixtures/flux/prompts.jsonl", self.folder .. "/prompts/prompts.jsonl")
  link("tests/fixtures/flux/embeddings.safetensors", self.folder .. "/prompts/embeddings-00001.safetensors")
  for _, name in ipairs(LINKED) do
    link(name, self.folder .. "/" .. name)
  end
  return self
end

local function without_other_servers(self, text)
  local other = text:gsub("http://localhost:%d+", ""):gsub("http://127%.0%.0%.1:%d+", ""):match("%a+://%S*")
  if other then
    error("an example may not contact " .. other, 0)
  end
  return self:redirected(text)
end

function Workplace:write(name, text)
  fs.write(self.folder .. "/" .. name, without_other_servers(self, text))
end

-- Gives what the shell script printed, and raises if any of its commands fails.
function Workplace:run(script)
  local words = { located("bash"), "-euo", "pipefail", "-c", without_other_servers(self, script) }
  local ended, result = async.timeout(SECONDS, async.exec, words, { cwd = self.folder, env = VARIABLES })
  if not ended then
    error(("it did not end in %d s"):format(SECONDS), 0)
  elseif result.status ~= 0 then
    error(("status %d\n%s%s"):format(result.status, result.stdout, result.stderr), 0)
  end
  return result.stdout
end

return Workplace
