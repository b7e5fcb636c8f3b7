local chats = require("support.chats")
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")

local FIXTURE = "tests/fixtures/sft/"

local function with_template(template)
  local folder = fixtures.copy("llama")
  fs.write(folder .. "/chat_template.jinja", template)
  return folder
end

local TOOL_MODEL = with_template(fs.read(FIXTURE .. "chat_template.jinja"))

local function attempt(flags)
  flags.reward, flags["max-new-tokens"] = false, false
  return recipes.run("sft", flags)
end

local function complete(flags)
  local child = attempt(flags)
  assert(child.status == 0, child.stderr)
  return child.out
end

local function metrics(out, key)
  return recipes.lines(out .. "/metrics.jsonl", key)
end

local function say(role, content)
  return { role = role, content = content }
end

describe("an SFT example", function()
  local function encode(row, options, folder)
    local tokenizer = rille.tokenizer.load(folder or TOOL_MODEL)
    return chats.example(row, tokenizer, options), tokenizer
  end

  local function shown(row, options, folder)
    return chats.trained(row, rille.tokenizer.load(folder or TOOL_MODEL), options)
  end

  local chat = { say("user", "a"), say("assistant", "b"), say("user", "c"), say("assistant", "d") }
  local question = { unpack(chat, 1, 3) }

  it("trains every assistant turn of a conversation, whatever other columns there are", function()
    local expected = "^user a$ ^assistant [b$] ^user c$ ^assistant [d$]"
    assert.equal(expected, shown({ messages = chat }))
    assert.equal(expected, shown({ messages = rille.json.encode(chat), prompt = "x", answer = "y" }))
  end)

  it("trains only the answer where a row has a prompt and an answer", function()
    local expected = "^user a$ ^assistant b$ ^user c$ ^assistant [d$]"
    assert.equal(expected, shown({ messages = question, answer = "d" }))
    assert.equal(expected, shown({ prompt = question, completion = { chat[4] }, answer = "y" }))
    assert.equal("^user a$ ^assistant [[1,2]$]", shown({ question = "a", answer = { 1, 2 } }))
    assert.equal(
      "Q: a[7$]",
      shown({ q = "a", n = 7, answer = "y" }, { template = "Q: {q}", answer = "n", chat = "off" })
    )
    assert.equal("a[b$]", shown({ prompt = "a", answer = "b<|im_end|>" }, { chat = "off" }))
  end)

  it("has the prompt ids that RL has, also with BOS, and where a token would span the seam", function()
    -- This tokenizer adds BOS, and its template writes BOS too, but no prompt for the assistant.
    local with_bos = "tests/fixtures/tokenizers/llama3"
    for _, case in ipairs({
      { TOOL_MODEL, "auto", "he end" },
      { TOOL_MODEL, "off", "he end" },
      { with_bos, "auto", "assistant: he end" },
      { with_bos, "off", "he end" },
    }) do
      local options, row = { chat = case[2] }, { prompt = "in t", answer = "he end" }
      local example, tokenizer = encode(row, options, case[1])
      local tokens = example.groups[1].samples[1].tokens
      assert.same(chats.prompt(row, tokenizer, options).ids, example.groups[1].prompt)
      assert.equal(case[3], tokenizer:decode({ unpack(tokens, 1, #tokens - 1) }))
      assert.equal(tokenizer.eos_id, tokens[#tokens])
    end
  end)

  it("starts a new sequence where the template rewrites an earlier turn", function()
    local thinks_last = "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}?{% else %}"
      .. "{{ '(hm)' if loop.last }}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    assert.equal("a?[(hm)b$] | a?b$c?[(hm)d$]", shown({ messages = chat }, nil, with_template(thinks_last)))
  end)

  it("gets an end token in place of the closing text, where the template writes no token", function()
    local bare = with_template("{% for m in messages %}{{ m.content }};{% endfor %}")
    assert.equal("a;[b$] | a;b;c;[d$]", shown({ messages = chat }, nil, bare))
  end)

  it("is refused where something would be lost or is missing", function()
    local calls = { role = "assistant", content = "", tool_calls = { { ["function"] = { name = "add" } } } }
    local other_prompt = with_template(
      "{% for m in messages %}{{ m.content | length }}{{ m.content }}{% endfor %}{{ '>' if add_generation_prompt }}"
    )
    refuses(
      "leaves out the call of add in message 2",
      encode,
      { messages = { chat[1], calls } },
      nil,
      fixtures.path("llama")
    )
    refuses("does not write message 2 as a continuation", encode, { messages = chat }, nil, other_prompt)
    refuses("no assistant's turn", encode, { messages = { chat[1] } })
    refuses("starts with the assistant", encode, { messages = { chat[2] } })
    refuses("message 2 must be like", encode, { messages = { chat[1], { role = "assistant" } } })
    refuses('"messages" must be a list', encode, { messages = "hello" })
    refuses("--chat is off", encode, { messages = chat }, { chat = "off" })
    refuses("the answer is empty", encode, { prompt = "a", answer = "" })
    refuses('no column "completion" or "answer"', encode, { prompt = "a", label = "b" })
  end)
end)

describe("the SFT recipe", function()
  for name, chat in pairs({ chats = "auto", pairs = "off" }) do
    for _, micro_tokens in ipairs({ 2048, 1 }) do
      it(("has transformers' loss and gradient on %s, in micro-batches of %d"):format(name, micro_tokens), function()
        local expected, data = rille.safetensors.load(FIXTURE .. name .. ".safetensors"), FIXTURE .. name .. ".jsonl"
        local flags = { model = TOOL_MODEL, data = data, chat = chat, dtype = "f32", steps = 1 }
        flags["eval-data"], flags["batch-size"], flags["max-grad-norm"] = data, 3, 0
        flags["micro-tokens"], flags.recompute = micro_tokens, micro_tokens == 1
        local out = complete(flags)
        assert.equal(expected.tokens:item(), metrics(out, "loss")[1].trained_tokens)
        assert.near(expected.loss:item(), metrics(out, "loss")[1].loss, 1e-5)
        assert.near(expected.loss:item(), metrics(out, "eval_loss")[1].eval_loss, 1e-5)
        local state = rille.safetensors.load(out .. "/checkpoints/step-1/optimizer.safetensors")
        for key, grad in pairs(expected) do
          local parameter = key:match("^grad%.(.*)")
          if parameter then
            local allowed = 1e-4 * grad:abs():max():item()
            assert.is_true(fixtures.gap(state["mean." .. parameter] * 10, grad) < allowed, parameter)
          end
        end
      end)
    end
  end

  for _, lora in ipairs({ false, 8 }) do
    local kind = lora and " with LoRA" or ""

    it("lowers the loss, and leaves a model that earns the reward" .. kind, function()
      local function reward(model)
        local flags = { model = model, reward = "exact", temperature = 0, steps = false, lr = false }
        flags["batch-size"], flags["group-size"] = 5, 1
        return metrics(recipes.complete("rollout", flags).out, "reward")[1].reward
      end
      local out = complete({ lora = lora, steps = 80, ["batch-size"] = 5, ["eval-data"] = recipes.DATA })
      local losses = metrics(out, "eval_loss")
      assert.is_true(losses[#losses].eval_loss < 0.1 * losses[1].eval_loss)
      assert.equal(0, reward(fixtures.path("llama")))
      assert.equal(1, reward(out .. "/final"))
      assert.equal(lora and "directory" or nil, fs.kind(out .. "/final/adapter"))
      recipes.complete("grpo", { model = out .. "/final", steps = 1 })
    end)

    it("resumes to the bit" .. kind, function()
      local whole, out = complete({ lora = lora, steps = 5 }), complete({ lora = lora, steps = 2 })
      complete({ steps = 5, out = out, resume = true })
      assert.same(metrics(whole), metrics(out))
      assert.is_true(fs.read(whole .. "/final/model.safetensors") == fs.read(out .. "/final/model.safetensors"))
    end)
  end

  it("learns the default task when there is no --data, on a schedule", function()
    local out = complete({ data = false, steps = 10, ["eval-size"] = 10, ["lr-schedule"] = "linear" })
    assert.is_true(metrics(out, "eval_loss")[2].eval_loss < metrics(out, "eval_loss")[1].eval_loss)
    assert.near(0.001, metrics(out, "lr")[10].lr, 1e-12)
  end)

  it("skips and reports an update whose gradient is not finite", function()
    local folder = fixtures.copy("llama")
    local weights = rille.safetensors.load(fixtures.path("llama") .. "/model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * 1e30
    rille.safetensors.save(folder .. "/model.safetensors", weights)
    local child = attempt({ model = folder, dtype = "f32" })
    assert.matches("step 2: the gradient is not finite", child.stderr)
    assert.is_false(metrics(child.out, "loss")[2].updated)
    for name, weight in pairs(rille.safetensors.load(child.out .. "/final/model.safetensors")) do
      assert.equal(0, fixtures.gap(weight, weights[name]:to("f32")), name)
    end
  end)

  it("names a bad or long row before the first step, or counts the long ones", function()
    local long = files.write("long.csv", "prompt,answer\na,b\nc," .. ("x"):rep(1100) .. "\n")
    for data, text in pairs({
      [files.write("gap.csv", "prompt,answer\na,b\nc,\n")] = "gap.csv:3: the answer is empty",
      [long] = "long.csv:3: the example has 11",
    }) do
      local child = attempt({ data = data })
      assert.equal(1, child.status)
      assert.matches(text, child.stderr, 1, true)
      assert.is_nil(fs.kind(child.out .. "/metrics.jsonl"))
    end
    local child = attempt({ data = long, ["skip-long-rows"] = true })
    assert.equal(0, child.status)
    assert.matches("skipped 1 of 2 rows", child.stderr)
  end)
end)
