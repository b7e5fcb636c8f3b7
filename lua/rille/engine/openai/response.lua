--- The response to a call: one JSON object, or a stream of server-sent events.
local Choice = require("rille.engine.openai.choice")
local Sequence = require("rille.engine.sequence")
local async = require("rille.base.async")
local digest = require("rille.base.digest")
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local uv = require("luv")

local response = { JSON = { "Content-Type", "application/json" } }

local EVENTS = { "Content-Type", "text/event-stream", "Cache-Control", "no-cache" }

--- A prompt counts once for its choices.
---@param choices rille.Choice[]
---@param n integer
---@return table
local function usage_of(choices, n)
  local read, cached, written, reasoned = 0, 0, 0, 0
  for i, choice in ipairs(choices) do
    if (i - 1) % n == 0 then
      read = read + #choice.sequence.request.prompt
      cached = cached + (choice.sequence.cached_tokens or 0)
    end
    written = written + #choice.sequence.tokens
    reasoned = reasoned + choice.reasoning_tokens
  end
  return {
    prompt_tokens = read,
    completion_tokens = written,
    total_tokens = read + written,
    prompt_tokens_details = { cached_tokens = cached },
    completion_tokens_details = { reasoning_tokens = reasoned },
  }
end

---@param request rille.HttpRequest
---@param data string
function response.event(request, data)
  request:write("data: " .. data .. "\n\n")
end

---@param request rille.HttpRequest
---@param call rille.ApiCall
---@param choices rille.Choice[]
---@param body table what every event has
local function stream(request, call, choices, body)
  request:respond(200, EVENTS)
  async.map(choices, function(choice)
    for part in choice.next_part, choice do
      body.choices = { choice:item(part, true) }
      if body.choices[1] then
        response.event(request, json.encode(body))
        body.prompt_token_ids = nil
      end
    end
  end)
  if call.fields.stream_options and call.fields.stream_options.include_usage then
    body.choices, body.usage = json.array(), usage_of(choices, call.n)
    response.event(request, json.encode(body))
  end
  response.event(request, "[DONE]")
end

--- Sends the sequences of a call as they are drawn, or once they have ended.
---@param request rille.HttpRequest
---@param call rille.ApiCall
---@param sequences rille.Sequence[]
---@param model string its name
function response.send(request, call, sequences, model)
  local choices = {}
  for i, sequence in ipairs(sequences) do
    choices[i] = Choice.new(call, sequence, i - 1)
  end
  local id = digest.of("sha256", assert(uv.random(16))):sub(1, 24)
  local body = { id = "cmpl-" .. id, object = "text_completion", created = os.time(), model = model }
  if call.conversation then
    body.id = "chatcmpl-" .. id
    body.object = call.fields.stream and "chat.completion.chunk" or "chat.completion"
    body.prompt_token_ids = call.fields.return_token_ids and sequences[1].request.prompt or nil
  end
  if call.fields.stream then
    return stream(request, call, choices, body)
  end
  Sequence.await_all(sequences)
  body.choices = tables.map(choices, function(choice)
    return choice:item(choice:whole(), false)
  end)
  body.usage = usage_of(choices, call.n)
  request:respond(200, response.JSON, json.encode(body))
end

return response
