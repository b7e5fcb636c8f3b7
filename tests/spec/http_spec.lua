local async = require("rille.base.async")
local command = require("support.command")
local http = require("rille.base.http")
local http_server = require("support.http_server")
local refuses = require("support.refuses")
local uv = require("luv")

describe("http.request", function()
  local serve = http_server.per_spec(before_each, after_each)

  local function never() end

  local function wait_until(condition)
    while not condition() do
      async.sleep(0.005)
    end
  end

  it("sends a body and headers, and returns the reply whatever its status", function()
    local server = serve(function(request)
      local seen = request.method .. request.headers["x-key"]
      return { status = 418, headers = { ["X-Seen"] = seen }, body = request.body }
    end)
    local body = ("a\0b"):rep(300000)
    local reply = async.request(server.url, { body = body, headers = { ["X-Key"] = "7" } })
    assert.same({ 418, "POST7" }, { reply.status, reply.headers["x-seen"] })
    assert.is_true(reply.body == body)
  end)

  it("runs many requests at once, each with its own reply", function()
    local held = {}
    local server = serve(function(request, later)
      held[#held + 1] = { later, request.path }
      for i = #held == 64 and 64 or 0, 1, -1 do
        held[i][1]({ body = held[i][2] })
      end
    end)
    local tasks = {}
    for i = 1, 64 do
      tasks[i] = async.spawn(http.request, server.url .. "/" .. i, { timeout = 20 })
    end
    for i, task in ipairs(tasks) do
      assert.equal("/" .. i, task:await().body)
    end
  end)

  it("reports a redirect without following it", function()
    local server = serve(function()
      return { status = 307, headers = { Location = "../c?d" } }
    end)
    assert.equal(server.url .. "/c?d", http.request(server.url .. "/a/b").redirect)
    assert.equal(1, #server.requests)
  end)

  it("tells a refused connection, a time-out, a cut and an oversized reply apart", function()
    local function kind(server, options)
      local reply, failure = http.request(server.url, options)
      assert.is_nil(reply)
      return failure.kind
    end
    local function replying(reply)
      return serve(function()
        return reply
      end)
    end
    assert.equal("unreachable", kind(serve()))
    assert.equal("broken", kind(serve(never), { timeout = 0.2 }))
    assert.equal("broken", kind(replying({ body = "par", length = 7, cut = true })))
    assert.equal("refused", kind(replying({ body = "12345" }), { limit = 4 }))
  end)

  it("has limits on a reply's body and its headers", function()
    local headers = {}
    for i = 1, 300 do
      headers["X-" .. i] = ("a"):rep(1000)
    end
    for expected, reply in pairs({
      ["limit of 67108864 bytes"] = { body = ("a"):rep(2 ^ 26 + 1), length = 2 ^ 40 },
      ["limit of 256 KiB"] = { headers = headers },
    }) do
      local _, failure = http.request(serve(function()
        return reply
      end).url)
      assert.equal("refused", failure.kind)
      assert.matches(expected, failure.message)
    end
  end)

  it("drops the connection when its task is cancelled", function()
    local server = serve(never)
    local task = async.spawn(http.request, server.url)
    wait_until(function()
      return #server.requests == 1
    end)
    task:cancel()
    assert.error_matches(function()
      task:await()
    end, "cancelled")
    wait_until(function()
      return server.open == 0
    end)
  end)

  it("goes through the proxy that the environment names, except for no_proxy", function()
    local function named(body)
      return serve(function()
        return { body = body }
      end)
    end
    local origin, proxy = named("origin"), named("proxy")
    uv.os_setenv("HTTP_PROXY", proxy.url)
    assert.equal("proxy", http.request(origin.url).body)
    uv.os_setenv("no_proxy", "127.0.0.1")
    assert.equal("origin", http.request(origin.url).body)
  end)

  it("returns without waiting for another task's timer", function()
    local has_rung, url = false, serve().url
    uv.os_setenv("http_proxy", "http://127.0.0.1:99999") -- malformed, so it ends with no event on a socket
    local sleeper = async.spawn(function()
      async.sleep(30)
      has_rung = true
    end)
    for _ = 1, 3 do
      assert.equal("unreachable", select(2, http.request(url)).kind)
    end
    sleeper:cancel()
    assert.is_false(has_rung)
  end)

  it("reads how long a reply asks to wait", function()
    local function seconds(status, headers)
      return http.retry_after({ status = status, headers = headers })
    end
    local date = "Sun, 06 Nov 1994 08:49:37 GMT"
    assert.equal(120, seconds(503, { ["retry-after"] = "120" }))
    assert.equal(83, seconds(429, { ["retry-after"] = "Sunday, 06-Nov-94 08:51:00 GMT", date = date }))
    assert.equal(0, seconds(429, { ["retry-after"] = date }))
    assert.equal(56, seconds(429, { ratelimit = '"resolvers";r=0;t=55', ["retry-after"] = "1" }))
    assert.is_nil(seconds(429, { ratelimit = '"resolvers";r=10;t=55' }))
    assert.is_nil(seconds(429, { ["retry-after"] = "soon" }))
    assert.is_nil(seconds(429, {}))
  end)

  it("refuses other schemes, and a header that spans lines without showing it", function()
    refuses("must start with http", http.request, "file:///nothing")
    local message = refuses("one line of text", http.request, serve().url, { headers = { key = "secret\nx: y" } })
    assert.not_matches("secret", message)
  end)

  it("lets the command end while a request is open, and on Ctrl-C", function()
    local server = serve(never)
    local request = ("require('rille.base.http').request, %q"):format(server.url)
    local ended = command.run({ "-e", "rille.async.spawn(" .. request .. ") rille.async.sleep(0.05)" })
    assert.same({ 0, "" }, { ended.status, ended.stderr })

    server = serve(never)
    local child = command.start({ "-e", ("require('rille.base.http').request(%q)"):format(server.url) })
    wait_until(function()
      return #server.requests == 1
    end)
    child.kill("sigint")
    assert.same({ 130, "rille: interrupted\n" }, { child.wait().status, child.stderr })
  end)
end)
