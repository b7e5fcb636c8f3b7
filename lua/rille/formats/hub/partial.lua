--- Files that are still being downloaded. Each download has its own, BLOB.PID-TIME.incomplete, since locks do not work
--- on every file system. huggingface_hub's are BLOB.RANDOM.incomplete, and in older versions BLOB.incomplete.
local fs = require("rille.base.fs")
local uv = require("luv")

local partial = {}

--- Seconds without a write after which nobody is taken to be at work on a file, and to be coming back for it.
local ABANDONED_AFTER, FORGOTTEN_AFTER = 3600, 7 * 24 * 3600

---@class rille.hub.Leftover
---@field path string
---@field blob string the path that it was to get
---@field size integer
---@field age number seconds since the last write
---@field is_abandoned boolean
---@field is_in_order boolean it was written from the start on; huggingface_hub may fill its own in any order

--- A path beside `blob` that no other process or task uses.
---@param blob string
---@return string
function partial.path(blob)
  return ("%s.%d-%.0f.incomplete"):format(blob, uv.os_getpid(), uv.hrtime())
end

--- This process does not count: its downloads of one blob take turns, and in a container each run has the same id.
---@param pid integer
---@return boolean
local function is_running(pid)
  return pid ~= uv.os_getpid() and select(3, uv.kill(pid, 0)) ~= "ESRCH"
end

---@param folder string of blobs
---@return rille.hub.Leftover[]
local function leftovers(folder)
  local found = {}
  if fs.kind(folder) ~= "directory" or not uv.fs_access(folder, "RW") then
    return found
  end
  for _, name in ipairs(fs.list(folder)) do
    local etag, owner = name:match("^([^.]*)(.*)%.incomplete$")
    local status = etag and uv.fs_lstat(folder .. "/" .. name)
    if status then
      local pid = tonumber(owner:match("^%.([1-9]%d?%d?%d?%d?%d?%d?)%-%d+$"))
      local age = os.time() - status.mtime.sec
      table.insert(found, {
        path = folder .. "/" .. name,
        blob = folder .. "/" .. etag,
        size = status.size,
        age = age,
        is_abandoned = owner == "" or age > ABANDONED_AFTER or pid ~= nil and not is_running(pid),
        is_in_order = status.type == "file" and (owner == "" or pid ~= nil),
      })
    end
  end
  return found
end

--- Renames to `path` the longest start of `blob` that an interrupted download left, if there is one. Its bytes are
--- not to be trusted.
---@param blob string
---@param size integer of the whole
---@param path string
function partial.take_over(blob, size, path)
  local best
  for _, each in ipairs(leftovers(blob:match("^(.*)/"))) do
    local is_usable = each.blob == blob and each.is_abandoned and each.is_in_order and each.size <= size
    if is_usable and each.size > (best and best.size or 0) and uv.fs_access(each.path, "RW") then
      best = each
    end
  end
  if best then
    uv.fs_rename(best.path, path) -- should another process be quicker, this one starts anew
  end
end

--- Removes what no download will go on with, as far as the cache can be written.
---@param folder string of blobs
function partial.clean_up(folder)
  for _, each in ipairs(leftovers(folder)) do
    if each.age > FORGOTTEN_AFTER or each.is_abandoned and fs.kind(each.blob) then
      uv.fs_unlink(each.path)
    end
  end
end

return partial
