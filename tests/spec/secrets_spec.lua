local address = require("rille.base.http.address")
local async = require("rille.base.async")
local command = require("support.command")
local errors = require("rille.base.errors")
local files = require("support.files")
local fs = require("rille.base.fs")
local http_server = require("support.http_server")
local options = require("rille.base.options")
local recipes = require("support.recipes")
local rewards = require("rille.train.rewards")
local text_rewards = require("rille.tasks.text.rewards")
local uv = require("luv")

describe("an address", function()
  it("is shown with dots wherever something is left out", function()
    for url, expected in pairs({
      ["HTTP://Host"] = { "http://host", "/", false },
      ["https://host:443/"] = { "https://host:443", "/", false },
      ["http://[::1]:80/a/b"] = { "http://[::1]:80/...", "/a/b", false },
      ["http://me@host"] = { "http://host/...", "/", true },
      ["http://:word@host/"] = { "http://host/...", "/", true },
      ["http://host?key"] = { "http://host/...", "/", true },
      ["http://host/#key"] = { "http://host/...", "/", true },
      ["http://me:12/word@host"] = { "http://...", "/word@host", false },
    }) do
      local parts = address.parse(url)
      assert.same(expected, { parts.shown, parts.path, parts.has_credentials }, url)
    end
    for _, text in ipairs({
      "",
      "host/x",
      "ftp://host",
      "http://",
      "http://host:99999",
      "http://host/a b",
      "http://a\0b",
    }) do
      assert.is_nil(address.parse(text), text)
    end
  end)

  it("has one origin for one server", function()
    assert.equal(address.parse("https://host").origin, address.parse("HTTPS://me@HOST:443/x").origin)
    assert.not_equal(address.parse("https://host").origin, address.parse("http://host:443").origin)
  end)

  it("is cut down in text, and the rest stays", function()
    for text, expected in pairs({
      ['["http://me:x@a/b","exact","http://c"]'] = '["http://a/...","exact","http://c"]',
      ['"http://a/b \\"c" and "d"'] = '"http://..." and "d"',
      ["cannot read http://a:1/b: no such file"] = "cannot read http://a:1/...: no such file",
      ["(see https://a/b?c=d), or --x=http://a#b."] = "(see https://a/...), or --x=http://a/....",
      ["htp://me:x@a and me:x@a"] = "htp://... and ...",
    }) do
      assert.equal(expected, address.hide_secrets(text))
      assert.equal(expected, address.hide_secrets(expected))
    end
    local plain = "a.csv:14: org/model@refs/pr/1 at http://a:1: 9:00/10:30, me@b.org, https:// or http://; why? HTTP/2"
    assert.equal(plain, address.hide_secrets(plain))
  end)
end)

