--- HTTP requests that wait on the loop. Redirects are left to the caller, who knows which headers may follow one.
local address = require("rille.http.address")
local check = require("rille.check")
local client = require("rille.http.client")
local errors = require("rille.errors")
local ffi = require("ffi")
local fs = require("rille.fs")
local host = require("rille.host")
local native = require("rille.native")

local C = native.declare("http")

local http = {}

local OPTIONS = { "method", "headers", "body", "timeout", "stall", "limit", "receive", "direct" }
local DEFAULT_LIMIT = 64 * 2 ^ 20

---@class rille.http.Options
---@field method? string default: POST with a body, else GET
---@field headers? table<string, string>
---@field body? string
---@field timeout? number seconds for the whole request; default: none
---@field stall? number seconds without a byte; default 60
---@field limit? integer bytes of a reply that is kept in memory; default 64 MiB
---@field receive? fun(reply: rille.http.Reply, bytes: string) takes the body piece by piece, in place of `reply.body`
---@field direct? boolean use no proxy, whatever the environment says

---@class rille.http.Reply
---@field status integer
---@field headers table<string, string> by name in lower case
---@field body string
---@field redirect? string the absolute address that a redirect leads to

---@class rille.http.Failure
---@field kind "unreachable"|"broken"|"refused" trying again does not help with the last
---@field message string

local KINDS = {
  [C.RILLE_HTTP_UNREACHABLE] = "unreachable",
  [C.RILLE_HTTP_BROKEN] = "broken",
  [C.RILLE_HTTP_REFUSED] = "refused",
}

--- The first of these environment variables that is set and not empty.
---@param ... string
---@return string?
function http.variable(...)
  for _, name in ipairs({ ... }) do
    local value = os.getenv(name)
    if value and value ~= "" then
      return value
    end
  end
end

---@param given table<string, string>
---@return string
local function header_lines(given)
  -- An empty Expect spares a round trip before a large body.
  local headers, lines = { ["user-agent"] = "rille/" .. host.version, expect = "" }, {}
  for name, value in pairs(given) do
    -- The value may be a secret, so the message leaves it out.
    if type(name) ~= "string" or not name:match("^[%w_-]+$") or type(value) ~= "string" or value:find("%c") then
      errors.raise("http.request: the header %s needs a plain name and one line of text", check.describe(name))
    end
    headers[name:lower()] = value
  end
  for name, value in pairs(headers) do
    lines[#lines + 1] = name .. ": " .. value .. "\n"
  end
  table.sort(lines)
  return table.concat(lines)
end

---@param url string
---@param options rille.http.Options
---@return ffi.cdata* transfer
local function start(url, options)
  local bundle = http.variable("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
  local is_folder = bundle and fs.kind(bundle) == "directory"
  -- libcurl reads every proxy variable but the upper-case HTTP_PROXY, and takes an empty name to mean no proxy.
  local proxy = url:lower():match("^http:") and http.variable("http_proxy", "HTTP_PROXY") or nil
  return client.start({
    url = url,
    method = check.one_of(
      options.method or options.body and "POST" or "GET",
      { "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE" },
      "http.request: method"
    ),
    headers = header_lines(check.type(options.headers or {}, "table", "http.request: headers")),
    body = options.body,
    body_size = #check.type(options.body or "", "string", "http.request: body"),
    proxy = options.direct and "" or proxy,
    ca_file = not is_folder and bundle or nil,
    ca_folder = is_folder and bundle or http.variable("SSL_CERT_DIR"),
    timeout_ms = math.ceil(1000 * check.number(options.timeout or 0, "http.request: timeout", 0, 1e6)),
    stall_seconds = math.ceil(check.number(options.stall or 60, "http.request: stall", 0, 1e6)),
  })
end

---@param text string the head of each reply so far, interim ones included
---@return table<string, string>
local function parse_headers(text)
  local headers = {}
  for line in text:gmatch("[^\r\n]+") do
    local name, value = line:match("^([%w_-]+):%s*(.*)")
    if name then
      headers[name:lower()] = value:match("^.*%S") or ""
    elseif line:match("^HTTP/") then
      headers = {}
    end
  end
  return headers
end

---@param transfer ffi.cdata*
---@param options rille.http.Options
---@return rille.http.Reply?
---@return rille.http.Failure?
local function finish(transfer, options)
  ---@type any
  local news = ffi.new("rille_http_reply")
  local limit = check.integer(options.limit or DEFAULT_LIMIT, "http.request: limit", 0)
  local reply, pieces, size = nil, {}, 0
  repeat
    client.wait(transfer)
    C.rille_http_take(news, transfer)
    local bytes = ffi.string(news.body, news.body_size)
    reply = reply
      or { status = news.status, headers = parse_headers(ffi.string(news.headers, news.headers_size)), body = "" }
    if not options.receive then
      pieces[#pieces + 1], size = bytes, size + #bytes
    elseif #bytes > 0 then
      options.receive(reply, bytes)
    end
    if size > limit then
      return nil, { kind = "refused", message = ("the reply is larger than the limit of %d bytes"):format(limit) }
    end
  until news.state ~= C.RILLE_HTTP_RUNNING
  if news.state ~= C.RILLE_HTTP_DONE then
    return nil, { kind = KINDS[tonumber(news.state)], message = ffi.string(news.failure) }
  end
  reply.body = table.concat(pieces)
  reply.redirect = news.redirect ~= nil and ffi.string(news.redirect) or nil
  return reply
end

--- Makes a request and waits for the reply, whatever its status. Cancelling the task abandons the request.
---@param url string
---@param options? rille.http.Options
---@return rille.http.Reply? reply nil if no whole reply came
---@return rille.http.Failure? failure
function http.request(url, options)
  options = check.options(options, OPTIONS, "http.request")
  if not address.origin(check.type(url, "string", "http.request: the address")) then
    errors.raise("http.request: the address must start with http:// or https://, got %s", check.describe(url))
  end
  local transfer = start(url, options)
  local ok, reply, failure = xpcall(finish, errors.trace, transfer, options)
  C.rille_http_free(transfer)
  if not ok then
    error(reply, 0)
  end
  return reply, failure
end

return http
