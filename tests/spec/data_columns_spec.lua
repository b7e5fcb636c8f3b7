local data = require("rille.formats.data")
local files = require("support.files")
local json = require("rille.base.json")
local refuses = require("support.refuses")

local ADVICE = "the first row was taken for the header, so if the file has none, name the columns with --columns"
local NAMES = { "text", "label" }

local function open(name, text, columns)
  return data.load(files.write(name, text), { columns = columns })
end

-- Each row's cells, joined by "/".
local function cells_of(rows)
  local list = {}
  for i = 1, rows:count() do
    local row, cells = rows:get(i), {}
    for j, name in ipairs(json.keys(row)) do
      cells[j] = row[name]
    end
    list[i] = table.concat(cells, "/")
  end
  return list
end

describe("a file whose columns are named", function()
  it("has every row as data, whatever its separator", function()
    for _, text in ipairs({
      '"Hello, you",1\nBye,2\n',
      "Hello, you;1\r\nBye;2\r\n",
      "\u{FEFF}\nHello, you\t1\n\t\nBye\t2",
      "Hello, you|1||\nBye|2||\n",
      "sep=;\nHello, you;1\nBye;2\n",
      '"Hello, you", 1\nBye, 2\n',
    }) do
      local rows = open("a.csv", text, NAMES)
      assert.same({ "Hello, you/1", "Bye/2" }, cells_of(rows))
      assert.same(NAMES, rows:columns())
      assert.same({}, rows.notes)
      assert.is_nil(rows.header_line)
    end
    assert.matches("a.csv:2$", open("a.csv", "\nhi,1\n", NAMES):place(1))
  end)

  it("loses no row that looks like a title, a comment, a header or a repeat of one", function()
    local rows = open("a.csv", "My tickets,\n# 4,x\nprompt,answer\nMy tickets,\nA,A\n", NAMES)
    assert.same({ "My tickets/", "# 4/x", "prompt/answer", "My tickets/", "A/A" }, cells_of(rows))
  end)

  it("takes the separator that gives that many cells", function()
    assert.same({ "1,5/2,5", "3,5/4,5" }, cells_of(open("a.csv", "1,5;2,5\n3,5;4,5\n", NAMES)))
    assert.same({ "red; green", "blue" }, cells_of(open("a.csv", "red; green\nblue\n", { "text" })))
    refuses("separated by commas or by semicolons", open, "a.csv", "a,b;c\nd,e;f\n", NAMES)
  end)

  it("tells a TSV file's quoting from quotes in its text", function()
    assert.same({ '"No," he said/x', "Yes/y" }, cells_of(open("a.tsv", '"No," he said\tx\nYes\ty\n', NAMES)))
    assert.same({ 'a "b"/x', "c/y" }, cells_of(open("a.tsv", '"a ""b"""\t"x"\n"c"\t"y"\n', NAMES)))
  end)

  it("is refused if the count of names is wrong", function()
    for _, separator in ipairs({ ",", ";", "\t", "|" }) do
      local text = ("a,b,c\nd,e,f\n"):gsub(",", separator)
      refuses("a.csv:1: the row has 3 cells but --columns names 2", open, "a.csv", text, NAMES)
      refuses("a.csv:1: the row has 3 cells but --columns names 1", open, "a.csv", text, { "text" })
      refuses("a.csv:1: the row has 3 cells but --columns names 4", open, "a.csv", text, { "w", "x", "y", "z" })
    end
    refuses("a.csv:2: the row has 1 cell but --columns names 2", open, "a.csv", "a;b\nc\n", NAMES)
    refuses("a.csv:1: the row has 3 cells but --columns names 2", open, "a.csv", "text,label,id\na,b,1\n", NAMES)
  end)

  it("may start with a header of those names, which is then no row", function()
    for _, header in ipairs({ "text,label", '"Text","LABEL"', "\u{FEFF}text, label", "text,label," }) do
      local rows = open("a.csv", header .. "\nhi,1\n", NAMES)
      assert.same({ "hi/1" }, cells_of(rows))
      assert.same(NAMES, rows:columns())
    end
    refuses("a.csv has no rows, only a header", open, "a.csv", "text,label\n", NAMES)
    refuses(
      "a.csv:1 is a header with the names of --columns in another order",
      open,
      "a.csv",
      "label,text\n1,hi",
      NAMES
    )
    assert.matches("a.csv:1 was read as data; if it is a header", open("a.csv", "body,label\nhi,1\n", NAMES).notes[1])
  end)

  it("cannot be JSON, and needs a name of its own for each column", function()
    refuses("a.csv is JSON, whose rows name their own columns", open, "a.csv", '{"text": "hi"}', NAMES)
    refuses('--columns has "a" twice', open, "a.csv", "1,2\n", { "a", "a" })
    refuses("--columns gives column 2 no name", open, "a.csv", "1,2\n", { "a", " " })
    refuses("at least one column", open, "a.csv", "1,2\n", {})
    refuses("columns must be a list", open, "a.csv", "1,2\n", "a,b")
  end)
end)

describe("a file with no header and no names", function()
  it("gets a note wherever its first row looks like data", function()
    for _, text in ipairs({
      "Which is a prime?,four,six,seven,nine,C\nWhich is even?,one,two,five,nine,B\n",
      "two and two,4\nthree and two,5\n",
      "great film,positive\ndull film,negative\nfine film,positive\n",
      "Write a poem.\nWrite a song.\n",
    }) do
      assert.truthy(table.concat(open("a.csv", text).notes):find("a.csv:1 looks like data; " .. ADVICE, 1, true), text)
    end
  end)

  it("has --columns in the message where it cannot be read", function()
    local twice = "Which is 2 + 2?,3,4,4,5,B\nWhich is 1 + 1?,1,2,3,4,B\n"
    refuses('a.csv:1: two columns are named "4"; rename one. But ' .. ADVICE, open, "a.csv", twice)
    refuses("a.csv has no rows, only a header; " .. ADVICE, open, "a.csv", "hello,1\n")
  end)

  it("cannot be read by the name that a blank first cell gets", function()
    local rows = open("a.csv", ",Say hello.,hello\nBe brief,Say bye.,bye\n")
    assert.truthy(rows.notes[#rows.notes]:find('is called "column1"; ' .. ADVICE, 1, true))
    refuses("a.csv:1 looks like data, and gives column 1 no name; " .. ADVICE, rows.column, rows, "column1")
  end)
end)

describe("a file with a header", function()
  it("gives its line, and no note on data", function()
    local rows = open("a.csv", "\ntext,Q1,No.\nhi,1,2\n\u{FEFF}text,Q1,No.\nbye,3,4\n")
    assert.equal(2, rows.header_line)
    assert.same({}, rows.notes)
    assert.equal(3, open("a.csv", "Tickets\n\ntext,label\nhi,1\n").header_line)
    assert.is_nil(open("a.jsonl", '{"text": "hi"}').header_line)
  end)

  it("can be read by the name of an unnamed column", function()
    assert.equal("column1", open("a.csv", ",text\n0,hi\n1,bye\n"):column("column1"))
  end)
end)
