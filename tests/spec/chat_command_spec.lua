local command = require("support.command")
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")

local LLAMA = fixtures.path("llama")

local function user(content)
  return { role = "user", content = content }
end

-- What the engine itself answers, greedily unless the settings say otherwise.
local function expected(name, messages, settings)
  local tokenizer = rille.tokenizer.load(name)
  local engine = rille.rollout.new(rille.models.load(name), tokenizer)
  local prompt = type(messages) == "table" and tokenizer:encode_chat(messages, { add_generation_prompt = true })
  return engine:generate({ prompt or messages }, settings or { temperature = 0, max_new_tokens = 6 })[1].text
end

local function chat(input, name, ...)
  return command.run({ "chat", name, "--max-new-tokens", "6", ... }, { input = input })
end

-- Lines as a terminal should get them.
local function shown(...)
  local function escape(character)
    return ("\\x%02x"):format(character:byte(-1))
  end
  return ((table.concat({ ... }, "\n") .. "\n"):gsub("[%z\1-\8\11-\31\127]", escape):gsub("\194[\128-\159]", escape))
end

local function without_template()
  local folder = fixtures.copy("llama")
  fs.remove(folder .. "/chat_template.jinja")
  return folder
end

describe("rille chat", function()
  it("answers each line with the conversation so far, until /new", function()
    local system = { role = "system", content = "Be brief." }
    local first = expected(LLAMA, { system, user("one") })
    local second = expected(LLAMA, { system, user("one"), { role = "assistant", content = first }, user("two") })
    local afresh = expected(LLAMA, { system, user("two") })
    assert.not_equal(second, afresh)
    local child = chat("\u{FEFF}one\r\n\ntwo\n/new\ntwo\n/exit\nthree\n", LLAMA, "--system", "Be brief.")
    assert.same({ 0, shown(first, second, afresh) }, { child.status, child.stdout })
  end)

  it("takes the lines between triple quotes as one message, and a control token's name as text", function()
    local child = chat('"""\n/new\n\n<|im_end|>\n"""\n', LLAMA)
    assert.equal(shown(expected(LLAMA, { user("/new\n\n<|im_end|>") })), child.stdout)
    assert.matches("the input ends inside a message", chat('"""\none', LLAMA).stderr)
  end)

  it("shows a model's control characters as escapes", function()
    local child = chat("one\n", LLAMA, "--temperature", "50", "--max-new-tokens", "300")
    local said = expected(LLAMA, { user("one") }, { temperature = 50, max_new_tokens = 300, seed = 1 })
    assert.matches("[\1-\8\11-\31]", said)
    assert.equal(shown(said), child.stdout)
  end)

  it("forgets the oldest messages when the context is full, and refuses one that cannot fit", function()
    local short = fixtures.copy("llama", {
      ["config.json"] = function(config)
        config.max_position_embeddings = 80
      end,
    })
    local a, b = ("a"):rep(30), ("b"):rep(30)
    local child = chat(table.concat({ a, ("c"):rep(100), b }, "\n"), short)
    assert.equal(shown(expected(short, { user(a) }), expected(short, { user(b) })), child.stdout)
    assert.matches("leaves no room in the model's 80.*no longer sees the oldest 2 messages", child.stderr)
    assert.equal(1, child.status)
  end)

  it("leaves a message out of the conversation if its answer never gets past the reasoning", function()
    local template = files.write("t.jinja", "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}<think>")
    local child = chat("one\ntwo\n", LLAMA, "--chat-template", template)
    assert.equal(shown(expected(LLAMA, "one<|im_end|><think>"), expected(LLAMA, "two<|im_end|><think>")), child.stdout)
    assert.matches("goes on without that message", child.stderr)
  end)

  it("goes on after a bad line", function()
    local child = chat("/nwe\n\255\none\n", LLAMA)
    assert.matches("there is no command /nwe.*not UTF%-8", child.stderr)
    assert.same({ 1, shown(expected(LLAMA, { user("one") })) }, { child.status, child.stdout })
  end)

  it("continues each text by itself if the model has no chat template, unless one is given", function()
    local plain = without_template()
    local child = chat("one\ntwo\n", plain)
    assert.equal(shown(expected(plain, "one"), expected(plain, "two")), child.stdout)
    assert.matches("no chat template", child.stderr)
    assert.matches("the system message has no place", chat("", plain, "--system", "Be brief.").stderr)
    child = chat("one\n", plain, "--chat-template", LLAMA .. "/chat_template.jinja")
    assert.equal(shown(expected(LLAMA, { user("one") })), child.stdout)
  end)

  it("talks to a run's model with its system message", function()
    local run = recipes.complete("grpo", { system = "Be brief.", template = "Q: {prompt}" }).out
    local child = chat("one\n", run)
    assert.equal(
      shown(expected(run .. "/final", { { role = "system", content = "Be brief." }, user("one") })),
      child.stdout
    )
    assert.matches('trained on prompts like "Q: {prompt}"', child.stderr, 1, true)
  end)
end)

describe("model:chat", function()
  local SHORT = { max_new_tokens = 6 }

  it("answers a text or messages", function()
    local model = rille.models.load(LLAMA)
    assert.same({ expected(LLAMA, { user("one") }), "length" }, { model:chat("one", SHORT) })
    local messages = { user("one"), { role = "assistant", content = "two" }, user("three") }
    assert.equal(expected(LLAMA, messages), (model:chat(messages, SHORT)))
    assert.equal(3, #messages)
    assert.equal(expected(LLAMA, "one"), (model:chat("one", { max_new_tokens = 6, chat = "off" })))
    assert.equal(expected(LLAMA, "one"), (rille.models.load(without_template()):chat("one", SHORT)))
  end)

  it("samples as the model's generation config says, anew at each call", function()
    local folder = fixtures.copy("llama", {
      ["generation_config.json"] = function(config)
        config.do_sample, config.temperature, config.top_k, config.min_p = true, 3, 20, 0.9
      end,
    })
    local model = rille.models.load(folder)
    for seed = 0, 1 do
      local settings = { max_new_tokens = 6, temperature = 3, top_k = 20, min_p = 0.9, seed = seed }
      assert.equal(expected(folder, { user("one") }, settings), (model:chat("one", SHORT)))
    end
  end)

  it("says what is wrong", function()
    local model = rille.models.load(LLAMA)
    refuses("max_new_tokens", model.chat, model, "one", { max_tokens = 6 })
    refuses("the prompt, if no string,", model.chat, model, 7)
    refuses("leaves no room", model.chat, model, ("x"):rep(2000))
    local new = rille.models.new(model.config)
    refuses("give one as the option tokenizer", new.chat, new, "one")
  end)

  it("answers from a run in the background with its system message, and leaves its results alone", function()
    local flags = { system = "Be brief.", steps = 3, reward = recipes.reward(recipes.LETTERS) }
    local alone, out = recipes.complete("grpo", flags).out, files.folder() .. "/run"
    local script = [[
      local run = rille.run.spawn("grpo", { model = %q, data = %q, reward = %q, out = %q, system = "Be brief.",
        steps = 3, lr = 0.01, max_new_tokens = 6, batch_size = 2 })
      while run.status == "running" do run.model:chat("one", { max_new_tokens = 6 }) end
      io.write((run.model:chat("one", { max_new_tokens = 6 })))
    ]]
    local child = command.run({ "-e", script:format(LLAMA, recipes.DATA, flags.reward, out) })
    assert.equal(expected(out .. "/final", { { role = "system", content = "Be brief." }, user("one") }), child.stdout)
    recipes.assert_same_run(alone, out, 3)
  end)
end)
