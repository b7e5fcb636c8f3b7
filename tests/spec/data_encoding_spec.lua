local data = require("rille.formats.data")
local files = require("support.files")
local refuses = require("support.refuses")

local function open(name, text, encoding)
  return data.load(files.write(name, text), { encoding = encoding })
end

local function cities_of(rows)
  local cities = {}
  for i = 1, rows:count() do
    cities[i] = rows:get(i).city
  end
  return cities
end

-- ASCII with zero bytes around each character.
local function widen(text, before, after)
  return (text:gsub(".", function(byte)
    return ("\0"):rep(before) .. byte .. ("\0"):rep(after)
  end))
end

-- The bytes are those of Python's codecs.
local WORDS = {
  { encoding = "windows-1250", word = "Łódź", bytes = "\xA3\xF3\x64\x9F" },
  { encoding = "CP1251", word = "да", bytes = "\xE4\xE0" },
  { encoding = "GBK", word = "北京", bytes = "\xB1\xB1\xBE\xA9" },
  { encoding = "windows-1252", word = "€ café", bytes = "\x80 caf\xE9" },
  { encoding = "CP932", word = "表", bytes = "\x95\x5C" }, -- its second byte is a backslash's
  { encoding = "GB18030", word = "億", bytes = "\x83\x7C" }, -- and this one's is a bar's
}

local WIDE = {
  { encoding = "UTF-16", bom = "\xFF\xFE", before = 0, after = 1 },
  { encoding = "UTF-16", bom = "\xFE\xFF", before = 1, after = 0 },
  { encoding = "UTF-16LE", bom = "\xFF\xFE", before = 0, after = 1 },
  { encoding = "UTF-16BE", bom = "\xFE\xFF", before = 1, after = 0 },
  { encoding = "UTF-16LE", bom = "", before = 0, after = 1 },
  { encoding = "UTF-16BE", bom = "", before = 1, after = 0 },
  { encoding = "UTF-32", bom = "\xFF\xFE\0\0", before = 0, after = 3 },
  { encoding = "UTF-32BE", bom = "\0\0\xFE\xFF", before = 3, after = 0 },
}

-- Each has the word on its third line.
local FORMS = {
  ["a.csv"] = "city,id\r\nOslo,1\r\n%s,2\r\n",
  ["a.tsv"] = "city\tid\rOslo\t1\r%s\t2",
  ["a.jsonl"] = '{"city": "Oslo", "id": 1}\n\n{"city": "%s", "id": 2}\n',
}

describe("a file that is not UTF-8", function()
  for _, case in ipairs(WORDS) do
    it("is refused until its encoding is named: " .. case.encoding, function()
      for name, form in pairs(FORMS) do
        local text = form:format(case.bytes)
        local cause = ("%s:3: byte 0x%02X is not UTF-8"):format(name, case.bytes:byte())
        refuses(cause .. "; name the file's encoding with --encoding", open, name, text)
        local rows = open(name, text, case.encoding)
        assert.same({ "Oslo", case.word }, cities_of(rows))
        assert.same({}, rows.notes)
      end
    end)
  end

  for _, case in ipairs(WIDE) do
    it(("is so too in %s with %d bytes of BOM, which reach no name"):format(case.encoding, #case.bom), function()
      for name, form in pairs(FORMS) do
        local text = case.bom .. widen(form:format("Rome"), case.before, case.after)
        refuses(name .. ":1: ", open, name, text)
        refuses("name the file's encoding with --encoding", open, name, text)
        local rows = open(name, text, case.encoding)
        assert.same({ "city", "id" }, rows:columns())
        assert.same({ "Oslo", "Rome" }, cities_of(rows))
      end
    end)
  end
end)

describe("a named encoding", function()
  it("may be UTF-8, with or without a BOM", function()
    for _, bom in ipairs({ "", "\u{FEFF}" }) do
      assert.same({ city = "Łódź" }, open("a.csv", bom .. "city\nŁódź\n", "utf8"):get(1))
    end
  end)

  it("converts a long file whole, however much it grows", function()
    local rows = open("a.csv", "city\n" .. (("\x80"):rep(99) .. "\n"):rep(3000), "windows-1252")
    assert.equal((("€"):rep(99) .. " "):rep(3000), table.concat(cities_of(rows), " ") .. " ")
  end)

  it("keeps a last letter that could have taken an accent", function()
    assert.same({ "Vinh", "Hanoi" }, cities_of(open("a.csv", "city\nVinh\nHanoi", "windows-1258")))
  end)

  it("names the line of bytes that it does not have, or of a character that was cut short", function()
    for name, form in pairs(FORMS) do
      local expected = name .. ":3: the text is not windows-1251 from byte 0x98 on; check --encoding"
      refuses(expected, open, name, form:format("\xE4\x98"), "windows-1251")
    end
    refuses("a.csv:3: the text is not GBK from byte 0xBE on", open, "a.csv", "city\nOslo\n\xB1\xB1\xBE", "GBK")
    refuses("a.csv:2: the text is not UTF-16", open, "a.csv", "\xFF\xFEa\0\n\0\0\xD8", "UTF-16")
    refuses("a.csv:2: the text is not UTF-8 from byte 0xE9", open, "a.csv", "city\n\xE9\n", "UTF-8")
  end)

  it("is refused where the file's BOM is that of another", function()
    local text = "city,id\nOslo,1\n"
    local of_utf8 = "a.csv:1: the file starts with the BOM of UTF-8, so it is not "
    for _, encoding in ipairs({ "windows-1250", "GBK", "UTF-16", "ASCII" }) do
      refuses(of_utf8 .. encoding, open, "a.csv", "\u{FEFF}" .. text, encoding)
    end
    refuses("the BOM of the other byte order", open, "a.csv", "\xFF\xFE" .. widen(text, 0, 1), "UTF-16BE")
    refuses("a.csv:1: a zero byte", open, "a.csv", "\xFF\xFE" .. widen(text, 0, 1), "windows-1252")
  end)

  it("must be one that iconv knows, with no suffix that would change the text", function()
    refuses('a.csv: unknown encoding "polish"; `iconv -l` lists', open, "a.csv", "city\nOslo\n", "polish")
    for _, encoding in ipairs({ "ASCII//IGNORE", "ASCII//TRANSLIT", "//IGNORE", "", " ", "UTF-8\0x" }) do
      refuses("--encoding must be a name such as", open, "a.csv", "city\nŁódź\n", encoding)
    end
    refuses("encoding must be a string, got 1250", open, "a.csv", "city\nOslo\n", 1250)
    refuses("a.csv has no rows", open, "a.csv", "", "GBK")
  end)
end)
