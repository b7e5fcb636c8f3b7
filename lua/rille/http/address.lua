--- The parts of an HTTP address, and how to show one that may hold a secret.
local address = {}

---@class rille.http.Address
---@field host string in lower case; an IPv6 address keeps its brackets
---@field path string
---@field has_credentials boolean whether there is a user, a password or a query
---@field shown string the scheme, the host and the port, with dots for the rest, any of which may be a token

--- Nil unless `url` is a well-formed HTTP or HTTPS address. An "@" after the host is refused, since it is likely to end
--- a password with a "/" in it, whose start would pass for the host.
---@param url string
---@return rille.http.Address?
function address.parse(url)
  local scheme, authority, rest = url:match("^([Hh][Tt][Tt][Pp][Ss]?://)([^/?#]+)([^@]*)$")
  if not scheme or url:find("[%c ]") then
    return nil
  end
  local server = authority:match("[^@]*$"):lower()
  local name, port = server:match("^(.-):(%d+)$")
  local host = name or server
  if not (host:match("^[%w._\128-\255-]+$") or host:match("^%[[%x:.]+%]$")) or (tonumber(port) or 0) > 65535 then
    return nil
  end
  return {
    host = host,
    path = rest:match("^[^?#]*"),
    has_credentials = url:find("[@?]") ~= nil,
    shown = scheme:lower() .. server .. ((rest == "" or rest == "/") and "" or "/..."),
  }
end

--- "scheme://host:port" in lower case, with any user name and password; nil if `url` is not HTTP or HTTPS.
---@param url string
---@return string?
function address.origin(url)
  return not url:find("%c") and url:lower():match("^https?://[^/?#]+") or nil
end

--- Whether a host from `parse` names this machine.
---@param host string
---@return boolean
function address.is_loopback(host)
  return host == "[::1]"
    or host == "0.0.0.0"
    or host:match("^127%.[%d.]+$") ~= nil
    or ("." .. host):match("%.localhost%.?$") ~= nil
end

--- JSON text with each address in it cut down to what may be shown.
---@param text string
---@return string
function address.hide_secrets(text)
  return (
    text:gsub('%a+://[^"]*', function(url)
      local parts = address.parse(url)
      return parts and parts.shown or "..."
    end)
  )
end

return address
