--- A data set on the hub: the names of its files, which say what its splits are, and those files in the cache.
local Cache = require("rille.formats.hub.cache")
local Remote = require("rille.formats.hub.remote")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local glob = require("rille.base.glob")
local json = require("rille.base.json")
local model_files = require("rille.formats.hub.files")
local settings = require("rille.formats.hub.settings")
local snapshot = require("rille.formats.hub.snapshot")
local tables = require("rille.base.tables")

local MOST_PAGES = 1000

---@class rille.hub.Dataset
---@field name string as in its address: datasets/OWNER/NAME
---@field revision string
---@field script string the name that its loading script would have
---@field files string[] sorted
---@field package cache rille.hub.Cache
---@field package unlisted? string why the files are only those that the cache has
local Dataset = {}
Dataset.__index = Dataset

--- Adds a page of the hub's listing, in the form in which huggingface_hub caches it.
---@param files table<string, table>
---@param page any
local function add_page(files, page)
  for _, entry in ipairs(json.is_array(page) and page or { false }) do
    if type(entry) ~= "table" or not model_files.is_name(entry.path) then
      errors.raise("the server's list of files is not one that a hub gives")
    elseif entry.type == "file" then
      local large = type(entry.lfs) == "table" and entry.lfs or {}
      files[entry.path] = {
        size = entry.size,
        blob_id = entry.oid,
        lfs_sha256 = large.oid,
        lfs_size = large.size,
        xet_hash = entry.xetHash,
      }
    end
  end
end

--- Asks the hub for the commit's files, and keeps the answer in the cache.
---@param remote rille.hub.Remote
---@param cache rille.hub.Cache
---@return table<string, table>?
---@return rille.hub.Failure?
local function fetch_listing(remote, cache)
  local files = json.object()
  ---@type string?
  local url = ("%s/api/%s/tree/%s?recursive=true&expand=false"):format(remote.endpoint, remote.name, cache.commit)
  for _ = 1, MOST_PAGES do
    local reply, failure = remote:get(url --[[@as string]])
    if not reply then
      return nil, failure
    end
    add_page(files, json.decode(reply.body, "the server's list of files"))
    url = (reply.headers.link or ""):match('<([^>]*)>; *rel="next"')
    if not url then
      cache:save_listing(files)
      return files
    end
  end
  return nil, { kind = "refused", message = ("its list of files has over %d pages"):format(MOST_PAGES) }
end

--- Takes the cached files for the data set's, until `check_complete` has seen whether they will do.
---@param self rille.hub.Dataset
---@param cause string why the hub is not asked
local function list_cached(self, cause)
  if not self.cache:any_file() then
    errors.raise("it is not cached in %s, and %s", settings.cache(), cause)
  end
  self.files = glob.walk(self.cache:snapshot() .. "/")
  self.unlisted = cause
end

---@param name string OWNER/NAME
---@param revision string
---@return rille.hub.Dataset
function Dataset.open(name, revision)
  local script = name:match("[^/]*$") .. ".py"
  local self = setmetatable({ name = "datasets/" .. name, revision = revision, script = script }, Dataset)
  local cache = Cache.open(settings.cache(), self.name, revision)
  local listing = cache:read_listing()
  self.cache = cache
  if not listing and settings.is_offline() then
    list_cached(self, "HF_HUB_OFFLINE is set")
    return self
  elseif not listing then
    local remote = Remote.new(self.name, revision)
    local failure = not cache.commit and snapshot.confirm(remote, cache) or nil
    if not failure then
      listing, failure = fetch_listing(remote, cache)
    end
    if failure and failure.kind == "unreachable" and cache:any_file() then
      list_cached(self, ("%s cannot be reached"):format(remote.shown))
      return self
    elseif failure then
      errors.raise("%s", snapshot.explain(remote, cache, "", failure))
    end
  end
  self.files = json.keys(tables.overlay({}, listing))
  return self
end

---@param file string
---@return boolean
function Dataset:has(file)
  return tables.contains(self.files, file)
end

--- The snapshot's folder, with those of these files that the data set has.
---@param files string[]
---@return string
function Dataset:fetch(files)
  local has, wanted = tables.set(self.files), {}
  for _, file in ipairs(files) do
    if has[file] then
      table.insert(wanted, file)
    end
  end
  local folder, message = snapshot.fetch(self.name, self.revision, wanted)
  if not folder then
    errors.raise("%s", message)
  end
  return folder --[[@as string]]
end

--- Raises unless all of a config's files are known. `load_dataset` keeps no listing, so without one we go by the folder
--- that it makes when it has a whole config, or by .gitattributes, which only a whole snapshot has.
---@param config string
function Dataset:check_complete(config)
  if not self.unlisted or self:has(".gitattributes") then
    return
  end
  local prepared = ("%s/%s___*/%s/*/%s/*"):format(
    settings.datasets_cache(),
    self.name:match("/(.*)/"),
    config,
    self.cache.commit
  )
  if not glob.find(prepared)[1] then
    local text = "only some files may be cached, and %s; if they will do, pass them from %s"
    errors.raise(text, self.unlisted, self.cache:snapshot())
  end
end

--- Raises unless all shards are there of which these files are some.
---@param files string[]
local function check_shards(files)
  local counts, totals = {}, {}
  for _, file in ipairs(files) do
    local stem, total = file:match("^(.*)%-%d+%-of%-(%d+)[^/]*$")
    if stem then
      counts[stem] = (counts[stem] or 0) + 1
      totals[stem] = tonumber(total)
    end
  end
  for stem, count in pairs(counts) do
    if count < totals[stem] then
      errors.raise("only %d of the %d files %s-* are cached, and the hub cannot be asked", count, totals[stem], stem)
    end
  end
end

--- The local paths of files that must all be there.
---@param files string[]
---@return string[]
function Dataset:paths(files)
  if self.unlisted then
    check_shards(files)
  end
  local folder = self:fetch(files)
  return tables.map(files, function(file)
    if not model_files.is_name(file) or fs.kind(folder .. "/" .. file) ~= "file" then
      errors.raise(
        "its file %s is not %s",
        file,
        self.unlisted and "cached, and the hub cannot be asked" or "on the hub"
      )
    end
    return folder .. "/" .. file
  end)
end

return Dataset
