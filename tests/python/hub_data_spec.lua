-- Data sets on a mock hub, which datasets and huggingface_hub read too.
local data = require("rille.formats.data")
local digest = require("rille.base.digest")
local files = require("support.files")
local fs = require("rille.base.fs")
local http_server = require("support.http_server")
local json = require("rille.base.json")
local mock_hub = require("support.mock_hub")
local refuses = require("support.refuses")
local succeed = require("support.succeed")
local uv = require("luv")

local PYTHON = os.getenv("RILLE_PYTHON") or "python3"

local CARD = [[
---
license: mit
configs:
- config_name: one
  data_files: a.jsonl
- config_name: listed
  default: true
  data_files:
  - split: train
    path:
    - z/*
    - "a.jsonl"
  - split: hard_2
    path: "**/[bc].jsonl"
- config_name: inside
  data_dir: sub
- {config_name: both, data_dir: sub/, data_files: [{split: test, path: "t*.jsonl"}]}
---
]]
local CARDED = { "a.jsonl", "b.jsonl", "z/2.jsonl", "z/10.jsonl", "z/c.jsonl", "sub/train.jsonl", "sub/test.jsonl" }

-- By revision. Each file has one row, whose prompt is the file's name.
local LAYOUTS = {
  main = {
    "data/train-00000-of-00002.parquet",
    "data/train-00001-of-00002.parquet",
    "data/extra-00000-of-00001-ab.parquet",
    "test.parquet",
  },
  folders = {
    "train/b.csv",
    "train/a b.csv",
    "my_training/c.csv",
    "x/val-2/a.csv",
    "x/test/train.csv",
    "contest/a.csv",
  },
  names = { "z_train.jsonl", "train2.jsonl", "a/training.json", "dev.jsonl.gz", "my-eval.jsonl", "pretrain.jsonl" },
  plain = { "b.tsv", "a/c.tsv", ".hidden/a.tsv", "__old/a.tsv", "stats.json", "dataset_info.json" },
  card = CARDED,
}
local CASES = { "main", "folders", "names", "plain", "card", "card/one", "card/inside", "card/both" }

local WRITE = [[
import sys, pandas
for name in sys.argv[1:]:
    frame = pandas.DataFrame({"prompt": [name], "n": [1]})
    path = name.replace("/", "+")
    if name.endswith(".parquet"):
        frame.to_parquet(path)
    elif name.endswith("sv"):
        frame.to_csv(path, index=False, sep="\t" if name.endswith(".tsv") else ",")
    else:
        frame.to_json(path, orient="records", lines=True)
]]

local function prompts(name)
  local rows, list = data.load(name), {}
  for i = 1, rows:count() do
    list[i] = rows:get(i).prompt
  end
  return list
end

describe("a data set on the hub", function()
  local _, servers = http_server.per_spec(before_each, after_each)
  local written, names = files.folder(), {}
  for _, layout in pairs(LAYOUTS) do
    table.move(layout, 1, #layout, #names + 1, names)
  end
  succeed({ PYTHON, "-c", WRITE, unpack(names) }, { cwd = written })
  local mock, home

  local function python(...)
    local variables = { HF_HUB_DISABLE_TELEMETRY = "1", HF_HUB_DISABLE_XET = "1" }
    return json.decode(succeed({ PYTHON, "tests/python/hub_reader.py", ... }, { env = variables }))
  end

  before_each(function()
    mock, home = mock_hub.start({}), files.folder()
    table.insert(servers, mock)
    for revision, layout in pairs(LAYOUTS) do
      local texts = { ["README.md"] = revision == "card" and CARD or nil, [".gitattributes"] = "" }
      for _, name in ipairs(layout) do
        texts[name] = fs.read(written .. "/" .. name:gsub("/", "+"))
      end
      mock.refs[revision] = digest.of("sha1", revision)
      mock.commits[mock.refs[revision]] = texts
    end
    mock.main = mock.refs.main
    uv.os_setenv("HF_ENDPOINT", mock.server.url)
    uv.os_setenv("HF_HOME", home)
  end)

  it("has the rows of load_dataset, from the cache which that filled, also offline", function()
    local expected = python("load", unpack(CASES))
    local downloads, compared = #mock.store.requests, 0
    for _, offline in ipairs({ "1", "0" }) do
      uv.os_setenv("HF_HUB_OFFLINE", offline)
      for i, case in ipairs(CASES) do
        local revision, config = case:match("^(%a+)(.*)")
        for split, rows in pairs(expected[i]) do
          local name = ("hf:org/data%s:%s@%s"):format(config, split, revision)
          assert.same(rows, prompts(name), name)
          compared = compared + 1
        end
      end
    end
    assert.same({ 30, downloads }, { compared, #mock.store.requests })
  end)

  it("is refused offline if only some shards, or only another config's files, are cached", function()
    python("load", "main", "card/one")
    fs.remove(("%s/hub/datasets--org--data/snapshots/%s/%s"):format(home, mock.main, LAYOUTS.main[2]))
    uv.os_setenv("HF_HUB_OFFLINE", "1")
    refuses("only 1 of the 2 files data/train-* are cached", data.load, "hf:org/data")
    refuses("only some files may be cached", data.load, "hf:org/data/listed:hard_2@card")
  end)

  it("loads offline from a whole snapshot", function()
    python("snapshot")
    uv.os_setenv("HF_HUB_OFFLINE", "1")
    assert.same({ LAYOUTS.main[1], LAYOUTS.main[2] }, prompts("hf:org/data"))
  end)

  it("leaves a cache that both libraries use", function()
    local ours = { train = prompts("hf:org/data"), extra = prompts("hf:org/data:extra") }
    local downloads = #mock.store.requests
    assert.same({ ours }, python("load", "main"))
    assert.same({ 3, 3 }, { downloads, #mock.store.requests })
    uv.os_setenv("HF_HUB_OFFLINE", "1")
    assert.equal(#mock.commits[mock.main][LAYOUTS.main[1]], python("download", LAYOUTS.main[1]))
  end)
end)
