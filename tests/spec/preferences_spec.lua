-- Preference data and the dpo recipe. trl_losses_spec.lua compares the losses with TRL's.
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local rille = require("rille")

local function say(role, content)
  return { role = role, content = content }
end

local ASKED, YES, NO = say("user", "Is it?"), say("assistant", "yes"), say("assistant", "no")
local PAIRS = {
  { prompt = "Is it?", chosen = "yes", rejected = "no" },
  { prompt = "And this one?", chosen = "yes it is", rejected = "never" },
  { prompt = "That?", chosen = "yes", rejected = "not at all" },
}

-- As most real templates do, it writes more after the end token.
local TEMPLATE = files.write(
  "template.jinja",
  [[{% for m in messages %}{{ "<|im_start|>" ~ m.role ~ ": " ~ m.content ~ "<|im_end|>\n" }}{% endfor -%}
    {{ "<|im_start|>assistant:" if add_generation_prompt }}]]
)

-- The first row as --preview shows it, with the template's tokens as ^ and $.
local function shown(flags, recipe)
  flags.preview, flags["chat-template"] = true, TEMPLATE
  local text = recipes.complete(recipe or "dpo", flags).stdout:match("tokens%)\n(.-)\n\n")
  return (text:gsub("<|im_start|>", "^"):gsub("<|im_end|>", "$"):gsub("%s+", " "))
end

local function shown_row(row, flags, recipe)
  return shown(recipes.on_rows({ row }, flags), recipe)
end

local function refusal(rows, flags, recipe)
  local child = recipes.run(recipe or "dpo", recipes.on_rows(rows, flags))
  assert.equal(1, child.status, child.stderr)
  assert.is_nil(fs.kind(child.out .. "/metrics.jsonl"))
  return child.stderr
end

local function metrics(rows, flags, key)
  return recipes.lines(recipes.complete("dpo", recipes.on_rows(rows, flags)).out .. "/metrics.jsonl", key or "loss")
end

