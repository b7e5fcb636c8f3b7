-- Random texts and ids, beside a model of byte-level BPE in plain Lua that reads tokenizer.json for itself.
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local tokenizer = require("rille.formats.tokenizer")
local tokenizers = require("support.tokenizers")
local utf8 = require("rille.base.utf8")

local CASES = 300
local PLAIN = { add_special_tokens = false }
local CHARACTER = "[%z\1-\127\194-\244][\128-\191]*"
local random = math.random

local function character(code)
  if code < 0x80 then
    return string.char(code)
  end
  local bytes, room = "", 0x40
  while code >= room do
    bytes, code, room = string.char(0x80 + code % 0x40) .. bytes, math.floor(code / 0x40), room / 2
  end
  return string.char(0x100 - 2 * room + code) .. bytes
end

-- The file writes a visible byte as the character of that number, and the others as those from 256 on.
local BYTE_OF, hidden = {}, 0
for byte = 0, 255 do
  local is_visible = byte > 32 and byte < 127 or byte > 160 and byte ~= 173
  BYTE_OF[character(is_visible and byte or 256 + hidden)] = string.char(byte)
  hidden = hidden + (is_visible and 0 or 1)
end

local function model_of(folder)
  local file = json.read(folder .. "/tokenizer.json")
  local model = { bytes = {}, ids = {}, ranks = {}, takes_whole_words = file.model.ignore_merges, pieces = {} }
  model.normalizes = file.normalizer ~= json.null
  for _, token in ipairs(json.keys(file.model.vocab)) do
    local id, bytes = file.model.vocab[token], token:gsub(CHARACTER, BYTE_OF)
    model.bytes[id], model.ids[bytes] = bytes, id
    table.insert(model.pieces, bytes:match("^ ?(%a+)$") or "a")
  end
  for rank, merge in ipairs(file.model.merges) do
    local pair = type(merge) == "table" and merge or { merge:match("(.*) (.*)") }
    local left, right = pair[1]:gsub(CHARACTER, BYTE_OF), pair[2]:gsub(CHARACTER, BYTE_OF)
    model.ranks[model.ids[left] .. " " .. model.ids[right]] = rank
  end
  for _, token in ipairs(file.added_tokens) do
    model.bytes[token.id] = token.content
  end
  local config = folder .. "/tokenizer_config.json"
  for id, token in pairs(fs.kind(config) and json.read(config).added_tokens_decoder or {}) do
    model.bytes[tonumber(id)] = token.content
  end
  return model, file.added_tokens
end

-- Joins the pair of the lowest rank, the first of equals, until none is left.
local function encode_word(model, word)
  if model.takes_whole_words and model.ids[word] then
    return { model.ids[word] }
  end
  local ids = {}
  for i = 1, #word do
    ids[i] = model.ids[word:sub(i, i)]
  end
  while true do
    local best, lowest = nil, math.huge
    for i = 1, #ids - 1 do
      local rank = model.ranks[ids[i] .. " " .. ids[i + 1]] or math.huge
      if rank < lowest then
        best, lowest = i, rank
      end
    end
    if not best then
      return ids
    end
    local right = table.remove(ids, best + 1)
    ids[best] = model.ids[model.bytes[ids[best]] .. model.bytes[right]]
  end
end

local function bytes_of(model, ids)
  local parts = {}
  for i, id in ipairs(ids) do
    parts[i] = model.bytes[id]
  end
  return table.concat(parts)
end

-- NFC leaves any text of these alone: ASCII, Latin-1, Cyrillic, spaces of all widths, Han, emoji and private use.
local STABLE = {
  { 0, 0x7F },
  { 0x20, 0x7E },
  { 0x80, 0xFF },
  { 0x410, 0x44F },
  { 0x2002, 0x202F },
  { 0x4E00, 0x9FA5 },
  { 0x1F600, 0x1F64F },
  { 0x10FF00, 0x10FFFF },
}
local ANY = { { 0x300, 0x36F }, { 0x100, 0xD7FF }, { 0xE000, 0x10FFFF }, unpack(STABLE) }

