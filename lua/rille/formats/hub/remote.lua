--- One model or data set on the hub: requests with their redirects and retries, and what the replies mean.
local Cache = require("rille.formats.hub.cache")
local address = require("rille.base.http.address")
local async = require("rille.base.async")
local http = require("rille.base.http")
local settings = require("rille.formats.hub.settings")
local terminal = require("rille.base.terminal")

local REDIRECT_LIMIT = 10
--- In seconds. The hub counts requests in windows of five minutes.
local LONGEST_PAUSE = 600
--- A machine with no network should hear so at once; a transfer that got under way deserves more patience.
local TRIES = { unreachable = 3, broken = 6, limited = 6 }

---@class rille.hub.Failure
---@field kind "unreachable"|"broken"|"limited"|"refused"|"gated"|"token"|"unknown"|"revision"|"gone"
---   limited: by a rate limit; token: it was rejected; revision: there is no such; gone: nor is the cached commit
---@field message string
---@field pause? number seconds that the server asked us to wait
---@field advanced? boolean the attempt got further than any before it
---@field keeps_bytes? boolean it casts no doubt on what was downloaded before

---@class rille.hub.Entry
---@field revision string how the file was asked for: the model's revision, or a commit
---@field commit? string nil only for a missing file, on some mirrors
---@field etag? string nil for a missing file
---@field hash? string the etag, if that is a hash of the file
---@field size? integer

---@class rille.hub.Remote
---@field name string
---@field revision string a branch, a tag or a commit
---@field endpoint string
---@field origin string of the endpoint
---@field shown string the endpoint without what may be secret, for messages
---@field token? string
---@field token_place? string the variable or the file that holds it
---@field is_optional? boolean the cache will do without it, so a look-up is not tried again
---@field has_answered? boolean
---@field has_sent_token? boolean with the latest request
local Remote = { first_pause = 0.5 }
Remote.__index = Remote

---@param name string
---@param revision string
---@return rille.hub.Remote
function Remote.new(name, revision)
  local endpoint, parts = settings.endpoint()
  local self = { name = name, revision = revision, endpoint = endpoint, origin = parts.origin, shown = parts.shown }
  self.token, self.token_place = settings.token()
  return setmetatable(self, Remote)
end

--- Calls `attempt` until it succeeds or fails for good, with pauses that double or are as long as the server asks.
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
    local pause = math.max(failure.pause or 0, self.first_pause * 2 ^ (failures - 1))
    if pause > LONGEST_PAUSE then
      failure.message = ("%s, and asks to wait %g s"):format(failure.message, pause)
      return nil, failure
    end
    local reason = pause == failure.pause and ", as it asks" or ""
    terminal.say("%s: %s; trying again in %g s%s", self.name, failure.message, pause, reason)
    async.sleep(pause)
  end
end

--- Makes a request and follows redirects, until a reply is no redirect or `is_enough(reply)` says so.
--- The token goes only to the endpoint's own scheme, host and port.
---@param self rille.hub.Remote
---@param url string
---@param options rille.http.Options
---@param is_enough fun(reply: rille.http.Reply): any sees every reply
---@return rille.http.Reply?
---@return rille.hub.Failure?
local function follow(self, url, options, is_enough)
  local parts = assert(address.parse(url))
  ---@type table
  local headers = options.headers or {}
  headers["accept-encoding"], options.headers, options.stall = "identity", headers, settings.stall()
  for _ = 0, REDIRECT_LIMIT do
    self.has_sent_token = self.token ~= nil and parts.origin == self.origin
    headers.authorization = self.has_sent_token and "Bearer " .. self.token or nil
    local reply, failure = http.request(url, options)
    self.has_answered = self.has_answered or reply ~= nil
    if not reply or is_enough(reply) or not reply.redirect then
      return reply, failure --[[@as rille.hub.Failure?]]
    end
    local target = address.parse(reply.redirect)
    if not target or target.scheme == "http" and parts.scheme == "https" then
      return nil, { kind = "refused", message = "the server redirects to an address that is not HTTPS" }
    end
    url, parts = reply.redirect, target
  end
  return nil, { kind = "refused", message = "the server redirects in a circle" }
end

