--- The parts of an HTTP address, as libcurl reads them, and how to show one that may hold a secret.
local ffi = require("ffi")
local native = require("rille.base.native")
local tables = require("rille.base.tables")
local uv = require("luv")

local C = native.declare("url")

local address = {}

local PARTS = { "scheme", "user", "password", "host", "port", "effective_port", "path", "query", "fragment" }

---@class rille.http.Address
---@field scheme "http"|"https"
---@field host string in lower case; an IPv6 address keeps its brackets
---@field origin string the scheme, the host and the port, spelled alike for one server
---@field path string
---@field has_credentials boolean whether there is a user, a password, a query or a fragment
---@field is_ambiguous boolean an "@" follows the host, which may thus be the start of a password with a "/" in it
---@field shown string the scheme, the host and the port; then "/..." if there is more, all of which may be secret

---@param url string
---@return table<string, string>?
local function split(url)
  ---@type any
  local parsed = ffi.new("rille_url")
  -- Before 7.78, libcurl lets spaces and control characters pass.
  if url:find("[%c ]") or not C.rille_url_parse(parsed, url) then
    return nil
  end
  local parts = {}
  for _, name in ipairs(PARTS) do
    parts[name] = parsed[name] ~= nil and ffi.string(parsed[name]) or nil
  end
  C.rille_url_free(parsed)
  return parts
end

--- Nil unless `url` is a well-formed HTTP or HTTPS address.
---@param url string
---@return rille.http.Address?
function address.parse(url)
  local parts = split(url)
  if not parts or parts.scheme ~= "http" and parts.scheme ~= "https" then
    return nil
  end
  local host = parts.host:lower()
  local has_credentials = (parts.user or parts.password or parts.query or parts.fragment) ~= nil
  local is_ambiguous = (parts.path .. (parts.query or "") .. (parts.fragment or "")):find("@") ~= nil
  local shown = parts.scheme .. "://" .. host .. (parts.port and ":" .. parts.port or "")
  if is_ambiguous then
    shown = parts.scheme .. "://..."
  elseif has_credentials or parts.path ~= "/" then
    shown = shown .. "/..."
  end
  return {
    scheme = parts.scheme,
    host = host,
    origin = ("%s://%s:%s"):format(parts.scheme, host, parts.effective_port),
    path = parts.path,
    has_credentials = has_credentials,
    is_ambiguous = is_ambiguous,
    shown = shown,
  }
end

--- The same for an address that a person wrote, where an ambiguous one would send a password to the wrong host.
---@param url string
---@return rille.http.Address?
function address.parse_unambiguous(url)
  local parts = address.parse(url)
  return parts and not parts.is_ambiguous and parts or nil
end

--- The text as one segment of a path, percent-encoded.
---@param text string
---@return string
function address.escape(text)
  local escaped = ffi.new("char[?]", 3 * #text + 1)
  return ffi.string(escaped, native.check(C.rille_url_escape(native.host, escaped, text, #text)))
end

local LONGEST_WORD, LONGEST_PATH = 10, 32

--- The segments of an address's path; nil if the address may hold a secret. A few short words, as in /v1/score, have no
--- room for a token.
---@param parts rille.http.Address
---@return string[]?
function address.plain_words(parts)
  if parts.has_credentials or #parts.path > LONGEST_PATH or parts.path:find(("%l"):rep(LONGEST_WORD + 1)) then
    return nil
  end
  local words = {}
  for segment in parts.path:gmatch("[^/]+") do
    if not (segment:find("^%l[%l_]*$") or segment:find("^v%d$")) then
      return nil
    end
    table.insert(words, segment)
  end
  return words
end

--- How to mend an address that `parse_unambiguous` refuses.
address.ADVICE = "percent-encode spaces, any @ after the host, and any / ? # @ in a password"

--- Whether a host from `parse` names this machine.
---@param host string
---@return boolean
function address.is_loopback(host)
  return host == "[::1]"
    or host == "0.0.0.0"
    or host:match("^127%.[%d.]+$") ~= nil
    or ("." .. host):match("%.localhost%.?$") ~= nil
end

--- What gives away a word that was meant as an address. No parser can tell, since it is often a mistyped one.
local SIGNS = {
  ":\\?/\\?/%p?%p?%p?%w", -- any scheme; JSON may escape the slashes
  "^ht+ps?[:;]%p*%w", -- http:/host
  "^ht+ps?//%p*%w",
  "^[%w_.%%-]+:[^/]*@%[?%w", -- user:password@host
  "^[%w_.-]+@[%w.-]+:%d", -- token@host:8000
  "^%a[%w_.-]*:%d+[/?#]", -- host:8000/path
  "^%d+%.%d+%.%d+%.[:%d]+[/?#]",
  "^%[[%x:]+%][:%d]*[/?#]",
  "^%w[^?]*%?[%w_.-]+=", -- host/path?key=value
}

---@param word string
---@return boolean
local function is_meant_as_address(word)
  word = word:lower()
  return tables.any(SIGNS, function(sign)
    return word:find(sign)
  end)
end

--- What may be shown of an address, well-formed or not.
---@param url string
---@return string
local function cut_down(url)
  local parts = address.parse(url)
  if not parts then
    return (url:match("^%a%a?%a?%a?%a?%a?[:;]?//") or "") .. "..."
  end
  return parts.shown:sub(-3) == "..." and parts.shown or url
end

--- Where the quoted text that starts at `first` ends: before a quote with no backslash, or with the line.
---@param text string
---@param first integer
---@return integer
local function end_of_quoted(text, first)
  local stop = text:find('["\\\n]', first)
  while stop and text:sub(stop, stop) == "\\" do
    stop = text:find('["\\\n]', stop + 2)
  end
  return stop and stop - 1 or #text
end

--- A message, or JSON, with each address in it cut down to what may be shown. An address reaches to the end of its
--- word, or of the quoted text that it starts.
---@param text string
---@return string
function address.hide_secrets(text)
  local pieces, copied = {}, 0
  local first, last = text:find('[^%s"]+')
  while first and last do
    local before, word = text:sub(first, last):match("^([(%[<'`]*[%w_-]*=)(.*)")
    if not before then
      before, word = text:sub(first, last):match("^([(<'`]*)(.*)")
    end
    if is_meant_as_address(word) then
      local after = ""
      if text:sub(first - 1, first - 1) == '"' then
        last = end_of_quoted(text, first)
        word = text:sub(first + #before, last)
      else
        after = word:reverse():match("^[)>'`,.:;\\]*"):reverse():gsub("^%.%.%.", "")
        word = word:sub(1, #word - #after)
      end
      table.insert(pieces, text:sub(copied + 1, first - 1) .. before .. cut_down(word) .. after)
      copied = last
    end
    first, last = text:find('[^%s"]+', last + 1)
  end
  return table.concat(pieces) .. text:sub(copied + 1)
end

--- What may be shown of one value, such as an argument of the command. If it starts as an address does, all of it is
--- taken for one, with any spaces and quotes; and so is HOST.DOMAIN/PATH, unless a folder has that name.
---@param value string
---@return string
function address.hide_value(value)
  local flag, rest = value:match("^([%w_-]+=)(.*)")
  rest = rest or value
  local host = rest:match("^(%w[%w_.@-]*%.%a+)[/?#].") or rest:match("^(localhost)[/?#].")
  if is_meant_as_address(rest:match('^[^%s"]*')) or host and not uv.fs_stat(host) then
    return (flag or "") .. cut_down(rest)
  end
  return address.hide_secrets(value)
end

return address
