--- OpenAI's API over HTTP, for `rille serve` and for the endpoints of episodes: its paths, its key and its errors.
local Call = require("rille.engine.openai.call")
local Refusal = require("rille.engine.openai.refusal")
local Server = require("rille.base.http.server")
local address = require("rille.base.http.address")
local async = require("rille.base.async")
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local response = require("rille.engine.openai.response")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

local openai = {}

--- What answers the calls.
---@class rille.ApiBackend
---@field engine rille.Engine
---@field name string of the model
---@field key? string that a client must give
---@field defaults rille.ChatDefaults
---@field start fun(self: rille.ApiBackend, call: rille.ApiCall): rille.Sequence[] one for each choice

local STARTED = os.time()

--- Whether a URL names this machine.
---@param url string
---@return boolean
local function is_local(url)
  local parts = address.parse(url)
  return parts ~= nil and address.is_loopback(parts.host)
end

--- Any web page can make a browser call a loopback port, and by DNS rebinding read the answer. So without a key, the
--- request must name this machine, and come from no page of another.
---@param request rille.HttpRequest
---@param key? string
local function authorize(request, key)
  if key then
    local given = (request:header("Authorization") or ""):match("^[Bb]earer +(%S+)") or ""
    if digest.of("sha256", given) ~= digest.of("sha256", key) then -- so the time taken tells nothing
      Refusal.raise(401, 'the API key is missing or wrong; send "Authorization: Bearer KEY"', "invalid_api_key")
    end
    return
  end
  local host, origin = request:header("Host"), request:header("Origin")
  if host and not is_local("http://" .. host) or origin and not is_local(origin) then
    Refusal.raise(403, "a request under another host's name, or from its web page, needs a key; set RILLE_API_KEY")
  end
end

---@param request rille.HttpRequest
---@param method string
---@return string
local function body_of(request, method)
  if request.method ~= method then
    Refusal.raise(405, ("this path takes %s, not %s"):format(method, request.method), "method_not_allowed")
  end
  local body = request:read()
  if not body then
    Refusal.raise(413, ("the body is over the limit of %d bytes"):format(Server.MOST_BODY_BYTES), "request_too_large")
  end
  return body --[[@as string]]
end

---@param request rille.HttpRequest
---@param backend rille.ApiBackend
---@param is_chat boolean
local function complete(request, backend, is_chat)
  local body = body_of(request, "POST")
  local call = Refusal.on_bad_input(nil, Call.read, backend.engine, body, is_chat, backend.defaults)
  local sequences = backend:start(call)
  errors.finally(function()
    for _, sequence in ipairs(sequences) do
      sequence:cancel()
    end
  end, response.send, request, call, sequences, backend.name)
end

---@param request rille.HttpRequest
---@param backend rille.ApiBackend
---@param name string "" for the list
local function show_models(request, backend, name)
  body_of(request, "GET")
  if name ~= "" and name ~= backend.name then
    Refusal.raise(404, ("the only model is %s"):format(backend.name), "model_not_found", "model")
  end
  local model = { id = backend.name, object = "model", created = STARTED, owned_by = "rille" }
  request:respond(200, response.JSON, json.encode(name == "" and { object = "list", data = { model } } or model))
end

--- Answers a request, or raises why not.
---@param request rille.HttpRequest
---@param backend rille.ApiBackend
---@param path string from /v1 on
function openai.answer(request, backend, path)
  authorize(request, backend.key)
  local model = (path == "/v1/models" and "" or path:match("^/v1/models/(.*)"))
  if model then
    show_models(request, backend, model)
  elseif path == "/v1/chat/completions" or path == "/v1/completions" then
    complete(request, backend, path ~= "/v1/completions")
  elseif path == "/v1/responses" then
    Refusal.raise(404, "the Responses API is not supported; set your client to use chat completions", "unknown_url")
  else
    local text = "there is nothing at %s; the paths are /v1/chat/completions, /v1/completions and /v1/models"
    Refusal.raise(404, text:format(terminal.quoted(path, 60)), "unknown_url")
  end
end

--- Starts a server whose errors all have OpenAI's shape.
---@param host string numeric
---@param port integer
---@param route fun(request: rille.HttpRequest)
---@return rille.HttpServer
function openai.listen(host, port, route)
  return Server.open(host, port, function(request)
    local ok, err = xpcall(route, errors.trace, request)
    if ok then
      return
    elseif async.is_cancelled() then
      error(err, 0)
    elseif not Refusal.is(err) then
      terminal.alert("warning: a request failed: %s", errors.describe(err))
      err = Refusal.new(500, errors.status(err) and err or "a fault in Rille; its log has the traceback")
    end
    if request.has_responded then
      response.event(request, err:body())
    else
      local headers = tables.extend(err.status == 429 and { "Retry-After", "1" } or {}, response.JSON)
      request:respond(err.status, headers, err:body())
    end
  end)
end

return openai
