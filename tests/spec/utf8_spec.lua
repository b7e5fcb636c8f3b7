local utf8 = require("rille.base.utf8")

local function bytes(hex)
  return (hex:gsub("(%x%x) ?", function(byte)
    return string.char(tonumber(byte, 16))
  end))
end

describe("utf8", function()
  it("turns code points into characters and back", function()
    for code, character in pairs({ [0] = "\0", [0x41] = "A", [0xE9] = "é", [0x20AC] = "€", [0x1F600] = "😀" }) do
      assert.same({ character, code }, { utf8.char(code), utf8.code(character) })
    end
    for _, hex in ipairs({ "80", "C3", "C3 A9 80", "41 80", "ED A0 80" }) do
      assert.equal(0xFFFD, utf8.code(bytes(hex)), hex)
    end
  end)

  it("shortens a text at a whole character", function()
    assert.same(
      { "a€b", "a€...", "a..." },
      { utf8.shortened("a€b", 5), utf8.shortened("a€b", 4), utf8.shortened("a€b", 3) }
    )
  end)
end)

describe("utf8.repair", function()
  it("leaves valid text alone, up to the edges of each length", function()
    local text = "a\0é€😀" .. bytes("7F C2 80 DF BF E0 A0 80 ED 9F BF EE 80 80 F0 90 80 80 F4 8F BF BF")
    assert.equal(text, utf8.repair(text))
    assert.equal("", utf8.repair(""))
  end)

  it("gives one U+FFFD for a character that was cut short", function()
    for kept = 1, 3 do
      assert.equal("a\u{FFFD}", utf8.repair("a" .. ("😀"):sub(1, kept)))
      assert.equal(1, utf8.valid_length("a" .. ("😀"):sub(1, kept)))
    end
  end)

  it("replaces each maximal invalid part", function()
    for hex, expected in pairs({
      ["C1 BF 78"] = "??x", -- overlong
      ["E0 9F BF 78"] = "???x",
      ["F0 8F BF BF 78"] = "????x",
      ["ED A0 80 78"] = "???x", -- a surrogate
      ["F4 90 80 80 78"] = "????x", -- past U+10FFFF
      ["F5 FF 80 78"] = "???x",
      ["E2 82 F0 9F 98 C3 78"] = "???x", -- three beginnings
    }) do
      assert.equal((expected:gsub("%?", "\u{FFFD}")), utf8.repair(bytes(hex)), hex)
    end
  end)
end)
