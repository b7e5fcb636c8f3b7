--- One file from the hub into a blob, going on from what an earlier attempt or process left, and checked by its hash.
local Cache = require("rille.formats.hub.cache")
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local model_files = require("rille.formats.hub.files")
local partials = require("rille.formats.hub.partial")
local progress = require("rille.formats.hub.progress")
local terminal = require("rille.base.terminal")

-- Of redirects and error pages, which are not kept.
local OTHER_BODY_BYTES = 2 ^ 20
local TRIES_WHEN_DAMAGED = 3

---@class rille.hub.Download
---@field remote rille.hub.Remote
---@field file string
---@field entry rille.hub.Entry
---@field partial string the path that grows
---@field show fun(bytes: integer)
---@field furthest integer
---@field damaged integer how often the whole file has had another hash

---@param message string
---@return rille.hub.Failure
local function broken(message)
  return { kind = "broken", message = message }
end

--- A data set's JSON files hold its rows, and may have any size.
---@param remote rille.hub.Remote
---@param file string
---@param size number
---@return rille.hub.Failure?
local function too_large(remote, file, size)
  local cause = not Cache.is_dataset_name(remote.name) and model_files.too_large(file, size)
  return cause and { kind = "refused", message = cause } or nil
end

--- Whether the file is the one that the hub describes, by its size and any hash. A large file goes by its SHA-256 and
--- a small one by git's SHA-1, which some mirrors replace with the plain one.
---@param path string
---@param entry rille.hub.Entry
---@return boolean
local function is_intact(path, entry)
  local size = fs.size(path)
  if not fs.kind(path) or size ~= (entry.size or size) then
    return false
  elseif not entry.hash then
    return true
  elseif #entry.hash == 64 then
    return digest.file(path) == entry.hash
  end
  return digest.of("sha1", ("blob %.0f\0"):format(size), path) == entry.hash
    or digest.of("sha1", "", path) == entry.hash
end

--- Makes one request for what is missing. A failure that is raised ends the request, and as a rule discards the file.
---@param self rille.hub.Download
---@return rille.hub.Failure?
local function transfer(self)
  local entry, first = self.entry, fs.size(self.partial)
  local have, began, discarded = first, false, 0
  ---@param reply rille.http.Reply
  local function check_commit(reply)
    if (reply.headers["x-repo-commit"] or entry.commit) ~= entry.commit then
      entry.revision = entry.commit
      error(broken("the model changed during the download"))
    end
  end
  ---@param reply rille.http.Reply
  ---@param bytes string
  local function receive(reply, bytes)
    if reply.status ~= 200 and reply.status ~= 206 then
      discarded = discarded + #bytes
      if discarded > OTHER_BODY_BYTES then
        local message = "the server answered with HTTP status %d and more than the limit of 1 MiB"
        error({ kind = "refused", message = message:format(reply.status), keeps_bytes = true })
      end
      return
    elseif not began then
      check_commit(reply)
      if reply.status == 200 then -- the whole file, whatever was asked for
        fs.remove(self.partial)
        have = 0
      elseif tonumber((reply.headers["content-range"] or ""):match("^bytes (%d+)%-")) ~= first then
        error(broken("the server sent another part of the file than was asked for"))
      end
    end
    if fs.size(self.partial) ~= have then -- by another machine, which took this process for dead
      error(broken("the partial file was taken away"))
    end
    began = true
    have = have + #bytes
    if have > (entry.size or have) then
      error(broken(("the server sent more than the %.0f bytes that it announced"):format(entry.size)))
    elseif not entry.size and too_large(self.remote, self.file, have) then
      error(too_large(self.remote, self.file, have))
    end
    fs.append(self.partial, bytes)
    self.show(have)
  end

  local options = { headers = { range = first > 0 and ("bytes=%.0f-"):format(first) or nil }, receive = receive }
  local reply, failure = self.remote:request(entry.revision, self.file, options, check_commit)
  if not reply then
    return failure
  elseif reply.status == 416 then
    error(broken("the server cannot resume the download"))
  elseif reply.status ~= 200 and reply.status ~= 206 then
    return self.remote:failure_of(reply)
  elseif have ~= (entry.size or have) then
    return broken(("the server sent %.0f of the %.0f bytes that it announced"):format(have, entry.size))
  end
end

---@param self rille.hub.Download
---@return rille.hub.Failure?
local function fill(self)
  if fs.size(self.partial) == self.entry.size then
    return nil
  end
  local ok, failure = xpcall(transfer, errors.trace, self)
  terminal.clear()
  if not ok and type(failure) ~= "table" then
    error(failure, 0)
  elseif not ok and not assert(failure).keeps_bytes then
    fs.remove(self.partial)
  end
  local have = fs.size(self.partial)
  if failure and have > self.furthest then
    failure.advanced = true
    self.furthest = have
  end
  return failure
end

---@param self rille.hub.Download
---@return rille.hub.Failure?
local function attempt(self)
  local failure = fill(self)
  if failure then
    return failure
  end
  fs.append(self.partial, "") -- an empty file has had no bytes to make it
  if is_intact(self.partial, self.entry) then
    return nil
  end
  fs.remove(self.partial)
  self.damaged = self.damaged + 1
  self.furthest = 0
  local message = "the bytes are damaged: their hash is not the one that the hub announced"
  return { kind = self.damaged < TRIES_WHEN_DAMAGED and "broken" or "refused", message = message, advanced = true }
end

--- Fills `blob`, unless it is intact already.
---@param remote rille.hub.Remote
---@param file string
---@param entry rille.hub.Entry
---@param blob string
---@return rille.hub.Failure?
return function(remote, file, entry, blob)
  if is_intact(blob, entry) then
    return nil
  elseif too_large(remote, file, entry.size or 0) then
    return too_large(remote, file, entry.size)
  end
  local partial = partials.path(blob)
  if entry.hash and entry.size then -- else nothing would show a leftover's bytes to be wrong
    partials.take_over(blob, entry.size, partial)
  end
  local first = fs.size(partial)
  ---@type rille.hub.Download
  local download = {
    remote = remote,
    file = file,
    entry = entry,
    partial = partial,
    show = progress.start(remote.name .. "/" .. file, first, entry.size),
    furthest = first,
    damaged = 0,
  }
  local _, failure = remote:retry(function()
    return nil, attempt(download)
  end)
  if not failure then
    fs.sync(partial)
    fs.rename(partial, blob)
  elseif not (entry.hash and entry.size) then
    fs.remove(partial)
  end
  return failure
end
