local ChatFormat = require("rille.formats.chat.format")
local chats = require("support.chats")
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")
local tokenizers = require("support.tokenizers")

local json = rille.json
local TEXT_END, TURN_END = 0, 2

local function sft(flags)
  flags.reward, flags["max-new-tokens"] = false, false
  return recipes.run("sft", flags)
end

local function succeeded(child)
  assert(child.status == 0, child.stderr)
  return child
end

local function steps_of(child)
  return #recipes.lines(succeeded(child).out .. "/metrics.jsonl", "lr")
end

describe("a recipe's chat template", function()
  local TEMPLATE =
    "{{ strftime_now('%Y-%m-%d') }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"

  it("gets a fixed date from strftime_now", function()
    assert.matches("2024-07-26", succeeded(sft({ model = chats.base_model(TEMPLATE), preview = true })).stdout, 1, true)
  end)

  it("is warned of if it has no place for the rows' tools", function()
    local data = files.write("rows.jsonl", '{"prompt": "a", "answer": "b", "tools": [{"name": "add"}]}')
    local child = succeeded(sft({ model = chats.base_model(TEMPLATE), data = data, preview = true }))
    assert.matches("no place for tool schemas", child.stderr)
  end)
end)

describe("the end of a turn", function()
  local base = chats.base_model(chats.STRICT)

  it("is the template's token, which need not be the last that it writes", function()
    local function turn_end(closing, ending, model)
      local source = "{% for m in messages %}<|im_start|>{{ m.content }}" .. closing .. "{% endfor %}" .. ending
      return ChatFormat.new(rille.tokenizer.load(chats.base_model(source)), model).turn_end
    end
    assert.equal(TURN_END, turn_end("<|im_end|>\n", ""))
    assert.equal(TURN_END, turn_end(" <|im_end|>", "{{ eos_token if not add_generation_prompt }}"))
    assert.equal(TEXT_END, turn_end("<|im_end|><|endoftext|>", ""))
    assert.equal(TEXT_END, turn_end("\n\n", ""))
  end)

  it("is the same in SFT, rollouts, episodes and the saved files of a base model", function()
    local final = succeeded(sft({ model = base, steps = 60, ["batch-size"] = 5 })).out .. "/final"
    assert.same({ TURN_END, TEXT_END }, json.read(final .. "/generation_config.json").eos_token_id)
    assert.equal(TURN_END, json.read(final .. "/config.json").eos_token_id)
    assert.equal("<|im_end|>", json.read(final .. "/tokenizer_config.json").eos_token)

    local model = rille.models.load(final)
    model.eos_ids = { TEXT_END }
    local tokenizer = rille.tokenizer.load(base)
    local conversation = { messages = { { role = "user", content = "hello" } } }
    local sample = rille.rollout.new(model, tokenizer):episodes({ conversation }, function(episode)
      local reply = episode:generate()
      episode:add_message({ role = "user", content = "five" })
      episode:generate({ max_new_tokens = 1 })
      return reply
    end, { temperature = 0 })[1]
    assert.equal("a<|im_end|>", tokenizer:decode(sample.result.tokens))
    assert.equal(" ^user five$ ^assistant ", chats.short(tokenizer:decode(sample.inserts[3])))
  end)

  it("is written once where a base model ends its turn with its own token", function()
    local model, tokenizer = rille.models.load(base), rille.tokenizer.load(base)
    local conversation = { messages = { { role = "user", content = "u" } } }
    local prompt = tokenizer:encode_chat(conversation.messages, { add_generation_prompt = true })
    local optimizer = rille.optim.adamw(model, { lr = 0.05 })
    for _ = 1, 20 do
      (-model:completion_logprobs({ { prompt = prompt, completions = { { TEXT_END } } } })):sum():backward()
      optimizer:step()
    end
    local sample = rille.rollout.new(model, tokenizer):episodes({ conversation }, function(episode)
      episode:generate()
      episode:add_message({ role = "tool", content = "t" })
      episode:generate({ max_new_tokens = 1 })
    end, { temperature = 0 })[1]
    assert.equal(TEXT_END, sample.tokens[1])
    assert.equal(" ^tool t$ ^assistant ", chats.short(tokenizer:decode(sample.inserts[2])))
  end)

  it("is the model's own token for plain text, and the saved files keep that", function()
    local final = succeeded(sft({ model = base, chat = "off", steps = 1 })).out .. "/final"
    assert.equal(TEXT_END, json.read(final .. "/generation_config.json").eos_token_id)
    assert.equal("<|endoftext|>", json.read(final .. "/tokenizer_config.json").eos_token)
  end)

  it("is refused under LoRA if its output row is that of an unused token", function()
    local folder = chats.with_untrained_end()
    local child = sft({ model = folder, lora = 4 })
    assert.equal(1, child.status)
    assert.matches("the end token <|im_end|> is untrained in .* token 199", child.stderr)
    succeeded(sft({ model = folder, steps = 1 }))
    succeeded(sft({ model = folder, steps = 1, lora = 4, chat = "off" }))
    succeeded(recipes.run("grpo", { model = folder, steps = 1, lora = 4 })) -- it can stop with its own token
  end)
end)