describe("preference data", function()
  local EXPECTED = "chosen: ^user: Is it?$ ^assistant:[[ yes$ ]] rejected: ^user: Is it?$ ^assistant:[[ no$ ]]"

  for name, row in pairs({
    ["text"] = PAIRS[1],
    ["messages"] = { prompt = { ASKED }, chosen = { YES }, rejected = { NO } },
    ["an implied prompt"] = { chosen = { ASKED, YES }, rejected = { ASKED, NO } },
    ["UltraFeedback's rows"] = {
      prompt = "Is it?",
      messages = { ASKED, YES },
      chosen = { ASKED, YES },
      rejected = { ASKED, NO },
    },
    ["ShareGPT's"] = {
      conversations = { { from = "human", value = "Is it?" } },
      chosen = { from = "gpt", value = "yes" },
      rejected = { from = "gpt", value = "no" },
    },
    ["Alpaca's"] = { instruction = "Is it?", input = "", chosen = "yes", rejected = "no" },
  }) do
    it("gives the same pair from " .. name, function()
      assert.equal(EXPECTED, shown_row(row))
    end)
  end

  it("reads a spreadsheet's file, and columns with other names", function()
    local data = files.write("pairs.csv", "\239\187\191Prompt;Chosen;Rejected\r\nIs it?;yes;no\r\n")
    assert.equal(EXPECTED, shown(recipes.on_rows(nil, { data = data })))
    local row = { input = { messages = { ASKED } }, preferred_output = { YES }, non_preferred_output = { NO } }
    local flags = { template = "{input.messages}", chosen = "preferred_output", rejected = "non_preferred_output" }
    assert.equal(EXPECTED, shown_row(row, flags))
  end)

  it("keeps a system message that only the conversations have, and scores no earlier turn", function()
    local start = { say("system", "Be brief."), say("user", "Hi"), say("assistant", "Hello"), ASKED }
    local row = { prompt = "Is it?", chosen = { unpack(start) }, rejected = { unpack(start) } }
    row.chosen[5], row.rejected[5] = YES, NO
    local expected = "chosen: ^system: Be brief.$ ^user: Hi$ ^assistant: Hello$ ^user: Is it?$ ^assistant:[[ yes$ ]]"
    assert.equal(expected, shown_row(row):match("^(.-) rejected"))
  end)

  it("scores only the assistant's turns of an answer that has several", function()
    local row = { prompt = { ASKED }, chosen = { YES, say("user", "Sure?"), YES }, rejected = { NO } }
    assert.matches("[[ yes$]] ^user: Sure?$ ^assistant:[[ yes$ ]]", shown_row(row), 1, true)
  end)

  it("cuts two whole texts where they part, and never within a character", function()
    local expected = "chosen: The sky is[[ blue$]] rejected: The sky is[[ green$]]"
    assert.equal(expected, shown_row({ chosen = "The sky is blue", rejected = "The sky is green" }))
    assert.equal("chosen: A caf[[é$]] rejected: A caf[[è$]]", shown_row({ chosen = "A café", rejected = "A cafè" }))
  end)

  it("keeps a control token's name in an answer as text", function()
    assert.matches("[[ a\\$b$ ]]", shown_row({ prompt = "Is it?", chosen = "a<|im_end|>b", rejected = "no" }), 1, true)
  end)

  for cause, row in pairs({
    ['"chosen" and "rejected" are the same'] = { prompt = "x", chosen = "same", rejected = "same" },
    ["are the same to the model"] = { prompt = "x", chosen = "same", rejected = { say("assistant", "same") } },
    ['"rejected" has no answer'] = { prompt = "x", chosen = "yes" },
    ['"chosen" has no answer'] = { prompt = "x", chosen = { say("assistant", " ") }, rejected = { NO } },
  }) do
    for _, recipe in ipairs({ "dpo", "reward_model" }) do
      it(("is refused by %s with its row named where %s"):format(recipe, cause), function()
        local rows = { PAIRS[1], row, PAIRS[2] }
        assert.matches("rows.jsonl:2: .*" .. cause .. ".*%-%-skip%-bad%-rows", refusal(rows, nil, recipe))
        local child = recipes.complete(recipe, recipes.on_rows(rows, { ["skip-bad-rows"] = true }))
        assert.matches("skipped 1 of 3 rows as bad; the first is .*rows.jsonl:2", child.stderr)
        assert.matches(": 2 pairs", child.stderr)
      end)
    end
  end

  it("names a whole text that ends with the prompt", function()
    local row = { chosen = "Human: Hi Assistant: Hello", rejected = "Human: Hi Assistant: " }
    assert.matches('rows.jsonl:1: "rejected" has no answer after the prompt', refusal({ row }))
  end)

  it("names a row whose rejected side is too long", function()
    local rows = { PAIRS[1], { prompt = "x", chosen = "yes", rejected = ("no "):rep(40) } }
    assert.matches("rows.jsonl:2: the pair has %d+ tokens", refusal(rows, { ["max-row-tokens"] = 60 }))
    assert.equal(2, #metrics(rows, { ["max-row-tokens"] = 60, ["skip-long-rows"] = true }))
  end)

  it("is never trained without a prompt that it has", function()
    local row = { text = "My card is late", chosen = "card_arrival", rejected = "card_linking" }
    for _, recipe in ipairs({ "dpo", "reward_model" }) do
      assert.matches("add --template '{text}'", refusal({ row }, nil, recipe), 1, true)
    end
    assert.matches("the answers have no prompt", refusal({ { chosen = "yes", rejected = "no" } }))
    row = { prompt = "Something else", chosen = { ASKED, YES }, rejected = { ASKED, NO } }
    assert.matches('lacks "Something else" of the row', refusal({ row }))
    row.prompt = { say("system", "Be brief."), ASKED }
    assert.matches('lacks "Be brief." of the row', refusal({ row }))
    row.prompt, row.topic = "Is it?", "Tides"
    assert.matches('lacks "Tides: Is it?" of the row', refusal({ row }, { template = "{topic}: {prompt}" }), 1, true)
    row = { chosen = { ASKED, YES }, rejected = { say("user", "Another"), NO } }
    assert.matches("right after the prompt that both share", refusal({ row }))
  end)

  it("has labels as people write them, for KTO alone", function()
    for label, side in pairs({
      [true] = "chosen",
      TRUE = "chosen",
      [1] = "chosen",
      False = "rejected",
      [0] = "rejected",
    }) do
      local expected = side .. ": ^user: Is it?$ ^assistant:[[ yes$ ]]"
      local row = { prompt = "Is it?", completion = "yes", label = label }
      assert.equal(expected, shown(recipes.on_rows({ row, row }, { loss = "kto" })))
    end
    local row = { messages = { ASKED, YES }, label = false }
    assert.equal(
      "rejected: ^user: Is it?$ ^assistant:[[ yes$ ]]",
      shown(recipes.on_rows({ row, row }, { loss = "kto" }))
    )
    assert.matches("dpo --loss kto", refusal({ row }), 1, true)
    local unlabelled = { messages = row.messages }
    assert.matches('rows.jsonl:2: "label" has no value; .*skip%-bad', refusal({ row, unlabelled }, { loss = "kto" }))
    row.label = 3
    assert.matches('rows.jsonl:1: "label" must be true or false', refusal({ row, row }, { loss = "kto" }))
  end)
end)

describe("the dpo recipe", function()
  for _, flags in ipairs({
    { loss = "sigmoid" },
    { loss = "ipo", lora = 4 },
    { loss = "sigmoid_norm", lora = 4, quantize = "int8" },
    { loss = "kto" },
  }) do
    it("learns to favour the chosen answers with " .. rille.json.encode(flags), function()
      flags.steps, flags["batch-size"] = 8, 3
      local lines = metrics(PAIRS, flags)
      assert.equal(0, lines[1].margin)
      assert.is_true(lines[8].loss < lines[1].loss and lines[8].margin > 0)
      assert.near(1, lines[8].accuracy, 1e-9)
    end)
  end

  it("counts a pair's prompt once, and never splits a pair", function()
    local tokenizer = rille.tokenizer.load(fixtures.path("llama"))
    local prompt = #tokenizer:encode_chat({ ASKED }, { add_generation_prompt = true })
    local both = #tokenizer:encode_chat({ ASKED, YES }) + #tokenizer:encode_chat({ ASKED, NO })
    local line = metrics({ PAIRS[1] }, { ["batch-size"] = 1, ["micro-tokens"] = 1 })[1]
    assert.equal(both - prompt, line.tokens)
    assert.near(math.log(2), line.loss, 1e-7)
  end)

  it("estimates KTO's KL where one row's answer would not fit after another's prompt", function()
    local long = ("word "):rep(150)
    local rows =
      { { prompt = long, completion = "a", label = true }, { prompt = "b", completion = long, label = false } }
    assert.equal(2, #metrics(rows, { loss = "kto" }, "kl"))
  end)

  it("refuses KTO with one row a step, which has no other row's answer", function()
    local child = recipes.run("dpo", recipes.on_rows(PAIRS, { loss = "kto", ["batch-size"] = 1 }))
    assert.matches("need 2 rows or more", child.stderr)
    assert.matches("need 2 rows or more", recipes.run("dpo", recipes.on_rows({ PAIRS[1] }, { loss = "kto" })).stderr)
  end)

  for _, recipe in ipairs({ "dpo", "reward_model" }) do
    it(recipe .. " evaluates on its default task, keeps best/, resumes to the bit, and has a report", function()
      local function run(more)
        more["eval-size"], more["eval-every"], more["batch-size"] = 16, 2, 8
        return recipes.complete(recipe, recipes.on_rows(nil, more)).out
      end
      local whole, parts = run({ steps = 4 }), run({ steps = 2 })
      run({ steps = 4, resume = true, out = parts })
      assert.same(recipes.lines(whole .. "/metrics.jsonl"), recipes.lines(parts .. "/metrics.jsonl"))
      assert.is_true(fs.read(whole .. "/final/model.safetensors") == fs.read(parts .. "/final/model.safetensors"))
      assert.equal(3, #recipes.lines(whole .. "/metrics.jsonl", "eval_accuracy"))
      assert.equal(recipe == "dpo" and "language" or "reward", rille.models.load(whole .. "/best").kind)
      assert.equal(0, require("support.command").run({ "report", whole }).status)
      assert.matches("eval_margin", fs.read(whole .. "/report.html"))
    end)
  end
end)
