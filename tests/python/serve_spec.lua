-- `rille serve` under clients that are not ours.
local Service = require("rille.engine.openai.service")
local api = require("support.api")
local async = require("rille.base.async")
local chats = require("support.chats")
local command = require("support.command")
local json = require("rille.base.json")
local succeed = require("support.succeed")

describe("rille serve", function()
  local server, url

  local function python(script, ...)
    local variables = { OPENAI_API_KEY = "key", NO_PROXY = "127.0.0.1" }
    return succeed({ os.getenv("RILLE_PYTHON") or "python3", "tests/python/" .. script, ... }, { env = variables })
  end

  before_each(function()
    local arguments = { "serve", chats.model(api.TEMPLATE), "--port", "0", "--name", "org/tiny", "--threads", "1" }
    server = command.start(arguments, { env = { RILLE_API_KEY = "key" } })
    repeat
      async.sleep(0.01)
      url = server.stdout:match("http://%S+/v1")
    until url or server.status
  end)

  after_each(function()
    server.kill("sigterm")
    assert.is_nil(server.wait().stderr:find("warning"))
  end)

  it("answers the openai package's calls", function()
    local call = '<tool_call>{"name": "add", "arguments": {"x": %d}}</tool_call>'
    local calls = "<think>hm</think>I add." .. call:format(1) .. call:format(2)
    local engine = api.scripted(chats.tokenizer(api.TEMPLATE), { calls, calls, "3" })
    local scripted = Service.new(engine, { name = "scripted", defaults = {}, max_queue = 1 }):listen("127.0.0.1", 0)
    finally(function()
      scripted:close()
    end)
    assert.equal(6, select(2, python("openai_client.py", url, scripted.url .. "/v1"):gsub("check_", "")))
  end)

  it("leaks no memory or files over 10,000 requests", function()
    local sizes = {}
    for line in python("many_requests.py", url:match(":(%d+)"), tostring(server.pid)):gmatch("[^\n]+") do
      table.insert(sizes, json.decode(line))
    end
    -- A leak shows in every thousand. The peak also takes single steps, as when the collector happens to run late.
    local growths = {}
    for i = 4, 10 do
      table.insert(growths, sizes[i].bytes - sizes[i - 1].bytes)
    end
    table.sort(growths)
    assert.is_true(growths[3] < 1000 * 400, json.encode(sizes))
    assert.is_true(sizes[10].files <= sizes[3].files + 16, json.encode(sizes))
  end)
end)
