local errors = require("rille.base.errors")
local files = require("support.files")
local json = require("rille.base.json")
local refuses = require("support.refuses")
local tables = require("rille.base.tables")
local tokenizer = require("rille.formats.tokenizer")
local tokenizers = require("support.tokenizers")

local FILE, SETTINGS = "tokenizer.json", "tokenizer_config.json"
local PATTERN = "pre_tokenizer.pretokenizers.1.pattern.Regex"

local function load_edited(name, edits)
  return tokenizer.load(tokenizers.copy(name, edits))
end

describe("tokenizer.load", function()
  it("reads both spellings of merges alike", function()
    local respelled = load_edited("qwen2", {
      [FILE] = function(file)
        for i, pair in ipairs(file.model.merges) do
          file.model.merges[i] = table.concat(pair, " ")
        end
      end,
    })
    local text = "The rover crossed the rille, and the crew logged the depth."
    assert.same(tokenizers.load("qwen2"):encode(text), respelled:encode(text))
    assert.is_true(#respelled:encode(text) < #text)
  end)

  it("reads a vocabulary with gaps in its ids", function()
    local tok = load_edited("gpt2", {
      [FILE] = function(file)
        file.model.vocab["<|endoftext|>"], file.added_tokens[1].id = 700, 700
      end,
    })
    assert.equal(701, tok:vocab_size())
    assert.equal("<|endoftext|>", tok:decode({ 699, 700 }))
  end)

  it("gives transformers' ids with Splits that remove text and with empty tokens, also after saving", function()
    local facts, folder = tokenizers.expected("removed"), files.folder()
    tokenizers.load("removed"):save(folder)
    for _, tok in ipairs({ tokenizers.load("removed"), tokenizer.load(folder) }) do
      assert.same({ facts.vocab_size, facts.bos_id, facts.eos_id }, { tok:vocab_size(), tok.bos_id, tok.eos_id })
      for _, case in ipairs(facts.cases) do
        local ids = case.given.ids or tok:encode(case.given.text)
        assert.same({ case.expected.ids, case.expected.text }, { ids, tok:decode(ids) })
      end
      assert.equal("", tok:decode({ tok:token_id("") }))
    end
  end)

  it("gives no id to an empty added token that the vocabulary lacks", function()
    local size = tokenizers.load("gpt2"):vocab_size()
    local tok = load_edited("gpt2", {
      [FILE] = function(file)
        file.added_tokens[2] = { content = "", id = size }
        file.added_tokens[3] = { content = "<x>", id = size + 1 }
      end,
    })
    assert.is_nil(tok:token_id(""))
    assert.same({ size }, tok:encode("<x>"))
  end)

  it("reads an integer past 64 bits in tokenizer.json", function()
    assert.truthy(tokenizers.load_with("gpt2", FILE, "truncation", json.decode('{"max_length":99999999999999999999}')))
  end)

  for _, row in ipairs({
    { "model.type", "Unigram", 'unsupported model "Unigram"' },
    { "model.byte_fallback", true, 'unsupported model option "byte_fallback"' },
    { "model.dropout", 0.1, 'unsupported model option "dropout"' },
    { "model.end_of_word_suffix", "</w>", 'unsupported model option "end_of_word_suffix"' },
    { "model", nil, 'no "model" object' },
    { "model.vocab.a", -1, 'the id of token "a" must be an integer' },
    { "model.vocab.a", 2 ^ 40, 'the id of token "a" must be an integer' },
    { "model.vocab.a", 0, 'the tokens "!" and "a" both have id 0' },
    { "model.merges.2", "a b c", "merge 2 must be two tokens" },
    { "model.merges.2", { "z", "q" }, 'merge 2 needs the token "zq"' },
    { "normalizer", { type = "NFKC" }, 'unsupported normalizer "NFKC"' },
    { "pre_tokenizer.pretokenizers.1", { type = "Whitespace" }, 'unsupported pre_tokenizer "Whitespace"' },
    {
      "pre_tokenizer.pretokenizers.1.behavior",
      "Contiguous",
      'pre_tokenizer: unsupported Split behavior "Contiguous"',
    },
    { "pre_tokenizer.pretokenizers.3", { type = "Digits" }, "ByteLevel must be the last stage of the pre_tokenizer" },
    { "pre_tokenizer", json.null, "the decoder is ByteLevel, but the pre_tokenizer is not" },
    { "decoder", { type = "Fuse" }, "the decoder must be ByteLevel, as the pre_tokenizer is" },
    { "pre_tokenizer.pretokenizers.2.add_prefix_space", true, "add_prefix_space is true here and false in" },
    { "post_processor", { type = "BertProcessing" }, 'unsupported post_processor "BertProcessing"' },
    { "decoder", { type = "WordPiece" }, 'unsupported decoder "WordPiece"' },
    { "added_tokens.1.lstrip", "yes", 'added_tokens: "lstrip" must be a JSON boolean, got "yes"' },
    { "added_tokens.4", { content = "<x>", id = 900 }, 'the added token "<x>" is listed with id 900' },
    { "added_tokens.4", { content = ("x"):rep(2000) }, "an added token has 2000 bytes; the limit is 1024" },
    { PATTERN, "(a", "pre_tokenizer: invalid pattern: missing closing parenthesis" },
    { PATTERN, "\\h+", "pre_tokenizer: unsupported construct \\h" },
    { PATTERN, "\\p{N}{1,3}+", "pre_tokenizer: unsupported construct {1,3}+" },
    { PATTERN, "[a-z&&[^q]]", "pre_tokenizer: unsupported construct &&" },
    { PATTERN, "(?m).", "pre_tokenizer: unsupported construct (?m" },
  }) do
    it("refuses " .. row[3], function()
      refuses("/tokenizer.json: " .. row[3], tokenizers.load_with, "qwen2", FILE, row[1], row[2])
    end)
  end

  local METASPACE = { type = "Metaspace", replacement = "▁" }
  for _, row in ipairs({
    { "normalizer", { type = "Strip" }, 'unsupported normalizer "Strip"' },
    { "normalizer.normalizers.1.prepend", "", 'normalizer: unsupported "prepend" ""; Rille takes one character' },
    { "normalizer.normalizers.2.content", "  ", 'normalizer: unsupported "content" "  "' },
    { "normalizer.normalizers.2.pattern", { Regex = " +" }, "normalizer: unsupported: Replace with a Regex" },
    {
      "pre_tokenizer",
      tables.overlay({ prepend_scheme = "last" }, METASPACE),
      'pre_tokenizer: unsupported prepend_scheme "last"',
    },
    {
      "pre_tokenizer",
      tables.overlay({ add_prefix_space = false }, METASPACE),
      'pre_tokenizer: add_prefix_space is false, but prepend_scheme is "always"',
    },
    {
      "pre_tokenizer",
      { type = "Split", pattern = { String = " " }, behavior = "MergedWithPrevious", invert = true },
      'pre_tokenizer: unsupported Split behavior "MergedWithPrevious"',
    },
    {
      "pre_tokenizer",
      { type = "Sequence", pretokenizers = { { type = "Digits" }, METASPACE } },
      "unsupported: Prepend together with a Metaspace",
    },
    { "decoder", json.null, "unsupported: a tokenizer without a decoder" },
    { "decoder.decoders.1", { type = "Fuse" }, "decoder: unsupported: ByteFallback after Fuse" },
    { "decoder.decoders.3", { type = "ByteFallback" }, "decoder: unsupported Strip" },
    { "decoder.decoders.4.stop", 1, "decoder: unsupported Strip" },
  }) do
    it("refuses " .. row[3], function()
      refuses("/tokenizer.json: " .. row[3], tokenizers.load_with, "phi3", FILE, row[1], row[2])
    end)
  end

  it("refuses fix_mistral_regex where it would change the pattern", function()
    local edits = { [SETTINGS] = '{"fix_mistral_regex": true}' }
    assert.truthy(load_edited("llama3", edits))
    edits["config.json"] = '{"model_type": "mistral3"}'
    refuses('tokenizer_config.json: unsupported option "fix_mistral_regex"', load_edited, "llama3", edits)
  end)

  it("names a file that is missing or broken", function()
    refuses("has no tokenizer.json", load_edited, "gpt2", { [FILE] = false })
    refuses("tokenizer.json: invalid JSON at line 2", load_edited, "gpt2", { [FILE] = '{\n"model": {' })
    refuses("tokenizer_config.json must be a JSON object", load_edited, "gpt2", { [SETTINGS] = "[]" })
    refuses("tokenizer_config.json: eos_token: ", tokenizers.load_with, "qwen2", SETTINGS, "eos_token", 2)
    refuses('"split_special_tokens"', tokenizers.load_with, "qwen2", SETTINGS, "split_special_tokens", true)
  end)

  it("stops a pattern that backtracks without end", function()
    -- In one search; a little in each of many; and by scanning alone.
    for pattern, length in pairs({ ["(?:a|aa)+$"] = 100, ["(?:a|aa){1,12}b|."] = 10000, ["(?=a*+b)|a"] = 100000 }) do
      local tok = tokenizers.load_with("qwen2", FILE, PATTERN, pattern)
      refuses("takes more steps on this text than the limit", tok.encode, tok, ("a"):rep(length) .. "!")
    end
  end)

  it("lets a quadratic pattern pass over a run as long as real text has", function()
    local tok, text = tokenizers.load_with("qwen2", FILE, PATTERN, "\\s+$"), (" "):rep(3000) .. "x"
    assert.equal(text, tok:decode(tok:encode(text)))
  end)

  it("has limits on what a small file could multiply", function()
    local function list(count, item)
      local items = {}
      for i = 1, count do
        items[i] = item(i)
      end
      return items
    end
    local function many(kind)
      return list(33, function()
        return { type = kind }
      end)
    end
    local tokens = list(4200, function(i)
      return ("x"):rep(1000) .. i
    end)
    for _, case in ipairs({
      { "a Split pattern has 65537 bytes; the limit is 65536", "qwen2", PATTERN, ("a"):rep(65537) },
      { "token 700 has 4097 bytes; the limit is 4096", "qwen2", "model.vocab." .. ("a"):rep(4097), 700 },
      { "too many stages; the limit is 32", "qwen2", "pre_tokenizer.pretokenizers", many("Digits") },
      { "too many stages; the limit is 32", "phi3", "normalizer.normalizers", many("NFC") },
      { "too many stages; the limit is 32", "phi3", "decoder.decoders", many("Fuse") },
      { "the added tokens exceed the limit of 4 MiB in all", "gpt2", "added_tokens", tokens },
      { "the limit of 1024 ids", "options", "post_processor.special_tokens.<s>.ids", list(1025, math.abs) },
    }) do
      refuses(case[1], tokenizers.load_with, case[2], FILE, case[3], case[4])
    end
  end)

  it("works or gives a message, whichever value of its files is of the wrong kind", function()
    local wrong, count = { json.null, 7, "x", { 7 }, { x = 7 }, true }, 0
    local function visit(name, file, object, path)
      for position, key in ipairs(json.keys(object)) do
        if position > 2 and (json.is_array(object) or path:match("vocab")) then
          break
        end
        count = count + 1
        local ok, message = pcall(function()
          local tok = tokenizers.load_with(name, file, path .. key, wrong[count % #wrong + 1])
          tok:decode(tok:encode("a rille <left> 12"))
        end)
        assert.is_true(ok or errors.status(message) == 1, message)
        if type(object[key]) == "table" and key ~= "added_tokens_decoder" then
          visit(name, file, object[key], path .. key .. ".")
        end
      end
    end
    for _, name in ipairs({ "options", "llama3", "phi3", "metaspace", "llama2" }) do
      for _, file in ipairs({ FILE, SETTINGS }) do
        visit(name, file, json.read("tests/fixtures/tokenizers/" .. name .. "/" .. file), "")
      end
    end
    assert.is_true(count > 100)
  end)
end)
