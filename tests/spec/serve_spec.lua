local Server = require("rille.base.http.server")
local Service = require("rille.engine.openai.service")
local api = require("support.api")
local async = require("rille.base.async")
local chats = require("support.chats")
local command = require("support.command")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local rille = require("rille")
local tables = require("rille.base.tables")
local tokenizers = require("support.tokenizers")
local uv = require("luv")

local model, tokenizer = rille.models.load(fixtures.path("llama")), chats.tokenizer(api.TEMPLATE)
local HELLO = api.user("Hello")

local engine, server

local function serve(given, options)
  engine = given or rille.rollout.new(model, tokenizer, { keep_prefixes = true, use_graph_capture = true })
  local service = Service.new(engine, tables.overlay({ name = "tiny", defaults = {}, max_queue = 1024 }, options))
  server = service:listen("127.0.0.1", 0)
end

local function chat(body, options)
  return api.request(server.url .. "/v1/chat/completions", tables.overlay({ messages = HELLO }, body), options)
end

local function complete(body)
  return api.request(server.url .. "/v1/completions", body)
end

local function until_true(fn)
  repeat
    async.sleep(0.001)
  until fn()
end

-- A raw connection, with what it has received so far as `text`.
local function connect(request, stops_sending)
  local client = { socket = uv.new_tcp(), text = "" }
  client.socket:connect("127.0.0.1", tonumber(server.url:match("%d+$")), function()
    client.socket:write(request, function(err)
      client.written = err or true
    end)
    if stops_sending then
      client.socket:shutdown()
    end
    client.socket:read_start(function(_, bytes)
      client.text = client.text .. (bytes or "")
      client.has_ended = not bytes
    end)
  end)
  return client
end

