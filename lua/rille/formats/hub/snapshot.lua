--- The files of a model or a data set on the hub, from the cache or else fetched into it.
local Cache = require("rille.formats.hub.cache")
local Remote = require("rille.formats.hub.remote")
local download = require("rille.formats.hub.download")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local gaps = require("rille.formats.hub.gaps")
local settings = require("rille.formats.hub.settings")
local terminal = require("rille.base.terminal")

local snapshot = {}

local PASS_A_FOLDER = "Without the hub, copy the model's files here and pass their folder: --model /path/to/folder"

--- The caches that this process has added to, with the hub that it asked. They are not complete, however they look.
---@type table<string, string>
local being_filled = {}

--- What to do about a file that can be neither fetched nor found. Only the user can tell that a cache is complete.
---@param cache rille.hub.Cache
---@param file string
---@return string
local function way_out(cache, file)
  if cache.is_dataset then
    return "Without the hub, copy the data set's files here and pass their folder"
  elseif cache:any_file() and (file:find("%.jinja$") or file:find("_config%.json$")) then
    return ("If the model has no %s, pass the cached folder: --model %s"):format(file, cache:snapshot())
  end
  return PASS_A_FOLDER
end

---@param remote rille.hub.Remote
---@param cache rille.hub.Cache
---@param file string
---@param failure rille.hub.Failure
---@return string
function snapshot.explain(remote, cache, file, failure)
  local name, hub_address = remote.name, remote.shown
  local token_advice = "set HF_TOKEN"
  if remote.token then
    token_advice = ("check that your token (in %s) is valid and may read it"):format(remote.token_place)
  end
  if failure.kind == "token" then
    local text = "%s rejects the token in %s; put a valid one there, or remove it if %s is public"
    return text:format(hub_address, remote.token_place, name)
  elseif failure.kind == "gated" then
    return ("%s is gated: ask for access on its page at %s, and %s"):format(name, hub_address, token_advice)
  elseif failure.kind == "unknown" then
    local text = "%s has no %s named %s%s. Check the spelling, or pass a folder; if the %s is private, %s"
    local revision = remote.revision ~= "main" and " with the revision " .. remote.revision or ""
    local noun = cache.is_dataset and "data set" or "model"
    return text:format(hub_address, noun, name:match("[^/]*/?[^/]*$"), revision, noun, token_advice)
  elseif failure.kind == "revision" then
    return ('%s has no branch, tag or commit "%s" at %s'):format(name, remote.revision, hub_address)
  elseif failure.kind == "gone" then
    return ("the cached version of %s is not on the hub; remove %s to get the newest"):format(name, cache.ref)
  end
  local hint = ""
  if failure.kind == "limited" and not remote.token then
    hint = " (with HF_TOKEN set, the limit is higher)"
  elseif failure.message:find("certificate") then
    hint = " (SSL_CERT_FILE names the certificates to trust)"
  end
  local text = "cannot fetch %s/%s from %s: %s%s. %s"
  return text:format(name, file, hub_address, failure.message, hint, way_out(cache, file))
end

--- Learns the commit, if the server knows the name at all. Some mirrors answer alike for a missing file and a missing
--- model, and a wrong HF_ENDPOINT must not leave the cache believing that files do not exist.
---@param remote rille.hub.Remote
---@param cache rille.hub.Cache
---@return rille.hub.Failure?
function snapshot.confirm(remote, cache)
  local usual = cache.is_dataset and { "README.md", ".gitattributes" } or { "config.json", "model_index.json" }
  local entry, failure = remote:look_up(cache:any_file() or usual[1], cache.commit)
  if entry and not entry.commit and not cache:any_file() then
    entry, failure = remote:look_up(usual[2], cache.commit)
  end
  if entry and entry.commit then
    cache:set_commit(entry.commit)
  end
  if entry and not entry.commit then
    return { kind = entry.revision == remote.revision and "unknown" or "gone", message = "the model is not there" }
  end
  return failure
end

