-- Prompts, completions and what stands between turns are encoded and decoded apart. They must add up to the whole,
-- which tokenizer_spec.lua compares with transformers.
local ChatFormat = require("rille.formats.chat.format")
local Stopping = require("rille.engine.stopping")
local chats = require("support.chats")
local fixtures = require("support.models")
local rille = require("rille")
local tables = require("rille.base.tables")
local tokenizers = require("support.tokenizers")

local PLAIN = { add_special_tokens = false }
local random = math.random

local model = rille.models.load(fixtures.path("llama"))

local function slice(list, first, last)
  return table.move(list, first, last or #list, 1, {})
end

local function random_text(pieces)
  local text = ""
  for _ = 1, random(0, 5) do
    text = text .. pieces[random(#pieces)]
  end
  return text
end

for _, name in ipairs(tokenizers.WITH_FALLBACK) do
  describe("a tokenizer like " .. name, function()
    local tok = tokenizers.load(name)
    local format = ChatFormat.new(tok)
    local specials = {}
    for _, token in ipairs(tok._added) do
      if token.special then
        table.insert(specials, token.content)
      end
    end
    local pieces = { " ", "  ", "the", " rille", "\t", "é", "🚀", "€", "7", specials[2], specials[#specials] }

    it("encodes the rest of a text, after a special token or fallback bytes, as in the whole", function()
      for seed = 1, 300 do
        math.randomseed(seed)
        local start = random_text(pieces) .. (seed % 2 == 0 and specials[random(#specials)] or "a€")
        local rest, head = random_text(pieces), tok:encode(start, PLAIN)
        local tail = tok:_encode_part(rest, head[#head])
        assert.same(tok:encode(start .. rest, PLAIN), tables.extend(head, tail), start .. "|" .. rest)
      end
    end)

    it("decodes the rest of a text as in the whole", function()
      for seed = 1, 100 do
        math.randomseed(seed)
        local ids = tok:encode("the" .. random_text(pieces) .. random_text(pieces), PLAIN)
        for cut = 1, #ids do
          if not (tok:_is_byte(ids[cut]) and ids[cut + 1] and tok:_is_byte(ids[cut + 1])) then
            assert.equal(tok:decode(ids), tok:decode(slice(ids, 1, cut)) .. tok:_decode_part(slice(ids, cut + 1)))
          end
        end
      end
    end)

    it("keeps an escaped name as text", function()
      local text = "the " .. specials[2] .. " rille" .. specials[#specials]
      local ids = tok:_encode_part(format.escape(text))
      assert.equal(text, tok:decode(ids, { skip_special_tokens = true }))
    end)

    it("streams the text that the sample ends with, also for broken bytes", function()
      local pool = tables.extend(tok:encode(table.concat(pieces)), { tok:vocab_size() })
      for seed = 1, 300 do
        math.randomseed(seed)
        local stopping = Stopping.new(model, format, { ignore_eos = true, stop = { "€7", "\t ", " r" } })
        local detokenize, ids, shown = stopping:detokenizer(), {}, ""
        local place, is_last = 0, false
        while not is_last do
          place = random(3) == 1 and random(#pool) or place % #pool + 1
          table.insert(ids, pool[place])
          is_last = #ids == 20 or stopping:has_ended(ids, #ids)
          shown = shown .. detokenize(pool[place], is_last and ids or nil)
        end
        assert.equal(stopping:text(ids), shown, "seed " .. seed)
      end
    end)
  end)
end

describe("a completion with byte fallback", function()
  local tok = tokenizers.load("llama2")
  local format = ChatFormat.new(tok)

  local function completion(text)
    return tok:_encode_part(text, tok:token_id("a"))
  end

  it("lacks its leading space, as in TRL", function()
    assert.equal("the", tok:decode(completion(" the")))
    assert.equal("the", Stopping.new(model, format, {}):text(completion(" the")))
  end)

  it("ends at a stop string that starts with a space, or that follows other bytes", function()
    for stop, text in pairs({ [" the"] = "the the", ["\n"] = "the🚀\n", ["€"] = "🚀🚀€" }) do
      local stopping, ids = Stopping.new(model, format, { stop = stop }), completion(text)
      assert.is_false(stopping:has_ended(ids, #ids - 1))
      assert.is_true(stopping:has_ended(ids, #ids))
      assert.equal(text:sub(1, -#stop - 1), stopping:text(ids))
    end
  end)
end)

describe("with a prepended space,", function()
  local CHAT = {
    { role = "user", content = "the rille" },
    { role = "assistant", content = "the depth" },
    { role = "user", content = "and" },
    { role = "assistant", content = "the crew" },
  }

  it("SFT trains on the ids of the whole conversation", function()
    for _, name in ipairs({ "llama2", "phi3", "mistral" }) do
      local tok = tokenizers.load(name)
      assert.same(tok:encode_chat(CHAT), chats.example({ messages = CHAT }, tok).ids, name)
    end
  end)

  it("an episode adds none to what it appends, and writes messages as in the whole conversation", function()
    local tok = tokenizers.load("phi3")
    local folder = fixtures.copy("llama", {
      ["config.json"] = function(config)
        config.vocab_size, config.tie_word_embeddings = tok:vocab_size(), true
      end,
    })
    local weights = rille.safetensors.load(folder .. "/model.safetensors")
    local embedding = rille.rand({ tok:vocab_size(), weights["model.norm.weight"]:size(1) }, { seed = 1 })
    weights["model.embed_tokens.weight"], weights["lm_head.weight"] = embedding, nil
    rille.safetensors.save(folder .. "/model.safetensors", weights)
    local engine = rille.rollout.new(rille.models.load(folder), tok)
    local sample = engine:episodes({ { messages = { CHAT[1] } } }, function(episode)
      episode:generate({ max_new_tokens = 1 })
      episode:append({ tok:token_id("a") })
      episode:append("nd")
      episode:add_message(CHAT[3])
      episode:append("the")
      episode:generate({ max_new_tokens = 1 })
    end)[1]
    assert.equal("and<|end|><|user|> and<|end|><|assistant|> the", tok:decode(sample.inserts[2]))
  end)

  it("SFT starts plain text with the one BOS token that the model expects", function()
    local tok = tokenizers.load("llama2")
    assert.equal("<s> the depth</s>", tok:decode(chats.example({ text = "the depth" }, tok).ids))
  end)

  it("SFT adds none to an answer that starts inside a token", function()
    local tok = tokenizers.load("llama2")
    local example = chats.example({ prompt = "and t", answer = "he" }, tok, { chat = "off" })
    assert.equal("<s> and the</s>", tok:decode(example.ids))
  end)
end)
