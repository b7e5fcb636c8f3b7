local errors = require("rille.base.errors")
local files = require("support.files")
local rille = require("rille")

local DECLARED = {
  { "max-new-tokens", "integer", 64, "The longest", min = 1 },
  { "template", "string", nil, "Text", escapes = true },
  { "stop", "list", nil, "Strings" },
  { "reward", "list", { "exact" }, "Rewards" },
  { "weights", "numbers", nil, "Factors" },
  { "chat", { "auto", "on", "off" }, "auto", "Choice" },
  { "ignore-eos", "flag", false, "Flag" },
}

local function parse(...)
  return rille.run.options({ ... }, "A test.", DECLARED)
end

local function misused(expected, ...)
  local ok, message = pcall(parse, ...)
  assert.is_false(ok)
  assert.matches(expected, message, 1, true)
  assert.equal(2, errors.status(message))
end

describe("options", function()
  it("have defaults, and take the last of a repeated flag", function()
    local options = parse("--lr", "1", "--lr=2e-5", "--ignore-eos")
    assert.same(
      { 2e-5, 64, true, { "exact" } },
      { options.lr, options.max_new_tokens, options.ignore_eos, options.reward }
    )
  end)

  it("add up lists, whose values may start with dashes", function()
    local options = parse("--stop", "---", "--reward", "number", "--stop", "-1")
    assert.same({ { "---", "-1" }, { "number" } }, { options.stop, options.reward })
  end)

  it("take numbers between commas, from repeated flags, or from a file's list", function()
    assert.same({}, parse().weights)
    assert.same({ -1, 0.5, 2e-3 }, parse("--weights", "-1, 0.5", "--weights=2e-3").weights)
    local cases = { ["[1.0, 0.5]"] = { 1, 0.5 }, ['"1,0.5"'] = { 1, 0.5 }, ["2"] = { 2 }, ["[]"] = {} }
    for text, expected in pairs(cases) do
      assert.same(expected, parse("--config", files.write("a.json", '{"weights": ' .. text .. "}")).weights)
    end
    misused('--weights: item 2 must be a number, got ""', "--weights", "1,,2")
    misused('--weights: item 1 must be a number, got "1;2"', "--weights", "1;2")
    misused("--weights: item 2 must be a number", "--weights", "1,inf")
    misused("weights: item 1 must be a number, got true", "--config", files.write("a.json", '{"weights": [true]}'))
  end)

  it("read escapes where a shell makes line breaks hard to type", function()
    assert.equal("a\nb\\n \\d", parse("--template", "a\\nb\\\\n \\d").template)
    assert.equal("\\nu \\to \\top\nuser", parse("--template", "\\nu \\to \\top\\nuser").template)
    assert.equal("2 \\times 3\nnext", parse("--template", "2 \\times 3\\nnext").template)
  end)

  it("come from a JSON or Lua file, under the flags", function()
    for name, text in pairs({
      ["a.json"] = '{"max-new-tokens": 5, "chat": "off", "stop": "x", "lr": null}',
      ["a.lua"] = 'return { max_new_tokens = 2 + 3, chat = "off", stop = { "x" } }',
      ["b.lua"] = 'max_new_tokens, chat, stop = 5, "off", "x"',
    }) do
      local options = parse("--chat", "on", "--config", files.write(name, text))
      assert.same({ 5, "on", { "x" } }, { options.max_new_tokens, options.chat, options.stop })
    end
  end)

  it("suggest the nearest name", function()
    misused('unknown option "--max-tokens"; did you mean --max-new-tokens?', "--max-tokens", "3")
    misused("did you mean --lr?", "--learning-rate", "3")
    misused('a.json: unknown key "sted"; did you mean "seed"?', "--config", files.write("a.json", '{"sted": 1}'))
  end)

  it("suggest --train-epochs for TRL's num_train_epochs, or --steps where there is none", function()
    misused("did you mean --steps?", "--num_train_epochs", "3")
    local with_epochs = { { "train-epochs", "integer", nil, "Passes" } }
    local _, message = pcall(rille.run.options, { "--num_train_epochs", "3" }, "A test.", with_epochs)
    assert.matches("did you mean --train-epochs?", message, 1, true)
  end)

  it("refuse values of the wrong kind", function()
    misused('--max-new-tokens must be an integer of at least 1, got "many"', "--max-new-tokens", "many")
    misused("--lr must be a number from 0 to 10, got -1", "--lr", "-1")
    misused("--lr must be a number", "--lr", "nan")
    misused("--chat must be one of auto, on, off", "--chat", "yes")
    misused("--template needs a value", "--template", "--chat", "on")
    misused("--lr needs a value", "--lr")
    misused("a.json: steps must be an integer", "--config", files.write("a.json", '{"steps": "3"}'))
    misused("a.json:1:", "--config", files.write("a.json", "{"))
    misused("--resume needs --out", "--resume")
  end)
end)
