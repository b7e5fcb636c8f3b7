local async = require("rille.base.async")
local command = require("support.command")
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")
local tokenizers = require("support.tokenizers")

local FOLDER = fixtures.path("llama")
local OPTIONS = { n = 3, max_new_tokens = 40, ignore_eos = true, seed = 5 }

local function joined(...)
  local ids = {}
  for _, list in ipairs({ ... }) do
    table.move(list, 1, #list, #ids + 1, ids)
  end
  return ids
end

-- Three turns, whose lengths and replies depend on what was sampled.
local function player(pause)
  return function(episode)
    local length = 5
    for _ = 1, 3 do
      local last = episode:generate({ max_new_tokens = length }).tokens[length]
      pause()
      episode:append(rille.full({ 1 + last % 20 }, last):totable())
      length = 1 + last % 17
    end
    return length
  end
end
local play = player(function() end)

describe("an episode", function()
  local model, tokenizer = rille.models.load(FOLDER), rille.tokenizer.load(FOLDER)
  local engine = rille.rollout.new(model, tokenizer)

  it("draws what one call of generate draws, if nothing is added between its turns", function()
    local plain = engine:generate({ "a", "bc" }, OPTIONS)
    local samples = engine:episodes({ "a", "bc" }, function(episode)
      episode:generate({ max_new_tokens = 17 })
      episode:generate()
    end, OPTIONS)
    for i, sample in ipairs(samples) do
      assert.same({ plain[i].tokens, plain[i].logprobs, {} }, { sample.tokens, sample.logprobs, sample.inserts })
      assert.near(plain[i].entropy, sample.entropy, 1e-9)
    end
  end)

  it("samples every turn with the call's min_p", function()
    local greedy = engine:generate({ "a" }, { max_new_tokens = 12, ignore_eos = true, temperature = 0 })[1]
    local sample = engine:episodes({ "a" }, function(episode)
      episode:generate({ max_new_tokens = 5 })
      episode:generate()
    end, { max_new_tokens = 12, ignore_eos = true, min_p = 1 })[1]
    assert.same(greedy.tokens, sample.tokens)
  end)

  it("keeps the sampled ids apart from a tool's, and training gives their very log-probs", function()
    local prompt, turns = { 9, 8, 7 }, {}
    local sample = engine:episodes({ prompt }, function(episode)
      turns[1] = episode:generate({ max_new_tokens = 30 })
      episode:append("tool")
      turns[2] = episode:generate({ max_new_tokens = 4 })
      episode:append("never read")
    end, { temperature = 50, ignore_eos = true })[1]
    assert.not_same(turns[1].tokens, tokenizer:encode(tokenizer:decode(turns[1].tokens)))
    assert.same(joined(turns[1].tokens, turns[2].tokens), sample.tokens)
    assert.same({ [31] = tokenizer:encode("tool") }, sample.inserts)
    assert.same({ "assistant", "tool" }, { sample.turns[1].role, sample.turns[2].text })
    assert.equal(turns[2].text, sample.text)

    local batch = rille.rl.micro_batches({ { prompt = prompt, samples = { sample } } }, 100)[1]
    assert.equal(3 + 34 + #sample.inserts[31], batch.tokens)
    assert.same(sample.logprobs, model:completion_logprobs(batch.groups, { temperature = 50 }):totable())
    local whole = joined(prompt, turns[1].tokens, sample.inserts[31], turns[2].tokens)
    local all = model:logprobs({ whole }, { temperature = 50 }):totable()
    assert.same(turns[2].logprobs, { unpack(all, #all - 3) })
  end)

  it("reads only what is new in each turn, and a prompt once for its group", function()
    local fresh = rille.rollout.new(model, tokenizer)
    fresh:episodes({ { 1, 2, 3, 4, 5 } }, function(episode)
      episode:generate({ max_new_tokens = 20 })
      episode:append({ 6, 7 })
      episode:generate()
    end, OPTIONS)
    -- A turn's last token is read with the reply.
    assert.same({ 5 + 3 * (1 + 2), 0 }, { fresh:stats().prefill_tokens, fresh:stats().cache_used })
  end)

  it("runs beside hundreds of others, in shared passes", function()
    local fresh = rille.rollout.new(model, tokenizer, { max_sequences = 300 })
    local samples = fresh:episodes({ "x" }, function(episode)
      episode:generate({ max_new_tokens = 2 })
      episode:append("y")
      episode:generate({ max_new_tokens = 2 })
    end, { n = 300, ignore_eos = true })
    assert.same({ 300, 1200, 4 }, { #samples, fresh:stats().tokens, fresh:stats().passes })
  end)

  it("gives the same samples however tools are delayed, and when the cache is too small to keep its turns", function()
    local prompts = { "one", "and two", "and a third" }
    local expected = engine:episodes(prompts, play, OPTIONS)
    local late = player(function()
      async.sleep(math.random() * 0.01)
    end)
    local roomy = rille.rollout.new(model, tokenizer, { use_graph_capture = true })
    local cramped = rille.rollout.new(model, tokenizer, { cache_tokens = 160 })
    assert.same(expected, roomy:episodes(prompts, late, OPTIONS))
    assert.same(expected, cramped:episodes(prompts, late, OPTIONS))
    assert.is_true(cramped:stats().prefill_tokens > roomy:stats().prefill_tokens)
    assert.is_true(cramped:stats().cache_peak <= 160)
  end)

  it("lets other episodes go on while a tool waits", function()
    local gate, order = async.channel(1), {}
    engine:episodes({ "a" }, function(episode)
      episode:generate({ max_new_tokens = 1 })
      if episode.member == 1 then
        gate:receive()
      end
      episode:generate()
      order[#order + 1] = episode.member
      gate:close()
    end, { n = 2, ignore_eos = true })
    assert.same({ 2, 1 }, order)
  end)

  it("ends as cut off when its tokens or the context run out", function()
    local function endless(reply)
      return engine:episodes({ "a" }, function(episode)
        while true do
          episode:generate({ max_new_tokens = 4 })
          episode:append(rille.full({ reply }, 9):totable())
        end
      end, { max_new_tokens = 10, ignore_eos = true })[1]
    end
    assert.same({ 10, "length" }, { #endless(1).tokens, endless(1).finish })
    assert.same({ 6, "length" }, { #endless(model.max_length - 7).tokens, endless(model.max_length).finish })
  end)

  it("goes on from its last whole turn after one is cancelled", function()
    local function second_turn(is_interrupted)
      return engine:episodes({ "a" }, function(episode)
        episode:generate({ max_new_tokens = 3 })
        if is_interrupted then
          local turn = async.spawn(episode.generate, episode)
          async.spawn(turn.cancel, turn)
          assert.is_false(pcall(turn.await, turn))
        end
        episode:append("b")
        episode:generate()
      end, OPTIONS)
    end
    assert.same(second_turn(false), second_turn(true))
  end)

  it("raises the first error, ends the other episodes and frees their cache", function()
    local fresh = rille.rollout.new(model, tokenizer)
    assert.error_matches(function()
      fresh:episodes({ "a" }, function(episode)
        episode:generate({ max_new_tokens = 2 })
        assert(episode.member ~= 3, "the tool broke")
        async.sleep(1000)
      end, OPTIONS)
    end, "the tool broke")
    assert.equal(0, fresh:stats().cache_used)
  end)

  it("frees the cache of a turn that outlives it, whether that ends with it or later", function()
    for _, length in ipairs({ 1, 30 }) do
      local fresh, turn = rille.rollout.new(model, tokenizer), nil
      fresh:episodes({ "a" }, function(episode)
        episode:generate({ max_new_tokens = 1 })
        turn = async.spawn(episode.generate, episode, { max_new_tokens = length })
        fresh:generate({ "b" }, { max_new_tokens = 1 })
      end, { ignore_eos = true })
      turn:await()
      assert.equal(0, fresh:stats().cache_used)
    end
  end)

  it("refuses misuse", function()
    local function refuses_in(text, body, prompt)
      refuses(text, engine.episodes, engine, { prompt or "a" }, body)
    end
    local kept
    refuses_in("never called the model", function(episode)
      kept = episode
    end)
    refuses("the episode is over", kept.generate, kept)
    refuses_in("temperature", function(episode)
      episode:generate({ temperature = 0 })
    end)
    refuses_in("token 1 must be an integer", function(episode)
      episode:append({ 1e6 })
    end)
    local function add(content)
      return function(episode)
        episode:add_message({ role = "tool", content = content })
      end
    end
    refuses_in("with text for both", add(4))
    refuses_in("use append", add("4"))
    refuses_in("has not answered yet", add("4"), { messages = { { role = "user", content = "a" } } })
  end)
end)

describe("an episode's messages", function()
  local template = fs.read("tests/fixtures/templates/agent.jinja")
  local folder = fixtures.copy("llama")
  fs.write(folder .. "/chat_template.jinja", template)
  local model, tokenizer = rille.models.load(folder), rille.tokenizer.load(folder)
  local tools = rille.json.decode([[
    [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties":
      {"port": {"type": "string"}, "day": {"type": "integer"}}}}}]
  ]])
  local conversation = { messages = { { role = "user", content = "When?" } }, tools = tools }

  local function converse(engine)
    return engine:episodes({ conversation }, function(episode)
      episode:generate({ max_new_tokens = 2 })
      episode:add_message({ role = "tool", content = "9" })
      episode:add_message({ role = "tool", content = "21" })
      episode:generate({ max_new_tokens = 2 })
    end)[1]
  end

  it("follow the sampled turn as the template writes them, after a prompt with the tools in their order", function()
    local sample = converse(rille.rollout.new(model, tokenizer))
    assert.equal("<|im_end|>\nresults: <9> <21>\n", tokenizer:decode(sample.inserts[3]))
    local options = { tools = tools, add_generation_prompt = true }
    assert.matches("^use tide%(port%?: string, day%?: integer%)", tokenizer:chat(conversation.messages, options))
    local prompt = tokenizer:encode_chat(conversation.messages, options)
    local groups = { { prompt = prompt, completions = { sample.tokens }, inserts = { sample.inserts } } }
    assert.same(sample.logprobs, model:completion_logprobs(groups):totable())
  end)

  it("do not repeat an end token that the model wrote", function()
    local prompt = tokenizer:encode_chat(conversation.messages, { tools = tools, add_generation_prompt = true })
    local optimizer = rille.optim.adamw(model, { lr = 0.05 })
    for _ = 1, 20 do
      (-model:completion_logprobs({ { prompt = prompt, completions = { { tokenizer.eos_id } } } })):sum():backward()
      optimizer:step()
    end
    local sample = converse(rille.rollout.new(model, tokenizer))
    assert.equal(tokenizer.eos_id, sample.tokens[1])
    assert.equal("\nresults: <9> <21>\n", tokenizer:decode(sample.inserts[2]))
  end)

  it("need a tokenizer with a template", function()
    local engine = rille.rollout.new(model, tokenizers.load("gpt2"))
    refuses("has no chat template", engine.episodes, engine, { conversation }, play)
  end)
end)

describe("a recipe with --episode", function()
  local EPISODE = files.write(
    "episode.lua",
    [[
    local async, delay = require("rille.base.async"), tonumber(os.getenv("DELAY") or 0)
    math.randomseed(require("luv").hrtime())
    return function(episode)
      local first = episode:generate({ max_new_tokens = 3 })
      async.sleep(math.random() * delay)
      episode:add_message({ role = "tool", content = episode.row.answer .. #first.text })
      local text = episode:generate({ max_new_tokens = 3 }).text
      return select(2, text:gsub("%l", "")) / math.max(#text, 3)
    end]]
  )

  it("learns on policy, to the same bits however the tools' replies are delayed", function()
    local function run(delay)
      local flags = { episode = EPISODE, reward = "episode", steps = 15, ["eval-data"] = recipes.DATA }
      flags["keep-activations"] = 0
      local child = recipes.run("grpo", flags, { env = { DELAY = delay } })
      assert.equal(0, child.status, child.stderr)
      return child.out
    end
    local prompt, late = run("0"), run("0.02")
    local lines = recipes.lines(prompt .. "/metrics.jsonl", "reward")
    assert.is_true(lines[15].reward > lines[1].reward + 0.3)
    for _, line in ipairs(lines) do
      assert.same({ 0, 2 }, { line.logprob_mismatch, line.turns })
    end
    assert.same(lines, recipes.lines(late .. "/metrics.jsonl", "reward"))
    for _, name in ipairs({ "samples.jsonl", "final/model.safetensors" }) do
      assert.is_true(fs.read(prompt .. "/" .. name) == fs.read(late .. "/" .. name), name)
    end
    assert.equal("tool", recipes.lines(prompt .. "/samples.jsonl")[1].turns[2].role)
  end)

  it("names the file and the row when an episode fails, and saves the steps before", function()
    local path = files.write("episode.lua", "return function(e) e:generate() assert(e.step < 2, 'no tide') end")
    local child = recipes.run("grpo", { episode = path })
    assert.equal(1, child.status)
    assert.matches("train.csv:%d: the episode .*episode.lua failed: .*no tide", child.stderr)
    assert.same({ "step-1" }, fs.list(child.out .. "/checkpoints"))
    local empty = recipes.run("grpo", { episode = files.write("episode.lua", "return {}") })
    assert.matches("must return function%(episode%)", empty.stderr)
  end)

  it("gives no traceback when one episode fails among hundreds that wait", function()
    local path = files.write("episode.lua", "return function(e) rille.async.sleep(e.key == 80 and 0 or 60) error() end")
    local child = recipes.run("grpo", { episode = path, ["batch-size"] = 80 })
    assert.matches("episode.lua failed", child.stderr)
    assert.not_matches("traceback", child.stderr)
  end)

  it("does not train on a tool that Ctrl-C ended, and resumes to the bits of an unbroken run", function()
    local path = files.write(
      "episode.lua",
      [[return function(e)
        e:generate({ max_new_tokens = 2 })
        local is_hit = os.getenv("TRAP") and e.step == 2 and e.key == 1 and e.member == 1
        e:append(rille.async.exec({ "sh", "-c", is_hit and "kill -INT $PPID $$" or "echo 7" }).stdout .. "=")
        e:generate()
      end]]
    )
    local child = recipes.run("grpo", { episode = path, steps = 3 }, { env = { TRAP = "1" } })
    assert.equal(130, child.status, child.stderr)
    assert.same({ "step-1" }, fs.list(child.out .. "/checkpoints"))
    assert.equal(0, command.run({ "run", "grpo", "--resume", "--out", child.out }).status)
    local unbroken = recipes.complete("grpo", { episode = path, steps = 3 })
    for _, name in ipairs({ "/samples.jsonl", "/final/model.safetensors" }) do
      assert.is_true(fs.read(child.out .. name) == fs.read(unbroken.out .. name), name)
    end
  end)

  it("gives the template the file's tools, or a row's own", function()
    local model = fixtures.copy("llama")
    fs.write(model .. "/chat_template.jinja", "{{ tools | tojson }}{{ messages[0].content }}")
    local episode = files.write(
      "episode.lua",
      [[return { tools = rille.json.decode('[{"z": 1, "a": 2}]'), play = function(e) e:generate() end }]]
    )
    local data = files.write(
      "rows.jsonl",
      '{"messages": [{"role": "user", "content": "1"}], "tools": [{"y": 1, "b": 2}]}\n'
        .. '{"messages": [{"role": "user", "content": "2"}]}\n'
    )
    local flags = { model = model, episode = episode, data = data, ["group-size"] = 1, lr = false, steps = 1 }
    local samples = recipes.lines(recipes.complete("rollout", flags).out .. "/samples.jsonl")
    assert.same({ '[{"y": 1, "b": 2}]1', '[{"z": 1, "a": 2}]2' }, { samples[1].prompt, samples[2].prompt })
  end)
end)

describe("a reward", function()
  it("gets the row's tools, which give a call's arguments their types", function()
    local data = files.write(
      "rows.jsonl",
      '{"prompt": "u", "tools": [{"name": "f", "parameters": {"properties": {"x": {"type": "number"}}}}]}\n'
    )
    local reward = files.write(
      "reward.lua",
      [[return function(sample)
        sample.text = "<tool_call><function=f><parameter=x>0.5</parameter></function>"
        return rille.rollout.tool_calls(sample)[1].arguments.x
      end]]
    )
    local flags = { data = data, reward = reward, ["group-size"] = 1, lr = false, steps = 1 }
    assert.equal(0.5, recipes.lines(recipes.complete("rollout", flags).out .. "/samples.jsonl")[1].reward)
  end)
end)

describe("the calculator example", function()
  local example = dofile("examples/calculator/episode.lua")

  -- What the tool tells a model that writes this call, and then an answer.
  local function reply_to(name, expression)
    local call, replies = rille.json.encode({ name = name, arguments = { expression = expression } }), {}
    example.play({
      generate = function()
        return { text = replies[1] and "Done." or "<tool_call>" .. call .. "</tool_call>" }
      end,
      add_message = function(_, message)
        table.insert(replies, message.content)
      end,
    })
    assert.equal(1, #replies)
    return replies[1]
  end

  it("works out arithmetic, and runs nothing else", function()
    assert.equal("100659", reply_to("calculator", "3471 * 29"))
    assert.equal("-3.5", reply_to("calculator", "1 - 2 - (3 + 2) * -1.5 / -3"))
    for _, expression in ipairs({ "os.exit(3)", "1 / 0", "1 +", "", 5, ("("):rep(1e4) .. "1" .. (")"):rep(1e4) }) do
      assert.matches("^error: ", reply_to("calculator", expression))
    end
    assert.matches("^error: the only tool", reply_to("shell", "1"))
  end)

  it("goes through its documented commands", function()
    local folder = files.folder()
    assert.equal(0, command.run({ "run", "examples/calculator/write_data.lua", folder }).status)
    local warm = files.folder() .. "/warm"
    local data = folder .. "/warm_start.jsonl"
    local sft = command.run({ "run", "sft", "--model", FOLDER, "--data", data, "--steps", "1", "--out", warm })
    assert.equal(0, sft.status, sft.stderr)
    local flags = { model = warm .. "/final", data = folder .. "/train.jsonl", reward = "number", steps = 1 }
    flags.episode = "examples/calculator/episode.lua"
    assert.equal(1, recipes.lines(recipes.complete("grpo", flags).out .. "/metrics.jsonl")[1].turns)
  end)
end)
