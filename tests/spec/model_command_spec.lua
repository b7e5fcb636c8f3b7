local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local limits = require("rille.train.memory_plan.limits")
local machines = require("support.machines")
local model = require("rille.tools.cli.model")
local recipes = require("support.recipes")
local terminal = require("rille.base.terminal")
local trained = require("rille.tools.cli.trained")

local LLAMA = fixtures.path("llama")
local COMMAND = { name = "try", description = "Tries.", options = { { "quiet", "flag", false, "Say less" } } }

local function loaded(...)
  local options = model.parse({ ... }, COMMAND)
  return options, model.load(options)
end

describe("a command that takes a MODEL", function()
  local run
  setup(function()
    stub(terminal, "say")
    local template = files.write("t.jinja", "{% for m in messages %}<{{ m.content }}>{% endfor %}{{ mood }}")
    local flags = { system = "Be brief.", ["chat-template"] = template, ["chat-kwargs"] = '{"mood": "glad"}' }
    run = recipes.complete("grpo", flags).out
  end)
  teardown(function()
    terminal.say:revert()
  end)

  it("finds the model among flags and their values", function()
    local options = model.parse({ "--quiet", "--system", "-x", LLAMA, "--dtype=f32" }, COMMAND)
    assert.same({ LLAMA, true, "-x", "f32" }, { options.model, options.quiet, options.system, options.dtype })
  end)

  it("says what is wrong with its arguments", function()
    for message, arguments in pairs({
      ["usage: rille try MODEL"] = { "--quiet" },
      ['takes one model, but "brief" follows no option'] = { LLAMA, "--system", "Be", "brief" },
      ["without --model"] = { "--model", LLAMA },
      ["did you mean --system?"] = { LLAMA, "--sytem", "x" },
    }) do
      assert.matches(message, select(2, pcall(model.parse, arguments, COMMAND)), 1, true)
    end
  end)

  it("prompts each model of a run as in training, unless flags say otherwise", function()
    for _, name in ipairs({ run, run .. "/", run .. "/final", run .. "/checkpoints/step-2" }) do
      local options, _, tokenizer = loaded(name)
      assert.equal("Be brief.", options.system)
      assert.equal("<a>glad", tokenizer:chat({ { role = "user", content = "a" } }, options.chat_kwargs))
    end
    assert.equal("Other.", loaded(run, "--system", "Other.").system)
    assert.is_nil(loaded(run, "--run-settings", "off").system)
    assert.is_nil(loaded(run, "--chat", "off").chat_kwargs)
  end)

  it("takes a run folder for its newest model", function()
    local copy = files.copy(run)
    assert.equal(copy .. "/final", trained.find(copy).name)
    files.copy(copy .. "/checkpoints/step-2", copy .. "/checkpoints/step-3")
    assert.equal(copy .. "/checkpoints/step-3", trained.find(copy).name)
    fs.remove(copy .. "/checkpoints")
    fs.remove(copy .. "/final")
    assert.matches("has saved no model", select(2, pcall(trained.find, copy)))
  end)

  it("refuses a model that cannot fit before it reads a weight", function()
    local folder = fixtures.copy("llama", {
      ["config.json"] = function(config)
        config.hidden_size, config.intermediate_size = 8192, 32768
      end,
    })
    local root = limits.root
    limits.root = machines.root(machines.container(2.2e9))
    local _, message = pcall(loaded, folder)
    limits.root = root
    assert.matches("not enough memory.*%-%-quantize int8", message)
  end)
end)
