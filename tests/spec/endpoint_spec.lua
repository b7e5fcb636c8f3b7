local api = require("support.api")
local async = require("rille.base.async")
local chats = require("support.chats")
local command = require("support.command")
local files = require("support.files")
local fixtures = require("support.models")
local json = require("rille.base.json")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")
local tables = require("rille.base.tables")

local model, tokenizer = rille.models.load(fixtures.path("llama")), chats.tokenizer(api.TEMPLATE)
local OPTIONS = { max_new_tokens = 200, temperature = 0.9, ignore_eos = true }

-- Plays episodes in which `agent(ask, episode)` calls the endpoint.
local function play(agent, options, engine, timeout)
  engine = engine or rille.rollout.new(model, tokenizer)
  return engine:_episodes({ { 1 } }, {}, function(episode)
    local url, key = episode:endpoint()
    return agent(function(messages, more)
      local body = tables.overlay({ max_tokens = 8, return_token_ids = true }, more)
      body[type(messages) == "string" and "prompt" or "messages"] = messages
      return api.request(url .. (body.prompt and "/completions" or "/chat/completions"), body, api.with_key(key))
    end, episode)
  end, tables.overlay(tables.overlay({}, OPTIONS), options), timeout)
end

local function assert_on_policy(sample)
  local groups = { { prompt = { 1 }, completions = { sample.tokens }, inserts = { sample.inserts } } }
  assert.same(sample.logprobs, model:completion_logprobs(groups, { temperature = 0.9 }):totable())
  assert.equal(#sample.tokens + 1, model:completion_states(groups):size(1))
end

local function answered(list, body, text)
  return tables.extend(tables.extend({}, list), { body.choices[1].message, { role = "user", content = text } })
end

local function ids_of(body)
  return tables.extend(
    tables.extend({}, body.prompt_token_ids or body.choices[1].prompt_token_ids),
    body.choices[1].token_ids
  )
end

describe("an episode's endpoint", function()
  it("joins calls whose history continues, with the very ids that were sampled", function()
    local engine = rille.rollout.new(model, tokenizer)
    local sample = play(function(ask)
      local list, bodies = api.user("one"), {}
      for turn = 1, 3 do
        bodies[turn] = ask(list, { temperature = 0, seed = 5 })
        list = answered(list, bodies[turn], "more")
      end
      return bodies
    end, nil, engine)[1]
    local first, second, third = unpack(sample.result)
    assert.not_same(first.choices[1].token_ids, tokenizer:encode(first.choices[1].message.content))
    assert.equal(#ids_of(first), tables.common_length(ids_of(first), second.prompt_token_ids))
    assert.equal("$ ^user more$ ^assistant ", chats.short(tokenizer:decode(sample.inserts[9])))
    assert.same({ 1, 24, third.choices[1].message.content }, { sample.sequences, #sample.tokens, sample.text })
    assert.same({ "user", "assistant", "user", "assistant", "user", "assistant" }, tables.pluck(sample.turns, "role"))
    assert_on_policy(sample)
    assert.same({ #third.prompt_token_ids - 2 * 7, 0 }, { engine:stats().prefill_tokens, engine:stats().cache_used })
  end)

  it("starts another sequence where history is rewritten, and finds an older one again", function()
    local sample = play(function(ask)
      local list = api.user("one")
      local first = ask(list)
      local edited = answered(list, first, "more")
      edited[2] = { role = "assistant", content = "a summary" }
      local second = ask(edited)
      assert.same(tokenizer:encode_chat(edited, { add_generation_prompt = true }), second.prompt_token_ids)
      local third = ask(answered(list, first, "again"))
      assert.equal(#ids_of(first), tables.common_length(ids_of(first), third.prompt_token_ids))
      ask(api.user("two"), { n = 2 })
    end)[1]
    assert.same({ 4, 40 }, { sample.sequences, #sample.tokens })
    assert_on_policy(sample)
  end)

  it("joins completions that go on from the text so far", function()
    local sample = play(function(ask)
      local first = ask("one", { stop_token_ids = json.array() })
      local second = ask("one" .. tokenizer:decode(first.choices[1].token_ids) .. " two")
      assert.same(tables.extend(ids_of(first), tokenizer:encode(" two")), second.choices[1].prompt_token_ids)
    end)[1]
    assert.equal(1, sample.sequences)
    assert_on_policy(sample)
  end)

  it("joins a tool's result to the call as the model wrote it, while the prompt still shows its reasoning", function()
    local reply = '<think>hm</think><tool_call>{ "name":"add","arguments":{"x":1} }</tool_call>'
    local engine = api.scripted(tokenizer, { reply, "2", "3", "4" })
    play(function(ask)
      local list, more = api.user("one"), { tools = api.TOOLS, max_tokens = 150 }
      local message = ask(list, more).choices[1].message
      tables.extend(list, { message, { role = "tool", tool_call_id = message.tool_calls[1].id, content = "2" } })
      ask(answered(list, ask(list, more), "next"), more)
      message.reasoning, message.reasoning_content = nil, nil
      ask(list, more)
    end, { ignore_eos = false }, engine)
    assert.equal(
      engine.prompts[1] .. reply .. "<|im_end|>\n<|im_start|>tool\n2<|im_end|>\n<|im_start|>assistant\n",
      engine.prompts[2]
    )
    assert.same({}, { engine.prompts[3]:find("hm"), (engine.prompts[4]:find("hm")) })
  end)

  it("goes on from the choice whose reasoning comes back, and is not misled by words that repeat it", function()
    local call = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    local engine = api.scripted(tokenizer, { call, "<think>one</think>" .. call, "<think>one</think>2", "3" })
    play(function(ask)
      local list, more = api.user("one"), { tools = api.TOOLS, max_tokens = 90 }
      local message = ask(list, tables.overlay({ n = 2 }, more)).choices[2].message
      tables.extend(list, { message, { role = "tool", content = "2" } })
      ask(answered(list, ask(list, more), "next"), more)
    end, { ignore_eos = false, max_new_tokens = 400 }, engine)
    assert.matches("<think>one</think><tool_call>", engine.prompts[3])
    assert.is_nil(engine.prompts[4]:find("<think>"))
  end)

  it("goes on from a reply that the template would not take back", function()
    local strict = "{% for m in messages if not m.content %}{{ raise_exception('empty') }}{% endfor %}"
    local engine = api.scripted(chats.tokenizer(strict .. api.TEMPLATE), { "", "yes" })
    local sample = play(function(ask)
      ask(answered(api.user("one"), ask(api.user("one")), "more"))
    end, { ignore_eos = false }, engine)[1]
    assert.same({ "yes", 1 }, { sample.text, sample.sequences })
  end)

  it("shows rewards the whole of a call whose start was required", function()
    local sample = play(function(ask)
      ask(api.user("one"), { tools = api.TOOLS, tool_choice = "required", max_tokens = 99 })
    end, { ignore_eos = false }, api.scripted(tokenizer, { 'add", "arguments": {}}</tool_call>' }))[1]
    assert.same({ "add" }, tables.pluck(rille.rollout.tool_calls(sample), "name"))
  end)

  it("keeps the activations of all its sequences", function()
    local engine = rille.rollout.new(model, tokenizer, { keep_activations = 100 })
    local sample = play(function(ask)
      ask("one")
      ask("two")
    end, nil, engine)[1]
    local groups = { { prompt = { 1 }, completions = { sample.tokens }, inserts = { sample.inserts } } }
    model:completion_logprobs(groups, { activations = engine.activations })
    assert.equal(2 * (3 + 7), engine:stats().reused_tokens)
  end)

  it("cuts off an agent that fails for lack of tokens, and tells that from a short last reply", function()
    local sample = play(function(ask)
      while ask("a").choices[1] do
        async.sleep(0)
      end
    end, { max_new_tokens = 10 })[1]
    assert.same({ 10, "length", true }, { #sample.tokens, sample.finish, sample.has_run_out })
    assert.is_true(play(function(ask)
      assert(ask("a").choices[1].finish_reason == "stop")
    end, { max_new_tokens = 3 })[1].has_run_out)
    assert.is_nil(play(function(ask)
      ask("a")
    end)[1].has_run_out)
  end)

  it("leaves an episode unscored in which no call is answered", function()
    for cause, agent in pairs({
      ["no call"] = function()
        return 1
      end,
      ["fills the model's context"] = function(ask)
        return ask(("a"):rep(2000)).choices[1]
      end,
    }) do
      local sample = play(agent)[1]
      assert.matches(cause, sample.timed_out)
      assert.same({ 1 }, { #sample.tokens, sample.result })
    end
  end)

  it("gives the same samples whatever the order of arrival, and another for each episode and repeat", function()
    local function run()
      local samples = play(function(ask)
        local texts = async.map({ "a", "b", "c" }, function(text)
          async.sleep(math.random() * 0.02)
          local first = ask(api.user(text))
          async.sleep(math.random() * 0.02)
          return ask(answered(api.user(text), first, "more")).choices[1].token_ids
        end)
        return { texts, ask(api.user("d")).choices[1].token_ids, ask(api.user("d")).choices[1].token_ids }
      end, { n = 4 })
      for _, sample in ipairs(samples) do
        sample.turns = nil
      end
      return samples
    end
    local samples = run()
    assert.same(samples, run())
    assert.not_same(samples[1].result[2], samples[2].result[2])
    assert.not_same(samples[1].result[2], samples[1].result[3])
    assert_on_policy(samples[3])
  end)

  it("has a key of its own, and ends with its episode", function()
    local seen = {}
    play(function(ask, episode)
      seen[episode.member] = { episode:endpoint() }
      ask("a")
      local own, other = seen[episode.member], seen[3 - episode.member]
      if episode.member == 1 then
        assert.equal(401, select(2, api.request(own[1] .. "/models", nil, api.with_key(other[2]))).status)
        repeat
          local _, reply = api.request(other[1] .. "/models", nil, api.with_key(other[2]))
        until reply.status == 404
      end
    end, { n = 2 })
    assert.equal("unreachable", select(2, async.request(seen[1][1] .. "/models", { direct = true })).kind)
  end)

  it("counts all calls against the episode's tokens", function()
    local sample = play(function(ask)
      assert.equal(8, #ask("a").choices[1].token_ids)
      assert.equal(2, #ask("b").choices[1].token_ids)
      return ask("c").error.code
    end, { max_new_tokens = 10 })[1]
    assert.same({ "episode_tokens_exceeded", "length" }, { sample.result, sample.finish })
  end)

  it("records nothing of a call that its agent gives up, and stops the episode's clock meanwhile", function()
    local slow = rille.models.load(fixtures.path("llama"))
    local blocks, first, is_slow = slow._network.blocks, slow._network.blocks[1], true
    blocks[1] = function(...)
      async.sleep(is_slow and 0.05 or 0)
      return first(...)
    end
    local sample = play(function(ask)
      assert.is_false(async.timeout(1, ask, "a", { max_tokens = 200 }))
      is_slow = false
      ask("a")
    end, nil, rille.rollout.new(slow, tokenizer), 0.5)[1]
    assert.same(
      play(function(ask)
        ask("a")
      end)[1],
      sample
    )
  end)

  it("fails the episode if a pass fails, though the agent carries on", function()
    local broken = rille.models.load(fixtures.path("llama"))
    select(2, broken:parameters()()):detach():fill_(0 / 0)
    refuses("NaN", play, function(ask)
      return ask("a").error.type
    end, nil, rille.rollout.new(broken, tokenizer))
  end)
end)

describe("an agent that rewrites its history", function()
  local agent = files.write(
    "agent.lua",
    [[return function(episode)
      local url, key = episode:endpoint()
      local score = 0
      for _, text in ipairs({ "b", "a" }) do
        rille.async.sleep(require("luv").hrtime() % 7 / 1000)
        local body = rille.json.encode({ messages = { { role = "user", content = text } }, max_tokens = 4 })
        local headers = { Authorization = "Bearer " .. key }
        local reply = rille.async.request(url .. "/chat/completions", { body = body, headers = headers, direct = true })
        score = score + select(2, rille.json.decode(reply.body).choices[1].message.content:gsub("%l", ""))
      end
      return score / 8
    end]]
  )

  it("is scored by rille eval", function()
    local data = files.write("rows.jsonl", '{"prompt": "a"}\n')
    local child =
      command.run({ "eval", fixtures.path("llama"), "--data", data, "--episode", agent, "--reward=episode" })
    assert.matches("unscored +0 of 1", child.stdout .. child.stderr)
  end)

  for _, recipe in ipairs({ "grpo", "ppo" }) do
    it("learns in both of its sequences with " .. recipe .. ", on policy and to the same bits", function()
      local function run()
        local options = { episode = agent, reward = "episode", steps = 30, ["max-new-tokens"] = 8 }
        return recipes.lines(recipes.complete(recipe, options).out .. "/metrics.jsonl", "reward")
      end
      local steps = run()
      assert.is_true(steps[1].reward < 0.3 and steps[30].reward > 0.6)
      for _, line in ipairs(steps) do
        assert.same({ 0, 2 }, { line.logprob_mismatch, line.turns })
      end
      assert.same(steps, run())
    end)
  end
end)
