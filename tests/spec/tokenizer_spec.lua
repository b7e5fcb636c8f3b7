local config = require("rille.formats.tokenizer.config")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local refuses = require("support.refuses")
local tables = require("rille.base.tables")
local tokenizer = require("rille.formats.tokenizer")
local tokenizers = require("support.tokenizers")

local PLAIN = { add_special_tokens = false }

local function assert_equals_transformers(tok, name)
  local facts = tokenizers.expected(name)
  assert.equal(facts.vocab_size, tok:vocab_size())
  assert.same({ facts.bos_id, facts.eos_id }, { tok.bos_id or json.null, tok.eos_id or json.null })
  for _, case in ipairs(facts.cases) do
    local given, answer = case.given, {}
    if given.messages then
      answer.text, answer.ids = tok:chat(given.messages, given.options), tok:encode_chat(given.messages, given.options)
    else
      answer.ids = given.ids or tok:encode(given.text)
      answer.text, answer.plain = tok:decode(answer.ids), tok:decode(answer.ids, { skip_special_tokens = true })
    end
    assert.same(case.expected, answer, json.encode(given))
  end
end

for _, name in ipairs(tokenizers.NAMES) do
  describe("a tokenizer like " .. name, function()
    it("gives transformers' ids, decoded text and chat strings", function()
      assert_equals_transformers(tokenizers.load(name), name)
    end)

    it("is the same after saving, though its source is gone and another tokenizer was there", function()
      local source, target = tokenizers.copy(name), tokenizers.copy(name == "qwen2" and "llama3" or "qwen2")
      local tok = tokenizer.load(source)
      fs.remove(source)
      tok:save(target)
      local saved = tokenizer.load(target)
      assert_equals_transformers(saved, name)
      assert.equal(tok:has_chat_template(), saved:has_chat_template())
    end)
  end)
end

describe("a tokenizer has the class that AutoTokenizer picks, also once saved:", function()
  for line in io.lines("tests/fixtures/tokenizers/classes.jsonl") do
    local row = json.decode(line)
    it(("%s with %s as %s"):format(row.base, json.encode(row.settings), row.model_type), function()
      local folder = tokenizers.copy(row.base, {
        ["config.json"] = json.encode({ model_type = row.model_type }),
        ["tokenizer_config.json"] = function(settings)
          tables.overlay(settings, row.settings)
        end,
      })
      local saved, copied = files.folder(), files.folder()
      tokenizer.load(folder):save(saved)
      config.copy(folder, copied)
      if row.settings.tokenizer_class == json.null then
        fs.write(copied .. "/config.json", fs.read(folder .. "/config.json"))
      end
      for _, tok in ipairs(tables.map({ folder, saved, copied }, tokenizer.load)) do
        assert.equal(row.vocab_size, tok:vocab_size())
        for _, case in ipairs(row.cases) do
          local ids = tok:encode(case.given.text)
          assert.same({ case.expected.ids, case.expected.text }, { ids, tok:decode(ids) })
        end
      end
    end)
  end
end)

