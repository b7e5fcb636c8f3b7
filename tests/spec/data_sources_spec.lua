-- Data sets of several files: folders, patterns and names on the hub.
-- tests/python compares them with datasets, and has the specs of Parquet.
local Remote = require("rille.formats.hub.remote")
local command = require("support.command")
local data = require("rille.formats.data")
local files = require("support.files")
local fs = require("rille.base.fs")
local http_server = require("support.http_server")
local json = require("rille.base.json")
local mock_hub = require("support.mock_hub")
local native = require("rille.base.native")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local uv = require("luv")

local HELD_OUT = { held_out = true }

-- Files of JSON Lines with one row, whose prompt is the file's name.
local function named(...)
  local texts = {}
  for _, name in ipairs({ ... }) do
    texts[name] = json.encode({ prompt = name }) .. "\n"
  end
  return texts
end

local function prompts(name, options)
  local rows, list = data.load(name, options), {}
  for i = 1, rows:count() do
    list[i] = rows:get(i).prompt
  end
  return table.concat(list, " ")
end

describe("a pattern", function()
  local folder =
    files.tree(named("b.jsonl", "a.jsonl", "a1.json", ".c.jsonl", "x/d.jsonl", "x/y/e.jsonl", "[x]/f.jsonl"))

  it("takes the files that a shell would, in order of name", function()
    for pattern, expected in pairs({
      ["*.jsonl"] = "a.jsonl b.jsonl",
      ["a?.*"] = "a1.json",
      ["[b-z].jsonl"] = "b.jsonl",
      ["*/*.jsonl"] = "[x]/f.jsonl x/d.jsonl",
      ["x/**"] = "x/d.jsonl x/y/e.jsonl",
      ["**/[ae].jsonl"] = "a.jsonl x/y/e.jsonl",
      ["[x]/*"] = "[x]/f.jsonl",
    }) do
      assert.equal(expected, prompts(folder .. "/" .. pattern), pattern)
    end
    refuses("no file matches", data.load, folder .. "/*.csv")
  end)

  it("that the shell has expanded is an error that says to quote it", function()
    local child = command.run({ "run", "sft", "--data", folder .. "/a.jsonl", folder .. "/b.jsonl" })
    assert.matches("put a pattern of files in quotes", child.stderr)
  end)

  it("gives each row its own file and line, and each file its own header", function()
    local place = files.tree({ ["a.csv"] = "prompt;n\na;1\nb;2\n", ["b.jsonl"] = "", ["c.csv"] = "x,Prompt\n\n3,c\n" })
    local rows = data.load(place .. "/*")
    assert.equal("a b c", prompts(place .. "/*"))
    assert.same({ place .. "/a.csv:3", place .. "/c.csv:3" }, { rows:place(2), rows:place(-1) })
    assert.same({ place .. "/b.jsonl has no rows" }, rows.notes)
    fs.append(place .. "/b.jsonl", '{"a": 1}\n{"a": }\n')
    refuses("b.jsonl:2:7: invalid JSON", data.load, place .. "/*")
  end)
end)

describe("a folder", function()
  it("gives its data files, and nothing that tools leave beside them", function()
    local others = { "README.md", "dataset_info.json", "._a.jsonl", ".git/a.jsonl", "_log/0.json", "__MACOSX/a.jsonl" }
    local folder = files.tree(named("b.jsonl", "a/z.jsonl", unpack(others)))
    assert(uv.fs_symlink("..", folder .. "/a/loop"))
    assert.equal("a/z.jsonl b.jsonl", prompts(folder))
    assert.equal("a/z.jsonl b.jsonl", prompts(folder .. "/", HELD_OUT))
  end)

  it("never mixes its splits", function()
    local folder = files.tree(named("train-1.jsonl", "train-2.jsonl", "test.jsonl"))
    assert.equal("train-1.jsonl train-2.jsonl", prompts(folder))
    assert.equal("test.jsonl", prompts(folder, HELD_OUT))
    assert.same({ folder .. ": reading its train split, 2 of 3 files" }, data.load(folder).notes)
    refuses("it has no train split, only test", data.load, files.tree(named("rows.jsonl", "test.jsonl")))
  end)

  it("does not train on its only split if that is held out, nor evaluate on it if it is train", function()
    local train, test = files.tree(named("train.jsonl")), files.tree(named("test.jsonl"))
    refuses("it has no validation or test split, only train", data.load, train, HELD_OUT)
    refuses("it has no train split, only test", data.load, test)
    assert.equal("train.jsonl", prompts(train))
    assert.equal("test.jsonl", prompts(test, HELD_OUT))
    assert.equal("test.jsonl", prompts(test .. "/*.jsonl"))
    local texts = named("rows.jsonl")
    texts["README.md"] = "---\nconfigs:\n- config_name: a\n  data_files:\n  - {split: test, path: rows.jsonl}\n---\n"
    refuses("it has no train split, only test", data.load, files.tree(texts))
  end)

  it("is refused if it has several formats, a broken link or a Git LFS pointer", function()
    refuses("several formats, such as a.jsonl and a.csv", data.load, files.tree(named("a.jsonl", "a.csv")))
    refuses("load_from_disk", data.load, files.tree(named("data-00000-of-00001.arrow", "state.json")))
    local pointer = "version https://git-lfs.github.com/spec/v1\n"
    refuses("a.parquet is a Git LFS pointer", data.load, files.tree({ ["a.parquet"] = pointer }))
    local folder = files.tree(named("a.jsonl"))
    assert(uv.fs_symlink("nowhere", folder .. "/b.jsonl"))
    refuses("b.jsonl: No such file", data.load, folder)
  end)
end)

