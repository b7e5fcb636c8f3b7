local Remote = require("rille.formats.hub.remote")
local async = require("rille.base.async")
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local http = require("rille.base.http")
local http_server = require("support.http_server")
local hub = require("rille.formats.hub")
local json = require("rille.base.json")
local mock_hub = require("support.mock_hub")
local models = require("rille.models")
local refuses = require("support.refuses")
local tokenizer = require("rille.formats.tokenizer")
local uv = require("luv")

local numbers = {}
for i = 1, 5000 do
  numbers[i] = i
end
local WEIGHTS = table.concat(numbers, "\0")
local MODEL = {
  ["config.json"] = "{}",
  ["merges.txt"] = "a b\n",
  ["model.safetensors"] = WEIGHTS,
  ["sub/an empty.json"] = "",
}
local ALL = { "absent.json", "config.json", "merges.txt", "model.safetensors", "sub/an empty.json" }
local FETCH_WEIGHTS = { "-e", "io.write(rille.hub.folder('org/model', { 'model.safetensors' }))" }

describe("hub.folder", function()
  local stderr, first_pause = io.stderr, Remote.first_pause
  local mock, dead, home, repository, said, restore

  local function fetch_weights()
    assert.is_true(WEIGHTS == fs.read(hub.folder("org/model", { "model.safetensors" }) .. "/model.safetensors"))
  end

  local function ranges()
    local list = {}
    for i, request in ipairs(mock.store.requests) do
      list[i] = request.headers.range or "all"
    end
    return list
  end

  local function partial_sizes()
    local sizes = {}
    for _, name in ipairs(fs.kind(repository .. "/blobs") and fs.list(repository .. "/blobs") or {}) do
      if name:match("%.incomplete$") then
        table.insert(sizes, fs.size(repository .. "/blobs/" .. name))
      end
    end
    return sizes
  end

  -- Changes the store's replies for the weights.
  local function alter_weights(change)
    mock.alter = function(request, reply, later)
      if request.path:match("^/stored") then
        return change(reply, #mock.store.requests, later)
      end
      return reply
    end
  end

  local function strip_404s()
    mock.alter = function(_, reply)
      return (reply.status == 404 or reply.status == 401) and { status = 404 } or reply
    end
  end

  before_each(function()
    restore, mock, dead = http_server.clean_environment(), mock_hub.start(MODEL), http_server.start()
    home, said = files.folder(), ""
    repository = home .. "/hub/models--org--model"
    uv.os_setenv("HF_ENDPOINT", mock.server.url .. "/")
    uv.os_setenv("HF_HOME", home)
    Remote.first_pause = 0.001
    rawset(io, "stderr", {
      write = function(_, text)
        said = said .. text
      end,
    })
  end)

  after_each(function()
    rawset(io, "stderr", stderr)
    Remote.first_pause = first_pause
    restore()
    mock.close()
    dead.close()
  end)

  describe("with a local path", function()
    it("returns a folder as it is", function()
      assert.equal(home, hub.folder(home, ALL))
      assert.same({}, mock.server.requests)
    end)

    it("says what is wrong with it, without asking the hub", function()
      fs.make_folder(home .. "/runs/first/final")
      local typo = home .. "/runs/frist/final"
      refuses(("no folder %s (did you mean %s/runs/first/final?)"):format(typo, home), hub.folder, typo, ALL)
      refuses("is a file; pass the model's folder", hub.folder, files.write("model.safetensors", ""), ALL)
      for _, name in ipairs({ "./nowhere", "org/../model", "org/..", "a/b/c", "org--model" }) do
        refuses("there is no folder " .. name, hub.folder, name, ALL)
      end
      assert.same({}, mock.server.requests)
    end)

    it("suspects a typo where the name could also be the hub's", function()
      fs.make_folder(home .. "/runs/final")
      local child = command.run({ "-e", "rille.hub.folder('runs/finl', { 'config.json' })" }, { cwd = home })
      assert.equal(1, child.status)
      assert.matches("no folder runs/finl (did you mean runs/final?)", child.stderr, 1, true)
    end)
  end)

  describe("and the cache", function()
    it("fills the standard layout", function()
      local folder = hub.folder("org/model", ALL)
      assert.equal(repository .. "/snapshots/" .. mock_hub.FIRST, folder)
      assert.equal(mock_hub.FIRST, fs.read(repository .. "/refs/main"))
      for name, text in pairs(MODEL) do
        assert.is_true(text == fs.read(folder .. "/" .. name))
        local up = name:find("/") and "../../../" or "../../"
        assert.equal(up .. "blobs/" .. mock_hub.etag(text, name), uv.fs_readlink(folder .. "/" .. name))
      end
      assert.equal(4, #fs.list(repository .. "/blobs"))
      assert.equal("", fs.read(repository .. "/.no_exist/" .. mock_hub.FIRST .. "/absent.json"))
      assert.matches("Downloading org/model/model.safetensors (23.9 kB)\n", said, 1, true)
    end)

    it("makes no request for a cached model, even after 404s that carry no commit", function()
      strip_404s()
      hub.folder("org/model", { "other.json" })
      local folder, count = hub.folder("org/model", ALL), #mock.server.requests
      assert.equal(folder, hub.folder("org/model", { "other.json", unpack(ALL) }))
      assert.equal(count, #mock.server.requests)
    end)

    it("does not take a wrong server's 404s to mean that files are absent", function()
      hub.folder("org/model", { "config.json" })
      mock.alter = function()
        return { status = 404 }
      end
      refuses("has no model named org/model", hub.folder, "org/model", { "model.safetensors" })
      mock.alter = nil
      fetch_weights()
    end)

    it("takes every file from one commit when the model moves on", function()
      hub.folder("org/model", { "config.json" })
      mock.commits[mock_hub.SECOND], mock.main = { ["model.safetensors"] = "new" }, mock_hub.SECOND
      fetch_weights()
      mock.commits[mock_hub.FIRST] = nil
      refuses("refs/main to get the newest", hub.folder, "org/model", { "merges.txt" })
    end)

    it("keeps to its commit when the model moves between two requests", function()
      mock.commits[mock_hub.SECOND] = { ["config.json"] = "[]" }
      mock.alter = function(_, reply)
        mock.main = mock_hub.SECOND
        return reply
      end
      assert.equal("{}", fs.read(hub.folder("org/model", { "config.json" }) .. "/config.json"))
    end)

    it("lies where HF_HUB_CACHE, HF_HOME or XDG_CACHE_HOME says", function()
      local function cache_under(env)
        return command.run(FETCH_WEIGHTS, { env = env }).stdout:match("^(.*)/models%-%-")
      end
      assert.equal(home .. "/own", cache_under({ HF_HUB_CACHE = "~/own", HOME = home }))
      assert.equal(home .. "/huggingface/hub", cache_under({ HF_HOME = false, XDG_CACHE_HOME = home }))
      local neither = { HF_HOME = false, XDG_CACHE_HOME = false, HOME = home }
      assert.equal(home .. "/.cache/huggingface/hub", cache_under(neither))
    end)

    it("cannot be left through a file name, an etag or a commit", function()
      for _, name in ipairs({ "../x", "/x", "a/../../x", "" }) do
        refuses("not the name of a file inside", hub.folder, "org/model", { name })
      end
      for _, header in ipairs({ "ETag", "X-Repo-Commit" }) do
        mock.alter = function(_, reply)
          reply.headers[header] = "../../../x"
          return reply
        end
        refuses("no valid x-repo-commit and etag", hub.folder, "org/model", { "config.json" })
      end
      assert.same({}, fs.list(home))
    end)

    it("is filled once by two processes", function()
      local finish
      alter_weights(function(reply, _, later)
        finish = function()
          later(reply)
        end
      end)
      local a, b = command.start(FETCH_WEIGHTS), command.start(FETCH_WEIGHTS)
      while not (finish and (a.stderr .. b.stderr):find("Waiting for another download")) do
        assert.is_nil(a.status or b.status)
        async.sleep(0.005)
      end
      finish()
      assert.same({ 0, 0 }, { a.wait().status, b.wait().status })
      assert.same({ "all" }, ranges())
      fetch_weights()
    end)
  end)

  describe("on a bad connection", function()
    it("resumes for as long as each attempt gets further", function()
      alter_weights(function(reply)
        reply.length, reply.body, reply.cut = #reply.body, reply.body:sub(1, 2000), true
        return reply
      end)
      fetch_weights()
      assert.equal(12, #ranges())
      assert.equal("bytes=22000-", ranges()[12])
    end)

    it("resumes what an interrupted process left", function()
      alter_weights(function(reply)
        reply.length, reply.body = #reply.body, reply.body:sub(1, 999)
        return reply
      end)
      for i, signal in ipairs({ "sigint", "sigkill" }) do
        local child = command.start(FETCH_WEIGHTS)
        while partial_sizes()[1] ~= 999 * i and not child.status do
          async.sleep(0.005)
        end
        child.kill(signal)
        assert.equal(({ 130, 137 })[i], child.wait().status)
        assert.same({ 999 * i }, partial_sizes())
      end
      mock.alter = nil
      fetch_weights()
      assert.same({ "all", "bytes=999-", "bytes=1998-" }, ranges())
      assert.same({}, partial_sizes())
    end)

    it("starts again when the server ignores, refuses or mistakes a range", function()
      local cut = { body = WEIGHTS:sub(1, 10), length = #WEIGHTS, cut = true }
      local mistaken = { status = 206, headers = { ["Content-Range"] = "bytes 0-" }, body = WEIGHTS:sub(1, -11) }
      alter_weights(function(_, count)
        return ({ cut, { status = 416 }, cut, mistaken, cut, { body = WEIGHTS } })[count]
      end)
      fetch_weights()
      assert.same({ "all", "bytes=10-", "all", "bytes=10-", "all", "bytes=10-" }, ranges())
    end)

    it("retries server errors with pauses that double, and then gives up", function()
      alter_weights(function()
        return { status = 503, body = "busy" }
      end)
      refuses("HTTP status 503", fetch_weights)
      assert.matches("in 0.001 s.*in 0.002 s.*in 0.004 s.*in 0.008 s.*in 0.016 s\n$", said)
    end)

    it("never takes a file of the wrong size", function()
      for body, expected in pairs({ [WEIGHTS .. "x"] = "more than the 23892 bytes", short = "5 of the 23892 bytes" }) do
        alter_weights(function()
          return { body = body }
        end)
        refuses(expected, fetch_weights)
        assert.same({}, fs.list(repository .. "/snapshots/" .. mock_hub.FIRST))
      end
    end)

    it("refuses a text file past its limit, whether or not the size is announced", function()
      mock.alter = function(request, reply)
        reply.length = request.method == "HEAD" and 2 ^ 26 + 1 or nil
        return reply
      end
      refuses("larger than the limit of 64 MiB", hub.folder, "org/model", { "config.json" })
      assert.equal(1, #mock.server.requests)
      mock.alter = function(request, reply)
        reply.length = request.method == "HEAD" and "2, 2" or nil -- as good as none
        reply.body = request.method == "GET" and (" "):rep(2 ^ 26 + 1) or nil
        return reply
      end
      refuses("larger than the limit of 64 MiB", hub.folder, "org/model", { "config.json" })
      assert.same({}, fs.list(repository .. "/blobs"))
    end)

    it("does not read an error page without end, and keeps what it has", function()
      alter_weights(function(_, count)
        return count == 1 and { body = WEIGHTS:sub(1, 10), length = #WEIGHTS, cut = true }
          or { status = 503, body = (" "):rep(2 ^ 21), length = 2 ^ 40 }
      end)
      refuses("HTTP status 503 and more than the limit of 1 MiB", fetch_weights)
      mock.alter = nil
      fetch_weights()
      assert.same({ "all", "bytes=10-", "bytes=10-" }, ranges())
    end)

    it("says how to pass a folder when there is neither network nor cache", function()
      uv.os_setenv("HF_ENDPOINT", dead.url)
      refuses("--model /path/to/folder", hub.folder, "org/model", ALL)
      uv.os_setenv("HF_ENDPOINT", mock.server.url)
      uv.os_setenv("HF_HUB_OFFLINE", "1")
      assert.matches("HF_HUB_OFFLINE", refuses("--model /path/to/folder", hub.folder, "org/model", ALL))
      assert.same({}, mock.server.requests)
    end)

    it("goes on with a cache that does not say which files are absent", function()
      local folder = hub.folder("org/model", { "config.json" })
      uv.os_setenv("HF_ENDPOINT", dead.url)
      assert.equal(folder, hub.folder("org/model", { "config.json", "absent.json" }))
      assert.matches("going on with the cached files", said)
      uv.os_setenv("HF_HUB_OFFLINE", "true")
      assert.equal(folder, hub.folder("org/model", { "config.json", "absent.json" }))
    end)
  end)

  describe("and damage", function()
    local DAMAGED = "x" .. WEIGHTS:sub(2)
    local BLOB = "/blobs/" .. mock_hub.etag(WEIGHTS, "model.safetensors")

    local function leave(name, text, age)
      fs.make_folder(repository .. "/blobs")
      fs.append(repository .. name, text)
      uv.fs_utime(repository .. name, os.time() - (age or 0), os.time() - (age or 0))
    end

    it("knows files by the hashes that git and sha256sum give", function()
      assert.equal("9e26dfeeb6e641a33dae4961196235bdb965b21b", mock_hub.etag("{}"))
      assert.matches("^44136fa355b3678a1146ad16f7e8649e", mock_hub.etag("{}", "model.safetensors"))
    end)

    it("never publishes other bytes of the right size, in a large file or a small one", function()
      mock.alter = function(_, reply)
        reply.body = ({ [WEIGHTS] = DAMAGED, ["{}"] = "[]" })[reply.body] or reply.body
        return reply
      end
      refuses("the bytes are damaged", fetch_weights)
      refuses("the bytes are damaged", hub.folder, "org/model", { "config.json" })
      assert.same({ "all", "all", "all" }, ranges())
      assert.same({}, fs.list(repository .. "/blobs"))
      assert.same({}, fs.list(repository .. "/snapshots/" .. mock_hub.FIRST))
    end)

    for what, case in pairs({
      ["a leftover that starts wrongly"] = { ".incomplete", DAMAGED:sub(1, 9), { "bytes=9-", "all" } },
      ["a damaged leftover of the full size"] = { ".incomplete", DAMAGED, { "all" } },
      ["a leftover that is too long"] = { ".incomplete", WEIGHTS .. "x", { "all" } },
      ["a good leftover"] = { ".incomplete", WEIGHTS:sub(1, 9), { "bytes=9-" } },
      ["a damaged blob with no link"] = { "", DAMAGED, { "all" } },
    }) do
      it("gets the right file after " .. what, function()
        leave(BLOB .. case[1], case[2])
        fetch_weights()
        assert.same(case[3], ranges())
        assert.same({}, partial_sizes())
      end)
    end

    it("takes a mirror's etag that is no hash, and then trusts no leftover", function()
      mock.alter = function(_, reply)
        reply.headers["X-Linked-Etag"] = reply.headers["X-Linked-Etag"] and "v1"
        return reply
      end
      leave("/blobs/v1.incomplete", "wrong")
      fetch_weights()
      assert.same({}, partial_sizes())
    end)

    it("leaves alone what others may be writing, and clears away what is old", function()
      leave(BLOB .. ".0123abcd.incomplete", "a")
      leave(("%s.%d-1.incomplete"):format(BLOB, uv.os_getppid()), "bb")
      leave(BLOB .. ".4567abcd.incomplete", "ccc", 2 * 3600)
      leave("/blobs/other.incomplete", "dddd", 2 * 3600)
      leave("/blobs/older.incomplete", "eeeee", 8 * 24 * 3600)
      fetch_weights()
      assert.same({ "all" }, ranges())
      local sizes = partial_sizes()
      table.sort(sizes)
      assert.same({ 1, 2, 4 }, sizes)
    end)

    it("gives two processes a partial file each where there are no locks", function()
      fs.make_folder(home .. "/hub")
      fs.append(home .. "/hub/.locks", "")
      alter_weights(function(reply, count)
        reply.cut = count <= 2
        reply.length, reply.body = #reply.body, reply.cut and reply.body:sub(1, 1000 * count) or reply.body
        return reply
      end)
      local held, alter = {}, mock.alter
      mock.alter = function(request, reply, later) -- no download ends before both have begun
        reply = alter(request, reply)
        if not request.headers.range or request.method == "HEAD" or not request.path:match("^/stored") then
          return reply
        end
        table.insert(held, function()
          later(reply)
        end)
      end
      local a, b = command.start(FETCH_WEIGHTS), command.start(FETCH_WEIGHTS)
      while #held < 2 and not (a.status or b.status) do
        async.sleep(0.005)
      end
      assert.equal(2, #partial_sizes())
      held[1]()
      held[2]()
      assert.same({ 0, 0 }, { a.wait().status, b.wait().status })
      fetch_weights()
      assert.same({}, partial_sizes())
    end)
  end)

  describe("with a cache that transformers filled", function()
    local LLAMA = "tests/fixtures/models/llama/"
    local snapshot

    local function load()
      return models.load("org/model"), tokenizer.load("org/model")
    end

    local function fail_with(reply)
      mock.alter = function()
        return reply
      end
    end

    before_each(function()
      snapshot = repository .. "/snapshots/" .. mock_hub.FIRST
      local marks, served = repository .. "/.no_exist/" .. mock_hub.FIRST, {}
      for _, folder in ipairs({ snapshot, marks, repository .. "/refs" }) do
        fs.make_folder(folder)
      end
      fs.append(repository .. "/refs/main", mock_hub.FIRST)
      fs.append(marks .. "/special_tokens_map.json", "")
      for _, name in ipairs(fs.list(LLAMA)) do
        served[name] = fs.read(LLAMA .. name)
        fs.append(snapshot .. "/" .. name, served[name])
      end
      mock.commits[mock_hub.FIRST] = served
    end)

    it("loads, with no retry, when the hub is down, busy or closed", function()
      for _, status in ipairs({ 503, 429, 401, 403 }) do
        fail_with({ status = status, headers = { ["Retry-After"] = "300" } })
        local _, loaded = load()
        assert.is_true(loaded:has_chat_template())
      end
      assert.not_matches("trying again", said)
    end)

    it("loads when nothing can be added to it, and names the cause if a file has to be", function()
      -- Permissions do not stop root, but files in the place of folders do.
      fs.remove(repository .. "/.no_exist")
      for _, path in ipairs({ repository .. "/.no_exist", repository .. "/blobs", home .. "/hub/.locks" }) do
        fs.append(path, "")
      end
      load()
      fs.remove(snapshot .. "/chat_template.jinja")
      refuses("which cannot be written; set HF_HUB_CACHE", load)
    end)

    for _, name in ipairs({ "chat_template.jinja", "tokenizer_config.json", "generation_config.json" }) do
      it("refuses to go without " .. name, function()
        fs.remove(snapshot .. "/" .. name)
        fail_with({ status = 503 })
        refuses("cannot fetch org/model/" .. name, load)
        uv.os_setenv("HF_ENDPOINT", dead.url)
        refuses("pass the cached folder: --model " .. snapshot, load)
        uv.os_setenv("HF_HUB_OFFLINE", "1")
        refuses(name .. " of org/model is not cached", load)
      end)
    end

    it("needs no template file that the config or the commit's listing rules out", function()
      uv.os_setenv("HF_HUB_OFFLINE", "1")
      fs.remove(snapshot .. "/chat_template.jinja")
      fs.make_folder(repository .. "/trees")
      local listing = ("%s/trees/%s.json"):format(repository, mock_hub.FIRST)
      fs.write(listing, '{"format_version": 1, "files": {"config.json": {}}}')
      assert.is_false(select(2, load()):has_chat_template())
      fs.remove(listing)
      fs.write(snapshot .. "/tokenizer_config.json", '{"chat_template": "x"}')
      assert.is_true(select(2, load()):has_chat_template())
    end)

    it("names a revision as PEFT does in an adapter", function()
      local model, folder = models.load("org/model@" .. mock_hub.FIRST), files.folder()
      model:add_lora({ rank = 2 })
      model:save_adapter(folder)
      local config = json.read(folder .. "/adapter_config.json")
      assert.same({ "org/model", mock_hub.FIRST }, { config.base_model_name_or_path, config.revision })
    end)
  end)

  describe("with a revision", function()
    before_each(function()
      mock.commits[mock_hub.SECOND] = { ["config.json"] = "[]", ["merges.txt"] = "new" }
      mock.refs = { ["refs/pr/1"] = mock_hub.SECOND, ["v1.0"] = mock_hub.SECOND }
    end)

    local function config_of(name)
      return fs.read(hub.folder(name, { "config.json" }) .. "/config.json")
    end

    it("takes a branch, a tag or a commit, and keeps each apart from main", function()
      for _, revision in ipairs({ mock_hub.SECOND, "refs/pr/1", "v1.0" }) do
        assert.equal("[]", config_of("org/model@" .. revision))
      end
      assert.same({ "refs", "v1.0" }, fs.list(repository .. "/refs"))
      assert.equal(mock_hub.SECOND, fs.read(repository .. "/refs/refs/pr/1"))
      assert.equal("{}", config_of("org/model"))
      uv.os_setenv("HF_HUB_OFFLINE", "1")
      assert.same({ "[]", "{}" }, { config_of("org/model@refs/pr/1"), config_of("org/model@main") })
      refuses("org/model@v2 is not cached", config_of, "org/model@v2")
    end)

    it("keeps to its commit when the branch is deleted", function()
      config_of("org/model@refs/pr/1")
      mock.refs = {}
      assert.equal("new", fs.read(hub.folder("org/model@refs/pr/1", { "merges.txt" }) .. "/merges.txt"))
    end)

    it("explains one that is not there or cannot be, and caches nothing for it", function()
      for _, revision in ipairs({ "v2", ("c"):rep(40) }) do
        refuses(('has no branch, tag or commit "%s"'):format(revision), config_of, "org/model@" .. revision)
      end
      for _, revision in ipairs({ "", "../../x", "/x", "a b" }) do
        refuses("must come a branch, a tag or a commit", config_of, "org/model@" .. revision)
      end
      assert.same({}, fs.list(home))
    end)

    it("prefers a folder with that very name", function()
      fs.make_folder(home .. "/org/model@v1.0")
      local child = command.run({ "-e", "io.write(rille.hub.folder('org/model@v1.0', {}))" }, { cwd = home })
      assert.equal("org/model@v1.0", child.stdout)
    end)
  end)

  describe("and a rate limit", function()
    local sleep, pauses = async.sleep, nil
    before_each(function()
      pauses = {}
      async.sleep = function(seconds)
        table.insert(pauses, seconds)
      end
    end)
    after_each(function()
      async.sleep = sleep
    end)

    it("waits as told and says so, also for the last file of a download", function()
      hub.folder("org/model", { "config.json" })
      local told = { { RateLimit = '"resolvers";r=0;t=280' }, { ["Retry-After"] = "90" } }
      mock.alter = function(_, reply)
        return told[1] and { status = 429, headers = table.remove(told, 1) } or reply
      end
      hub.folder("org/model", { "special_tokens_map.json" })
      assert.same({ 281, 90 }, pauses)
      assert.matches("status 429 (rate limit); trying again in 281 s, as it asks", said, 1, true)
    end)

    it("does not wait for hours", function()
      mock.alter = function()
        return { status = 429, headers = { ["Retry-After"] = "7200" } }
      end
      refuses("asks to wait 7200 s (with HF_TOKEN set", fetch_weights)
      assert.same({}, pauses)
    end)
  end)

  describe("and access", function()
    it("names a token that is rejected by where it is from", function()
      mock.alter = function()
        return { status = 401, headers = { ["X-Error-Message"] = "Invalid credentials in Authorization header" } }
      end
      fs.append(home .. "/token", "hf_secret")
      refuses(("rejects the token in %s/token"):format(home), fetch_weights)
      uv.os_setenv("HF_TOKEN", "hf_secret")
      assert.not_matches("hf_secret", refuses("rejects the token in HF_TOKEN", fetch_weights) .. said)
    end)

    it("shows neither the endpoint's path nor a redirect's signature", function()
      mock.alter = function()
        return { status = 302, headers = { Location = dead.url .. "/secret?Signature=secret" } }
      end
      uv.os_setenv("HF_ENDPOINT", mock.server.url .. "/secret")
      assert.not_matches("secret", refuses("cannot fetch", fetch_weights) .. said)
      uv.os_setenv("HF_ENDPOINT", dead.url .. "/secret@" .. dead.url:sub(8))
      assert.not_matches("secret", refuses("HF_ENDPOINT must", fetch_weights))
    end)

    it("sends the token to the hub and not to the store", function()
      fs.append(home .. "/token", "hf_file\n")
      hub.folder("org/model", { "merges.txt" })
      local count = #mock.server.requests
      uv.os_setenv("HF_TOKEN", "hf_variable")
      fetch_weights()
      for i, request in ipairs(mock.server.requests) do
        assert.equal(i <= count and "Bearer hf_file" or "Bearer hf_variable", request.headers.authorization)
      end
      assert.is_nil(mock.store.requests[1].headers.authorization)
    end)

    it("takes another host, or the hub's name as a user name, for a stranger", function()
      uv.os_setenv("HF_TOKEN", "hf_secret")
      for i, address in ipairs({
        mock.server.url:gsub("127.0.0.1", "localhost") .. "",
        mock.server.url .. "@" .. mock.store.url:match("//(.*)"),
      }) do
        local authorization
        mock.alter = function(request, reply)
          if request.path:match("^/stored") then
            authorization = request.headers.authorization or ""
          else
            reply.headers.Location = address .. reply.headers.Location:match("/stored.*")
          end
          return reply
        end
        uv.os_setenv("HF_HOME", home .. "/" .. i)
        fetch_weights()
        assert.not_matches("Bearer", authorization)
      end
    end)

    it("follows no redirect from HTTPS to HTTP, or to another protocol", function()
      -- The mock has no TLS, so its requests lose their "s" on the way.
      local request = http.request
      http.request = function(url, options)
        return request(url:gsub("^https", "http"), options)
      end
      finally(function()
        http.request = request
      end)
      uv.os_setenv("HF_ENDPOINT", (mock.server.url:gsub("^http", "https")))
      refuses("redirects to an address that is not HTTPS", fetch_weights)
      mock.alter = function()
        return { status = 302, headers = { Location = "file://" .. home } }
      end
      refuses("redirects to an address that is not HTTPS", fetch_weights)
      assert.same({}, mock.store.requests)
    end)

    it("keeps a password in HF_ENDPOINT from the store, and out of messages", function()
      uv.os_setenv("HF_ENDPOINT", (mock.server.url:gsub("//", "//me:secret@")))
      fetch_weights()
      assert.equal("Basic bWU6c2VjcmV0", mock.server.requests[1].headers.authorization)
      assert.is_nil(mock.store.requests[1].headers.authorization)
      assert.not_matches("secret", refuses("has no model named", hub.folder, "org/modle", ALL) .. said)
    end)

    it("explains a gated model, and does not show the token", function()
      mock.alter = function(request)
        return {
          status = 403,
          headers = { ["X-Error-Code"] = "GatedRepo", ["X-Error-Message"] = request.headers.authorization },
        }
      end
      assert.matches("set HF_TOKEN", refuses("org/model is gated", hub.folder, "org/model", ALL))
      for token, expected in pairs({ hf_secret = "check that your token", ["hf_secret\nx"] = "just the token" }) do
        uv.os_setenv("HF_TOKEN", token)
        assert.not_matches("hf_secret", refuses(expected, hub.folder, "org/model", ALL) .. said)
      end
    end)

    it("explains an unknown model, and caches nothing for it", function()
      refuses("has no model named org/modle", hub.folder, "org/modle", ALL)
      strip_404s()
      refuses("has no model named org/modle", hub.folder, "org/modle", ALL)
      assert.same({}, fs.list(home))
    end)

    it("stops at a circle of redirects", function()
      mock.alter = function(request)
        return { status = 307, headers = { Location = request.path } }
      end
      refuses("redirects in a circle", hub.folder, "org/model", ALL)
    end)
  end)
end)