--- Requests a file, as `follow` does.
---@param revision string
---@param file string
---@param options rille.http.Options
---@param is_enough fun(reply: rille.http.Reply): any
---@return rille.http.Reply?
---@return rille.hub.Failure?
function Remote:request(revision, file, options, is_enough)
  local path = address.escape(revision) .. "/" .. file:gsub("[^/]+", address.escape)
  return follow(self, ("%s/%s/resolve/%s"):format(self.endpoint, self.name, path), options, is_enough)
end

--- A page of the hub's API, with retries.
---@param url string
---@return rille.http.Reply?
---@return rille.hub.Failure?
function Remote:get(url)
  local parts = address.parse(url)
  if not parts or parts.scheme == "http" and parts.origin ~= self.origin then
    return nil, { kind = "refused", message = "the server links to an address that is not HTTPS" }
  end
  return self:retry(function()
    local reply, failure = follow(self, url, {}, function() end)
    if reply and reply.status ~= 200 then
      return nil, self:failure_of(reply)
    end
    return reply, failure
  end)
end

--- What a reply other than the file means. The server's own words are left out, as they might repeat the token.
---@param reply rille.http.Reply
---@return rille.hub.Failure
function Remote:failure_of(reply)
  local status, code = reply.status, reply.headers["x-error-code"]
  local message = "the server answered with HTTP status " .. status
  local is_invalid = reply.headers["x-error-message"] == "Invalid credentials in Authorization header"
  local kind = "refused"
  if status == 401 and self.has_sent_token and (is_invalid or code ~= "RepoNotFound" and code ~= "GatedRepo") then
    kind = "token"
  elseif code == "GatedRepo" then
    kind = "gated"
  elseif code == "RevisionNotFound" then
    kind = "revision"
  elseif code == "RepoNotFound" or status == 401 then
    kind = "unknown"
  elseif status == 429 then
    kind, message = "limited", message .. " (rate limit)"
  elseif status >= 500 or status == 408 then
    kind = "broken"
  end
  return { kind = kind, message = message, pause = http.retry_after(reply) }
end

---@param self rille.hub.Remote
---@param revision string
---@param file string
---@return rille.hub.Entry?
---@return rille.hub.Failure?
local function head(self, revision, file)
  -- The hub describes a file in its redirect; the store that it redirects to has other names for it.
  local commit, etag, size, is_from_hub
  local reply, failure = self:request(revision, file, { method = "HEAD" }, function(hop)
    local own = hop.status == 200 and hop.headers or {}
    commit = commit or hop.headers["x-repo-commit"]
    if not etag then
      etag = hop.headers["x-linked-etag"] or own.etag
      is_from_hub = hop.headers["x-linked-etag"] or hop.headers["x-repo-commit"]
    end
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
    return nil, self:failure_of(reply)
  end
  etag = etag and etag:gsub("^W/", ""):gsub('"', "")
  if not (commit and Cache.is_commit(commit) and etag and Cache.is_etag(etag)) then
    local message = "the reply has no valid x-repo-commit and etag, so it is not from a model hub"
    return nil, { kind = "refused", message = message }
  end
  local is_hash = is_from_hub and (#etag == 40 or #etag == 64) and not etag:find("%X")
  return { revision = revision, commit = commit, etag = etag, hash = is_hash and etag:lower() or nil, size = size }
end

---@param self rille.hub.Remote
---@param file string
---@param commit? string
---@return rille.hub.Entry?
---@return rille.hub.Failure?
local function look_up_once(self, file, commit)
  -- Every mirror knows "main", so a commit is named only once the revision has moved on from it.
  local entry, failure = head(self, self.revision, file)
  local has_moved = entry and entry.commit and entry.commit ~= commit or failure and failure.kind == "revision"
  if commit and commit ~= self.revision and has_moved then
    entry, failure = head(self, commit, file)
    if failure and failure.kind == "revision" then
      failure.kind = "gone"
    end
  end
  if commit and entry and (entry.commit or commit) ~= commit then
    return nil,
      { kind = self.revision == commit and "revision" or "gone", message = "the server has only another commit" }
  end
  return entry, failure
end

--- What the hub has under this name: at `commit`, or at the revision's newest if that is nil.
---@param file string
---@param commit? string
---@return rille.hub.Entry?
---@return rille.hub.Failure?
function Remote:look_up(file, commit)
  if self.is_optional then
    return look_up_once(self, file, commit)
  end
  return self:retry(function()
    return look_up_once(self, file, commit)
  end)
end

return Remote
