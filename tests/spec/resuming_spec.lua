-- What a resumed run knows of its inputs, and what it leaves alone.
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local http_server = require("support.http_server")
local json = require("rille.base.json")
local merged = require("support.merged")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")
local uv = require("luv")

local ROWS, REORDERED = "prompt\nhello\nwide world\nthree\n", "prompt\nthree\nwide world\nhello\n"

-- A folder with a model, data and a reward, which a run names by relative paths.
local function project(rows, reward)
  local folder = files.folder()
  files.copy("tests/fixtures/models/llama", folder .. "/base")
  fs.write(folder .. "/train.csv", rows or ROWS)
  fs.write(folder .. "/reward.lua", ("return function(sample) %s end"):format(reward or recipes.LETTERS))
  return folder
end

local function train(folder, flags)
  local relative = { model = "base", data = "train.csv", reward = "reward.lua", out = "run", steps = 1 }
  recipes.complete("grpo", merged(relative, flags), { cwd = folder })
  return folder
end

local function resume(cwd, out, ...)
  return command.run({ "run", "grpo", "--resume", "--out", out, ... }, { cwd = cwd })
end

local function resumed(...)
  local child = resume(...)
  assert(child.status == 0, child.stderr)
  return child
end

local function weights(folder)
  return fs.read(folder .. "/run/final/model.safetensors")
end

local function change_a_weight(folder)
  local path = folder .. "/base/model.safetensors"
  local tensors = rille.safetensors.load(path)
  tensors["model.norm.weight"] = tensors["model.norm.weight"] * 2
  rille.safetensors.save(path, tensors)
end

