-- Parquet files that pyarrow, pandas and datasets write, against what pyarrow reads from them.
local command = require("support.command")
local data = require("rille.formats.data")
local errors = require("rille.base.errors")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local refuses = require("support.refuses")
local succeed = require("support.succeed")

local function python(...)
  local variables = { HF_HUB_OFFLINE = "1", HF_HOME = files.folder() }
  return succeed({ os.getenv("RILLE_PYTHON") or "python3", "tests/python/parquet_files.py", ... }, { env = variables })
end

describe("Parquet", function()
  local folder = files.folder()
  local good = folder .. "/good/"
  python("write", folder)

  local function preview(path, ...)
    local model = "tests/fixtures/models/llama"
    return command.run({ "run", "sft", "--model", model, "--data", path, "--preview", ... })
  end

  it("gives the rows that pyarrow reads, for every type, codec and writer", function()
    local paths = {}
    for i, name in ipairs(fs.list(good)) do
      local rows, lines = data.load(good .. name), {}
      for j = 1, rows:count() do
        lines[j] = json.encode(rows:get(j)) .. "\n"
      end
      paths[i] = good .. name
      fs.append(paths[i] .. ".rows", table.concat(lines))
    end
    assert.equal("17\n", python("compare", unpack(paths)))
  end)

  it("renders conversations that Arrow padded with nulls as it does those of JSON Lines", function()
    local template = files.write(
      "all.jinja",
      "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        .. "{% if m.name is defined %}({{ m.name }}){% endif %}"
        .. "{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}</s>{% endfor %}"
        .. "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    local function shown(path)
      local child = preview(path, "--chat-template", template, "--max-row-tokens", "2000")
      assert.equal(0, child.status, child.stderr)
      return (child.stdout:gsub("/tmp[^:\n]*:", ""))
    end
    local expected = shown(folder .. "/chats.jsonl")
    assert.matches('"arguments": {"b": "x"}', expected, 1, true)
    assert.equal(expected, shown(good .. "chats.parquet"))
    assert.equal(expected, shown(good .. "chats as json.parquet"))
  end)

  it("refuses a row with an image, by its file and number", function()
    local child = preview(good .. "pictures.parquet", "--answer", "prompt")
    assert.matches('pictures.parquet:2: "image" holds media', child.stderr, 1, true)
  end)

  it("takes a file's name for nothing but its name", function()
    local place = files.folder() .. "/a=1"
    fs.make_folder(place)
    files.copy(good .. "zstd.parquet", place .. "/b.parquet")
    for _, name in ipairs({ "*.parquet", "[b].parquet", "it's $1?.gz", "-" }) do
      local rows = data.load(files.copy(good .. "pandas.parquet", place .. "/" .. name))
      assert.same({ 3, { "a", "x", "kind" } }, { rows:count(), rows:columns() })
    end
  end)

  it("joins files whose columns differ, and passes over empty ones", function()
    local place = files.folder()
    files.copy(folder .. "/empty.parquet", place .. "/0.parquet")
    files.copy(good .. "pandas.parquet", place .. "/1.parquet")
    files.copy(good .. "zstd.parquet", place .. "/2.parquet")
    local rows = data.load(place)
    assert.same({ "a", "x", "kind", "n", "text" }, rows:columns())
    assert.same(
      { 5003, place .. "/2.parquet:1", { n = 0, text = "row 0" } },
      { rows:count(), rows:place(4), rows:get(4) }
    )
    refuses("empty.parquet has no rows", data.load, folder .. "/empty.parquet")
  end)

  it("refuses decimals that DuckDB would misread, and --columns", function()
    refuses('wide.parquet: "n" has decimals of 50 digits', data.load, folder .. "/wide.parquet")
    refuses("is Parquet, whose rows name their own columns", data.load, good .. "zstd.parquet", { columns = { "a" } })
  end)

  it("names a file that was cut short, or is no Parquet", function()
    local bytes = fs.read(good .. "zstd.parquet")
    for _, text in ipairs({ "", "PAR1", "a,b\n1,2\n", bytes:sub(1, -2), bytes:sub(1, 9000) .. bytes:sub(-4000) }) do
      local path = files.write("bad.parquet", text)
      refuses("cannot read " .. path .. " as Parquet; it may be damaged", data.load, path)
    end
  end)

  it("never crashes on damaged bytes, and names the file where it sees them", function()
    local bytes, refused = fs.read(good .. "types.parquet"), 0
    for at = 5, #bytes, math.floor(#bytes / 60) do
      local path = files.write("bad.parquet", bytes:sub(1, at) .. ("\255"):rep(8) .. bytes:sub(at + 9))
      local _, cause = errors.attempt(data.load, path)
      if cause then
        assert.matches(path, cause, 1, true)
        refused = refused + 1
      end
    end
    assert.is_true(refused > 20)
  end)

  it("loads none of DuckDB into this process", function()
    data.load(good .. "pandas.parquet")
    assert.not_matches("duckdb", fs.read("/proc/self/maps"))
  end)
end)