--- Downloads a file that the hub has, and puts it in the snapshot; or raises.
---@param remote rille.hub.Remote
---@param cache rille.hub.Cache
---@param file string
---@param entry rille.hub.Entry
local function add(remote, cache, file, entry)
  if not cache:is_writable() then
    local text = "%s is not cached in %s, which cannot be written; set HF_HUB_CACHE to a folder that can"
    errors.raise(text, remote.name .. "/" .. file, settings.cache())
  end
  being_filled[cache.folder] = remote.endpoint
  remote.is_optional = false
  cache:with_lock(entry.etag, remote.name .. "/" .. file, function()
    local failure = download(remote, file, entry, cache:blob(entry.etag))
    if failure then
      errors.raise("%s", snapshot.explain(remote, cache, file, failure))
    end
    cache:link(file, entry.etag)
  end)
  cache:clean_up()
end

--- Brings each file into the cache, or marks it as absent. Returns the file at which the hub gave no answer, and why.
---@param remote rille.hub.Remote
---@param cache rille.hub.Cache
---@param files string[]
---@return string?
---@return rille.hub.Failure?
local function fetch(remote, cache, files)
  local absent, confirmed = {}, false
  for _, file in ipairs(files) do
    local entry, failure = remote:look_up(file, cache.commit)
    if not entry then
      return file, failure
    end
    if entry.commit then
      cache:set_commit(entry.commit)
    end
    confirmed = confirmed or entry.commit ~= nil
    if entry.etag then
      add(remote, cache, file, entry)
    else
      absent[#absent + 1] = file
    end
  end
  local failure = not confirmed and snapshot.confirm(remote, cache)
  if failure then
    return files[1] or "config.json", failure
  end
  for _, file in ipairs(absent) do
    cache:mark_absent(file)
  end
end

--- The first of the files that the cache cannot do without, and whether it can surely do without all.
---@param cache rille.hub.Cache
---@param files string[]
---@return string?
---@return boolean
local function first_needed(cache, files)
  if not cache:any_file() then
    return files[1] or "config.json", false
  end
  local looks_complete = true
  for _, file in ipairs(files) do
    local is_needed = not cache:knows(file) and gaps.is_needed(cache, file)
    if is_needed then
      return file, false
    end
    looks_complete = looks_complete and is_needed == false
  end
  return nil, looks_complete
end

--- The snapshot, with those of `files` that it has; or nil and why there is none.
---@param name string
---@param revision string
---@param files string[]
---@return string?
---@return string?
function snapshot.fetch(name, revision, files)
  local cache, wanted = Cache.open(settings.cache(), name, revision), {}
  cache:clean_up()
  for _, file in ipairs(files) do
    if not cache:knows(file) then
      table.insert(wanted, file)
    end
  end
  if #wanted == 0 and cache.commit and fs.kind(cache:snapshot()) then
    return cache:snapshot()
  end
  local needed, looks_complete = first_needed(cache, wanted)
  if settings.is_offline() and needed then
    local what = revision == "main" and name or name .. "@" .. revision
    what = cache:any_file() and ("%s of %s"):format(needed, what) or what
    local text = "%s is not cached in %s, and HF_HUB_OFFLINE is set. %s"
    return nil, text:format(what, settings.cache(), way_out(cache, needed))
  elseif settings.is_offline() then
    return cache:snapshot()
  end

  local remote = Remote.new(name, revision)
  remote.is_optional = looks_complete and being_filled[cache.folder] ~= remote.endpoint
  local file, failure = fetch(remote, cache, wanted)
  if file and failure then
    local has_no_network = failure.kind == "unreachable" and not remote.has_answered
    if needed or not (remote.is_optional or has_no_network) then
      return nil, snapshot.explain(remote, cache, needed and not cache:knows(needed) and needed or file, failure)
    end
    local text = "Cannot ask %s for %s (%s); going on with the cached files of %s"
    terminal.say(text, remote.shown, file, failure.message, name)
  end
  return cache:snapshot()
end

return snapshot