describe("a secret in a URL", function()
  local serve = http_server.per_spec(before_each, after_each)
  local URLS = {
    "http://secret:secret@localhost:1/secret?key=secret#secret",
    "https://secret" .. ("-secret"):rep(20) .. "@localhost",
    "http://localhost/a secret",
    'http://me:a"secret@localhost',
    "http://secret:12/secret@localhost",
    "htp://localhost/_secret",
    "http:/localhost/secret",
    "http//localhost/secret",
    "https;//localhost/secret",
    "://localhost/secret",
    "secret:secret@localhost",
    "secret@localhost:1",
    "localhost:1/secret",
    "localhost/secret",
    "127.0.0.1/secret",
    "[::1]:1/secret",
    "judge.example/secret",
    "judge?key=secret",
  }

  local function assert_hidden(fn, ...)
    local ok, message = pcall(fn, ...)
    assert.is_false(ok)
    assert.is_not_nil(errors.status(message), message)
    assert.not_matches("secret", (message:gsub("secrets_spec", "")))
  end

  it("is in no usage error", function()
    local set = options.declare(rewards.OPTIONS, {
      { "reward", "list", nil, "" },
      { "device", { "cpu" }, nil, "" },
      { "resume", "flag", nil, "" },
      { "chat-kwargs", "object", nil, "" },
    })
    for _, url in ipairs(URLS) do
      for _, arguments in ipairs({
        { url },
        { "--rewrd=" .. url },
        { "-reward=" .. url },
        { "reward=" .. url },
        { "--reward " .. url },
        { "--reward", "exact", url },
        { "--resume=" .. url },
        { "--reward-timeout", url },
        { "--reward-weights", url },
        { "--device", url },
        { "--chat-kwargs", url },
      }) do
        assert_hidden(set.from_flags, set, arguments)
      end
      for _, values in ipairs({ { rewrd = url }, { device = url }, { [url] = true }, { reward = { { url } } } }) do
        assert_hidden(set.from_table, set, values, "config")
      end
      local loads, message = pcall(rewards.load, text_rewards, { url })
      assert.not_matches("secret", loads and "" or message)
    end
    assert_hidden(set.from_flags, set, { "HF_TOKEN=hf_secret" })
  end)

  it("is in no error of a config file", function()
    for _, text in ipairs({
      '{"reward": "http://a:secret@b',
      '{"reward" "http://a/secret"}',
      '{"reward": "http:\\/\\/a\\/secret\\q"}',
      '{"reward": http://a/secret}',
      '{"reward": "http://a/secret\n"}',
    }) do
      assert_hidden(options.read_file, files.write("config.json", text))
    end
    for _, text in ipairs({
      'reward = "http://me:secret@localhost/a secret\nsteps = 1',
      "reward = 1 'http://localhost/secret'",
      "reward = 1 [[http://localhost/secret]]",
      "error('bad http://localhost/?secret')",
    }) do
      assert_hidden(options.read_file, files.write("config.lua", text))
    end
  end)

  it("is in no message of the command, wherever it is put", function()
    local url = URLS[1]
    for _, arguments in ipairs({
      { url },
      { "doctor", url },
      { "report", url },
      { "run", url },
      { "run", "-n", url, "grpo" },
      { "run", "grpo", "--config", url },
      { "run", "grpo", "--model", url, "--data", recipes.DATA },
      { "run", "grpo", "--model", "tests/fixtures/models/llama", "--data", url },
      { "-e", ("error(%q)"):format(url) },
    }) do
      local child = command.run(arguments)
      assert.not_equal(0, child.status)
      assert.not_matches("secret", child.stdout .. child.stderr)
    end
  end)

  it("is in no failure of a request, nor is a proxy's password", function()
    local dead = serve().url:sub(8)
    local function assert_fails(url)
      local reply, failure = async.request(url)
      assert.is_nil(reply)
      assert.not_matches("secret", failure.message)
    end
    for _, form in ipairs({ "secret:secret@%s/secret?secret", "%s/a secret", "secret:secret/@%s", "%s/secret@x" }) do
      assert_fails("http://" .. form:format(dead))
    end
    assert_hidden(async.request, "htp://secret@" .. dead)
    for _, form in ipairs({ "http://me:secret@%s", "x://me:secret@%s", "me:a secret@%s0000", "me:secret/@%s" }) do
      uv.os_setenv("http_proxy", form:format(dead))
      assert_fails("http://" .. dead)
    end
  end)

  it("is not repeated from a proxy's error page", function()
    local proxy = serve(function(request)
      return { status = 502, body = request.headers["proxy-authorization"] }
    end)
    uv.os_setenv("http_proxy", (proxy.url:gsub("//", "//me:secret@")))
    local _, failure = rewards.load(text_rewards, { "http://judge.invalid" })()[1].score({ tokens = {} })
    assert.equal("answered with status 502", failure.cause)
    assert.equal("Basic bWU6c2VjcmV0", proxy.requests[1].headers["proxy-authorization"])
  end)

  it("is in none of a run's logs, nor in its report or its description", function()
    local server = serve(function(request)
      local is_echo = #request.body % 2 == 0
      return is_echo and { status = 400, body = request.path } or { body = '{"reward": 1}' }
    end)
    local child = recipes.complete("grpo", { reward = server.url .. "/-secret" })
    assert.matches("status 400", fs.read(child.out .. "/samples.jsonl"))
    assert.equal(0, command.run({ "report", child.out }).status)
    local found = command.run({ "-rl", "secret", child.out }, { program = "grep" })
    assert.same({ 1, "" }, { found.status, found.stdout })
    local code = "local run = rille.run.spawn('grpo', { steps = %q }) pcall(run.await, run) print(run, run.message)"
    local spawned = command.run({ "-e", code:format(URLS[1]) })
    assert.matches("http://localhost:1/...", spawned.stdout .. spawned.stderr, 1, true)
    assert.not_matches("secret", child.stdout .. child.stderr .. spawned.stdout .. spawned.stderr)
  end)
end)
