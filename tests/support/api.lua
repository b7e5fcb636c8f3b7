-- A client of OpenAI's API, and engines whose model says what it is told to.
local async = require("rille.base.async")
local fixtures = require("support.models")
local json = require("rille.base.json")
local rille = require("rille")

local api = {}

-- Writes tools, calls and results as Qwen does, and keeps reasoning after the last question.
api.TEMPLATE = [[
{%- if tools %}{{ "<|im_start|>tools\n" ~ tools | tojson ~ "<|im_end|>\n" }}{% endif -%}
{%- for m in messages -%}
  {{ "<|im_start|>" ~ m.role ~ "\n" }}
  {%- if m.reasoning_content and "user" not in messages[loop.index:] | map(attribute="role") | list -%}
    {{ "<think>\n" ~ m.reasoning_content ~ "\n</think>\n\n" }}
  {%- endif -%}
  {{ m.content }}
  {%- for call in m.tool_calls or [] %}{{ "<tool_call>" ~ call.function | tojson ~ "</tool_call>" }}{% endfor -%}
  {{ "<|im_end|>\n" }}
{%- endfor -%}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" ~ ("<think>\n" if enable_thinking else "") }}{% endif -%}]]

api.TOOLS = json.decode('[{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]')

function api.user(text)
  return { { role = "user", content = text } }
end

-- Gives the decoded body, or the events of a stream, and then the whole reply. A body is a table or text.
function api.request(url, body, options)
  local settings = { body = type(body) == "table" and json.encode(body) or body, direct = true }
  for key, value in pairs(options or {}) do
    settings[key] = value
  end
  local reply, failure = async.request(url, settings)
  assert(reply, failure and failure.message)
  if reply.headers["content-type"] ~= "text/event-stream" then
    return json.decode(reply.body), reply
  end
  local events = {}
  for data in reply.body:gmatch("data: (.-)\n\n") do
    table.insert(events, data == "[DONE]" and data or json.decode(data))
  end
  return events, reply
end

function api.with_key(key)
  return { headers = { Authorization = "Bearer " .. key } }
end

-- An engine that answers with `replies` in turn, each a text that it ends its turn after. It notes its `prompts`.
function api.scripted(tokenizer, replies)
  local engine = rille.rollout.new(rille.models.load(fixtures.path("llama")), tokenizer)
  engine.prompts = {}
  function engine._driver.submit(_, sequence)
    table.insert(engine.prompts, tokenizer:decode(sequence.request.prompt))
    for _, id in ipairs(tokenizer:encode(replies[#engine.prompts] .. "<|im_end|>", { add_special_tokens = false })) do
      sequence:append(id, 0, 0, 0)
    end
  end
  return engine
end

return api
