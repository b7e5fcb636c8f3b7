-- The promises of docs/models.md about untrusted models that take a whole run to see.
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local http_server = require("support.http_server")
local mock_hub = require("support.mock_hub")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")
local uv = require("luv")

local TOKEN = "hf_not_for_others"

local function assert_no_token(child)
  assert.not_matches(TOKEN, child.stdout .. child.stderr, 1, true)
  local function visit(path)
    if fs.kind(path) == "directory" then
      for _, name in ipairs(fs.list(path)) do
        visit(path .. "/" .. name)
      end
    elseif fs.kind(path) then
      assert.is_nil(fs.read(path):find(TOKEN, 1, true), path)
    end
  end
  visit(child.out)
end

local function with_link(file, target)
  local folder = fixtures.copy("llama")
  fs.remove(folder .. "/" .. file)
  assert(uv.fs_symlink(target, folder .. "/" .. file))
  return folder
end

describe("a hub token", function()
  http_server.per_spec(before_each, after_each)

  it("goes to the hub, and neither to its store nor into the run folder", function()
    local model, path = {}, fixtures.path("llama")
    for _, file in ipairs(fs.list(path)) do
      model[file] = fs.read(path .. "/" .. file)
    end
    local mock = mock_hub.start(model)
    finally(mock.close)
    local env = { HF_ENDPOINT = mock.server.url, HF_HOME = files.folder(), HF_TOKEN = TOKEN }
    local child = recipes.complete("grpo", { model = "org/model", lora = 2 }, { env = env })
    assert.equal("file", fs.kind(child.out .. "/final/adapter/adapter_config.json"))
    assert_no_token(child)
    assert.equal("Bearer " .. TOKEN, mock.server.requests[1].headers.authorization)
    assert.equal(1, #mock.store.requests)
    assert.is_nil(mock.store.requests[1].headers.authorization)
  end)

  it("cannot be brought into the run folder by a link among the model's files", function()
    local child = recipes.run("grpo", { model = with_link("chat_template.jinja", files.write("token", TOKEN)) })
    assert.equal(1, child.status)
    assert.matches("chat_template.jinja is a link to .*/token; if that file belongs to the model", child.stderr)
    assert_no_token(child)
  end)

  it("is not copied through such a link by a model that saves its tokenizer's files unread", function()
    local model, out = rille.models.load(with_link("chat_template.jinja", files.write("token", TOKEN))), files.folder()
    refuses("chat_template.jinja is a link to", model.save, model, out)
    assert.is_nil(fs.kind(out .. "/chat_template.jinja"))
  end)
end)

describe("a model's folder", function()
  it("may link to a template, or to another of its own JSON files, but to no other file inside or outside", function()
    local folder = with_link("chat_template.jinja", files.write("chatml.jinja", "mine"))
    fs.rename(folder .. "/config.json", folder .. "/config_32k.json")
    assert(uv.fs_symlink("config_32k.json", folder .. "/config.json"))
    assert.equal(272, rille.models.load(folder).vocab_size)
    assert.equal("mine", rille.tokenizer.load(folder):chat({ { role = "user", content = "hi" } }))
    for _, target in ipairs({ "model.safetensors", files.write("secrets.json", "{}") }) do
      refuses("config.json is a link to", rille.models.load, with_link("config.json", target))
    end
  end)

  it("may link to files of the same name, to those of a cache, and to any weights", function()
    for file, name in pairs({
      ["config.json"] = "config.json",
      ["generation_config.json"] = "SHA256E-s195--" .. ("0a"):rep(32) .. ".json",
      ["model.safetensors"] = "step-100.safetensors",
    }) do
      local target = files.write(name, fs.read(fixtures.path("llama") .. "/" .. file))
      assert.equal(272, rille.models.load(with_link(file, target)).vocab_size)
    end
  end)

  it("cannot keep a reader waiting on a pipe", function()
    for _, file in ipairs({ "config.json", "model.safetensors" }) do
      local folder = fixtures.copy("llama")
      fs.remove(folder .. "/" .. file)
      assert.equal(0, os.execute(("mkfifo '%s/%s'"):format(folder, file)))
      refuses(file .. ": it is a pipe, a socket or a device", rille.models.load, folder)
    end
  end)

  it("is not read past the limits on its text files", function()
    for file, mebibytes in pairs({ ["tokenizer.json"] = 256, ["chat_template.jinja"] = 64, ["config.json"] = 64 }) do
      local folder = fixtures.copy("llama")
      fs.with_descriptor(folder .. "/" .. file, "r+", function(descriptor)
        assert(uv.fs_ftruncate(descriptor, mebibytes * 2 ^ 20 + 1))
      end)
      refuses(("%s: it is larger than the limit of %d MiB"):format(file, mebibytes), rille.tokenizer.load, folder)
    end
  end)

  it("cannot take memory by the sizes in its config.json", function()
    for expected, changes in pairs({
      ["head_dim is 2147483646; the limit is 16777216"] = { head_dim = 2 ^ 31 - 2 },
      ["num_hidden_layers is 1000000000; the limit is 4096"] = { num_hidden_layers = 1e9 },
      ["but config.json calls for [16777216, 16777216]"] = { vocab_size = 2 ^ 24, hidden_size = 2 ^ 24 },
    }) do
      local folder = fixtures.copy("llama", {
        ["config.json"] = function(config)
          for key, value in pairs(changes) do
            config[key] = value
          end
        end,
      })
      refuses(expected, rille.models.load, folder)
    end
  end)

  it("may claim any length of context, since memory follows the tokens that there are", function()
    local folder = fixtures.copy("llama", {
      ["config.json"] = function(config)
        config.max_position_embeddings = 2 ^ 31 - 1
      end,
    })
    assert.equal(2, #recipes.lines(recipes.complete("grpo", { model = folder }).out .. "/metrics.jsonl", "loss"))
  end)

  it("cannot name a shard outside it", function()
    local outside = fs.list(fixtures.path("llama3"))[5]
    assert.matches("^model%-", outside)
    outside = uv.fs_realpath(fixtures.path("llama3") .. "/" .. outside)
    for _, shard in ipairs({ outside, ("../"):rep(20) .. outside:sub(2), "..", "", "a\\..\\b", "a\0" }) do
      local folder = fixtures.copy("llama3", {
        ["model.safetensors.index.json"] = function(index)
          index.weight_map["lm_head.weight"] = shard
        end,
      })
      refuses("which is not a file in its folder", rille.models.load, folder)
    end
  end)

  it("cannot run its template for ever, or steer the terminal with it", function()
    for source, expected in pairs({
      ["{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"] = "more than 50000000 steps",
      ["{{ raise_exception('\\x1b[2J') }}"] = "\\x1b[2J",
    }) do
      local folder = fixtures.copy("llama")
      fs.write(folder .. "/chat_template.jinja", source)
      local child = recipes.run("grpo", { model = folder })
      assert.equal(1, child.status)
      assert.matches(expected, child.stderr, 1, true)
      assert.not_matches("\27", child.stderr, 1, true)
    end
  end)
end)
