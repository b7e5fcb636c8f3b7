local Throttle = require("rille.train.rewards.throttle")
local address = require("rille.base.http.address")
local async = require("rille.base.async")
local attempt = require("rille.train.rewards.attempt")
local base64 = require("rille.base.digest").base64
local errors = require("rille.base.errors")
local files = require("support.files")
local fs = require("rille.base.fs")
local http_server = require("support.http_server")
local json = require("rille.base.json")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local scoring = require("support.scoring")
local uv = require("luv")

describe("a reward URL", function()
  local serve, servers = http_server.per_spec(before_each, after_each)

  local function by_length(request)
    return { body = json.encode({ reward = #json.decode(request.body).text }) }
  end

  local function always(reply)
    return serve(function()
      return reply
    end)
  end

  it("is sent the sample as JSON by POST, with an episode's fields if there are any", function()
    local server = serve(by_length)
    local episode = { text = "abc", tokens = {}, turns = { { role = "tool", text = "\255" } }, result = false }
    local samples = scoring
      .new({ server.url .. "/score" }, { reward_concurrency = 1 })
      :score({ { text = "é" }, episode })
    assert.same({ 2, 3 }, { samples[1].reward, samples[2].reward })
    local first = server.requests[1]
    assert.same({ "POST", "/score", "application/json" }, { first.method, first.path, first.headers["content-type"] })
    assert.equal('{"finish":"stop","prompt":"Q","row":{"answer":"a"},"text":"é","tokens":[1]}', first.body)
    assert.equal(
      '{"finish":"stop","prompt":"Q","result":false,"row":{"answer":"a"},"text":"abc","tokens":[],'
        .. '"turns":[{"role":"tool","text":"\239\191\189"}]}',
      server.requests[2].body
    )
  end)

  it("is sent a row's nulls, and goes by a name that tells nothing of the URL", function()
    local server = serve(by_length)
    local row = json.decode('{"b":null,"a":[null]}')
    local sample = scoring.new({ server.url .. "/secret", server.url }):score({ { text = "ab", row = row } })[1]
    assert.matches('"row":{"b":null,"a":[null]}', server.requests[1].body, 1, true)
    assert.same({ url = 2, url_2 = 2 }, sample.rewards)
  end)

  it("may answer null, which is no failure", function()
    local scorer = scoring.new({ always({ body = '{"reward": null, "why": "unsure"}' }).url })
    local sample = scorer:score({ {} })[1]
    assert.same({}, { sample.reward, sample.failure, scorer.warnings[1] })
  end)

  it("leaves a sample unscored whose result JSON cannot hold", function()
    local sample = scoring.new({ serve(by_length).url }):score({ { result = 0 / 0 } })[1]
    assert.matches("cannot be sent the sample .*result is NaN", sample.failure)
  end)

  for _, case in ipairs({
    { "status 500 (out of memory)", { status = 500, body = "out of\nmemory" } },
    { "status 404", { status = 404 } },
    { "status 307, a redirect", { status = 307, headers = { Location = "/elsewhere" } } },
    { "not JSON (?[2J?]0;x???)", { body = "\27[2J\27]0;x\7\194\155" } },
    { "not JSON", { body = "" } },
    { 'not JSON ({"reward": NaN})', { body = '{"reward": NaN}' } },
    { 'not JSON ({"reward": 1e999})', { body = '{"reward": 1e999}' } },
    { "not JSON ([[[", { body = ("["):rep(100000) } },
    { 'no "reward" key ({"score": 1})', { body = '{"score": 1}' } },
    { 'no "reward" key (0.5)', { body = "0.5" } },
    { 'not a finite number or null ({"reward": "1"})', { body = '{"reward": "1"}' } },
    { 'not a finite number or null ({"reward": false})', { body = '{"reward": false}' } },
    { "larger than the limit", { body = '{"reward": 1}' .. (" "):rep(2 ^ 21) } },
    { "gave no usable reply", { body = '{"reward": 1}', length = 99, cut = true } },
  }) do
    it("leaves samples unscored, with one warning, after: " .. case[1], function()
      local server = serve(function(request)
        return json.decode(request.body).text == "good" and by_length(request) or case[2]
      end)
      local scorer = scoring.new({ server.url }, { reward_concurrency = 1 })
      local samples = scorer:score(scoring.samples("good", "bad", "bad", "good"))
      assert.same({ 4, [4] = 4 }, { samples[1].reward, samples[2].reward, samples[3].reward, samples[4].reward })
      assert.matches(case[1], samples[3].failure, 1, true)
      assert.equal(1, #scorer.warnings)
      assert.matches(case[1], scorer.warnings[1], 1, true)
      assert.is_true(#scorer.warnings[1] < 300)
    end)
  end

  it("leaves samples unscored when the server hangs", function()
    local sample = scoring.new({ always(nil).url }, { reward_timeout = 0.05 }):score({ {} })[1]
    assert.matches("gave no answer within 0.05 s", sample.failure)
  end)

  it("leaves samples unscored when the server has died", function()
    local server = serve(by_length)
    local scorer = scoring.new({ server.url })
    assert.equal(0, scorer:score({ {} })[1].reward)
    table.remove(servers).close()
    assert.matches("cannot be reached", scorer:score({ {} })[1].failure)
  end)

  it("is tried again after a server's failure, but not after a refusal of the sample", function()
    local replies = { { status = 503 }, { body = "rubbish" }, { body = '{"reward": 2}' }, { status = 400 } }
    local server = serve(function()
      return table.remove(replies, 1) or { status = 429 }
    end)
    local scorer = scoring.new({ server.url }, { reward_retries = 2 })
    assert.same({ 2, 3, 0 }, { scorer:score({ {} })[1].reward, #server.requests, #scorer.warnings })
    assert.matches("status 400", scorer:score({ {} })[1].failure)
    assert.equal(4, #server.requests)
    assert.matches("status 429", scorer:score({ {} })[1].failure)
    assert.equal(7, #server.requests)
  end)

  describe("that asks to wait", function()
    local shortest, longest = Throttle.shortest_wait, Throttle.longest_wait
    after_each(function()
      Throttle.shortest_wait, Throttle.longest_wait = shortest, longest
    end)

    local function busy(status, seconds)
      return { status = status, headers = { ["Retry-After"] = seconds } }
    end

    it("is left alone for that long, which costs no try", function()
      Throttle.shortest_wait = 0.001
      local replies, times = { busy(429, "0.2"), busy(503, "0"), busy(429, "Thu, 01 Jan 1998 00:00:00 GMT") }, {}
      local server = serve(function(request)
        table.insert(times, uv.hrtime() / 1e9)
        return table.remove(replies, 1) or by_length(request)
      end)
      local scorer = scoring.new({ server.url }, { reward_retries = 0 })
      assert.equal(2, scorer:score({ { text = "ab" } })[1].reward)
      assert.equal(4, #times)
      assert.is_true(times[2] - times[1] >= 0.2)
      assert.same({ ("note: the reward %s is busy; waiting 0.2 s, as it asks"):format(server.url) }, scorer.warnings)
    end)

    it("has each try timed by itself", function()
      local failures = { { retry_after = 0.3 } }
      Throttle.shortest_wait = 0.001
      local reward = { throttle = Throttle.new("slow") }
      reward.throttle.noted = math.huge
      function reward.score()
        local failure = table.remove(failures)
        return not failure and 1 or nil, failure
      end
      assert.same({ 1 }, { attempt(reward, { tokens = {} }, 0.01) })
    end)

    it("is given up when the waits add up to too much, or one is too long", function()
      local sample = scoring.new({ always(busy(429, "86400")).url }, { reward_retries = 3 }):score({ {} })[1]
      assert.matches("status 429 and asks to wait 86400 s, which would make over 600 s", sample.failure)
      Throttle.shortest_wait, Throttle.longest_wait = 0.01, 0.035
      local server = always(busy(503, "0"))
      assert.matches("asks to wait 0 s", scoring.new({ server.url }):score({ {} })[1].failure)
      assert.equal(4, #server.requests)
    end)

    it("does not hold up Ctrl-C", function()
      local child = recipes.start("grpo", { reward = always(busy(429, "500")).url, ["save-every"] = 0 })
      while not (child.stderr:find("waiting 500 s") or child.status) do
        async.sleep(0.005)
      end
      child.kill("sigint")
      assert.equal(130, child.wait().status)
      assert.equal(1, select(2, child.stderr:gsub("is busy", "")))
    end)
  end)

  it("stops at once if it has never answered and looks wrong", function()
    for cause, server in pairs({ ["cannot be reached"] = serve(), ["status 404"] = always({ status = 404 }) }) do
      local scorer = scoring.new({ server.url })
      assert.matches("check the URL", refuses(cause, scorer.score, scorer, { {} }))
    end
  end)

  it("keeps what may be secret out of messages, even if the server echoes it", function()
    local server = serve(function(request)
      return { status = 500, body = request.path .. (request.headers.authorization or "") }
    end)
    for _, form in ipairs({ "me:secret@%s/x", "%s/x?key=secret", "%s/secret", "%s#secret" }) do
      local failure = scoring.new({ "http://" .. form:format(server.url:sub(8)) }):score({ {} })[1].failure
      assert.matches(server.url .. "/... answered with status 500", failure, 1, true)
      assert.not_matches("secret", failure)
      assert.not_matches("Basic", failure)
    end
    assert.equal("Basic bWU6c2VjcmV0", server.requests[1].headers.authorization)
    for _, form in ipairs({ "htp://me:secret@%s", "http://me:12/secret@%s", "%s?key=secret", "http://%s/a secret" }) do
      local _, message = pcall(scoring.new, { form:format(server.url:sub(8)) })
      assert.equal(2, errors.status(message))
      assert.not_matches("secret", message)
    end
  end)

  it("has its replies quoted only if its path is plain words", function()
    local server = serve(function(request)
      local path = request.path
      return { status = 500, body = ("no route %s %s %s"):format(path, path:gsub("/", "%%2F"), base64(path)) }
    end)
    local function failure_at(path)
      return scoring.new({ server.url .. path }):score({ {} })[1].failure
    end
    for _, path in ipairs({ "/_secret", "/-secret", "/hook/s%65cret", "/a/Secret", "/secretsecretsec", "/x;secret" }) do
      assert.equal(("the reward %s/... answered with status 500"):format(server.url), failure_at(path))
    end
    assert.matches("(no route /.../... %...%... ", failure_at("/v1/score"), 1, true)
  end)

  it("goes through no proxy on loopback", function()
    local proxy = always({ body = '{"reward": -1}' })
    uv.os_setenv("http_proxy", proxy.url)
    uv.os_setenv("ALL_PROXY", proxy.url)
    assert.equal(0, scoring.new({ serve(by_length).url }):score({ {} })[1].reward)
    for host, expected in pairs({
      ["LocalHost:80"] = true,
      ["me:x@127.1.2.3"] = true,
      ["[::1]:80"] = true,
      ["127.0.0.1.example"] = false,
      ["notlocalhost"] = false,
      ["localhost@judge.example"] = false,
    }) do
      assert.equal(expected, address.is_loopback(address.parse("http://" .. host).host), host)
    end
  end)

  it("treats completions that look like code as text, as the other rewards do", function()
    local marker = files.folder() .. "/ran"
    local texts = { '", "reward": 9, "x": "', "\r\n\r\nPOST /other HTTP/1.1\r\n\r\n", "%s%n%1[\0\27[2J\\" }
    for _, form in ipairs({ "$(touch %s)", "'; touch %s #", "`touch %s`", "io.open(%q, 'w')" }) do
      texts[#texts + 1] = form:format(marker)
    end
    local server = serve(by_length)
    local through_cat = files.write(
      "reward.lua",
      "return function(sample) return #require('rille').async.exec({ 'cat' }, { input = sample.text }).stdout end"
    )
    local scorer = scoring.new(
      { server.url, through_cat, "exact", "number" },
      { reward_concurrency = 1 },
      { answer = -7.5 }
    )
    for i, sample in ipairs(scorer:score(scoring.samples(unpack(texts)))) do
      assert.equal(2 * #texts[i], sample.reward)
      assert.equal(texts[i], json.decode(server.requests[i].body).text)
    end
    assert.equal(#texts, #server.requests)
    assert.is_nil(fs.kind(marker))
  end)

  describe("in a run", function()
    -- Answers the first `server.healthy_for` requests, and the rest with status 500.
    local function failing_after(count)
      local server
      server = serve(function(request)
        return #server.requests <= server.healthy_for and by_length(request) or { status = 500 }
      end)
      server.healthy_for = count
      return server
    end

    -- A step has 16 samples, and an evaluation 5.
    local function run(url, flags)
      flags.reward, flags.steps, flags["reward-retries"] = url, flags.steps or 5, 0
      return recipes.run("grpo", flags)
    end

    it("counts failures, stops with a checkpoint when they last, and resumes", function()
      local server = failing_after(16 + 6)
      local url = server.url .. "/?key=secret"
      local failed = run(url, { ["reward-concurrency"] = 1 })
      assert.equal(1, failed.status)
      assert.matches("Step 3 is saved; go on with --resume", failed.stderr, 1, true)
      assert.matches("32 samples in a row could not be scored .* answered with status 500\n$", failed.stderr)
      assert.equal(2, select(2, failed.stderr:gsub("status 500", "")))
      assert.matches("step 2/5  reward [%d.]+ %(10 unscored%)  reward failures 10", failed.stdout)
      assert.matches("status 500", recipes.lines(failed.out .. "/samples.jsonl", "failure")[1].failure)

      server.healthy_for = math.huge
      local resumed = run(url .. "2", { out = failed.out, resume = true })
      assert.equal(0, resumed.status, resumed.stderr)
      assert.not_matches("secret", failed.stderr .. resumed.stderr .. fs.read(failed.out .. "/samples.jsonl"))
      local counts = {}
      for i, line in ipairs(recipes.lines(failed.out .. "/metrics.jsonl")) do
        counts[i] = { line.unscored, line.reward_failures }
      end
      assert.same({ { 0, 0 }, { 10, 10 }, { 16, 16 }, { 0, 0 }, { 0, 0 } }, counts)
    end)

    it("saves the step before an evaluation that fails, and resumes to the bits of an unbroken run", function()
      local function flags(out)
        return { steps = 3, ["eval-data"] = recipes.DATA, ["eval-every"] = 2, ["reward-failures"] = 1, out = out }
      end
      local server = failing_after(5 + 2 * 16)
      local failed = run(server.url, flags())
      assert.same({ 1, { "step-2" } }, { failed.status, fs.list(failed.out .. "/checkpoints") })

      server.healthy_for = math.huge
      local whole, again = run(server.url, flags()), flags(failed.out)
      again.resume = true
      assert.equal(0, run(server.url, again).status)
      assert.same(recipes.lines(whole.out .. "/metrics.jsonl"), recipes.lines(failed.out .. "/metrics.jsonl"))
      for _, name in ipairs({ "/samples.jsonl", "/final/model.safetensors" }) do
        assert.is_true(fs.read(whole.out .. name) == fs.read(failed.out .. name), name)
      end
    end)

    it("is sent an episode's turns and result, and adds up with the reward episode", function()
      local server = always({ body = '{"reward": 1}' })
      local config = json.encode({ reward = { server.url, "episode" } })
      local child = recipes.complete("grpo", {
        config = files.write("config.json", config),
        episode = files.write("episode.lua", "return function(episode) episode:generate() return 0.5 end"),
        reward = false,
        steps = 1,
      })
      local sent = json.decode(server.requests[1].body)
      assert.same({ 0.5, { { role = "assistant", text = sent.text } } }, { sent.result, sent.turns })
      assert.equal(1.5, recipes.lines(child.out .. "/metrics.jsonl")[1].reward)
    end)

    it("fails in step 1 if it is wrong, and leaves nothing in the way of the next try", function()
      local failed = run(serve().url, {})
      assert.equal(1, failed.status)
      assert.matches("cannot be reached .*; check the URL, and that its server has started\n$", failed.stderr)
      assert.equal(0, run(serve(by_length).url, { out = failed.out, steps = 1 }).status)
    end)
  end)
end)