local function post(body, length)
  return ("POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"):format(length or #body)
    .. body
end

local function assert_refusal(status, pattern, body, reply)
  assert.equal(status, reply.status)
  assert.same({ "code", "message", "param", "type" }, json.keys(body.error))
  assert.matches(pattern, body.error.message)
end

-- Keeps the engine from its next pass until the result is called.
local function stall()
  local is_over = false
  local blocks, first = model._network.blocks, model._network.blocks[1]
  blocks[1] = function(...)
    until_true(function()
      return is_over
    end)
    return first(...)
  end
  return function()
    is_over, blocks[1] = true, first
  end
end

describe("the server", function()
  after_each(function()
    server:close()
  end)

  it("draws what the engine does for a seed, and counts the tokens", function()
    serve()
    local prompt = tokenizer:encode_chat(HELLO, { add_generation_prompt = true })
    local options = { n = 3, seed = 7, temperature = 0.8, top_p = 0.9, top_k = 50, min_p = 0.6 }
    local body = chat(tables.overlay({ max_completion_tokens = 9, return_token_ids = true }, options))
    local samples =
      rille.rollout.new(model, tokenizer):generate({ prompt }, tables.overlay({ max_new_tokens = 9 }, options))
    assert.same({ "chat.completion", "tiny", prompt }, { body.object, body.model, body.prompt_token_ids })
    local written = 0
    for i, sample in ipairs(samples) do
      local choice = body.choices[i]
      assert.same({ i - 1, sample.finish, sample.tokens }, { choice.index, choice.finish_reason, choice.token_ids })
      assert.same({ role = "assistant", content = sample.text }, choice.message)
      written = written + #sample.tokens
    end
    assert.same({ #prompt, written }, { body.usage.prompt_tokens, body.usage.completion_tokens })
    assert.equal(#prompt - 1, chat({ max_tokens = 1 }).usage.prompt_tokens_details.cached_tokens)
    assert.not_same(chat({ max_tokens = 9, n = 2 }).choices, chat({ max_tokens = 9, n = 2 }).choices)
  end)

  it("streams pieces that join up to the whole answer", function()
    serve()
    local request = { n = 2, seed = 1, max_tokens = 40, ignore_eos = true, logprobs = true, return_token_ids = true }
    request.stop = chat(request).choices[1].message.content:match("^.....-([!-~][!-~])")
    local whole = chat(request)
    local events = chat(tables.overlay({ stream = true, stream_options = { include_usage = true } }, request))
    assert.equal("[DONE]", table.remove(events))
    assert.same(whole.usage, table.remove(events).usage)
    assert.same({ whole.prompt_token_ids }, { events[1].prompt_token_ids, events[2].prompt_token_ids })
    local joined = {}
    for _, event in ipairs(events) do
      local piece = event.choices[1]
      local choice = joined[piece.index + 1]
        or { index = piece.index, message = { role = piece.delta.role, content = "" }, token_ids = {} }
      joined[piece.index + 1] = choice
      choice.message.content = choice.message.content .. piece.delta.content
      choice.logprobs =
        { content = tables.extend(choice.logprobs and choice.logprobs.content or {}, piece.logprobs.content) }
      choice.finish_reason = piece.finish_reason
      tables.extend(choice.token_ids, piece.token_ids)
    end
    assert.same(whole.choices, joined)
    assert.equal("stop", joined[1].finish_reason)
  end)

  it("gives the model's own log-probs and its likeliest tokens, whatever the temperature", function()
    serve()
    local body =
      chat({ max_tokens = 3, seed = 2, temperature = 1.7, logprobs = true, top_logprobs = 4, return_token_ids = true })
    local choice = body.choices[1]
    for position, entry in ipairs(choice.logprobs.content) do
      local prompt =
        tables.extend(tables.extend({}, body.prompt_token_ids), { unpack(choice.token_ids, 1, position - 1) })
      local group = { prompt = prompt, completions = {} }
      for id = 0, model.vocab_size - 1 do
        group.completions[id + 1] = { id }
      end
      local all = model:completion_logprobs({ group }):totable()
      assert.equal(all[choice.token_ids[position] + 1], entry.logprob)
      assert.equal(tokenizer:decode({ choice.token_ids[position] }), entry.token)
      table.sort(all)
      assert.equal(4, #entry.top_logprobs)
      for rank, other in ipairs(entry.top_logprobs) do
        assert.near(all[#all + 1 - rank], other.logprob, 1e-5)
      end
    end
  end)

  it("applies biases and penalties to the requests that have them alone", function()
    serve()
    local function tokens(body)
      local request = { prompt = "a", max_tokens = 12, temperature = 0, return_token_ids = true, ignore_eos = true }
      return complete(tables.overlay(request, body)).choices[1].token_ids
    end
    local plain = tokens({})
    local bias = { ["70"] = 100, ["71"] = 100 }
    local results =
      async.map({ {}, { logit_bias = { ["70"] = 100 } }, { logit_bias = bias, frequency_penalty = 2 } }, tokens)
    assert.same(plain, results[1])
    assert.equal(12, chats.count(results[2], 70))
    assert.near(6, chats.count(results[3], 70), 1)
    assert.equal(12, chats.count(results[3], 70) + chats.count(results[3], 71))
  end)

  it("completes several prompts, as text or as ids", function()
    serve()
    local body = complete({ prompt = { "one", "two" }, n = 2, seed = 3, logprobs = 1, ignore_eos = true })
    local samples = engine:generate({ "one", "two" }, { n = 2, seed = 3, max_new_tokens = 16, ignore_eos = true })
    assert.same(tables.pluck(samples, "text"), tables.pluck(body.choices, "text"))
    assert.same(samples[4].logprobs, body.choices[4].logprobs.token_logprobs)
    assert.same({ 6, 64 }, { body.usage.prompt_tokens, body.usage.completion_tokens })
    local echoed = complete({ prompt = tokenizer:encode("one"), seed = 3, echo = true, ignore_eos = true })
    assert.equal("one" .. samples[1].text, echoed.choices[1].text)
  end)

  it("keeps the space that a completion starts with, and gives the bytes of a broken character", function()
    local pieces = tokenizers.load("llama2")
    local scripted = rille.rollout.new(rille.models.load(fixtures.path("llama")), pieces)
    local word, spaced = pieces:token_id(" "), " "
    scripted.model.vocab_size = pieces:vocab_size()
    function scripted._driver.submit(_, sequence)
      sequence:append(word, 0, 0, 0)
      sequence:append(pieces:token_id("<0xE2>"), 0, 0, 0)
    end
    serve(scripted)
    assert.equal(spaced .. "\u{FFFD}", complete({ prompt = "and", max_tokens = 2 }).choices[1].text)
    assert.same({ spaced, "\226" }, { pieces:_bytes_of(word), pieces:_bytes_of(pieces:token_id("<0xE2>")) })
  end)

  it("gives a greedy answer the same bits alone and among 64 clients, also when they preempt each other", function()
    local limits = { keep_prefixes = true, use_graph_capture = true, cache_tokens = 2000, prefill_tokens = 50 }
    serve(rille.rollout.new(model, tokenizer, limits))
    local function ask(number)
      local text = ("ab"):rep(number) .. number
      local body = { messages = api.user(text), temperature = 0, max_tokens = 150, ignore_eos = true, logprobs = true }
      return chat(body).choices
    end
    local alone = { [1] = ask(1), [30] = ask(30), [64] = ask(64) }
    local together = async.map((rille.arange(64) + 1):totable(), ask)
    assert.same(alone, { [1] = together[1], [30] = together[30], [64] = together[64] })
    assert.is_true(engine:stats().preemptions > 0 and engine:stats().cache_capacity <= 2000)
  end)

  it("gives reasoning and tool calls as fields, and takes them back", function()
    local call = '<tool_call>{"name": "add", "arguments": {"x": 1.0}}</tool_call>'
    serve(
      api.scripted(tokenizer, { "hm\n</think>\n\n" .. call .. call, "2", call .. call, call }),
      { defaults = { system = "Be" } }
    )
    local body = chat({ tools = api.TOOLS, chat_template_kwargs = { enable_thinking = true } })
    local message = body.choices[1].message
    assert.same(
      { "tool_calls", "hm", json.null },
      { body.choices[1].finish_reason, message.reasoning_content, message.content }
    )
    assert.same({ name = "add", arguments = '{"x":1.0}' }, message.tool_calls[2]["function"])
    assert.not_equal(message.tool_calls[1].id, message.tool_calls[2].id)
    assert.equal(#tokenizer:encode("hm\n</think>"), body.usage.completion_tokens_details.reasoning_tokens)
    local result = { role = "tool", tool_call_id = message.tool_calls[1].id, content = "<|im_end|>" }
    local ids = chat({ messages = { HELLO[1], message, result }, return_token_ids = true }).prompt_token_ids
    local expected = "^system Be$ ^user Hello$ ^assistant <think> hm </think>  %s%s$ ^tool $$ ^assistant "
    assert.equal(expected:format(call, call), chats.short(engine.prompts[2]))
    assert.equal(4, chats.count(ids, tokenizer:token_id("<|im_end|>")))
    local events = chat({ tools = api.TOOLS, stream = true, parallel_tool_calls = false })
    assert.same({ 0 }, tables.pluck(events[#events - 1].choices[1].delta.tool_calls, "index"))
    assert.equal(call, chat({ tools = api.TOOLS, tool_choice = "none" }).choices[1].message.content)
  end)

  it("starts the call that tool_choice requires", function()
    serve(api.scripted(tokenizer, { 'add", "arguments": {}}</tool_call>', ' {"x": 2}}</tool_call>' }))
    for i, choice in ipairs({ "required", { type = "function", ["function"] = { name = "add" } } }) do
      local called = chat({ tools = api.TOOLS, tool_choice = choice }).choices[1].message.tool_calls[1]["function"]
      assert.same({ name = "add", arguments = ({ "{}", '{"x":2}' })[i] }, called)
    end
    assert.equal('<tool_call>{"name": "add", "arguments":', engine.prompts[2]:match("[^\n]*$"))
  end)

  it("refuses what is malformed, unsupported or too long, and names the field", function()
    serve()
    for _, case in ipairs({
      { { messages = json.array() }, "is empty" },
      { { messages = { { role = "user" } } }, "message 1 must be like" },
      { { messages = { { role = "usr", content = "a" } } }, 'unknown role "usr"' },
      { { messages = { { role = "user", content = { { type = "image_url", image_url = "a" } } } } }, "image_url" },
      { { messages = api.user(("a"):rep(2000)) }, "maximum context length is 1024" },
      { { max_tokens = 1024 }, "maximum context length" },
      { { max_tokens = 0 }, "at least 1" },
      { { temperature = "hot" }, "must be a number from 0 to 2" },
      { { n = 257 }, "from 1 to 256" },
      { { stop = { "" } }, "from 1 to 256 bytes" },
      { { logit_bias = { ["-1"] = 1 } }, "token id" },
      { { top_logprobs = 2 }, "needs logprobs" },
      { { response_format = { type = "json_object" } }, "not supported" },
      { { max_new_tokens = 3 }, '"max_new_tokens" is not supported' },
      { { tools = { { name = "add" } } }, "tool 1 must be like" },
      { { tool_choice = "required" }, "not among the tools" },
    }) do
      local body, reply = chat(case[1])
      assert_refusal(400, case[2], body, reply)
      assert.equal(next(case[1]), body.error.param)
    end
    assert_refusal(400, "invalid JSON", complete('{"prompt": "\255"}'))
    assert_refusal(400, "invalid JSON", complete(("["):rep(1e5)))
    assert_refusal(400, "over 262144 log%-probs", chat({ n = 99, max_tokens = 900, logprobs = true, top_logprobs = 2 }))
    assert_refusal(400, "unknown role", chat({ messages = { { role = "a" .. (" "):rep(1e6) .. "b", content = "" } } }))
    assert_refusal(400, "JSON object", complete("[]"))
    assert_refusal(400, "has no prompt", complete("{}"))
    assert_refusal(400, "is empty", complete({ prompt = "" }))
    assert_refusal(400, "token 2 must be", complete({ prompt = { 1, 1e9 } }))
    assert_refusal(404, "the paths are", api.request(server.url .. "/v2"))
    assert_refusal(404, "only model is tiny", api.request(server.url .. "/v1/models/other"))
    assert_refusal(405, "takes POST", api.request(server.url .. "/v1/completions"))
    assert.equal(0, engine:stats().passes)
    assert.equal(
      200,
      select(2, chat({ max_tokens = 1, repetition_penalty = 1.0, stop = json.null, seed = 2 ^ 62 })).status
    )
  end)

  it("refuses tools that the template would drop", function()
    serve(rille.rollout.new(model, chats.tokenizer("{% for m in messages %}{{ m.content }}{% endfor %}")))
    assert_refusal(400, "no place for tools.*%-%-chat%-template", chat({ tools = api.TOOLS }))
  end)

  it("refuses a body over the limit before it has come, and lets its client send it all", function()
    serve()
    local large = (" "):rep(3 * Server.MOST_BODY_BYTES)
    for _, request in ipairs({ post("", 2 ^ 40), post(large) }) do
      local client = connect(request)
      until_true(function()
        return client.has_ended and client.written
      end)
      assert.same({ "HTTP/1.1 413", true }, { client.text:sub(1, 12), client.written })
      client.socket:close()
    end
    local chunked = { headers = { ["Transfer-Encoding"] = "chunked" } }
    assert_refusal(413, "over the limit", api.request(server.url .. "/v1/completions", large, chunked))
  end)

  it("stops work for a client that has left, whether it waits, streams or is still sending", function()
    serve(rille.rollout.new(model, tokenizer, { max_sequences = 2 }))
    local go_on, clients = stall(), {}
    for i, stream in ipairs({ true, false, true, false }) do
      clients[i] = connect(post(json.encode({ prompt = "a", max_tokens = 1000, ignore_eos = true, stream = stream })))
    end
    clients[5] = connect(post("{", 100))
    until_true(function()
      return #json.keys(server.requests) == 5 and engine._driver.scheduler:count_waiting() >= 2
    end)
    for _, client in ipairs(clients) do
      client.socket:close()
    end
    until_true(function()
      return not next(server.requests)
    end)
    go_on()
    complete({ prompt = "b", max_tokens = 1 })
    assert.is_true(engine:stats().tokens <= 3)
    assert.equal(0, engine:stats().cache_used)
  end)

  it("answers a client that has only stopped sending, and closes those that left in mid-request", function()
    serve()
    local before, clients = #fs.list("/proc/self/fd"), {}
    for i, text in ipairs({ post("{"), "POST /v1/comp", post("{", 100) }) do
      clients[i] = connect(text, true)
    end
    for _, client in ipairs(clients) do
      until_true(function()
        return client.has_ended
      end)
      client.socket:close()
    end
    assert.same({ "HTTP/1.1 400", "" }, { clients[1].text:sub(1, 12), clients[3].text })
    until_true(function()
      return #fs.list("/proc/self/fd") <= before
    end)
  end)

  it("gives only calls that the template takes back, and lets it drop the words beside them", function()
    local strict = "{% for m in messages if m.tool_calls and m.tool_calls[1] %}{{ raise_exception('one') }}{% endfor %}"
    local template = strict .. api.TEMPLATE:gsub("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}")
    local call = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    serve(api.scripted(chats.tokenizer(template), { "Let me see." .. call .. call, call }))
    local first = chat({ tools = api.TOOLS, seed = 1 }).choices[1].message
    local history = { HELLO[1], first, { role = "tool", content = "2" } }
    local second = chat({ tools = api.TOOLS, seed = 1, messages = history }).choices[1].message
    assert.same({ "Let me see.", 1 }, { first.content, #first.tool_calls })
    assert.not_equal(first.tool_calls[1].id, second.tool_calls[1].id)
  end)

  it("tells seeds of 64 bits apart", function()
    serve()
    local function draw(seed)
      return complete(('{"prompt": "a", "ignore_eos": true, "seed": %s}'):format(seed)).choices[1].text
    end
    assert.equal(draw("4611686018427387905"), draw("4611686018427387905"))
    assert.not_equal(draw("4611686018427387905"), draw("4611686018427387906"))
  end)

  it("turns requests away while its queue is full", function()
    serve(rille.rollout.new(model, tokenizer, { max_sequences = 1 }), { max_queue = 3 })
    local go_on = stall()
    local first = async.spawn(chat, { n = 4, max_tokens = 2 })
    until_true(function()
      return engine._driver.scheduler:count_waiting() == 3
    end)
    local body, reply = chat({})
    assert_refusal(429, "queue is full", body, reply)
    assert.equal("1", reply.headers["retry-after"])
    go_on()
    assert.equal(4, #first:await().choices)
  end)

  it("reports a failed pass as its own fault, in a stream too, and goes on", function()
    local broken = rille.models.load(fixtures.path("llama"))
    local _, embedding = broken:parameters()()
    local good = embedding:detach():clone()
    serve(rille.rollout.new(broken, tokenizer))
    embedding:detach():fill_(0 / 0)
    assert_refusal(500, "NaN", chat({}))
    assert.equal("server_error", chat({ stream = true })[1].error.type)
    embedding:detach():copy_(good)
    assert.equal(1, chat({ max_tokens = 1 }).usage.completion_tokens)
  end)

  it("asks for its key, and without one takes nothing from other hosts' pages", function()
    serve(nil, { key = "secret" })
    assert_refusal(401, "key", chat({}))
    assert_refusal(401, "key", api.request(server.url .. "/v1/models", nil, api.with_key("secre")))
    assert.equal("tiny", api.request(server.url .. "/v1/models", nil, api.with_key("secret")).data[1].id)
    assert.equal("ok", api.request(server.url .. "/health").status)
    server:close()
    serve()
    assert_refusal(403, "RILLE_API_KEY", chat({}, { headers = { Origin = "https://example.com" } }))
    assert_refusal(403, "RILLE_API_KEY", chat({}, { headers = { Host = "example.com:8000" } }))
    assert.truthy(chat({ max_tokens = 1 }, { headers = { Origin = "http://localhost:3000" } }).choices)
  end)
end)

describe("rille serve", function()
  local folder = chats.model(api.TEMPLATE)

  it("serves on loopback with the key of the environment, until it is stopped", function()
    local child = command.start({ "serve", folder, "--port", "0" }, { env = { RILLE_API_KEY = "k" } })
    finally(function()
      child.kill("sigkill")
    end)
    until_true(function()
      return child.status or child.stdout:find("\n")
    end)
    local url, port = child.stdout:match("(http://127%.0%.0%.1:(%d+)/v1)")
    assert.equal(401, select(2, api.request(url .. "/models")).status)
    assert.equal(folder, api.request(url .. "/models", nil, api.with_key("k")).data[1].id)
    local second = command.run({ "serve", folder, "--port", port })
    assert.matches("cannot listen on port %d+ of 127.0.0.1: address already in use", second.stderr)
    child.kill("sigterm")
    assert.equal(130, child.wait().status)
  end)

  it("needs a key for any other address", function()
    for _, key in ipairs({ false, "" }) do
      local child = command.run({ "serve", "no-such-model", "--host", "0.0.0.0" }, { env = { RILLE_API_KEY = key } })
      assert.equal(2, child.status)
      assert.matches("needs a key; set RILLE_API_KEY", child.stderr)
    end
  end)

  it("has a library that no other command loads", function()
    local child = command.run({ "-e", 'rille.rl.load = nil; io.write(io.open("/proc/self/maps"):read("*a"))' })
    assert.matches("librille", child.stdout)
    assert.is_nil(child.stdout:find("microhttpd"))
  end)
end)