describe("a file", function()
  -- printf 'prompt\na\n' | gzip -n, and the same of 'b\n'
  local FIRST = "\31\139\8\0\0\0\0\0\0\3\43\40\202\207\45\40\225\74\228\2\0\52\128\96\189\9\0\0\0"
  local SECOND = "\31\139\8\0\0\0\0\0\0\3\75\226\2\0\196\242\199\246\2\0\0\0"

  it("may be compressed with gzip, also in several pieces", function()
    assert.equal("a b", prompts(files.write("a.csv.gz", FIRST .. SECOND)))
    refuses("a.csv.gz is a damaged gzip file (it was cut", data.load, files.write("a.csv.gz", FIRST:sub(1, -2)))
    refuses(
      "a.csv.gz is a damaged gzip file",
      data.load,
      files.write("a.csv.gz", (FIRST:gsub("\9%z%z%z$", "\8\0\0\0")))
    )
  end)

  it("of Parquet is named if it crashes the plug-in", function()
    local program = files.write("crash", '#!/bin/sh\n[ "$1" ] && kill -KILL $$\nexit 1\n')
    assert(uv.fs_chmod(program, tonumber("755", 8)))
    local plugin_path = stub(native, "plugin_path", program)
    finally(function()
      plugin_path:revert()
    end)
    refuses("a.parquet: DuckDB ended with status 137", data.load, files.write("a.parquet", "PAR1\21\4"))
  end)

  it("of Parquet names the make target where the plug-in is missing", function()
    local plugin_path = stub(native, "plugin_path", "/nowhere")
    finally(function()
      plugin_path:revert()
    end)
    refuses(
      "a.bin is a Parquet file, which needs a plug-in; run `make parquet`",
      data.load,
      files.write("a.bin", "PAR1\21\4")
    )
  end)
end)