describe("a resumed run", function()
  local unbroken

  setup(function()
    unbroken = weights(train(project(), { steps = 3 }))
  end)

  it("finds its own files from a folder that has others of the same names, and again from its own", function()
    local folder, other = train(project()), project(REORDERED, "return 1")
    change_a_weight(other)
    assert.not_matches("changed", resumed(other, folder .. "/run", "--steps", "2").stderr)
    local config = json.read(folder .. "/run/config.json")
    assert.same(
      { "base", "train.csv", "reward.lua", "run" },
      { config.model, config.data, config.reward[1], config.out }
    )
    resumed(folder, "run", "--steps", "3")
    assert.is_true(unbroken == weights(folder))
  end)

  it("goes on after its whole project has moved, or its data has a new name", function()
    local moved = files.folder() .. "/moved"
    fs.rename(train(project()), moved)
    resumed("/", moved .. "/run", "--steps", "2")
    fs.rename(moved .. "/train.csv", moved .. "/rows.csv")
    resumed(moved, "run", "--steps", "3", "--data", "rows.csv")
    assert.is_true(unbroken == weights(moved))
  end)

  it("knows each file of a folder or a pattern, and their order", function()
    for _, name in ipairs({ "rows", "rows/*.csv" }) do
      local folder = project()
      local function put(texts)
        fs.remove(folder .. "/rows")
        fs.rename(files.tree(texts), folder .. "/rows")
      end
      local first, second = "prompt\nhello\n", "prompt\nwide world\nthree\n"
      put({ ["a.csv"] = first, ["b.csv"] = second })
      train(folder, { data = name })
      for cause, texts in pairs({
        ["b.csv had other content"] = { ["a.csv"] = first, ["b.csv"] = ROWS },
        ["b.csv is gone"] = { ["a.csv"] = first },
        ["it had no c.csv"] = { ["a.csv"] = first, ["b.csv"] = second, ["c.csv"] = first },
        ["in another order"] = { ["a.csv"] = second, ["b.csv"] = first },
      }) do
        put(texts)
        assert.matches(cause, resume(folder, "run", "--steps", "3").stderr, 1, true)
      end
      put({ ["a.csv"] = first, ["b.csv"] = second })
      resumed("/", folder .. "/run", "--steps", "3")
      assert.is_true(unbroken == weights(folder))
    end
  end)

  it("names a changed reward, and in a copied project takes the copy's", function()
    local copy = files.copy(train(project()))
    fs.write(copy .. "/reward.lua", "return function() return 7 end")
    assert.matches("note: %-%-reward has changed .*reward%.lua", resumed(copy, "run", "--steps", "2").stderr)
    assert.equal(7, recipes.lines(copy .. "/run/metrics.jsonl")[2].reward)
  end)

  local CHANGES = {
    ["--data train.csv"] = function(folder)
      fs.write(folder .. "/train.csv", REORDERED)
    end,
    ["--model base"] = change_a_weight,
  }
  for subject, change in pairs(CHANGES) do
    it(("is refused when %s has other bytes of the same size, unless changes are accepted"):format(subject), function()
      local folder = train(project(), { lora = 2 })
      local before = files.contents(folder .. "/run")
      change(folder)
      local refused = resume(folder, "run", "--steps", "2")
      assert.equal(1, refused.status)
      assert.matches(subject .. " has changed", refused.stderr, 1, true)
      assert.matches("--accept-changes", refused.stderr, 1, true)
      assert.same(before, files.contents(folder .. "/run"))
      resumed(folder, "run", "--steps", "2", "--accept-changes")
      assert.not_matches("changed", resumed(folder, "run", "--steps", "3").stderr)
    end)
  end

  it("is refused when its base has gained a file", function()
    local folder = train(project())
    fs.write(folder .. "/base/special_tokens_map.json", "{}")
    assert.matches("it had no special_tokens_map.json", resume(folder, "run", "--steps", "2").stderr)
  end)

  it("makes an adapter that was trained on its earlier final/ say so", function()
    local folder = train(train(project()), { model = "run/final", lora = 2, out = "second" })
    assert.is_table(rille.models.load(folder .. "/second/final/adapter").lora)
    resumed(folder, "run", "--steps", "2")
    for _, name in ipairs({ "final/adapter", "checkpoints/step-1" }) do
      refuses("run/final has been replaced since", rille.models.load, folder .. "/second/" .. name)
    end
  end)

  it("does not prune a checkpoint that another run has started from", function()
    local folder = train(project(), { ["keep-checkpoints"] = 1 })
    train(folder, { model = "run/checkpoints/step-1", lora = 2, out = "second" })
    resumed(folder, "run", "--steps", "3", "--save-every", "1")
    assert.same({ "step-1", "step-3" }, fs.list(folder .. "/run/checkpoints"))
    resumed(folder, "second", "--steps", "2")
  end)

  it("keeps its new options if it is killed in its first step", function()
    local kill = "if os.getenv('TRAP') then require('luv').kill(require('luv').os_getpid(), 9) end "
    local folder = train(project(ROWS, kill .. recipes.LETTERS))
    local again = { "run", "grpo", "--resume", "--out", "run", "--steps", "3" }
    assert.equal(9, command.run(again, { cwd = folder, env = { TRAP = "1" } }).signal)
    resumed(folder, "run")
    assert.is_true(unbroken == weights(folder))
  end)

  it("keeps a recipe's own options named folder and inputs", function()
    local recipe = files.write(
      "own.lua",
      [[
      local own = { { "folder", "string", nil, "" }, { "inputs", "string", nil, "" } }
      local run = rille.run.start(rille.run.options(arg, "", own))
      for _ in run:steps() do
        run:log({ said = run.options.folder .. run.options.inputs })
      end
      run:finish()]]
    )
    local out = files.folder() .. "/run"
    command.run({ "run", recipe, "--out", out, "--steps", "1", "--folder", "a", "--inputs", "b" })
    command.run({ "run", recipe, "--out", out, "--steps", "2", "--resume" })
    assert.equal("ab", recipes.lines(out .. "/metrics.jsonl")[2].said)
  end)

  it("is refused with its own final/ as the model", function()
    local folder = train(project())
    local before = files.contents(folder .. "/run")
    local refused = resume(folder, "run", "--steps", "2", "--model", "run/final", "--accept-changes")
    assert.equal(2, refused.status)
    assert.matches("run/final, which this run writes over", refused.stderr, 1, true)
    assert.same(before, files.contents(folder .. "/run"))
  end)

  it("is refused where --out is mistyped and no task is named", function()
    local folder = files.folder()
    for _, recipe in ipairs({ "grpo", "sft", "ppo_control" }) do
      local refused = command.run({ "run", recipe, "--resume", "--out", "rnu" }, { cwd = folder })
      assert.equal(1, refused.status)
      assert.matches("rnu holds no run to resume", refused.stderr)
    end
    assert.same({}, fs.list(folder))
  end)

  it("changes nothing when it has no step to do", function()
    local folder = train(project(), { ["eval-data"] = recipes.DATA })
    fs.write(folder .. "/run/final/Modelfile", "FROM .")
    local before, file = files.contents(folder), uv.fs_stat(folder .. "/run/final/model.safetensors").ino
    assert.matches("were done already", resumed(folder, "run", "--lr", "0.5").stderr)
    assert.same(before, files.contents(folder))
    assert.equal(file, uv.fs_stat(folder .. "/run/final/model.safetensors").ino)
  end)

  it("keeps what a user has added to or edited in the folders that it replaces and prunes", function()
    local folder = train(project(), { ["keep-checkpoints"] = 1 })
    local run = folder .. "/run"
    fs.make_folder(run .. "/final/gguf")
    fs.write(run .. "/final/gguf/model.gguf", "mine")
    fs.write(run .. "/final/generation_config.json", "{}")
    fs.write(run .. "/checkpoints/step-1/notes.txt", "good one")
    resumed(folder, "run", "--steps", "2")
    resumed(folder, "run", "--steps", "3")
    assert.is_true(unbroken == weights(folder))
    local final = files.contents(run .. "/final")
    assert.same({ { ["model.gguf"] = "mine" }, "{}" }, { final.gguf, final["generation_config.json.old"] })
    assert.is_nil(final["config.json.old"])
    assert.same({ "step-1.kept", "step-3" }, fs.list(run .. "/checkpoints"))
    assert.same({ ["notes.txt"] = "good one" }, files.contents(run .. "/checkpoints/step-1.kept"))
  end)

  it("completes a replacement of final/ that a kill cut short", function()
    local folder = train(project())
    fs.write(folder .. "/run/final/README.md", "mine")
    local before = files.contents(folder)
    fs.rename(folder .. "/run/final", folder .. "/run/.final.previous")
    resumed(folder, "run")
    assert.same(before, files.contents(folder))
  end)

  it("takes this machine's number of threads, unless the user chose one", function()
    local function threads_after(flags)
      local first = recipes.complete("grpo", flags, { env = { OMP_NUM_THREADS = "2" } })
      local again = { out = first.out, resume = true, steps = 3 }
      recipes.complete("grpo", again, { env = { OMP_NUM_THREADS = "1" } })
      return json.read(first.out .. "/config.json").threads
    end
    assert.same({ 1, 3 }, { threads_after({}), threads_after({ threads = 3 }) })
  end)
end)

