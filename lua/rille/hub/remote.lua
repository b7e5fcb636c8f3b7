--- One model on the hub: requests with their redirects and retries, and what the replies mean.
local Cache = require("rille.hub.cache")
local address = require("rille.http.address")
local async = require("rille.async")
local http = require("rille.http")
local settings = require("rille.hub.settings")
local terminal = require("rille.terminal")

local REDIRECT_LIMIT = 10
local LONGEST_PAUSE = 60
--- A machine with no network should hear so at once; a transfer that got under way deserves more patience.
local TRIES = { unreachable = 3, broken = 6 }

---@class rille.hub.Failure
---@field kind "unreachable"|"broken"|"refused"|"gated"|"unknown"|"gone" gone: the cached commit is not on the hub
---@field message string
---@field pause? number seconds that the server asked us to wait
---@field advanced? boolean the attempt got further than any before it
---@field keeps_bytes? boolean it casts no doubt on what was downloaded before

---@class rille.hub.Entry
---@field revision string how the file was asked for: "main" or a commit
---@field commit? string nil only for a missing file, on some mirrors
---@field etag? string nil for a missing file
---@field size? integer

---@class rille.hub.Remote
---@field name string
---@field endpoint string
---@field shown string the endpoint without any password, for messages
---@field token? string
---@field has_answered? boolean
local Remote = { first_pause = 0.5 }
Remote.__index = Remote

---@param name string
---@return rille.hub.Remote
function Remote.new(name)
  local endpoint = settings.endpoint()
  local shown = endpoint:gsub("//[^/]*@", "//")
  return setmetatable({ name = name, endpoint = endpoint, shown = shown, token = settings.token() }, Remote)
end

--- Calls `attempt` until it succeeds or fails for good, with pauses that double.
---@generic T
---@param attempt fun(): T?, rille.hub.Failure?
---@return T?
---@return rille.hub.Failure?
function Remote:retry(attempt)
  local failures, tries = 0, 0
  while true do
    local result, failure = attempt()
    if not failure then
      return result
    end
    failures = failure.advanced and 1 or failures + 1
    tries = math.max(tries, TRIES[failure.kind] or 0)
    if not TRIES[failure.kind] or failures >= tries then
      return nil, failure
    end
    local pause = math.min(math.max(failure.pause or 0, self.first_pause * 2 ^ (failures - 1)), LONGEST_PAUSE)
    terminal.say("%s: %s; trying again in %g s", self.name, failure.message, pause)
    async.sleep(pause)
  end
end

--- Requests a file and follows redirects, until a reply is no redirect or `is_enough(reply)` says so.
--- The token goes only to the endpoint's own scheme, host and port.
---@param revision string
---@param file string
---@param options rille.http.Options
---@param is_enough fun(reply: rille.http.Reply): any sees every reply
---@return rille.http.Reply?
---@return rille.hub.Failure?
function Remote:request(revision, file, options, is_enough)
  local escaped = file:gsub("[^%w/._-]", function(character)
    return ("%%%02X"):format(character:byte())
  end)
  local url = ("%s/%s/resolve/%s/%s"):format(self.endpoint, self.name, revision, escaped)
  ---@type table
  local headers = options.headers or {}
  headers["accept-encoding"], options.headers, options.stall = "identity", headers, settings.stall()
  for _ = 0, REDIRECT_LIMIT do
    local is_own = address.origin(url) == address.origin(self.endpoint)
    headers.authorization = is_own and self.token and "Bearer " .. self.token or nil
    local reply, failure = http.request(url, options)
    self.has_answered = self.has_answered or reply ~= nil
    if not reply or is_enough(reply) or not reply.redirect then
      return reply, failure --[[@as rille.hub.Failure?]]
    end
    local origin = address.origin(reply.redirect)
    if not origin or origin:match("^http:") and url:lower():match("^https:") then
      return nil, { kind = "refused", message = "the server redirects to an address that is not HTTPS" }
    end
    url = reply.redirect --[[@as string]]
  end
  return nil, { kind = "refused", message = "the server redirects in a circle" }
end

--- What a reply other than the file means. The server's own words are left out, as they might repeat the token.
---@param reply rille.http.Reply
---@return rille.hub.Failure
function Remote.failure_of(reply)
  local status, code = reply.status, reply.headers["x-error-code"]
  local kind = "refused"
  if code == "GatedRepo" then
    kind = "gated"
  elseif code == "RevisionNotFound" then
    kind = "gone"
  elseif code == "RepoNotFound" or status == 401 then
    kind = "unknown"
  elseif status >= 500 or status == 429 or status == 408 then
    kind = "broken"
  end
  local pause = tonumber((reply.headers["retry-after"] or ""):match("^%d+$"))
  return { kind = kind, message = "the server answered with HTTP status " .. status, pause = pause }
end

---@param self rille.hub.Remote
---@param revision string
---@param file string
---@return rille.hub.Entry?
---@return rille.hub.Failure?
local function head(self, revision, file)
  -- The hub describes a file in its redirect; the store that it redirects to has other names for it.
  local commit, etag, size
  local reply, failure = self:request(revision, file, { method = "HEAD" }, function(hop)
    local own = hop.status == 200 and hop.headers or {}
    commit = commit or hop.headers["x-repo-commit"]
    etag = etag or hop.headers["x-linked-etag"] or own.etag
    size = size or tonumber((hop.headers["x-linked-size"] or own["content-length"] or ""):match("^%d+$"))
    return commit and etag and size
  end)
  if not reply then
    return nil, failure
  end
  local is_missing = reply.status == 404 and (reply.headers["x-error-code"] or "EntryNotFound") == "EntryNotFound"
  if is_missing and (not commit or Cache.is_commit(commit)) then
    return { revision = revision, commit = commit }
  elseif not is_missing and reply.status ~= 200 and not reply.redirect then
    return nil, Remote.failure_of(reply)
  end
  etag = etag and etag:gsub("^W/", ""):gsub('"', "")
  if not (commit and Cache.is_commit(commit) and etag and Cache.is_etag(etag)) then
    local message = "the reply has no valid x-repo-commit and etag, so it is not from a model hub"
    return nil, { kind = "refused", message = message }
  end
  return { revision = revision, commit = commit, etag = etag, size = size }
end

--- What the hub has under this name: at `commit`, or at its newest if that is nil.
---@param file string
---@param commit? string
---@return rille.hub.Entry?
---@return rille.hub.Failure?
function Remote:look_up(file, commit)
  return self:retry(function()
    -- Every mirror knows "main", so a commit is named only once the model has moved on from it.
    local entry, failure = head(self, "main", file)
    if commit and entry and entry.commit and entry.commit ~= commit then
      entry, failure = head(self, commit, file)
    end
    if commit and entry and (entry.commit or commit) ~= commit then
      return nil, { kind = "gone", message = "the server has only another commit" }
    end
    return entry, failure
  end)
end

return Remote
