-- A program that changes its working folder while it has a run or a model.
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local recipes = require("support.recipes")
local succeed = require("support.succeed")

-- A folder with all that the runs name by relative paths.
local function workplace()
  local folder = files.folder()
  succeed({ "cp", "-r", "tests/fixtures/models/llama", "tests/fixtures/flux", recipes.DATA, folder })
  fs.write(folder .. "/bonus.txt", "0.5")
  fs.write(
    folder .. "/reward.lua",
    [[return function(sample)
      local bonus = tonumber(rille.async.exec({ "cat", "bonus.txt" }).stdout) * rille.data.load("train.csv"):count()
      return bonus + (sample.picture and sample.picture:to("f32"):mean():item() or sample.tokens[1])
    end]]
  )
  return folder
end

local function with_text(options)
  options.model, options.data, options.batch_size = "llama", "train.csv", 2
  return options
end

local CASES = {
  grpo = with_text({ reward = "reward.lua", max_new_tokens = 3, beta = 0.1 }),
  ppo = with_text({ reward = "reward.lua", max_new_tokens = 3 }),
  sft = with_text({ lora = 2 }),
  ppo_control = { eval_every = 0 },
  flow_grpo = {
    model = "flux",
    data = "flux/prompts.jsonl",
    embeddings = "flux/embeddings.safetensors",
    reward = "reward.lua",
    height = 12,
    width = 20,
    sampling_steps = 3,
    batch_size = 1,
    group_size = 2,
  },
}

describe("a change of the working folder", function()
  for recipe, options in pairs(CASES) do
    it("has no effect on a run of " .. recipe, function()
      local folder, elsewhere = workplace(), files.folder()
      local script = [[
        local options = rille.json.decode(%q)
        options.steps, options.out = 2, "still"
        rille.run.spawn(%q, options):await()
        options.out = "moved"
        local run = rille.run.spawn(%q, options)
        assert(require("luv").chdir(%q))
        assert(run:await() == "finished")
      ]]
      script = script:format(json.encode(options), recipe, recipe, elsewhere)
      local child = command.run({ "-e", script }, { cwd = folder })
      assert.equal(0, child.status, child.stderr)
      assert.same({}, fs.list(elsewhere))
      assert.same(fs.list(folder .. "/still"), fs.list(folder .. "/moved"))
      succeed({ "diff", "-r", folder .. "/still/final", folder .. "/moved/final" })
    end)
  end

  it("has no effect on what a model saves", function()
    local folder = workplace()
    local script = [[
      local model = rille.models.load("llama")
      model:add_lora({ rank = 2 })
      assert(require("luv").chdir("flux"))
      model:save("merged")
      model:save_adapter("adapter")
    ]]
    assert.equal("", command.run({ "-e", script }, { cwd = folder }).stderr)
    assert.equal(fs.read(folder .. "/llama/tokenizer.json"), fs.read(folder .. "/flux/merged/tokenizer.json"))
    local base = json.read(folder .. "/flux/adapter/adapter_config.json").base_model_name_or_path
    assert.equal(require("luv").fs_realpath(folder .. "/llama"), base)
  end)
end)
