local data = require("rille.formats.data")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local models = require("support.models")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")

local function open(name, text)
  return data.load(files.write(name, text))
end

local function list_of(rows)
  local list = {}
  for i = 1, rows:count() do
    list[i] = rows:get(i)
  end
  return list
end

local function line_of(rows, i)
  return tonumber(rows:place(i):match(":(%d+)$"))
end

local function replace(text, pattern, by)
  return (text:gsub(pattern, by))
end

local ROWS = {
  { text = "Is the café open, or not?", label = "007" },
  { text = 'She said "no"\nand left', label = "1.50" },
  { text = "plain", label = "" },
}
local CSV = 'text,label\n"Is the café open, or not?",007\n"She said ""no""\nand left",1.50\nplain,\n'
local JSONL = [[
{"text": "Is the café open, or not?", "label": "007"}
{"text": "She said \"no\"\nand left", "label": "1.50"}
{"text": "plain", "label": ""}
]]

local function separated_by(separator)
  return replace(replace(CSV, ",([^ ])", separator .. "%1"), '"(Is.-%?)"', "%1")
end

describe("data as people save it", function()
  local function gives_the_rows(case, name, text)
    it("gives the clean file's rows: " .. case, function()
      local rows = open(name, text)
      assert.same(ROWS, list_of(rows))
      assert.same({ "text", "label" }, rows:columns())
      assert.same({ "text", "label" }, json.keys(rows:get(1)))
    end)
  end

  for name, text in pairs({ ["a.csv"] = CSV, ["a.jsonl"] = JSONL }) do
    for case, saved in pairs({
      clean = text,
      BOM = "\u{FEFF}" .. text,
      CRLF = replace(text, "\n", "\r\n"),
      CR = replace(text, "\n", "\r"),
      ["no last line break"] = text:sub(1, -2),
      ["blank lines"] = "\n" .. replace(text, '(007"?}?\n)', "%1 \n\n") .. "\n\n",
    }) do
      gives_the_rows(name .. ", " .. case, name, saved)
    end
    gives_the_rows(name .. " without an extension", "data", text)
  end

  for case, text in pairs({
    semicolons = separated_by(";"),
    tabs = separated_by("\t"),
    bars = separated_by("|"),
    ["a sep= line"] = "sep=;\n" .. separated_by(";"),
    ["spaces after commas"] = replace(CSV, ",([^ ])", ", %1"),
    ["a title"] = "Support tickets\n" .. CSV,
    ["a title padded with commas"] = "Tickets,\n,\n" .. CSV .. ",\n,\n",
    ["a title with a comma above semicolons"] = "Tickets, all\n" .. separated_by(";"),
    ["a title with a comma, and a blank row"] = "Tickets, May 2024\n\n" .. CSV,
    ["a title and a table that start in the second column"] = ",Tickets\n," .. replace(CSV, "\n([^a])", "\n,%1"),
    ["a million empty rows at the end"] = CSV .. (",\n"):rep(1e6),
    ["comments"] = "# made by a, b, c\n# in May\n" .. CSV,
    ["empty columns"] = "," .. replace(CSV, "\n([^a])", ",\n,%1"),
    ["two files joined"] = replace(CSV, "plain", "\u{FEFF}text,label\nplain"),
    ["JSON Lines named .csv"] = JSONL,
  }) do
    gives_the_rows(case, "a.csv", text)
  end

  local array = "[\n" .. replace(JSONL, "}\n{", "},\n{") .. "]"
  gives_the_rows("TSV", "a.tsv", separated_by("\t"))
  gives_the_rows("a JSON array", "a.json", array)
  gives_the_rows("a JSON array named .jsonl", "a.jsonl", array)
  gives_the_rows("JSON Lines named .json", "a.json", JSONL)
  gives_the_rows("indented objects", "a.jsonl", replace(JSONL, '{"', '{\n  "'))

  it("finds the header of other tables under a title", function()
    for text, expected in pairs({
      ["My prompts\nprompt\nhello\n"] = { prompt = "hello" },
      ["Tickets, May 2024\nid,text,label\n1,hi,a\n"] = { id = "1", text = "hi", label = "a" },
      ["Prompt,,\nid,prompt,answer\na,hi,there\n"] = { id = "a", prompt = "hi", answer = "there" },
      ["Question\n\nprompt,answer\nhi,there\n"] = { prompt = "hi", answer = "there" },
    }) do
      assert.same({ expected }, list_of(open("a.csv", text)))
    end
  end)

  it("takes no header for a title", function()
    for text, expected in pairs({
      ["country, capital\n\nFrance,Paris\nItaly,Rome\n"] = { "country", "capital" },
      ["first name, last name\n\nAda,King\nAlan,Kay\n"] = { "first name", "last name" },
      [", word, label\na,cat,animal\nb,fig,fruit\n"] = { "column1", "word", "label" },
      ["sentence,\n\nIt rains.,1\nIt pours.,2\n"] = { "sentence", "column2" },
      ["field name\ntext\ntitle\nbody\n"] = { "field name" },
    }) do
      assert.same(expected, open("a.csv", text):columns())
    end
    refuses("a.csv:2", open, "a.csv", "word, label\ncat,animal,pet\nfig,fruit,food\n")
    assert.same({ "a, b", "c" }, open("a.csv", '"a, b",c\n\nup,down\nin,out\n'):columns())
    assert.equal(3, open("a.csv", "English word\ncat\nquestion\ndog\n"):count())
  end)

  it("says so where the first line may be a title or the header", function()
    for _, title in ipairs({ "Tickets, May 2024\n", "Exported,2024-05-01\n\n" }) do
      assert.matches("a.csv:1 was taken for the header; if it is a title", open("a.csv", title .. CSV).notes[1])
    end
    refuses("If this row is the header, delete the lines above it", open, "a.csv", "Survey\nWhy?,answer\nhi,a\n")
  end)

  it("finds a row's values under names in another case", function()
    for name, text in pairs({
      ["a.csv"] = "TEXT\u{A0},RÉPONSE,id,Id\nhi,oui,1,2\n",
      ["a.jsonl"] = '{"Text": "hi", "Re\u{301}ponse": "oui", "id": "1", "Id": "2"}',
    }) do
      local row = open(name, text):get(1)
      assert.same({ "hi", "oui", "1", "2" }, { row.text, row["réponse"], row.id, row.Id })
      assert.same({}, { row.ID, row.label, row[1] })
      assert.equal(4, #json.keys(row))
    end
  end)

  it("gives a recipe the clean file's prompts and rewards, through --template, --answer and a reward file", function()
    local reward = recipes.reward("return #sample.row.text")
    local function samples(name, text)
      local config = files.write("config.json", json.encode({ reward = { "exact", reward } }))
      local flags = { data = files.write(name, text), template = "Q: {text}", answer = "label", reward = false }
      flags.config, flags["group-size"] = config, 1
      local records = recipes.lines(recipes.complete("rollout", flags).out .. "/samples.jsonl")
      for i, record in ipairs(records) do
        records[i] = { record.prompt, record.reward }
      end
      return records
    end
    local expected = {}
    for i, row in ipairs(ROWS) do
      expected[i] = { "Q: " .. row.text, #row.text }
    end
    local sheet = "Tickets;\n;\n" .. replace(replace(separated_by(";"), "text;label", "Text;LABEL"), ";\n$", ";x\n;\n")
    assert.same(expected, samples("a.csv", replace(sheet, "\n", "\r\n")))
    assert.same(expected, samples("a.txt", replace(sheet, ";", "\t")))
    local list = "[" .. replace(replace(replace(JSONL, "}\n{", "},{"), '""', '"x"'), '"text"', '"Text"') .. "]"
    assert.same(expected, samples("a.jsonl", "\u{FEFF}" .. list))
  end)

  it("says what was assumed", function()
    assert.same({}, open("a.csv", CSV).notes)
    local rows = open("a.csv", "Prices\n\n,name,price\n0,tea,€ 2\n")
    assert.same({ column1 = "0", name = "tea", price = "€ 2" }, rows:get(1))
    assert.matches("a.csv:3 is the header.*column 1 has no name", table.concat(rows.notes))
  end)
end)

describe("CSV and TSV", function()
  it("return any cells that were written with RFC 4180 quoting", function()
    math.randomseed(2)
    local pieces = { "a", "é", " ", '"', ",", ";", "\t", "\n", "|", "#" }
    for _, separator in ipairs({ ",", ";", "\t" }) do
      local expected, lines = {}, { "a" .. separator .. "b" }
      for i = 1, 300 do
        local cells, written = {}, {}
        for j = 1, 2 do
          cells[j] = j == 1 and "x" or ""
          for _ = 1, math.random(0, 5) do
            cells[j] = pieces[math.random(#pieces)] .. cells[j]
          end
          written[j] = cells[j]:find('["\n' .. separator .. "]") and '"' .. cells[j]:gsub('"', '""') .. '"' or cells[j]
        end
        expected[i], lines[i + 1] = { a = cells[1], b = cells[2] }, table.concat(written, separator)
      end
      assert.same(expected, list_of(open("a.csv", table.concat(lines, "\n"))))
    end
  end)

  it("place a row at the line where it starts", function()
    local rows = open("train.csv", "Title\r\n\r\n" .. replace(CSV, "\n", "\r\n"))
    assert.matches("/train.csv:4$", rows:place(1))
    assert.same({ 5, 7 }, { line_of(rows, 2), line_of(rows, 3) })
  end)

  it("keep one column whole", function()
    local rows = open("a.csv", 'prompt\nred; green\n"a, b"\nblue; pink\nprompt\n')
    assert.same(
      { { prompt = "red; green" }, { prompt = "a, b" }, { prompt = "blue; pink" }, { prompt = "prompt" } },
      list_of(rows)
    )
    assert.same({ { prompt = "a|b" }, { prompt = "c|d" } }, list_of(open("a.csv", "prompt\na|b\nc|d\n")))
  end)

  it("do not take decimal commas for separators", function()
    assert.same(
      { { a = "1,5", b = "2,5" }, { a = "3,5", b = "4,5" } },
      list_of(open("a.csv", "a;b\n1,5;2,5\n3,5;4,5\n"))
    )
  end)

  it("keep quotes that enclose no cell as text", function()
    assert.same({ a = 'a 12" disc', b = "x" }, open("a.csv", 'a,b\na 12" disc,x\n'):get(1))
    assert.same({ a = '"No," he said', b = "x" }, open("a.tsv", 'a\tb\n"No," he said\tx\n'):get(1))
    assert.equal(2, open("a.tsv", 'a\tb\n"open\tx\nclose"\ty\n'):count())
  end)

  it("refuse a last row of totals, and no row that only looks like one", function()
    local expected = 'a.csv:4: this row holds the total of the column "b"'
    refuses(expected, open, "a.csv", "a,b,c\none,0.1,x\ntwo,0.2,y\nTotal,0.3,\n,,\n")
    refuses(expected, open, "a.csv", "a;b\none;1,5\ntwo;2\nGrand total:;3,5\n")
    assert.equal(3, open("a.csv", "word,letters\none,3\nfour,4\ntotal,5\n"):count())
    assert.equal(3, open("a.csv", "word,value\none,1\ntwo,2\nthree,3\n"):count())
  end)

  it("name the line and the cause of a bad row", function()
    for text, expected in pairs({
      ['a,b\n"x\ny",1\nonly\n'] = "a.csv:4: the row has only 1 of the header's 2 cells",
      ["a,b\nx,y\nx,y,z\n"] = "a.csv:3: the row has 3 cells but the header has 2",
      ["a,b\nx,y,z\nu,v,w\np,q,r\n"] = "a.csv:2: the row has 3 cells but the header has 2",
      ["prompt\nHello, world\nBye, all\n"] = "a.csv:2: the row has 2 cells but the header has 1",
      ['a,b\n1,2\n"x,1\n3,4\n'] = "a.csv:3: a quote is never closed",
      ['a,b\n"x" y,1\n'] = "a.csv:2: text follows the closing quote",
      ["\na,b,a\n1,2,3\n"] = 'a.csv:2: two columns are named "a"',
      ["a,b;c\n1,2;3\n"] = "separated by commas or by semicolons",
      ["a,b\né,1\n\233,2\n"] = "a.csv:3: byte 0xE9 is not UTF-8",
      ["a,b\n\207\240\232\226\229\242,2\n"] = "a.csv:2: byte 0xCF is not UTF-8",
      ["a,b\n1,\0\n"] = "a.csv:2: a zero byte",
      ["a,b\n"] = "a.csv has no rows, only a header",
      [" \n"] = "a.csv has no rows",
      [""] = "a.csv has no rows",
    }) do
      refuses(expected, open, "a.csv", text)
    end
  end)
end)

describe("JSON rows", function()
  it("keep their types, and list every column that any row has", function()
    local rows = open("a.jsonl", '{"z": 1.0, "m": [{"role": "}"}]}\n\n{"a": null, "z": 12345678901234567890}\n')
    assert.equal('[{"z":1.0,"m":[{"role":"}"}]},{"a":null,"z":12345678901234567890}]', json.encode(list_of(rows)))
    assert.same({ "z", "m", "a" }, rows:columns())
    assert.equal(3, line_of(rows, 2))
    assert.equal(1, open("a.json", '{"messages": [{"role": "user"}]}'):count())
  end)

  it("are checked at load, with the line and the cause", function()
    for text, expected in pairs({
      ['{"a": 1}\n{"a": 2\n{"a": 3}\n'] = "a.json:2:7: invalid JSON: '}' expected",
      ['{"a": 1}\n{"a": "cut\n{"a": 3}\n'] = "a.json:2:10: invalid JSON",
      ['[{"a": 1}, {"a": x}]'] = "a.json:1:18: invalid JSON",
      ['[{\n  "a": 1,\n  "b": NaN\n}]'] = "a.json:3:10: invalid JSON: JSON has no NaN",
      ['{"a": 1, "a": 2}'] = "duplicate object key",
      ['{"a": 1}\n"text"\n'] = "a.json:2: a row must be a JSON object",
      ['[{"a": 1},\n'] = "a.json:1: the array is never closed",
      ['[{"a": 1}]\n[{"a": 2}]'] = "a.json:2: text follows the end of the array",
      ['{"version": 1, "data": [{"a": 1}]}'] = 'the rows seem to be its "data"',
      ['{"a": {"0": 1}, "b": {"0": 2}}'] = 'orient="records"',
      ["[]"] = "a.json has no rows",
    }) do
      refuses(expected, open, "a.json", text)
    end
  end)
end)

-- How the two forms of torch.save start.
local TORCH = "PK\3\4" .. ("\0"):rep(22) .. "\22\0\12\0pytorch_model/data.pkl"
local OLD_TORCH = "\128\2\138\nl\252\156F\249 j\168P\25."

describe("weights in another format", function()
  local function folder_with(name, head)
    local folder = models.copy("llama")
    fs.remove(folder .. "/model.safetensors")
    fs.append(folder .. "/" .. name, head)
    return folder
  end

  it("are recognised in a folder or as a file, with the way to convert them", function()
    for _, case in ipairs({
      { "pytorch_model.bin", TORCH, "%s/pytorch_model.bin is a pickle" },
      { "pytorch_model.bin", OLD_TORCH, "load it in transformers or diffusers and call save_pretrained" },
      { "pytorch_model-00001-of-00002.bin", TORCH, "%s/pytorch_model-00001-of-00002.bin is a pickle" },
      { "diffusion_pytorch_model.bin", TORCH, "%s/diffusion_pytorch_model.bin is a pickle" },
      { "q4.gguf", "GGUF\3\0\0\0", "%s/q4.gguf is a GGUF file" },
      { "model.safetensors", "\128\4\149", "%s/model.safetensors is a pickle" },
    }) do
      local folder = folder_with(case[1], case[2])
      refuses(case[3]:format(folder), rille.models.load, folder)
      refuses(case[3]:format(folder), rille.models.load, folder .. "/" .. case[1])
    end
    refuses("is a GGUF file", rille.models.load, files.write("q4.gguf", "GGUF\3\0\0\0"):match("(.*)/"))
    refuses("is a GGUF file", rille.models.load, files.write("download", "GGUF\3\0\0\0"))
  end)

  it("do no harm beside safetensors", function()
    local folder = models.copy("llama")
    fs.append(folder .. "/pytorch_model.bin", TORCH)
    fs.append(folder .. "/a.gguf", "GGUF\3\0\0\0")
    assert.equal("llama", rille.models.load(folder).config.model_type)
  end)
end)

describe("data.load", function()
  it("recognises other formats under any name, and says what to do", function()
    for head, expected in pairs({
      ["\128\4\149"] = "pandas.read_pickle",
      ["\255\255\255\255\8\1"] = "datasets.Dataset.from_file",
      [TORCH] = "a pickle from torch.save",
      [OLD_TORCH] = "a pickle, which runs code",
      ['\8\1\0\0\0\0\0\0{"w":'] = "is not JSON Lines, JSON, CSV or TSV",
      ["GGUF\3\0\0\0"] = "a GGUF model",
      ["\31\139\8\0"] = "a damaged gzip file",
      ["PK\3\4\20\0"] = "save the sheet as CSV",
      ["<!DOCTYPE html>"] = "a web page",
    }) do
      refuses(expected, open, "a.jsonl", head)
    end
    local path = files.write("a.pkl", "\128\4\149")
    refuses(('read_pickle("%s")).to_json("%s.jsonl"'):format(path, path), data.load, path)
    assert.same({ PAR10 = "1", GGUF = "2" }, open("a.csv", "PAR10,GGUF\n1,2\n"):get(1))
  end)

  it("takes 100,000 columns and 1,000 levels, and no more", function()
    local function columns(count, format, separator)
      local parts = {}
      for j = 1, count do
        parts[j] = format:format(j)
      end
      return table.concat(parts, separator) .. "\n"
    end
    assert.equal("100000", open("a.csv", columns(1e5, "c%d", ",") .. columns(1e5, "%d", ",")):get(1).c100000)
    refuses("more columns than the limit of 100000", open, "a.csv", columns(1e5 + 1, "c%d", ","))
    local spread = columns(1e5 + 1, '{"c%d": 1}', "\n")
    refuses("a.jsonl:100001: the rows so far have more columns than the limit", open, "a.jsonl", spread)
    local function nested(levels)
      return '{"a":' .. ("["):rep(levels - 1) .. ("]"):rep(levels - 1) .. "}"
    end
    assert.equal(1, open("a.jsonl", nested(1000)):count())
    refuses("nested deeper than the limit of 1000", open, "a.jsonl", nested(1001))
  end)

  it("refuses a row of over 64 MiB before parsing it, and does not take a line that was cut short for one", function()
    local filler = ("x"):rep(2 ^ 26)
    local too_large = ":2: the row is larger than the limit of 64 MiB"
    refuses(too_large, open, "a.csv", "sep=,\na" .. filler .. "\n1\n")
    refuses(too_large, open, "a.jsonl", '{"a": 1}\n{"a": ' .. filler .. "}")
    refuses("a.jsonl:1:7: invalid JSON", open, "a.jsonl", '{"a": 1\n{"a": "' .. filler .. '"}')
  end)

  it("names a file that cannot be read", function()
    refuses("missing.csv: No such file", data.load, files.folder() .. "/missing.csv")
    refuses("the folder has no Parquet, JSON Lines", data.load, files.folder())
  end)

  it("keeps the text out of Lua's heap", function()
    local path = files.write("a.csv", "a,b\n" .. ("some text of a row,1\n"):rep(200000))
    local function heap_kib()
      for _ = 1, 12 do -- Lua's string buffer halves with each collection
        collectgarbage()
      end
      return collectgarbage("count")
    end
    local before = heap_kib()
    local rows = data.load(path)
    assert.is_true(heap_kib() - before < 500)
    assert.equal(200001, line_of(rows, 200000))
  end)
end)

describe("rows", function()
  it("find a column exactly, or else ignoring case and outer spaces", function()
    local rows = open("a.csv", " Question ,answer,Answer\n1,2,3\n")
    assert.equal(" Question ", rows:column("question"))
    assert.equal("Answer", rows:column("Answer"))
    assert.is_nil(rows:column("prompt"))
    refuses('could mean the column "answer" or "Answer"', rows.column, rows, "ANSWER")
  end)

  it("count from 1 or from the end, and refuse other positions", function()
    local rows = open("a.csv", CSV)
    assert.same(ROWS[3], rows:get(-1))
    refuses("has rows 1 to 3, and no row 4", rows.get, rows, 4)
    refuses("no row 0", rows.place, rows, 0)
    refuses("must be an integer", rows.get, rows, "1")
  end)

  it("can come from a list", function()
    local rows = data.from_list({ { b = 1, a = 2 }, { c = 3 } }, "sums")
    assert.same({ { a = 2, b = 1 }, { c = 3 } }, list_of(rows))
    assert.same({ "a", "b", "c" }, rows:columns())
    assert.same({ "c", "sums:2" }, { rows:column("C"), rows:place(2) })
    refuses("sums:2: a row must be a table", data.from_list, { {}, "text" }, "sums")
    refuses("one or more rows", data.from_list, {})
  end)
end)