local function random_text(ranges, pieces)
  local parts = {}
  for i = 1, random(0, 30) do
    local range = ranges[random(#ranges)]
    local part = random(2) == 1 and pieces[random(#pieces)] or character(random(range[1], range[2]))
    parts[i] = part:rep(random(8) == 1 and random(9) or 1)
  end
  return table.concat(parts)
end

for _, name in ipairs({ "gpt2", "smollm2", "llama3", "qwen2" }) do
  describe("a tokenizer like " .. name, function()
    local tok, model, added = tokenizers.load(name), model_of("tests/fixtures/tokenizers/" .. name)

    it("gives ids whose bytes in the file are the text, and decodes them to it", function()
      local pieces = { " ", "\n", "\r\n", "\t", "'s", "'LL", "12", "<|", "|>", " the", "rille" }
      for _, token in ipairs(added) do
        table.insert(pieces, token.content)
      end
      for seed = 1, CASES do
        math.randomseed(seed)
        local text = random_text(model.normalizes and STABLE or ANY, pieces)
        local ids = tok:encode(text, PLAIN)
        local spelled = text:gsub(".", function(byte) -- SmolLM2 has no token for some bytes, which are left out
          return model.ids[byte] and byte or ""
        end)
        assert.equal(spelled, bytes_of(model, ids), "seed " .. seed)
        assert.equal(utf8.repair(spelled), tok:decode(ids), "seed " .. seed)
      end
    end)

    it("merges words, between added tokens too, in the file's order", function()
      for seed = 1, CASES do
        math.randomseed(seed)
        local text, expected = "", {}
        for _ = 1, random(6) do
          local word = " "
          for _ = 1, random(4) do
            word = word .. model.pieces[random(#model.pieces)]
          end
          local ids, token = encode_word(model, word), random(4) == 1 and added[random(#added)]
          text, ids[#ids + 1] = text .. word .. (token and token.content or ""), token and token.id or nil
          table.move(ids, 1, #ids, #expected + 1, expected)
        end
        assert.same(expected, tok:encode(text, PLAIN), text)
      end
    end)

    it("decodes any ids to text that survives another round trip", function()
      for seed = 1, CASES do
        math.randomseed(seed)
        local ids = {}
        for i = 1, random(20) do
          ids[i] = random(0, tok:vocab_size() - 1)
        end
        local text = tok:decode(ids)
        local function ascii(bytes)
          return (bytes:gsub("[\128-\255]+", "?"))
        end
        assert.equal(ascii(bytes_of(model, ids)), ascii(text), "seed " .. seed)
        text = model.normalizes and tok:decode(tok:encode(text, PLAIN)) or text
        assert.equal(text, tok:decode(tok:encode(text, PLAIN)), "seed " .. seed)
      end
    end)
  end)
end

-- A trained vocabulary seldom has two merges compete for a letter. Over three letters they always do.
describe("a tokenizer with random merges", function()
  local function random_merges(file)
    local vocab, tokens, size = {}, { "a", "b", "c" }, 0
    local function add(token)
      vocab[token], size = size, size + 1
    end
    for _, token in ipairs(json.keys(BYTE_OF)) do
      add(token)
    end
    file.model.vocab, file.model.merges, file.added_tokens = vocab, {}, json.array()
    while #file.model.merges < 30 do
      local left, right = tokens[random(random(#tokens))], tokens[random(random(#tokens))]
      if not vocab[left .. right] then
        add(left .. right)
        table.insert(tokens, left .. right)
        table.insert(file.model.merges, { left, right })
      end
    end
  end

  it("applies them by rank, and of equal ones the leftmost", function()
    for seed = 1, 20 do
      math.randomseed(seed)
      local folder = tokenizers.copy("gpt2", { ["tokenizer.json"] = random_merges })
      local tok, model = tokenizer.load(folder), model_of(folder)
      for _ = 1, 50 do
        local word = ("."):rep(random(40)):gsub(".", function()
          return string.char(96 + random(3))
        end)
        assert.same(encode_word(model, word), tok:encode(word, PLAIN), ("seed %d, %s"):format(seed, word))
      end
    end
  end)
end)
