--- HTTP requests that wait on the loop. Redirects are left to the caller, who knows which headers may follow one.
local address = require("rille.base.http.address")
local check = require("rille.base.check")
local client = require("rille.base.http.client")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local fs = require("rille.base.fs")
local host = require("rille.host")
local native = require("rille.base.native")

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

--- The proxy that the environment names for a scheme, whatever no_proxy says. libcurl would leave out HTTP_PROXY.
---@param scheme string
---@return string?
function http.proxy(scheme)
  return http.variable(scheme .. "_proxy", scheme:upper() .. "_PROXY", "all_proxy", "ALL_PROXY")
end

---@param url string
---@param proxy? string
---@param options rille.http.Options
---@return ffi.cdata* transfer
local function start(url, proxy, options)
  local bundle = http.variable("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
  local is_folder = bundle and fs.kind(bundle) == "directory"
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
    proxy = proxy or "",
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
      pieces[#pieces + 1] = bytes
      size = size + #bytes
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

--- libcurl's message, unless that may quote a password: it repeats a proxy's address that it cannot read, and names
--- what it took for a host.
---@param message string
---@param parts rille.http.Address
---@param proxy? string
---@return string
local function without_secrets(message, parts, proxy)
  if parts.is_ambiguous then
    return "no connection was made; if the address holds a password, " .. address.ADVICE
  elseif proxy and not address.parse_unambiguous("http://" .. proxy:gsub("^%w+://", "")) then
    return ("the address in %s_proxy or all_proxy is not well-formed; %s"):format(parts.scheme, address.ADVICE)
  end
  return address.hide_secrets(message)
end

--- Makes a request and waits for the reply, whatever its status. Cancelling the task abandons the request.
---@param url string
---@param options? rille.http.Options
---@return rille.http.Reply? reply nil if no whole reply came
---@return rille.http.Failure? failure
function http.request(url, options)
  options = check.options(options, OPTIONS, "http.request")
  local parts = address.parse(check.type(url, "string", "http.request: the address"))
  if not parts and url:lower():find("^https?://") then
    return nil, { kind = "refused", message = "the address is not well-formed; " .. address.ADVICE }
  elseif not parts then
    errors.raise("http.request: the address must start with http:// or https://, got %s", check.describe(url))
  end
  ---@cast parts -nil
  local proxy = not options.direct and http.proxy(parts.scheme) or nil
  local transfer = start(url, proxy, options)
  local ok, reply, failure = xpcall(finish, errors.trace, transfer, options)
  C.rille_http_free(transfer)
  if not ok then
    error(reply, 0)
  elseif failure and failure.kind == "unreachable" then
    failure.message = without_secrets(failure.message, parts, proxy)
  end
  return reply, failure
end

--- How many seconds a reply asks its client to wait: by RateLimit, which the hub sends, or by Retry-After.
---@param reply rille.http.Reply
---@return number?
function http.retry_after(reply)
  local headers = reply.headers
  local reset = reply.status == 429 and (headers.ratelimit or ""):match(";%s*r%s*=%s*0%s*;%s*t%s*=%s*(%d+)")
  local told = headers["retry-after"] or ""
  if reset then
    return tonumber(reset) + 1 -- the header has no fractions
  elseif told:match("^%d+%.?%d*$") then
    return tonumber(told)
  end
  -- A date counts from the server's own clock, which need not agree with ours.
  local date, now = C.rille_http_date(told), C.rille_http_date(headers.date or "")
  return date >= 0 and math.max(date - (now >= 0 and now or os.time()), 0) or nil
end

return http