describe("a data set on the hub", function()
  local _, servers = http_server.per_spec(before_each, after_each)
  local first_pause, home = Remote.first_pause, nil

  local function serve(texts, card)
    texts["README.md"] = card and "---\n" .. card .. "\n---\n# Data\n"
    local mock = mock_hub.start(texts)
    table.insert(servers, mock)
    home = files.folder()
    uv.os_setenv("HF_ENDPOINT", mock.server.url)
    uv.os_setenv("HF_HOME", home)
    rawset(io, "stderr", { write = function() end })
    return mock
  end

  local stderr = io.stderr
  before_each(function()
    Remote.first_pause = 0.001
  end)
  after_each(function()
    Remote.first_pause = first_pause
    rawset(io, "stderr", stderr)
  end)

  it("trains on train, evaluates on validation or test, and fetches no other split", function()
    local mock = serve(named("train.jsonl", "dev.jsonl", "test.jsonl"))
    local child = recipes.complete("grpo", { data = "hf:org/data", ["eval-data"] = "hf:org/data", steps = 1 })
    assert.matches("reading its train split.*reading its validation split", child.stderr)
    assert.same({ "dev.jsonl", "train.jsonl" }, fs.list(home .. "/hub/datasets--org--data/snapshots/" .. mock.main))
    assert.equal("test.jsonl", prompts("hf:org/data:test"))
  end)

  it("is evaluated by rille eval on its test split", function()
    serve(named("train.jsonl", "test.jsonl"))
    local flags = { "--data", "hf:org/data", "--reward", recipes.reward("return 1"), "--max-new-tokens", "1" }
    local child = command.run({ "eval", fs.real_path("tests/fixtures/models/llama"), unpack(flags) }, { cwd = home })
    assert.equal(0, child.status, child.stderr)
    assert.matches("reading its test split", child.stderr)
  end)

  it("takes no other split for a missing one", function()
    serve(named("rows.jsonl"))
    refuses(
      "no validation or test split, only train; name one, as in hf:org/data:train",
      data.load,
      "hf:org/data",
      HELD_OUT
    )
    serve(named("test.jsonl", "val.jsonl"))
    refuses("hf:org/data: it has no train split, only test, validation", data.load, "hf:org/data")
    refuses('no "dev" split, only test, validation', data.load, "hf:org/data:dev")
  end)

  it("lists its configs where none is the default", function()
    serve(
      named("a/x.jsonl", "b/x.jsonl"),
      "configs:\n- {config_name: no, data_dir: a}\n- {config_name: 1.10, data_dir: b}"
    )
    refuses(
      "no single default config; its configs are no, 1.10; name one, as in hf:org/data/no",
      data.load,
      "hf:org/data"
    )
    refuses('no config "c"; its configs are no, 1.10', data.load, "hf:org/data/c")
    assert.equal("b/x.jsonl", prompts("hf:org/data/1.10:train"))
  end)

  it("has revisions, and stays with the commit that is cached", function()
    local mock = serve(named("a.jsonl"))
    mock.commits[mock_hub.SECOND], mock.refs["refs/pr/1"] = named("b.jsonl"), mock_hub.SECOND
    assert.equal("a.jsonl", prompts("hf:org/data"))
    for _, name in ipairs({ "@refs/pr/1", "@refs/pr/1:train", "/default:train@" .. mock_hub.SECOND }) do
      assert.equal("b.jsonl", prompts("hf:org/data" .. name))
    end
    refuses('no branch, tag or commit "v9"', data.load, "hf:org/data@v9")
    mock.main = mock_hub.SECOND
    local requests = #mock.server.requests
    assert.equal("a.jsonl", prompts("hf:org/data"))
    assert.equal(requests, #mock.server.requests)
  end)

  it("loads offline only if all of the split is cached", function()
    serve(named("train/a.jsonl", "train/b.jsonl", "test/a.jsonl", "test/b.jsonl"))
    data.load("hf:org/data")
    uv.os_setenv("HF_HUB_OFFLINE", "1")
    assert.equal("train/a.jsonl train/b.jsonl", prompts("hf:org/data"))
    refuses("test/a.jsonl of datasets/org/data is not cached", data.load, "hf:org/data:test")
    refuses("is not cached in", data.load, "hf:org/other")
    fs.remove(home .. "/hub/datasets--org--data/trees")
    refuses("only some files may be cached", data.load, "hf:org/data")
  end)

  it("says what it cannot read", function()
    serve(named("data.py", "train.jsonl"))
    refuses("the loading script data.py, which Rille does not run", data.load, "hf:org/data")
    refuses("has no data set named org/other", data.load, "hf:org/other")
    refuses("is written hf:OWNER/NAME", data.load, "hf://datasets/org/data")
    serve(named("1.png", "2.png", "metadata.jsonl"))
    refuses("its train split has .png files", data.load, "hf:org/data")
    for card, cause in pairs({
      ["configs: [a"] = "README.md has invalid YAML",
      ["configs: [a]"] = "needs a config_name",
      ["configs: [{config_name: a, data_files: [{split: x}]}]"] = "data_files must be paths",
      ["configs: [{config_name: a, data_files: [{split: x, path: a}, b]}]"] = "data_files must be paths",
      ["configs: [{config_name: a, data_files: [a.jsonl, b.jsonl]}]"] = "its file b.jsonl is not on the hub",
      ["configs: [{config_name: a, data_files: ../../a.jsonl}]"] = "data_files must be paths",
      ["configs: [{config_name: a, field: rows}]"] = 'sets "field", which Rille does not follow',
    }) do
      serve(named("a.jsonl"), card)
      refuses(cause, data.load, "hf:org/data")
    end
    serve(named("../a.jsonl"))
    refuses("list of files is not one that a hub gives", data.load, "hf:org/data")
  end)
end)
