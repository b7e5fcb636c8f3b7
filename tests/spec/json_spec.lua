local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local refuses = require("support.refuses")
local uv = require("luv")

local function repeats(text)
  assert.equal(text, json.encode(json.decode(text)))
end

describe("json.decode", function()
  it("gives plain Lua values", function()
    local value = json.decode('{"a": [1, -2.5e1, true, false, null], "b": {"c": "\\u00e9\\ud83d\\ude00\\n"}}')
    assert.same({ a = { 1, -25, true, false, json.null }, b = { c = "é😀\n" } }, value)
    assert.is_false(json.decode("false"))
    assert.equal(json.null, json.decode(" null "))
  end)

  it("accepts a BOM, and U+0000 in values and keys", function()
    assert.same({ 1 }, json.decode("\u{FEFF}[1]"))
    local text = '{"\\u0000":"a\\u0000b","\\u00010":"\\u0001#12","c":"\\\\u0000"}'
    assert.same({ ["\0"] = "a\0b", ["\0010"] = "\1#12", c = "\\u0000" }, json.decode(text))
    repeats(text)
  end)

  it("reads long integers as the nearest double, and keeps their digits for encoding", function()
    local text = '{"limit":1000000000000000019884624838656,"ids":[9007199254740993,-18446744073709551617]}'
    local value = json.decode(text)
    assert.same({ limit = 1e30, ids = { 2 ^ 53, -2 ^ 64 } }, value)
    assert.is_false(json.is_float(value, "limit"))
    repeats(text)
    assert.equal(0.12345678901234568, json.decode("0.12345678901234567890"))
    refuses("string or '}' expected", json.decode, "{1234567890123456: 1}")
  end)

  it("remembers key order, [] and {}, and floats", function()
    repeats('{"z":[],"a":{},"m":[1,1.0,{"y":2.0,"x":1e+30}]}')
    local value = json.decode('{"a": 1, "b": 1.0, "c": 1e2, "d": 0.5, "e": "1.0"}')
    for key, expected in pairs({ a = false, b = true, c = true, d = true, e = false, f = false }) do
      assert.equal(expected, json.is_float(value, key), key)
    end
    value.b = 7
    assert.is_false(json.is_float(value, "b"))
  end)

  it("puts keys that are added later after the remembered ones, sorted", function()
    local value = json.decode('{"z": 1, "gone": 2, "m": 3}')
    value.gone, value.b, value.a = nil, 4, 5
    assert.same({ "z", "m", "a", "b" }, json.keys(value))
  end)

  it("names the file, line and column of a fault", function()
    local path = files.write("config.json", '{\n  "é": 1,\n  "é\\u0000": [12345678901234567890 }')
    refuses(path .. ":3:36: invalid JSON: ']' expected near '}'", json.read, path)
    refuses("x:1:1: invalid JSON", json.decode, "", "x")
    refuses("x:1:4: invalid JSON: JSON has no NaN", json.decode, "[NaN]", "x")
    refuses("double quotes", json.decode, "{'a': 1}")
    refuses("not valid UTF-8", json.decode, '"\255"')
    refuses("UTF-16", json.decode, "\255\254[\0]\0")
    refuses("end of file expected", json.decode, "{} {}")
    refuses("cannot read", json.read, path .. ".missing")
  end)

  it("nests 1,000 deep and no deeper", function()
    repeats(('{"a":'):rep(1000) .. "1.0" .. ("}"):rep(1000))
    refuses("x:1:1001: invalid JSON: nested deeper than the limit of 1000", json.decode, ("["):rep(1e6), "x")
  end)

  it("does not read a file past the limit", function()
    local path = files.write("large.json", "[")
    fs.with_descriptor(path, "r+", function(descriptor)
      assert(uv.fs_ftruncate(descriptor, 2 ^ 30 + 1))
    end)
    refuses("large.json is larger than the limit of 1 GiB", json.read, path)
  end)
end)

describe("json.encode", function()
  it("sorts the keys of plain tables, and follows marks", function()
    assert.equal('{"a":[1,2],"b":{},"c":null}', json.encode({ c = json.null, b = {}, a = { 1, 2 } }))
    assert.equal("[[],{}]", json.encode({ json.array(), json.object() }))
    assert.equal('{"z":1,"a":2,"b":3}', json.encode(json.object({ a = 2, b = 3, z = 1 }, { "z", "absent", "a" })))
    assert.is_true(json.is_array({ false }))
    assert.is_false(json.is_array({}) or json.is_array("text") or json.is_array({ 1, a = 2 }))
  end)

  it("indents as Python does", function()
    local expected = '{\n  "a": [\n    1,\n    {}\n  ],\n  "b": []\n}'
    assert.equal(expected, json.encode({ a = { 1, {} }, b = json.array() }, { indent = 2 }))
  end)

  it("escapes only what it must", function()
    assert.equal('"\\"\\\\/\\n\\t\\u001f\127é"', json.encode('"\\/\n\t\31\127é'))
  end)

  it("writes the shortest number that reads back the same", function()
    for _, text in ipairs({
      "0",
      "-0.0",
      "3",
      "0.1",
      "1e-05",
      "0.30000000000000004",
      "1000000000000000",
      "1e+30",
      "5e-324",
      "5.684341886080802e-14",
      "1.7976931348623157e+308",
    }) do
      assert.equal(text, json.encode(tonumber(text)))
    end
    math.randomseed(1)
    for _ = 1, 2000 do
      local value = (math.random() - 0.5) * 10 ^ math.random(-30, 30)
      assert.equal(value, json.decode(json.encode(value)))
    end
  end)

  it("names the place of what JSON cannot hold", function()
    refuses("value.loss[2] is NaN", json.encode, { loss = { 1, 0 / 0 } })
    refuses('value["a b"] is -inf', json.encode, { ["a b"] = -math.huge })
    refuses("value.f is a function", json.encode, { f = print })
    refuses("value is nil", json.encode, nil)
    refuses("value.text is not valid UTF-8 (byte 2 is 0xC3)", json.encode, { text = "a\195" })
    refuses("value[1] has a key that is not a string", json.encode, { 1, nil, 3 })
    refuses("value is an array with gaps", json.encode, json.array({ 1, nil, 3 }))
    refuses('unknown option "indnet"', json.encode, {}, { indnet = 2 })
  end)

  it("refuses a cycle, but not a table that appears twice", function()
    local shared = { 1 }
    assert.equal("[[1],[1]]", json.encode({ shared, shared }))
    shared[2] = { back = shared }
    refuses("value[2].back is a table that contains itself", json.encode, shared)
  end)
end)
