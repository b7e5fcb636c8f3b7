local fixtures = require("support.models")
local refuses = require("support.refuses")
local rille = require("rille")
local tokenizers = require("support.tokenizers")

local FOLDER = fixtures.path("llama")

describe("the rollout engine", function()
  local model, tokenizer = rille.models.load(FOLDER), rille.tokenizer.load(FOLDER)
  local engine = rille.rollout.new(model, tokenizer, { use_graph_capture = false })

  local function free_run(length)
    return engine:generate({ "once" }, { max_new_tokens = length, ignore_eos = true, seed = 3 })[1]
  end

  it("gives a prompt's samples side by side, each from a stream of its own", function()
    local options = { n = 8, max_new_tokens = 6, ignore_eos = true, seed = 1 }
    local samples, seen = engine:generate({ "a", "a" }, options), {}
    assert.equal(16, #samples)
    for _, sample in ipairs(samples) do
      assert.same({ 6, 6, "length" }, { #sample.tokens, #sample.logprobs, sample.finish })
      assert.is_nil(seen[table.concat(sample.tokens, " ")])
      seen[table.concat(sample.tokens, " ")] = true
    end
    assert.same(samples, engine:generate({ "a", "a" }, options))
    options.step = 1
    assert.not_same(samples, engine:generate({ "a", "a" }, options))
  end)

  it("draws the same samples for a key in any batch and under any limits", function()
    local prompts = { "first", "the second one", "the third" }
    local all = engine:generate(prompts, { n = 2, max_new_tokens = 20 })
    assert.same({ all[3], all[4] }, engine:generate({ prompts[2] }, { n = 2, max_new_tokens = 20, keys = { 2 } }))
    local narrow = rille.rollout.new(model, tokenizer, { max_sequences = 3, cache_tokens = 64, prefill_tokens = 4 })
    assert.same(all, narrow:generate(prompts, { n = 2, max_new_tokens = 20 }))
  end)

  it("reports log-probs before any filter, and at temperature 1 when greedy", function()
    local prompt = { 5, 6, 7 }
    local cases = { { temperature = 0.5, top_k = 2 }, { top_p = 0.3 }, { min_p = 0.5 }, { temperature = 1e-10 } }
    for _, options in ipairs(cases) do
      options.max_new_tokens = 5
      local sample = engine:generate({ prompt }, options)[1]
      local groups = { { prompt = prompt, completions = { sample.tokens } } }
      local temperature = options.temperature == 0.5 and 0.5 or 1
      assert.same(model:completion_logprobs(groups, { temperature = temperature }):totable(), sample.logprobs)
    end
    local greedy = engine:generate({ prompt }, { temperature = 0, max_new_tokens = 5 })[1].tokens
    assert.same(greedy, engine:generate({ prompt }, { top_k = 1, max_new_tokens = 5 })[1].tokens)
    assert.same(greedy, engine:generate({ prompt }, { min_p = 1, max_new_tokens = 5 })[1].tokens)
  end)

  it("adds biases before a draw, and notes the likeliest tokens beside it", function()
    local sequences = engine:_submit({ { 5, 6 }, { 5, 6 } }, { temperature = 0, max_new_tokens = 1 })
    local plain, biased = sequences[1], sequences[2]
    biased.request.top_logprobs = 3
    biased.request.biases = function()
      return { [9] = 100 }
    end
    plain.await_all(sequences)
    local top = biased.alternatives[1]
    assert.same({ 9, plain.tokens[1] }, { biased.tokens[1], top.ids[1] })
    local completions = { { 9 }, { top.ids[1] }, { top.ids[2] }, { top.ids[3] } }
    local expected = model:completion_logprobs({ { prompt = { 5, 6 }, completions = completions } }):totable()
    assert.equal(expected[1], biased.logprobs[1])
    for rank = 1, 3 do
      assert.near(expected[rank + 1], top.logprobs[rank], 1e-5)
    end
    assert.is_true(top.logprobs[1] > top.logprobs[2] and top.logprobs[2] > top.logprobs[3])
  end)

  it("stops at any end token of generation_config.json, and keeps it", function()
    local tokens = free_run(4).tokens
    for length = 1, 2 do
      local folder = fixtures.copy("llama", {
        ["generation_config.json"] = function(config)
          config.eos_token_id = { 2, tokens[length] }
        end,
      })
      local stopping = rille.rollout.new(rille.models.load(folder), tokenizer)
      local sample = stopping:generate({ "once" }, { max_new_tokens = 2, seed = 3 })[1]
      assert.same({ { unpack(tokens, 1, length) }, "stop" }, { sample.tokens, sample.finish })
      assert.equal(tokenizer:decode({ unpack(tokens, 1, length - 1) }), sample.text)
    end
  end)

  it("stops at a stop id, or at a stop string that spans tokens", function()
    local whole = free_run(200)
    local options = { max_new_tokens = 200, ignore_eos = true, seed = 3, stop_ids = { whole.tokens[3] } }
    assert.equal(3, #engine:generate({ "once" }, options)[1].tokens)
    local at, stop = whole.text:match("()([!-~][!-~][!-~])")
    options.stop_ids, options.stop = nil, { "never seen", stop }
    local sample = engine:generate({ "once" }, options)[1]
    assert.same({ whole.text:sub(1, at - 1), "stop" }, { sample.text, sample.finish })
    assert.truthy(tokenizer:decode(sample.tokens):find(stop, 1, true))
    assert.is_nil(tokenizer:decode({ unpack(sample.tokens, 1, #sample.tokens - 1) }):find(stop, 1, true))
  end)

  it("gives valid text for cut characters and for ids that the tokenizer does not name", function()
    local unnamed = false
    for _, sample in ipairs(engine:generate({ "x" }, { n = 40, max_new_tokens = 20, temperature = 50 })) do
      assert.equal(sample.text, rille.json.decode(rille.json.encode(sample.text)))
      unnamed = unnamed or math.max(unpack(sample.tokens)) >= tokenizer:vocab_size()
    end
    assert.is_true(unnamed)
  end)

  it("starts a plain prompt and a rendered chat with one BOS each", function()
    local adds_bos = tokenizers.load("llama3")
    local bos = adds_bos:decode({ adds_bos.bos_id })
    assert.same(adds_bos:encode("hi"), adds_bos:_encode_prompt("hi"))
    assert.same(adds_bos:encode("hi"), adds_bos:_encode_prompt(bos .. "hi"))
  end)

  it("counts its work, and holds no cache when idle", function()
    local fresh = rille.rollout.new(model, tokenizer)
    fresh:generate({ { 1, 2, 3 } }, { n = 4, max_new_tokens = 5, ignore_eos = true })
    local stats = fresh:stats()
    assert.same({ 20, 3, 5, 0 }, { stats.tokens, stats.prefill_tokens, stats.passes, stats.cache_used })
    assert.equal(5 * 16, stats.cache_peak)
  end)

  it("samples from the live weights", function()
    local trained = rille.models.load(FOLDER)
    local live = rille.rollout.new(trained, tokenizer)
    assert.not_equal(77, live:generate({ { 5 } }, { temperature = 0, max_new_tokens = 1 })[1].tokens[1])
    local optimizer = rille.optim.adamw(trained, { lr = 0.02 })
    for _ = 1, 10 do
      (-trained:logprobs({ { 5, 77 } })):sum():backward()
      optimizer:step()
    end
    assert.is_nil(live:sync_weights(10))
    assert.equal(77, live:generate({ { 5 } }, { temperature = 0, max_new_tokens = 1 })[1].tokens[1])
  end)

  it("batches the calls of several tasks, and outlives one that is cancelled", function()
    local shared, options = rille.rollout.new(model, tokenizer), { max_new_tokens = 8, ignore_eos = true }
    local first = rille.async.spawn(shared.generate, shared, { "a" }, options)
    local second = rille.async.spawn(shared.generate, shared, { "b" }, options)
    local endless = rille.async.spawn(shared.generate, shared, { "c" }, { max_new_tokens = 200, ignore_eos = true })
    rille.async.spawn(endless.cancel, endless)
    assert.same(
      { engine:generate({ "a" }, options), engine:generate({ "b" }, options) },
      { first:await(), (second:await()) }
    )
    assert.same({ 8, 0 }, { shared:stats().passes, shared:stats().cache_used })
  end)

  it("raises for weights that give NaN, and works again once they are mended", function()
    local broken = rille.models.load(FOLDER)
    local mending, _, embedding = rille.rollout.new(broken, tokenizer), broken:parameters()()
    local good = embedding:detach():clone()
    embedding:detach():fill_(0 / 0)
    refuses("NaN", mending.generate, mending, { "a" })
    embedding:detach():copy_(good)
    assert.same(engine:generate({ "a" }), mending:generate({ "a" }))
  end)

  it("refuses bad prompts and options", function()
    local function generate(...)
      return engine:generate(...)
    end
    refuses("prompt 2 is empty", generate, { "a", {} })
    refuses("prompt 1: token 2 must be an integer from 0 to 271", generate, { { 1, -1 } })
    refuses("over the model's limit", generate, { "abc" }, { max_new_tokens = model.max_length })
    refuses("prompts must be a list", generate, "hello")
    refuses("prompts must be a list", generate, { prompt = "hello" })
    refuses('did you mean "max_new_tokens"', generate, { "a" }, { max_tokens = 3 })
    refuses("temperature must be a number of at least 0", generate, { "a" }, { temperature = -1 })
    refuses("2 keys for 1 prompts", generate, { "a" }, { keys = { 1, 2 } })
    assert.same({}, generate({}))
  end)
end)
