--- The files of a model on the hub, from the cache or else fetched into it.
local Cache = require("rille.hub.cache")
local Remote = require("rille.hub.remote")
local download = require("rille.hub.download")
local errors = require("rille.errors")
local settings = require("rille.hub.settings")
local terminal = require("rille.terminal")

local PASS_A_FOLDER = "Without the hub, copy the model's files here and pass their folder: --model /path/to/folder"

---@param remote rille.hub.Remote
---@param cache rille.hub.Cache
---@param file string
---@param failure rille.hub.Failure
---@return string
local function explain(remote, cache, file, failure)
  local name, hub_address = remote.name, remote.shown
  local token_advice = remote.token and "check that your token is valid and may read it" or "set HF_TOKEN"
  if failure.kind == "gated" then
    return ("%s is gated: ask for access at %s/%s, and %s"):format(name, hub_address, name, token_advice)
  elseif failure.kind == "unknown" then
    local text = "%s has no model named %s. Check the spelling, or pass a folder; if the model is private, %s"
    return text:format(hub_address, name, token_advice)
  elseif failure.kind == "gone" then
    return ("the cached version of %s is not on the hub; remove %s/refs/main to get the newest"):format(
      name,
      cache.folder
    )
  end
  local hint = failure.message:find("certificate") and " (SSL_CERT_FILE names the certificates to trust)" or ""
  return ("cannot fetch %s/%s from %s: %s%s. %s"):format(name, file, hub_address, failure.message, hint, PASS_A_FOLDER)
end

--- Whether the server knows the model at all. Some mirrors answer alike for a missing file and a missing model, and a
--- wrong HF_ENDPOINT must not leave the cache believing that files do not exist.
---@param remote rille.hub.Remote
---@param cache rille.hub.Cache
---@return rille.hub.Failure?
local function confirm_model(remote, cache)
  local entry, failure = remote:look_up(cache:any_file() or "config.json", cache.commit)
  if entry and not entry.commit and not cache:any_file() then
    entry, failure = remote:look_up("model_index.json", cache.commit) -- what a diffusers pipeline has in its place
  end
  if entry and entry.commit and not cache.commit then
    cache:set_commit(entry.commit)
  end
  if entry and not entry.commit then
    return { kind = entry.revision == "main" and "unknown" or "gone", message = "the model is not there" }
  end
  return failure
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
    if entry.commit and not cache.commit then
      cache:set_commit(entry.commit)
    end
    confirmed = confirmed or entry.commit ~= nil
    if entry.etag then
      cache:with_lock(entry.etag, remote.name .. "/" .. file, function()
        failure = download(remote, file, entry, cache:blob(entry.etag))
        if failure then
          errors.raise("%s", explain(remote, cache, file, failure))
        end
        cache:link(file, entry.etag)
      end)
    else
      absent[#absent + 1] = file
    end
  end
  local failure = not confirmed and confirm_model(remote, cache)
  if failure then
    return files[1] or "config.json", failure
  end
  for _, file in ipairs(absent) do
    cache:mark_absent(file)
  end
end

--- The model's snapshot, with those of `files` that it has; or nil and why there is none.
---@param name string
---@param files string[]
---@return string?
---@return string?
return function(name, files)
  local cache, wanted = Cache.open(settings.cache(), name), {}
  for _, file in ipairs(files) do
    wanted[#wanted + 1] = not cache:knows(file) and file or nil
  end
  if #wanted == 0 and cache.commit then
    return cache:snapshot()
  elseif settings.is_offline() then
    if not cache:any_file() then
      return nil,
        ("%s is not cached in %s, and HF_HUB_OFFLINE is set. %s"):format(name, settings.cache(), PASS_A_FOLDER)
    end
    return cache:snapshot()
  end
  local remote = Remote.new(name)
  local file, failure = fetch(remote, cache, wanted)
  if file and failure then
    -- A cache that another tool filled need not say which files the model lacks, and may well be complete.
    if failure.kind ~= "unreachable" or remote.has_answered or not cache:any_file() then
      return nil, explain(remote, cache, file, failure)
    end
    terminal.say("Cannot reach %s to ask for %s; going on with the cached files of %s", remote.shown, file, name)
  end
  return cache:snapshot()
end
