local command = require("support.command")
local errors = require("rille.base.errors")
local files = require("support.files")
local json = require("rille.base.json")
local recipes = require("support.recipes")
local rille = require("rille")
local tables = require("rille.base.tables")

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

local MODEL = "tests/fixtures/models/llama"

describe("a copy of the options", function()
  local function parse_text(...)
    local arguments = { "--model", MODEL, "--data", recipes.DATA, "--steps", "1", "--max-new-tokens", "2", ... }
    return rille.run.options(arguments, "", rille.rl.OPTIONS, rille.dist.OPTIONS)
  end

  it("loads and starts a run with its own values, even by way of JSON", function()
    local options = parse_text("--offload")
    assert.is_nil(getmetatable(options))
    local before = json.encode(options)
    local copy = json.decode(before)
    copy.out, copy.group_size = files.folder() .. "/run", 3
    local job = rille.rl.load(copy)
    assert.is_true(job.layout.options.offload)
    assert.equal(3, #job:roll_out(job:batch(1), {})[1].samples)
    rille.run.start(copy):finish()
    assert.equal(3, json.read(copy.out .. "/config.json").group_size)
    assert.equal(before, json.encode(options))
  end)

  it("has its own run's data hashed and checked", function()
    local options, data = parse_text(), files.write("other.csv", "prompt,answer\nother,z\n")
    local function finish(changes)
      local run = rille.run.start(tables.overlay(tables.overlay({}, options), changes))
      for _ in run:steps() do
        run:log({})
      end
      run:finish()
    end
    local out = files.folder() .. "/run"
    finish({ out = out, data = data })
    assert.equal("other.csv", select(2, next(json.read(out .. "/config.json")._inputs.data)))
    local _, message = pcall(finish, { out = out, resume = true })
    assert.matches("has changed since the run read it (other.csv had other content)", message, 1, true)
    assert.matches("; give --data " .. data .. " again, or add --accept-changes", message, 1, true)
  end)
end)

describe("one config file", function()
  local function run(recipe, ...)
    local out = files.folder() .. "/run"
    local child = command.run({ "run", recipe, "--out", out, ... })
    assert.equal(0, child.status, child.stderr)
    return child.stderr, json.read(out .. "/config.json"), out
  end

  it("serves sft and then a copy of grpo, and each names the keys that it leaves to the other", function()
    local config = files.write(
      "both.lua",
      ([[model, data, steps, batch_size, threads = %q, %q, 1, 2, 1
      max_row_tokens = 99
      group_size, max_new_tokens, reward = 2, 3, "exact"]]):format(MODEL, recipes.DATA)
    )
    local said, stored, warm = run("sft", "--config", config)
    assert.matches("both.lua: left to other recipes, and not used here: group_size, max_new_tokens, reward\n", said)
    assert.same({ 99, 2 }, { stored.max_row_tokens, stored.batch_size })
    assert.is_nil(stored.group_size)

    local mine = files.folder() .. "/mine.lua"
    assert.equal(0, command.run({ "new", "grpo", mine }).status)
    said, stored = run(mine, "--config", config, "--model", warm .. "/final")
    assert.matches("not used here: max_row_tokens\n", said)
    assert.same({ 2, 3, warm .. "/final" }, { stored.group_size, stored.max_new_tokens, stored.model })
    assert.is_nil(stored.max_row_tokens)

    said, stored = run("grpo", "--config", warm .. "/config.json", "--max-new-tokens", "2")
    assert.matches("not used here: max_row_tokens", said)
    assert.matches("is of a run of sft, whose defaults count here too", said)
    assert.equal(recipes.DATA, stored.data)
  end)

  it("may hold a key of any built-in recipe, which does not reach the options", function()
    local keys = { "ratio_cap", "kl-horizon", "skip_long_rows", "horizon", "sampling_steps", "tensor_parallel" }
    local given = { steps = 3 }
    for _, key in ipairs(keys) do
      given[key] = 2
    end
    local options = parse("--config", files.write("a.json", json.encode(given)))
    assert.equal(3, options.steps)
    for _, key in ipairs(keys) do
      assert.is_nil(options[key:gsub("-", "_")], key)
    end
  end)

  it("is still refused for a key of no recipe, as is another recipe's flag or run", function()
    local config = files.write("a.json", '{"group_size": 4, "horizn": 8}')
    misused('a.json: unknown key "horizn"; did you mean "horizon"?', "--config", config)
    misused('unknown option "--group-size"', "--group-size", "4")
    misused("config.json: unknown key", "--resume", "--out", "tests/fixtures/format-1/ppo_control")
  end)
end)
