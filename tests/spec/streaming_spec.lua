local Stopping = require("rille.engine.stopping")
local fixtures = require("support.models")
local refuses = require("support.refuses")
local rille = require("rille")
local utf8 = require("rille.base.utf8")

local async = rille.async

local FOLDER = fixtures.path("llama")

describe("a streamed sequence", function()
  local model, tokenizer = rille.models.load(FOLDER), rille.tokenizer.load(FOLDER)
  local LONG = { max_new_tokens = 200, ignore_eos = true, seed = 3 }
  local engine

  before_each(function()
    engine = rille.rollout.new(model, tokenizer)
  end)

  local function collect(sequence)
    local tokens, logprobs, texts = {}, {}, {}
    for id, logprob, text in sequence:stream() do
      table.insert(tokens, id)
      table.insert(logprobs, logprob)
      table.insert(texts, text)
    end
    return { tokens, logprobs, table.concat(texts), sequence.finish }
  end

  local function assert_streams_as_generate(prompts, options)
    local streamed = async.map(engine:_submit(prompts, options), collect)
    for i, sample in ipairs(engine:generate(prompts, options)) do
      assert.same({ sample.tokens, sample.logprobs, sample.text, sample.finish }, streamed[i])
    end
    return streamed
  end

  -- Waits until the engine has taken another step.
  local function step()
    engine:generate({ "a" }, { max_new_tokens = 1 })
  end

  it("gives the tokens, log-probs and text of generate, also for bytes that are no UTF-8", function()
    assert_streams_as_generate({ "once", "upon" }, { n = 8, max_new_tokens = 30, temperature = 50 })
  end)

  it("ends at a stop id or a stop string as generate does", function()
    local whole = engine:generate({ "once" }, LONG)[1]
    for key, value in pairs({ stop = whole.text:match("[!-~][!-~][!-~]"), stop_ids = { whole.tokens[9] } }) do
      local options = { max_new_tokens = 200, ignore_eos = true, seed = 3, [key] = value }
      assert.equal("stop", assert_streams_as_generate({ "once" }, options)[1][4])
    end
  end)

  it("gives each token before the next is drawn", function()
    local sequence, count = engine:_submit({ "once" }, { max_new_tokens = 10, ignore_eos = true })[1], 0
    for _ in sequence:stream() do
      count = count + 1
      assert.same({ count, count == 10 and "length" or nil }, { engine:stats().tokens, sequence.finish })
    end
    assert.equal(10, count)
  end)

  it("loses nothing for a consumer that comes late, and needs no tokenizer", function()
    engine = rille.rollout.new(model)
    local sequence = engine:_submit({ { 5, 6 } }, { max_new_tokens = 4 })[1]
    local sample = engine:generate({ { 5, 6 } }, { max_new_tokens = 4 })[1]
    assert.same({ sample.tokens, sample.logprobs, "", sample.finish }, collect(sequence))
  end)

  it("stops and frees its pages when it is cancelled, and leaves the others alone", function()
    local options = { n = 2, max_new_tokens = 40, ignore_eos = true }
    local cancelled, other = unpack(engine:_submit({ "once" }, options))
    for _ in cancelled:stream() do
      assert.is_true(engine:stats().cache_used > 0)
      if #cancelled.tokens == 20 then
        cancelled:cancel()
      end
    end
    local tokens = collect(other)[1]
    assert.same({ "cancelled", 60, 0 }, { cancelled.finish, engine:stats().tokens, engine:stats().cache_used })
    assert.same(engine:generate({ "once" }, options)[2].tokens, tokens)
  end)

  it("is cancelled with the task that waits for it", function()
    local sequence = engine:_submit({ "once" }, LONG)[1]
    local consumer = async.spawn(collect, sequence)
    repeat
      async.sleep(0)
    until sequence.tokens[3]
    consumer:cancel()
    step()
    assert.same({ "cancelled", 0 }, { sequence.finish, engine:stats().cache_used })
  end)

  it("costs nothing if it is cancelled before it starts", function()
    local sequence = engine:_submit({ "once" }, LONG)[1]
    sequence:cancel()
    step()
    assert.same({ {}, {}, "", "cancelled" }, collect(sequence))
    assert.equal(1, engine:stats().tokens)
  end)

  it("raises what a pass raised, also if it was still waiting", function()
    local broken = rille.models.load(FOLDER)
    select(2, broken:parameters()()):detach():fill_(0 / 0)
    engine = rille.rollout.new(broken, tokenizer, { max_sequences = 1 })
    for _, sequence in ipairs(engine:_submit({ "a", "b" })) do
      refuses("NaN", collect, sequence)
    end
    assert.equal(0, engine:stats().cache_used)
  end)

  describe("holds back", function()
    -- What is shown after each token, with a token for each byte of the text. The last ends the sample.
    local function shown(text, stop)
      local format = { stop_ids = {}, tokenizer = tokenizer }
      function format.spoken_text(_, ids)
        return utf8.repair(string.char(unpack(ids)))
      end
      local detokenize, ids, pieces = Stopping.new(model, format, { stop = stop }):detokenizer(), {}, {}
      for i = 1, #text do
        ids[i] = text:byte(i)
        pieces[i] = detokenize(ids[i], i == #text and ids or nil)
      end
      return pieces
    end

    it("what may become a stop string, until it does or cannot", function()
      assert.same({ "a", "", "", "<ex", "", "<", "", "", "" }, shown("a<ex<<end", "<end"))
      assert.same({ "a", "", "<e" }, shown("a<e", "<end"))
      assert.same({ "x", "", "", "ab" }, shown("xabc", { "abd", "c" }))
    end)

    it("half a character, until it is whole or broken", function()
      assert.same({ "", "é", "", "", "", "🙂", "!" }, shown("é🙂!"))
      assert.same({ "", "", "\u{FFFD}a", "\u{FFFD}" }, shown("\xE2\x82a\xE2"))
      assert.same({ "", "è", "", "" }, shown("èé", "é"))
    end)
  end)
end)
