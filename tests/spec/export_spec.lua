local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local gguf_models = require("support.gguf_models")
local models = require("support.models")
local recipes = require("support.recipes")
local rille = require("rille")
local uv = require("luv")

local LLAMA = models.path("llama")

local function export(...)
  local child = command.run({ "export", ... })
  assert.equal(0, child.status, child.stderr)
  return child
end

local function fails(status, text, arguments, options)
  local child = command.run(arguments, options)
  assert.equal(status, child.status, child.stderr)
  assert.matches(text, child.stderr, 1, true)
  assert.not_matches("traceback", child.stderr)
end

-- The files of an export into a new folder.
local function contents(model, ...)
  local folder = files.folder()
  export(model, folder .. "/m.gguf", ...)
  return files.contents(folder)
end

local function assert_same_export(expected, model)
  local found = contents(model)
  assert.is_true(expected["m.gguf"] == found["m.gguf"], model)
  assert.equal(expected.Modelfile, found.Modelfile)
end

describe("rille export", function()
  it("takes a run, its final/, its checkpoint and its adapter as one model, prompted as in training", function()
    local base = gguf_models.model("llama")
    local run = recipes.complete("grpo", { model = base, lora = 2, system = "Be brief.", quantize = "int8" }).out
    local expected = contents(run .. "/final")
    assert.matches("system: Be brief.<|im_end|>", expected.Modelfile, 1, true)
    assert.is_false(expected["m.gguf"] == contents(base)["m.gguf"])
    for _, place in ipairs({ "", "/", "/checkpoints/step-2", "/final/adapter" }) do
      assert_same_export(expected, run .. place)
    end
    assert.matches("system: Other.", contents(run, "--system", "Other.").Modelfile, 1, true)
    assert.not_matches("Be brief", contents(run, "--run-settings=off").Modelfile)

    local own = fs.read(run .. "/final/Modelfile")
    assert.matches("-f " .. run .. "/final/m.Modelfile", export(run, run .. "/final/m.gguf").stdout, 1, true)
    assert.equal(own, fs.read(run .. "/final/Modelfile"))
  end)

  it("takes a full run's checkpoint, and a run of format 1", function()
    local run = recipes.complete("grpo").out
    assert_same_export(contents(run .. "/final"), run .. "/checkpoints/step-2")
    local child = export("tests/fixtures/format-1/run", files.folder() .. "/old.gguf")
    assert.matches("from tests/fixtures/format-1/run/checkpoints/step-2", child.stdout, 1, true)
  end)

  it("gives each file of a folder its own Modelfile, and replaces only one that it wrote and nobody edited", function()
    local folder = files.folder() .. "/new/folder"
    export(LLAMA, folder .. "/a.gguf")
    export("--type", "q8_0", LLAMA, folder .. "/b c.gguf")
    assert.matches("-f '" .. folder .. "/b c.Modelfile'", export(LLAMA, folder .. "/b c.gguf").stdout, 1, true)
    export(LLAMA, folder .. "/a.gguf", "--system", "Again.")
    assert.same({ "Modelfile", "a.gguf", "b c.Modelfile", "b c.gguf" }, fs.list(folder))
    assert.matches("^FROM ./a.gguf\n.*Again", fs.read(folder .. "/Modelfile"))
    assert.matches("^FROM ./b c.gguf\n", fs.read(folder .. "/b c.Modelfile"))

    local edited = fs.read(folder .. "/Modelfile"):gsub("penalty 1", "penalty 2")
    fs.write(folder .. "/Modelfile", edited)
    fs.write(folder .. "/a.Modelfile", "FROM ./a.gguf\n")
    export(LLAMA, folder .. "/a.gguf")
    assert.equal(edited, fs.read(folder .. "/Modelfile"))
    assert.equal("FROM ./a.gguf\n", fs.read(folder .. "/a.Modelfile"))
    assert.matches("^FROM ./a.gguf\nTEMPLATE", fs.read(folder .. "/a.2.Modelfile"))
  end)

  it("leaves no Modelfile for a model that Ollama would compute otherwise", function()
    local folder = files.folder()
    export(LLAMA, folder .. "/m.gguf")
    assert.matches("no Modelfile.*YaRN", export(gguf_models.model("qwen3_yarn"), folder .. "/m.gguf").stderr)
    assert.same({ "m.gguf" }, fs.list(folder))
  end)

  it("keeps the earlier export when a write fails or a weight is damaged", function()
    local folder, damaged = files.folder(), models.copy("llama")
    export(LLAMA, folder .. "/m.gguf", "--type", "q8_0")
    local before = files.contents(folder)
    local limited = 'trap "" XFSZ; ulimit -f 32; exec "$0" "$@"'
    local arguments = { "-c", limited, uv.exepath(), "export", LLAMA, folder .. "/m.gguf" }
    fails(1, "cannot write " .. folder .. "/m.gguf: File too large", arguments, { program = "sh" })
    local weights = rille.safetensors.load(damaged .. "/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"]:mul_(math.huge)
    rille.safetensors.save(damaged .. "/model.safetensors", weights)
    fails(1, "up_proj.weight holds NaN or an infinity", { "export", damaged, folder .. "/m.gguf" })
    assert.same(before, files.contents(folder))
  end)

  it("replaces nothing but a GGUF file", function()
    local notes = files.write("notes.gguf", "my notes")
    fails(1, "is no GGUF file", { "export", LLAMA, notes })
    assert.equal("my notes", fs.read(notes))
    local model = files.copy(LLAMA, files.folder() .. "/model.gguf")
    fails(1, "is no GGUF file", { "export", model, model })
    fails(2, "ends in .gguf", { "export", model, model .. "/model.safetensors" })
    assert.same(files.contents(LLAMA), files.contents(model))
  end)

  it("says what is wrong with its arguments", function()
    local path = files.folder() .. "/m.gguf"
    assert.matches("--type bf16|q8_0", export("--help").stdout, 1, true)
    fails(2, "needs a model and a file", { "export", LLAMA })
    fails(2, "q8_0", { "export", LLAMA, path, "--type", "q4_k_m" })
    fails(2, "did you mean --type", { "export", LLAMA, path, "--outtype", "q8_0" })
    fails(1, "where a language model is needed", { "export", "tests/fixtures/flux", path })
    fails(1, "has no tokenizer.json", { "export", models.path("qwen2"), path })
    assert.is_nil(fs.kind(path))
  end)
end)
