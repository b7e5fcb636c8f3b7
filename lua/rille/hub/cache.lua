--- One model's part of the Hugging Face cache, laid out and locked as huggingface_hub does it:
---   models--ORG--NAME/refs/main               the commit
---   models--ORG--NAME/blobs/ETAG              a file's bytes
---   models--ORG--NAME/snapshots/COMMIT/FILE   a link to its blob
---   models--ORG--NAME/.no_exist/COMMIT/FILE   empty: the commit has no such file
---   .locks/models--ORG--NAME/ETAG.lock
local async = require("rille.async")
local errors = require("rille.errors")
local fs = require("rille.fs")
local native = require("rille.native")
local terminal = require("rille.terminal")
local uv = require("luv")

local C = native.declare("lock")

local LOCK_POLL_SECONDS = 0.1

---@class rille.hub.Cache
---@field folder string
---@field locks string
---@field commit? string the commit that all files come from, once it is known
local Cache = {}
Cache.__index = Cache

-- Whatever becomes part of a path passes one of these three checks, or that of rille.hub.files.

---@param name string
---@return boolean
function Cache.is_model_name(name)
  local plain = name:match("^[%w_][%w_.-]*$") or name:match("^[%w_][%w_.-]*/[%w_][%w_.-]*$")
  return plain ~= nil and #name <= 200 and not name:find("%.%.") and not name:find("%-%-")
end

---@param commit string
---@return boolean
function Cache.is_commit(commit)
  return #commit == 40 and not commit:find("%X")
end

---@param etag string
---@return boolean
function Cache.is_etag(etag)
  return #etag <= 128 and etag:match("^[%w_-]+$") ~= nil
end

---@param root string
---@param name string
---@return rille.hub.Cache
function Cache.open(root, name)
  local part = "models--" .. name:gsub("/", "--")
  local self = setmetatable({ folder = root .. "/" .. part, locks = root .. "/.locks/" .. part }, Cache)
  local ref = self.folder .. "/refs/main"
  local commit = fs.kind(ref) == "file" and fs.read(ref):match("%S+")
  self.commit = commit and Cache.is_commit(commit) and commit or nil
  return self
end

---@return string
function Cache:snapshot()
  return self.folder .. "/snapshots/" .. self.commit
end

--- The name of some file in the snapshot; nil if nothing is cached.
---@param folder? string where to look, with its closing slash
---@return string?
function Cache:any_file(folder)
  folder = folder or ""
  local path = self.commit and self:snapshot() .. "/" .. folder
  for _, name in ipairs(path and fs.kind(path) == "directory" and fs.list(path) or {}) do
    local found = fs.kind(path .. name) == "file" and folder .. name or self:any_file(folder .. name .. "/")
    if found then
      return found
    end
  end
end

---@param file string
---@return string
function Cache:absence_mark(file)
  return ("%s/.no_exist/%s/%s"):format(self.folder, self.commit, file)
end

--- Whether the file is here, or is known not to exist.
---@param file string
---@return boolean
function Cache:knows(file)
  return self.commit ~= nil and (fs.kind(self:snapshot() .. "/" .. file) or fs.kind(self:absence_mark(file))) ~= nil
end

---@param path string
---@return string path
local function with_parent(path)
  fs.make_folder(path:match("^(.*)/"))
  return path
end

--- A path that no other process uses, from which a finished file is renamed into place.
---@param self rille.hub.Cache
---@return string
local function scratch(self)
  return with_parent(("%s/blobs/%d-%.0f.incomplete"):format(self.folder, uv.os_getpid(), uv.hrtime()))
end

---@param commit string
function Cache:set_commit(commit)
  self.commit = commit
  fs.make_folder(self:snapshot())
  local ref = scratch(self)
  fs.append(ref, commit)
  fs.rename(ref, with_parent(self.folder .. "/refs/main"))
end

---@param file string
function Cache:mark_absent(file)
  fs.append(with_parent(self:absence_mark(file)), "")
end

---@param etag string
---@return string
function Cache:blob(etag)
  return with_parent(self.folder .. "/blobs/" .. etag)
end

--- Puts a blob in the snapshot: as a link, or as a copy where the file system has no links.
---@param file string
---@param etag string
function Cache:link(file, etag)
  local link, depth = scratch(self), select(2, file:gsub("/", ""))
  if not uv.fs_symlink(("../"):rep(depth + 2) .. "blobs/" .. etag, link) then
    local copied, message = uv.fs_copyfile(self:blob(etag), link)
    if not copied then
      errors.raise("cannot copy %s into %s: %s", file, self:snapshot(), message)
    end
  end
  fs.rename(link, with_parent(self:snapshot() .. "/" .. file))
end

---@param path string
---@return file*?
local function try_lock(path)
  ---@diagnostic disable-next-line: param-type-mismatch
  local file, message = io.open(path, "ae") -- e: a child process must not inherit the lock
  if not file then
    return errors.raise("cannot write %s", message)
  end
  local status = C.rille_lock_try(native.host, file, path)
  if status ~= 1 then
    file:close()
  end
  return native.check(status) == 1 and file or nil
end

--- Calls `fn` while no other process or task works on this blob.
---@param etag string
---@param label string what to call the file while waiting
---@param fn function
function Cache:with_lock(etag, label, fn)
  local path = with_parent(("%s/%s.lock"):format(self.locks, etag))
  local lock = try_lock(path)
  if not lock then
    terminal.say("Waiting for another download of %s", label)
  end
  while not lock do
    async.sleep(LOCK_POLL_SECONDS)
    lock = try_lock(path)
  end
  local ok, err = xpcall(fn, errors.trace)
  lock:close()
  if not ok then
    error(err, 0)
  end
end

return Cache
