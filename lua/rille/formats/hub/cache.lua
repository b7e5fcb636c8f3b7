--- One model's or data set's part of the Hugging Face cache, laid out and locked as huggingface_hub does it:
---   models--ORG--NAME/refs/REVISION           the commit of a branch or a tag
---   models--ORG--NAME/blobs/ETAG              a file's bytes
---   models--ORG--NAME/snapshots/COMMIT/FILE   a link to its blob
---   models--ORG--NAME/.no_exist/COMMIT/FILE   empty: the commit has no such file
---   models--ORG--NAME/trees/COMMIT.json       the commit's files, if they were listed
---   .locks/models--ORG--NAME/ETAG.lock
--- A data set has "datasets" for "models". In this folder its name is that in its address, datasets/ORG/NAME.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local model_files = require("rille.formats.hub.files")
local native = require("rille.base.native")
local partial = require("rille.formats.hub.partial")
local terminal = require("rille.base.terminal")
local uv = require("luv")

local C = native.declare("lock")

local LOCK_POLL_SECONDS = 0.1

--- Calls a function whose work only saves requests later. A cache that is read-only serves without it.
local if_writable = errors.attempt

---@class rille.hub.Cache
---@field folder string
---@field locks string
---@field is_dataset boolean
---@field ref? string the file that holds the commit; nil if a commit was asked for
---@field commit? string the commit that all files come from, once it is known
local Cache = {}
Cache.__index = Cache

-- Whatever becomes part of a path passes one of these four checks, or that of files.lua.

---@param name string
---@return boolean
function Cache.is_model_name(name)
  local plain = name:match("^[%w_][%w_.-]*$") or name:match("^[%w_][%w_.-]*/[%w_][%w_.-]*$")
  return plain ~= nil and #name <= 200 and not name:find("%.%.") and not name:find("%-%-")
end

---@param name string
---@return boolean
function Cache.is_dataset_name(name)
  return name:find("^datasets/.*/") ~= nil
end

---@param commit string
---@return boolean
function Cache.is_commit(commit)
  return #commit == 40 and not commit:find("%X")
end

--- A branch, a tag or a commit, by the main ones of git's rules.
---@param revision string
---@return boolean
function Cache.is_revision(revision)
  return model_files.is_name(revision) and #revision <= 200 and not revision:find("[ ~^:?*[]")
end

---@param etag string
---@return boolean
function Cache.is_etag(etag)
  return #etag <= 128 and etag:match("^[%w_-]+$") ~= nil
end

---@param root string
---@param name string
---@param revision string
---@return rille.hub.Cache
function Cache.open(root, name, revision)
  local self = setmetatable({ is_dataset = Cache.is_dataset_name(name) }, Cache)
  local part = (self.is_dataset and "" or "models--") .. name:gsub("/", "--")
  self.folder, self.locks = root .. "/" .. part, root .. "/.locks/" .. part
  if Cache.is_commit(revision) then
    self.commit = revision
    return self
  end
  self.ref = self.folder .. "/refs/" .. revision
  local commit = fs.kind(self.ref) == "file" and fs.read(self.ref):match("%S+")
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
  if not self.commit then
    return nil
  end
  folder = folder or ""
  local path = self:snapshot() .. "/" .. folder
  for _, name in ipairs(fs.list_if_there(path)) do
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

---@return boolean
function Cache:has_absence_marks()
  return fs.kind(self:absence_mark("")) ~= nil
end

---@param self rille.hub.Cache
---@return string path
local function listing_path(self)
  return ("%s/trees/%s.json"):format(self.folder, self.commit)
end

--- What the hub said of each of the commit's files, by name; nil if that is not cached.
---@return table<string, table>?
function Cache:read_listing()
  local listing = self.commit and errors.attempt(json.read, listing_path(self))
  if type(listing) == "table" and listing.format_version == 1 and type(listing.files) == "table" then
    return listing.files
  end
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
  return partial.path(self:blob("scratch"))
end

---@param commit string
function Cache:set_commit(commit)
  local is_new = commit ~= self.commit
  self.commit = commit
  if_writable(function()
    fs.make_folder(self:snapshot())
    if is_new then
      local ref = scratch(self)
      fs.append(ref, commit)
      fs.rename(ref, with_parent(self.ref))
    end
  end)
end

---@param files table<string, table>
function Cache:save_listing(files)
  if_writable(function()
    local path = scratch(self)
    fs.append(path, json.encode({ format_version = 1, files = files }))
    fs.rename(path, with_parent(listing_path(self)))
  end)
end

---@param file string
function Cache:mark_absent(file)
  if_writable(function()
    fs.append(with_parent(self:absence_mark(file)), "")
  end)
end

--- Whether files can be added.
---@return boolean
function Cache:is_writable()
  if_writable(function()
    fs.make_folder(self.folder .. "/blobs")
  end)
  return uv.fs_access(self.folder .. "/blobs/", "W") and uv.fs_access(self:snapshot(), "W") or false
end

function Cache:clean_up()
  partial.clean_up(self.folder .. "/blobs")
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

--- The open file that holds the lock; false if another has it; nil where there are no locks, or none for this user.
---@param path string
---@return file*|false|nil
local function try_lock(path)
  if_writable(function()
    with_parent(path)
  end)
  ---@diagnostic disable-next-line: param-type-mismatch
  local file = io.open(path, "ae") -- e: a child process must not inherit the lock
  local status = file and C.rille_lock_try(native.host, file, path)
  if status == 1 then
    return file
  elseif file then
    file:close()
  end
  if status == 0 then
    return false
  end
end

--- Calls `fn` while no other process or task works on this blob. The lock only spares a second download, so `fn` is
--- also called where none is to be had.
---@param etag string
---@param label string what to call the file while waiting
---@param fn function
function Cache:with_lock(etag, label, fn)
  local path = ("%s/%s.lock"):format(self.locks, etag)
  local lock = try_lock(path)
  if lock == false then
    terminal.say("Waiting for another download of %s", label)
  end
  while lock == false do
    async.sleep(LOCK_POLL_SECONDS)
    lock = try_lock(path)
  end
  errors.finally(function()
    if lock then
      (lock --[[@as file*]]):close()
    end
  end, fn)
end

return Cache