describe("a reward URL in a run folder", function()
  local serve = http_server.per_spec(before_each, after_each)

  local function start()
    return serve(function(request)
      return { body = json.encode({ reward = #json.decode(request.body).text }) }
    end)
  end

  local FORMS = { "http://me:s3cr3t@HOST/score", "http://HOST/score?key=s3cr3t", "http://HOST/hooks/s3cr3t" }
  for _, form in ipairs(FORMS) do
    it("is not stored, and is asked for again, if it is like " .. form, function()
      local url = form:gsub("HOST", start().url:match("//(.*)"))
      local first = recipes.complete("grpo", { reward = url, steps = 1, ["eval-data"] = recipes.DATA })
      for _, way in ipairs({ { "--resume", "--out", first.out }, { "--config", first.out .. "/config.json" } }) do
        local refused = command.run({ "run", "grpo", unpack(way) })
        assert.equal(2, refused.status)
        assert.matches("give it again: %-%-reward http://127%.0%.0%.1:%d+/%.%.%.", refused.stderr)
      end
      local second = resumed(nil, first.out, "--steps", "2", "--reward", url)
      assert.not_matches("--reward", second.stderr, 1, true)
      assert.equal(0, command.run({ "report", first.out }).status)
      assert.equal(1, rille.async.exec({ "grep", "-r", "s3cr3t", first.out }).status)
      assert.not_matches("s3cr3t", first.stdout .. first.stderr .. second.stdout .. second.stderr)
    end)
  end

  it("scores in another way if its path changes, but not if its server or its token does", function()
    local out = recipes.complete("grpo", { reward = start().url .. "/a?k=1", ["eval-data"] = recipes.DATA }).out
    assert.not_matches("another way", resumed(nil, out, "--steps", "3", "--reward", start().url .. "/a?k=2").stderr)
    assert.matches("another way", resumed(nil, out, "--steps", "4", "--reward", start().url .. "/b?k=2").stderr)
  end)

  it("is stored if it is plain", function()
    resumed(nil, recipes.complete("grpo", { reward = start().url .. "/v1/score", steps = 1 }).out, "--steps", "2")
  end)
end)
