-- A run's checkpoint in the place of a model's folder.
local Source = require("rille.models.source")
local async = require("rille.base.async")
local chats = require("support.chats")
local command = require("support.command")
local files = require("support.files")
local fixtures = require("support.models")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local merged = require("support.merged")
local numbers = require("support.numbers")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")
local uv = require("luv")

local STEP, OLD_RUN = "/checkpoints/step-2", "tests/fixtures/format-1/run"

local function load(name)
  return rille.models.load(name, { dtype = "f32" })
end

local function copied(folder, target)
  target = target or files.folder() .. "/copy"
  fs.make_folder(target:match("^(.*)/"))
  assert.equal(0, async.exec({ "cp", "-r", folder, target }).status)
  return target
end

-- Leaves only what a checkpoint of Rille 0.1 has.
local function stripped(checkpoint)
  for _, file in ipairs(fs.list(checkpoint)) do
    if file ~= "state.json" and not file:match("%.safetensors$") then
      fs.remove(checkpoint .. "/" .. file)
    end
  end
  return checkpoint
end

local function edit_config(run, changes)
  json._write(run .. "/config.json", merged(json.read(run .. "/config.json"), changes))
end

-- The model, once saved, is that final/: the same JSON and templates, and the same bytes of weights.
local function assert_same_model(final, name, dtype)
  local saved = files.folder()
  local model = rille.models.load(name, { dtype = dtype or "f32" })
  if model.kind == "language" then
    rille.tokenizer.load(name):save(saved)
  end
  model:save(saved)
  for _, file in ipairs(fs.list(final)) do
    if file:match("%.json$") and file ~= "written.json" then
      assert.same(json.read(final .. "/" .. file), json.read(saved .. "/" .. file))
    elseif file:match("%.jinja$") or file:match("%.safetensors$") then
      assert.is_true(fs.read(final .. "/" .. file) == fs.read(saved .. "/" .. file), file)
    end
  end
end

local function sft(flags)
  return recipes.complete("sft", merged({ reward = false, ["max-new-tokens"] = false, dtype = "f32" }, flags)).out
end

describe("a checkpoint", function()
  for kind, lora in pairs({ ["a full run"] = false, LoRA = 3 }) do
    it("of " .. kind .. " is that step's final/, with its template and end token, wherever it is copied", function()
      local base = chats.base_model("not the template that is trained")
      local flags = { model = base, lora = lora, ["chat-template"] = files.write("chat.jinja", chats.STRICT) }
      flags.dtype = "bf16"
      local final = sft(flags) .. "/final"
      local checkpoint = copied(sft(merged(flags, { steps = 3, ["save-every"] = 2 })) .. STEP)
      fs.remove(flags["chat-template"])
      if lora then
        assert_same_model(final, final .. "/adapter", "bf16")
      else
        fs.remove(base)
      end
      assert_same_model(final, checkpoint, "bf16")
      assert.same({ 2, 0 }, load(checkpoint).eos_ids)
    end)

    it("of " .. kind .. " that has only its weights takes the rest from the run's model", function()
      local out = sft({ lora = lora, ["lora-alpha"] = lora and 5 })
      assert_same_model(out .. "/final", stripped(out .. STEP))
    end)
  end

  for final, lora in pairs({ ["/final"] = false, ["/final/adapter"] = 2 }) do
    it("starts the same run as " .. final .. " in bf16, KL reference included", function()
      local out = sft({ lora = lora, dtype = "bf16" })
      local function started_from(model)
        return recipes.complete("grpo", { model = out .. model, beta = 0.05 }).out
      end
      recipes.assert_same_run(started_from(final), started_from(STEP), 2)
    end)
  end

  it("can be the base of a new adapter", function()
    local out = sft({ model = OLD_RUN .. STEP, lora = 2 })
    assert_same_model(out .. "/final", out .. "/final/adapter")
    assert_same_model(out .. "/final", out .. STEP)
  end)

  it("of Rille 0.1 has the stored weights, and is decided by those and its model's small files", function()
    local stored = rille.safetensors.load(OLD_RUN .. STEP .. "/optimizer.safetensors")
    for name, weight in load(OLD_RUN .. STEP):parameters() do
      numbers.close(stored["weight." .. name], weight, 0)
    end
    local expected = { uv.fs_realpath(OLD_RUN .. STEP .. "/optimizer.safetensors") }
    for _, path in ipairs(Source.files(fixtures.path("llama"))) do
      if not path:match("%.safetensors$") then
        table.insert(expected, path)
      end
    end
    assert.same(expected, Source.files(OLD_RUN .. STEP))
  end)

  it("finds its run's model from another working folder, or says what to edit", function()
    local home = files.folder()
    local run = copied(OLD_RUN, home .. "/runs/old")
    copied(chats.model("the run's own"), home .. "/my models/base")
    local function template()
      return rille.tokenizer.load(run .. STEP):chat({ { role = "user", content = "u" } })
    end
    edit_config(run, { model = "my models/base", out = "runs/old" })
    assert.equal("the run's own", template())
    edit_config(run, { out = "/elsewhere" })
    refuses(('set "model" in %s/config.json to its absolute path'):format(uv.fs_realpath(run)), load, run .. STEP)
    edit_config(run, { _folder = home })
    assert.equal("the run's own", template())
    edit_config(run, { model = run .. STEP })
    refuses("has no config.json", load, run .. STEP)
    refuses("loads only from its place in its run's folder", load, copied(run .. STEP))
  end)

  it("of a run that trained nothing says so", function()
    refuses("holds no weights", load, recipes.complete("rollout").out .. STEP)
  end)

  it("of flow_grpo is its final/, which has the running average of the weights", function()
    for _, flags in ipairs({ { ema = 0.5 }, { lora = 2 } }) do
      local out = flux.complete(flags).out
      assert_same_model(out .. "/final", copied(out .. STEP))
      flux.complete({ model = out .. STEP, vae = not flags.lora and flux.FOLDER, steps = 1 })
      assert_same_model(out .. "/final", stripped(out .. STEP))
    end
  end)

  it("of ppo_control is its final/ policy", function()
    local out = files.folder() .. "/run"
    local flags = "--env Pendulum-v1 --steps 2 --envs 2 --horizon 8 --eval-every 0 --dtype bf16"
    local arguments = { "run", "ppo_control", "--out", out }
    for word in flags:gmatch("%S+") do
      table.insert(arguments, word)
    end
    assert.equal(0, command.run(arguments).status)
    local expected = fs.read(out .. "/final/policy.safetensors")
    local function assert_same_policy(checkpoint)
      local saved = files.folder()
      rille.control.load(checkpoint):save(saved)
      assert.is_true(expected == fs.read(saved .. "/policy.safetensors"))
      refuses("loads with rille.control.load", load, checkpoint)
    end
    assert_same_policy(copied(out .. STEP))
    assert_same_policy(stripped(out .. STEP))
    fs.remove(out .. "/final")
    refuses("finish the run with --resume", rille.control.load, out .. STEP)
  end)
end)
