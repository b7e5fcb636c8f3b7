local chats = require("support.chats")
local default_task = require("rille.tasks.text.data.default_task")
local files = require("support.files")
local fixtures = require("support.models")
local refuses = require("support.refuses")
local rille = require("rille")

local rl = rille.rl

describe("advantages", function()
  local function advantages(list, count, options)
    local samples, result = {}, {}
    for i = 1, count or #list do
      samples[i] = { reward = list[i] }
    end
    rl.advantages(samples, options)
    for i, sample in ipairs(samples) do
      result[i] = sample.advantage
    end
    return result
  end

  it("are exactly 0 for equal rewards and for a group of one", function()
    for _, r in ipairs({ 0.1, 0.3 }) do
      assert.same({ 0, 0, 0, 0, 0, 0, 0, 0 }, advantages({ r, r, r, r, r, r, r, r }))
    end
    assert.same({ 0 }, advantages({ 5 }))
    assert.same({ 0, 0 }, advantages({}, 2))
  end)

  it("leave out samples that are not scored", function()
    local result = advantages({ 1, 0.5 }, 3)
    assert.near(0.7069, result[1], 1e-4)
    assert.near(-0.7069, result[2], 1e-4)
    assert.equal(0, result[3])
    assert.same({ 0.25, -0.25, 0 }, advantages({ 1, 0.5 }, 3, { scale = false }))
  end)
end)

describe("micro-batches", function()
  local function sample(length, advantage)
    return { tokens = rille.ones({ length }):totable(), advantage = advantage }
  end
  local groups = {
    { prompt = { 1, 2, 3 }, samples = { sample(2, 1), sample(3, 0), sample(4, -1) } },
    { prompt = { 4 }, samples = { sample(1, 2), sample(20, 3) } },
  }

  it("count a prompt once, keep the order, and give an oversized sample its own", function()
    local sizes = {}
    for i, batch in ipairs(rl.micro_batches(groups, 9)) do
      sizes[i] = { batch.tokens, #batch.groups, #batch.samples }
    end
    assert.same({ { 8, 1, 2 }, { 9, 2, 2 }, { 21, 1, 1 } }, sizes)
  end)

  it("compute a prompt once for its group, though it is longer than the limit", function()
    local samples = {}
    for i = 1, 8 do
      samples[i] = { tokens = { 1, 2 } }
    end
    for _, length in ipairs({ 15, 16, 17, 100 }) do
      local batches = rl.micro_batches({ { prompt = rille.arange(length):totable(), samples = samples } }, 16)
      assert.same({ 1, length + 16 }, { #batches, batches[1].tokens })
    end
  end)

  it("take only the samples wanted, and spread their values over tokens", function()
    local batch = rl.micro_batches(groups, 11, function(each)
      return each.advantage ~= 0
    end)[1]
    assert.same({ 1, 1, -1, -1, -1, -1, 2 }, batch:per_token("advantage"):totable())
  end)
end)

describe("prompts", function()
  local tokenizer = rille.tokenizer.load(fixtures.path("llama"))

  local function prompts(name, text, options, limit)
    options = options or {}
    options.chat, options.where = options.chat or "off", options.where or {}
    return chats.prompts(rille.data.load(files.write(name, text)), tokenizer, options, limit)
  end

  it("fill a template from columns, whose cells stay text", function()
    local prompt = prompts("a.csv", "Code,note\n007,{x} 100%\n", { template = "{{{code}}}: {note}" }):get(1)
    assert.equal("{007}: {x} 100%", prompt.text)
    assert.same(tokenizer:encode(prompt.text), prompt.ids)
  end)

  it("wrap text and lists of messages in the chat template", function()
    local expected = tokenizer:encode_chat({ { role = "user", content = "hi" } }, { add_generation_prompt = true })
    assert.same(expected, prompts("a.jsonl", '{"question": "hi"}', { chat = "auto" }):get(1).ids)
    local row = '{"messages": [{"role": "user", "content": "hi"}]}'
    assert.same(expected, prompts("a.jsonl", row, { chat = "auto" }):get(1).ids)
  end)

  it("keep only the rows that --where asks for", function()
    local kept = prompts("a.csv", "prompt,kind\na,x\nb,y\nc,z\n", { where = { "kind=x,z" } })
    assert.same({ 2, "c" }, { kept:count(), kept:get(2).text })
  end)

  it("refuse a --where value that no row has, and conditions that no row meets together", function()
    local text = "prompt,kind\na,x\nb,y\n"
    refuses('has "q" in "kind", which --where asks for', prompts, "a.csv", text, { where = { "kind=x,q" } })
    refuses('has " y" in "kind"', prompts, "a.csv", text, { where = { "kind=x, y" } })
    refuses("has all that --where asks for", prompts, "a.csv", text, { where = { "kind=x", "prompt=b" } })
  end)

  it("name the row that cannot be used", function()
    refuses('a.csv:2: no column "question"; columns are "text", "category"', prompts, "a.csv", "text,category\na,b\n", {
      template = "Q: {question}",
    })
    refuses(
      "line 1 was taken for the header, so if the file has none, name the columns with --columns",
      prompts,
      "a.csv",
      "Why?,B\nHow?,C\n"
    )
    refuses("(use --template", prompts, "a.csv", "text,category\na,b\n")
    refuses('a.jsonl:2: this row has no value for "prompt"', prompts, "a.jsonl", '{"prompt": "a"}\n{"other": 1}')
    refuses("a.jsonl:1: the prompt is empty", prompts, "a.jsonl", '{"prompt": ""}')
    refuses("a.jsonl:1: message 1 must be like", prompts, "a.jsonl", '{"messages": ["hi"]}', { chat = "on" })
    refuses(
      "a.csv:3: the prompt has 6 tokens, which is over the limit of 5",
      prompts,
      "a.csv",
      "prompt\nq\nqqqqqq\n",
      {},
      5
    )
  end)

  it("deal every row once per pass, in an order that the seed decides", function()
    local rows = prompts("a.csv", "prompt\na\nb\nc\nd\ne\nf\n")
    local function dealt(first_step, seed)
      local texts = {}
      for step = first_step, first_step + 2 do
        for _, prompt in ipairs(rows:shuffled_batch(step, 2, seed)) do
          texts[#texts + 1] = prompt.text
        end
      end
      local order = table.concat(texts)
      table.sort(texts)
      assert.equal("abcdef", table.concat(texts))
      return order
    end
    local first = dealt(1, 1)
    assert.not_equal(first, dealt(4, 1))
    assert.not_equal(first, dealt(1, 2))
    assert.equal(first, dealt(1, 1))
  end)
end)

describe("the default task", function()
  it("has its answer among the words shown, and holds out words that training never shows", function()
    local splits, words = { default_task.training(), default_task.held_out() }, {}
    assert.same({ 1000, 100 }, { splits[1]:count(), splits[2]:count() })
    for split, rows in ipairs(splits) do
      for i = 1, rows:count() do
        local row, found = rows:get(i), false
        for word in row.prompt:match("^Words: ([^\n]*)"):gmatch("%a+") do
          assert.equal(split, words[word] or split)
          words[word], found = split, found or word == row.answer
        end
        assert.is_true(found)
      end
    end
  end)
end)