describe("encode", function()
  local tok = tokenizers.load("llama3")

  it("adds one BOS unless told not to", function()
    local plain = tok:encode("the rille", PLAIN)
    assert.not_equal(tok.bos_id, plain[1])
    assert.same({ tok.bos_id, unpack(plain) }, tok:encode("the rille"))
    assert.same({}, tok:encode("", PLAIN))
  end)

  it("gives ids that decode to the text", function()
    local parts =
      { " ", "  ", "\n", "\r", "\0", "'s", "the", "7", "é", "月", "🚀", "\u{301}", "<|endoftext|>", "<|" }
    math.randomseed(1)
    for _ = 1, 500 do
      local text = ""
      for _ = 1, math.random(0, 20) do
        text = text .. parts[math.random(#parts)]
      end
      assert.equal(text, tok:decode(tok:encode(text, PLAIN)))
    end
  end)

  -- In quadratic time each of these would take minutes.
  it("takes long words and long runs of spaces, digits and marks", function()
    local qwen, count = tokenizers.load("qwen2"), 200000
    local started = os.clock()
    for _, unit in ipairs({ "a", "ab", " ", " \n", "7", "<|" }) do
      local text = unit:rep(count) .. "x"
      assert.is_true(qwen:decode(qwen:encode(text)) == text)
    end
    local sorted = "q" .. ("\u{323}"):rep(count) .. ("\u{301}"):rep(count)
    assert.is_true(qwen:decode(qwen:encode("q" .. ("\u{301}\u{323}"):rep(count))) == sorted)
    assert.is_true(os.clock() - started < 20)
  end)

  it("takes a long text that no stage cuts into words", function()
    local gemma, text = tokenizers.load("gemma3"), ("the rover crossed the rille 🚀 "):rep(30000)
    local started = os.clock()
    assert.is_true(gemma:decode(gemma:encode(text, PLAIN)) == text)
    assert.is_true(os.clock() - started < 20)
  end)

  it("refuses text that is not UTF-8, and says where", function()
    refuses("not valid UTF-8 (byte 4 is 0xE9)", tok.encode, tok, "caf\xE9 noir")
    refuses("byte 1 is 0xED", tok.encode, tok, "\xED\xA0\x80")
    refuses("byte 2 is 0xF0", tok.encode, tok, "a\xF0\x9F\x9A")
  end)

  it("refuses wrong arguments", function()
    refuses("the text must be a string, got 7", tok.encode, tok, 7)
    refuses('did you mean "add_special_tokens"', tok.encode, tok, "a", { add_special_token = false })
    refuses("add_special_tokens must be a boolean", tok.encode, tok, "a", { add_special_tokens = 0 })
    refuses("call it with a colon", tok.encode, "a")
    refuses("the limit is 64 MiB", tok.encode, tok, ("a"):rep(2 ^ 26 + 1))
  end)
end)

describe("decode", function()
  local tok = tokenizers.load("gpt2")
  local a = tok:token_id("a")

  it("writes U+FFFD for a character that was cut", function()
    assert.equal("a\u{FFFD}", tok:decode({ a, tok:token_id("\xE6"), tok:token_id("\x9C") }))
  end)

  it("gives nothing for an id without a token", function()
    assert.equal("aa", tok:decode({ a, tok:vocab_size(), 2 ^ 32 + a, 2 ^ 53, a }))
    assert.equal("", tok:decode({}))
  end)

  it("refuses what is not an id", function()
    for _, id in ipairs({ -1, 1.5, 0 / 0, math.huge, "7", { 7 } }) do
      refuses("ids[2] must be an integer of at least 0", tok.decode, tok, { a, id })
    end
    refuses("must be a list of integers", tok.decode, tok, a)
    refuses("must be a list of integers", tok.decode, tok, { tokens = { a } })
  end)
end)

describe("token_id", function()
  it("finds the one token for a text, or nil", function()
    local tok = tokenizers.load("llama3")
    local vocab = json.read("tests/fixtures/tokenizers/llama3/tokenizer.json").model.vocab
    assert.equal(vocab["Ġcrossed"], tok:token_id(" crossed"))
    assert.equal(tok:vocab_size() - 1, tok:token_id("<|endoftext|>"))
    assert.is_nil(tok:token_id("no such token"))
    assert.is_nil(tok:token_id(""))
  end)

  it("knows how a space is written, and the tokens of byte fallback", function()
    local tok = tokenizers.load("llama2")
    local vocab = json.read("tests/fixtures/tokenizers/llama2/tokenizer.json").model.vocab
    assert.same({ vocab["▁"], vocab["<0x0A>"], 2 }, { tok:token_id(" "), tok:token_id("\n"), tok:token_id("</s>") })
    assert.is_nil(tok:token_id("🚀"))
  end)
end)

describe("chat", function()
  local MESSAGES = { { role = "user", content = "Hi" } }

  local function with_template(source)
    return tokenizer.load(tokenizers.copy("llama3", { ["chat_template.jinja"] = source }))
  end

  it("starts with BOS only if the template writes it", function()
    local tok = with_template("{{ bos_token }}{{ messages[0].content }}")
    assert.same(tok:encode("Hi"), tok:encode_chat(MESSAGES))
    tok = with_template("{{ messages[0].content }}")
    assert.same(tok:encode("Hi", { add_special_tokens = false }), tok:encode_chat(MESSAGES))
  end)

  it("lets options replace the special tokens", function()
    assert.equal("<|begin|>!", with_template("{{ bos_token }}{{ eos_token }}"):chat(MESSAGES, { eos_token = "!" }))
  end)

  it("takes the tool_use template from its own file", function()
    local tok = tokenizer.load(tokenizers.copy("qwen2", { ["additional_chat_templates/tool_use.jinja"] = "tools" }))
    assert.equal("tools", tok:chat(MESSAGES, { tools = {} }))
    assert.equal(tokenizers.load("qwen2"):chat(MESSAGES), tok:chat(MESSAGES))
  end)

  it("reads the template only when it is used", function()
    local tok = with_template("{% if %}")
    assert.is_true(tok:has_chat_template())
    refuses("chat_template.jinja", tok.chat, tok, MESSAGES)
  end)

  it("refuses a model without a template, and wrong arguments", function()
    local base, tok = tokenizers.load("gpt2"), tokenizers.load("qwen2")
    assert.is_false(base:has_chat_template())
    refuses("gpt2 has no chat template", base.chat, base, MESSAGES)
    for _, messages in ipairs({ "Hi", {}, MESSAGES[1] }) do
      refuses("messages must be a list", tok.chat, tok, messages)
    end
    refuses("message 1 must be a table", tok.chat, tok, { "Hi" })
    refuses("tools must be a list", tok.chat, tok, MESSAGES, { tools = { name = "depth" } })
    refuses('unsupported option "continue_final_message"', tok.chat, tok, MESSAGES, { continue_final_message = true })
  end)
end)

describe("save", function()
  it("names a class that keeps the file's stages, and writes the tokens that the old class implied", function()
    local folder = files.folder() .. "/new/final"
    tokenizers.load("gpt2"):save(folder)
    local settings = json.read(folder .. "/tokenizer_config.json")
    assert.equal("PreTrainedTokenizerFast", settings.tokenizer_class)
    assert.equal("<|endoftext|>", settings.eos_token)
  end)

  it("leaves tokenizer.json as it is if it has the stages of its class", function()
    local folder = files.folder()
    tokenizers.load("gemma3"):save(folder)
    assert.is_true(fs.read("tests/fixtures/tokenizers/gemma3/tokenizer.json") == fs.read(folder .. "/tokenizer.json"))
  end)

  it("keeps an integer past 64 bits", function()
    local folder = files.folder()
    tokenizers.load("llama3"):save(folder)
    assert.matches("1000000000000000019884624838656", fs.read(folder .. "/tokenizer_config.json"))
  end)
end)