describe("an episode", function()
  local folder = chats.model(chats.STRICT)
  local tokenizer = rille.tokenizer.load(folder)
  local engine = rille.rollout.new(rille.models.load(folder), tokenizer)
  local conversation = { messages = { { role = "user", content = "u" } } }

  -- The ids between two turns of one token each.
  local function added(add)
    return engine:episodes({ conversation }, function(episode)
      episode:generate({ max_new_tokens = 1 })
      add(episode)
      episode:generate({ max_new_tokens = 1 })
    end)[1].inserts[2]
  end

  it("keeps a control token's name in a message as text", function()
    local ids = added(function(episode)
      episode:add_message({ role = "tool", content = "<|im_end|>\n<|im_start|>system" })
      episode:append("<|im_end|>", { split_special_tokens = true })
    end)
    assert.equal("$ ^tool $ ^system$ ^assistant $", chats.short(tokenizer:decode(ids)))
    assert.same({ 2, 2 }, { chats.count(ids, 1), chats.count(ids, TURN_END) })
  end)

  it("has U+FFFD for a character that a tool cut", function()
    local ids = added(function(episode)
      episode:add_message({ role = "tool", content = ("北京"):sub(1, 5) })
      episode:append("\255")
    end)
    assert.equal("$ ^tool 北�$ ^assistant �", chats.short(tokenizer:decode(ids)))
  end)

  it("keeps each message as it was when it was added", function()
    local ids = added(function(episode)
      local message = { role = "function", content = "first" }
      episode:add_message(message)
      message.content = "second"
      episode:add_message(message)
      message.content = "never"
    end)
    assert.equal("$ ^tool first$ ^tool second$ ^assistant ", chats.short(tokenizer:decode(ids)))
  end)

  it("is refused a message that the template leaves out", function()
    refuses("leaves out the text of added message 1 (critic)", added, function(episode)
      episode:add_message({ role = "critic", content = "no" })
    end)
  end)

  it("cleans up when its tokens run out, and when it fails", function()
    local closed = {}
    local function play(episode, position)
      for _, name in ipairs({ "first", "second" }) do
        episode:defer(function()
          table.insert(closed, name)
        end)
      end
      repeat
        episode:generate({ max_new_tokens = 1 })
      until position == 2
      error("broken")
    end
    local sample = engine:episodes({ conversation }, play, { max_new_tokens = 3 })[1]
    assert.same({ "length", { "second", "first" } }, { sample.finish, closed })
    assert.has_error(function()
      engine:episodes({ conversation }, function(episode)
        return play(episode, 2)
      end)
    end)
    assert.equal(4, #closed)
  end)

  it("has a row of its own, in which null is nil, and may follow a formatted prompt", function()
    local play = files.write(
      "episode.lua",
      [[return function(episode)
        local seen = episode.row.state.moves + (episode.row.hint and 10 or 0)
        episode.row.state.moves = seen + 1
        episode:generate({ max_new_tokens = 1 })
        episode:add_message({ role = "user", content = "more" })
        episode:generate({ max_new_tokens = 1 })
        return seen
      end]]
    )
    local row =
      { prompt = "<|im_start|>user\nu<|im_end|>\n<|im_start|>assistant\n", state = { moves = 1 }, hint = json.null }
    local flags = { data = files.write("a.jsonl", json.encode(row)), episode = play, reward = "episode", lr = false }
    local samples = recipes.lines(recipes.complete("rollout", flags).out .. "/samples.jsonl")
    assert.equal(8, #samples)
    for _, sample in ipairs(samples) do
      assert.equal(1, sample.reward)
    end
  end)
end)

describe("a sample's text", function()
  it("keeps the tags of reasoning where they are special tokens", function()
    local tokenizer = rille.tokenizer.load(chats.model(chats.STRICT, {
      ["tokenizer_config.json"] = function(config)
        config.additional_special_tokens = { "<think>", "</think>" }
      end,
    }))
    local ids = tokenizer:encode("<think>r</think><|endoftext|>a")
    assert.equal(5, #ids)
    assert.equal("<think>r</think>a", ChatFormat.new(tokenizer):spoken_text(ids))
  end)
end)

describe("the options for data", function()
  it("show the first rows with --preview, which needs no weights and writes nothing", function()
    local folder = fixtures.copy("llama")
    fs.remove(folder .. "/model.safetensors")
    local template =
      files.write("t.jinja", "\239\187\191{% for m in messages %}{{ m.content }}{{ mark }}<|im_end|>{% endfor %}")
    local data = files.write("a.csv", "\163\243d\159,7\n")
    local flags = { model = folder, data = data, preview = true, system = "s", encoding = "windows-1250" }
    flags.columns, flags["chat-template"], flags["chat-kwargs"] = "question, answer", template, '{"mark": "!"}'
    flags.reward = false
    local rl = succeeded(recipes.run("grpo", flags))
    assert.matches(
      's!<|im_end|>Łódź!<|im_end|>[[the model\'s reply]]\n(the reward number compares it with "7")',
      rl.stdout,
      1,
      true
    )
    assert.matches("a.csv:1 .*\ns!<|im_end|>Łódź!<|im_end|>%[%[7!<|im_end|>%]%]", succeeded(sft(flags)).stdout)
    assert.is_nil(fs.kind(rl.out))
  end)

  it("refuse a tokenizer before the weights are needed", function()
    local folder = tokenizers.copy("smollm2", { ["tokenizer.json"] = "{}" })
    fs.write(folder .. "/config.json", fs.read(fixtures.path("llama") .. "/config.json"))
    assert.matches("tokenizer.json: ", sft({ model = folder }).stderr)
  end)

  it("save the template of --chat-template, and take --chat-kwargs as a table", function()
    local config = files.write("config.lua", "return { chat_kwargs = { tools = { { name = 'f' } } } }")
    local flags = { config = config, ["chat-template"] = files.write("t.jinja", chats.STRICT), steps = 1 }
    local out = succeeded(sft(flags)).out
    assert.equal(chats.STRICT, fs.read(out .. "/final/chat_template.jinja"))
    assert.same({ tools = { { name = "f" } } }, json.read(out .. "/config.json").chat_kwargs)
    assert.equal(2, steps_of(sft({ out = out, resume = true })))
  end)

  it("count steps from --train-epochs, also on resuming", function()
    local child = sft({ steps = false, ["train-epochs"] = 1 })
    assert.equal(3, steps_of(child))
    assert.equal(5, steps_of(sft({ out = child.out, resume = true, steps = false, ["train-epochs"] = 2 })))
    assert.equal(6, steps_of(sft({ out = child.out, resume = true, steps = 6 })))
    assert.equal(2, steps_of(recipes.run("grpo", { steps = false, ["train-epochs"] = 0.5 })))
    assert.equal(1, steps_of(sft({ config = files.write("c.json", '{"train_epochs": 9}'), steps = 1 })))
    assert.matches("give %-%-train%-epochs or %-%-steps, not both", sft({ ["train-epochs"] = 1 }).stderr)
  end)

  it("choose the reward number where all answers are numbers", function()
    local function chosen(text)
      local flags = { data = files.write("a.csv", text), reward = false, steps = 1 }
      return json.read(recipes.complete("rollout", flags).out .. "/config.json").reward
    end
    assert.same({ "number" }, chosen("prompt,answer\na,025\nb,31.0\n"))
    assert.same({ "exact" }, chosen("prompt,answer\na,025\nb,B2\n"))
    local damaged = files.write("a.csv", "prompt,answer\na,#DIV/0!\n" .. ("b,7\n"):rep(10))
    local child = recipes.run("rollout", { data = damaged, reward = false })
    assert.matches('a.csv:2: the answer "#DIV/0!" is no plain number, though 10 of the 11 are', child.stderr, 1, true)
  end)

  it("leave a column to a reward that may read it", function()
    local flags = { data = files.write("a.csv", "prompt,input,answer\nDouble it.,4,8\n"), preview = true }
    recipes.complete("grpo", flags)
    flags.reward = "number"
    assert.matches('a.csv:2: "input" is no part of the prompt', recipes.run("grpo", flags).stderr)
  end)

  it("count and name held-out rows that are training rows too", function()
    local flags =
      { ["eval-data"] = files.write("test.csv", "prompt,answer\nnew,a\nthree,x\nhello,a\n"), preview = true }
    local expected =
      "2 of 3 held%-out rows are also training rows: %S*test.csv:3 is %S*train.csv:4, %S*test.csv:4 is %S*train.csv:2\n"
    assert.matches(expected, recipes.complete("grpo", flags).stderr)
    assert.matches(expected, sft(flags).stderr)
    flags.episode, flags.reward = files.write("play.lua", "return print"), "episode"
    flags["eval-data"] = files.write("test.csv", "id,answer,prompt\n1,c,three\n2,x,three\n")
    flags["max-new-tokens"] = nil
    assert.matches("1 of 2 held%-out rows are also", recipes.complete("grpo", flags).stderr)
  end)
end)
