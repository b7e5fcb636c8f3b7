-- Rille and huggingface_hub on one cache, against the mock hub:
--   PYTHON="$(scripts/python-env)" build/rille test tests/oracles/compare_hub.lua
local async = require("rille.base.async")
local command = require("support.command")
local digest = require("rille.base.digest")
local files = require("support.files")
local fs = require("rille.base.fs")
local http_server = require("support.http_server")
local json = require("rille.base.json")
local mock_hub = require("support.mock_hub")
local uv = require("luv")

local LLAMA = "tests/fixtures/models/llama/"
local TRANSFORMERS = [[
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoModelForCausalLM.from_pretrained("org/model", revision="%s")
assert AutoTokenizer.from_pretrained("org/model", revision="%s").chat_template]]
local RILLE = "rille.models.load('org/model@%s') assert(rille.tokenizer.load('org/model@%s'):has_chat_template())"
local PYTHON_WEIGHTS = "import huggingface_hub as hub; hub.hf_hub_download('org/model', 'model.safetensors')"
local RILLE_WEIGHTS = "rille.hub.folder('org/model', { 'model.safetensors' })"

local function python(code, env)
  return command.start({ "-c", code }, { program = assert(os.getenv("PYTHON"), "set PYTHON"), env = env })
end

local function rille(code, env)
  return command.start({ "-e", code }, { env = env })
end

local function succeed(child)
  assert(child.wait().status == 0, child.stderr)
  return child
end

local function wait_until(condition, child)
  while not condition() do
    assert(not child.status, child.stderr)
    async.sleep(0.01)
  end
end

describe("huggingface_hub", function()
  local mock, restore, home, served

  -- The two calls of the hub's API that Python makes besides those for files.
  local function with_api(request, reply)
    if request.path:match("^/api/models/org/model/tree/[^/]*$") then
      local listing = json.array()
      for name, text in pairs(served) do
        table.insert(listing, { type = "file", path = name, size = #text, oid = mock_hub.etag(text) })
      end
      return { body = json.encode(listing) }
    elseif request.path:match("^/api/models/org/model/tree/") then
      return { status = 404, headers = { ["X-Error-Code"] = "EntryNotFound" } }
    elseif request.path:match("^/api/models/org/model") then
      return { body = json.encode({ id = "org/model", sha = mock_hub.FIRST }) }
    end
    return reply
  end

  local function downloads()
    local count = 0
    for _, request in ipairs(mock.store.requests) do
      count = count + (request.method == "GET" and 1 or 0)
    end
    return count
  end

  before_each(function()
    served = {}
    for _, name in ipairs(fs.list(LLAMA)) do
      served[name] = not name:find("^expected") and fs.read(LLAMA .. name) or nil
    end
    served["special_tokens_map.json"] = "{}"
    restore, mock, home = http_server.clean_environment(), mock_hub.start(served), files.folder()
    mock.alter, mock.refs["refs/pr/1"] = with_api, mock_hub.FIRST
    uv.os_setenv("HF_ENDPOINT", mock.server.url)
    uv.os_setenv("HF_HOME", home)
    uv.os_setenv("HF_HUB_DISABLE_TELEMETRY", "1")
  end)

  after_each(function()
    restore()
    mock.close()
  end)

  for _, revision in ipairs({ "main", "refs/pr/1" }) do
    it("loads offline what Rille fetched at " .. revision, function()
      succeed(rille(RILLE:format(revision, revision)))
      local scan = "\nimport huggingface_hub as hub; assert not hub.scan_cache_dir().warnings"
      succeed(python(TRANSFORMERS:format(revision, revision) .. scan, { HF_HUB_OFFLINE = "1" }))
    end)

    it("fills a cache at " .. revision .. " that Rille loads offline, or while the hub is down", function()
      succeed(python(TRANSFORMERS:format(revision, revision)))
      succeed(rille(RILLE:format(revision, revision), { HF_HUB_OFFLINE = "1" }))
      mock.alter = function()
        return { status = 503 }
      end
      assert.not_matches("trying again", succeed(rille(RILLE:format(revision, revision))).stderr)
      mock.alter = with_api
      assert.equal("", succeed(rille(RILLE:format(revision, revision))).stderr)
    end)
  end

  it("lists a snapshot's files, from which Rille knows that a template is missing", function()
    succeed(python("import huggingface_hub as hub; hub.snapshot_download('org/model', ignore_patterns='*.jinja')"))
    local child = rille(RILLE:format("main", "main"), { HF_HUB_OFFLINE = "1" }).wait()
    assert.matches("chat_template.jinja of org/model is not cached", child.stderr)
  end)

  for _, first in ipairs({ "Python", "Rille" }) do
    it("shares one download that " .. first .. " began", function()
      local finish
      mock.alter = function(request, reply, later)
        if request.method ~= "GET" or not request.path:match("^/stored") then
          return with_api(request, reply)
        end
        finish = function()
          later(reply)
        end
      end
      local patient = { HF_HUB_DOWNLOAD_TIMEOUT = "300" }
      local a = first == "Python" and python(PYTHON_WEIGHTS, patient) or rille(RILLE_WEIGHTS, patient)
      wait_until(function()
        return finish
      end, a)
      local verbose = { HF_HUB_VERBOSITY = "info" }
      local b = first == "Python" and rille(RILLE_WEIGHTS) or python(PYTHON_WEIGHTS, verbose)
      wait_until(function()
        return b.stderr:find("Waiting for another download") or b.stderr:find("Still waiting")
      end, b)
      finish()
      succeed(a)
      succeed(b)
      assert.equal(1, downloads())
      local blobs = home .. "/hub/models--org--model/blobs"
      assert.same({ digest.file(LLAMA .. "model.safetensors") }, fs.list(blobs))
    end)
  end

  it("gives PEFT the base of an adapter, at its revision", function()
    local adapter = files.folder()
    succeed(
      rille(
        ("local m = rille.models.load('org/model@refs/pr/1') m:add_lora({ rank = 2 }) m:save_adapter(%q)"):format(
          adapter
        )
      )
    )
    succeed(
      python(
        ("import peft; peft.AutoPeftModelForCausalLM.from_pretrained(%q)"):format(adapter),
        { HF_HUB_OFFLINE = "1" }
      )
    )
  end)
end)
