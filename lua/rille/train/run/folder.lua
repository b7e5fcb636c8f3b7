--- The run folder on disk: its logs, its checkpoints and their format. docs/training.md describes it.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local native = require("rille.base.native")
local outputs = require("rille.train.run.outputs")
local safetensors = require("rille.formats.safetensors")
local scope = require("rille.tensor.scope")
local tables = require("rille.base.tables")

local C = native.declare("lock")

---@class rille.RunFolder
---@field path string absolute
---@field package lock? file*
local Folder = { FORMAT_VERSION = 1 }
Folder.__index = Folder

local LOGS = { "metrics.jsonl", "samples.jsonl" }

--- A checkpoint that holds this file is not pruned.
local KEEP = "/keep"

--- Whether the folder has anything that a run would write over.
---@param path string
---@return boolean
function Folder.holds_run(path)
  return tables.any({ "config.json", "checkpoints", "final", "best", unpack(LOGS) }, function(name)
    return fs.kind(path .. "/" .. name)
  end)
end

--- A JSON object that a run wrote, in a format that this version reads.
---@param path string
---@return table
function Folder.read_record(path)
  local record = json.read(path)
  if type(record) ~= "table" or record.format_version == nil then
    errors.raise("%s was not written by a run: it has no format_version", path)
  elseif record.format_version ~= Folder.FORMAT_VERSION then
    local found = json.encode(record.format_version)
    errors.raise("%s has format %s, but this Rille reads format %d; upgrade Rille", path, found, Folder.FORMAT_VERSION)
  end
  return record
end

--- Makes the folder, and keeps other processes out of it until `close`.
---@param path string
---@return rille.RunFolder
function Folder.open(path)
  fs.make_folder(path)
  ---@diagnostic disable-next-line: param-type-mismatch
  local lock = io.open(path, "re") -- e: a child process must not inherit the lock
  -- Some network file systems cannot lock a folder; a run there goes without.
  if lock and C.rille_lock_try(native.host, lock, path) == 0 then
    lock:close()
    errors.raise("another run is using %s; choose another --out", path)
  end
  return setmetatable({ path = path, lock = lock }, Folder)
end

function Folder:close()
  if self.lock then
    self.lock:close()
    self.lock = nil
  end
end

---@param path string
---@param record table
function Folder.write_record(path, record)
  record.format_version = Folder.FORMAT_VERSION
  json._write(path, record)
end

---@param log "metrics.jsonl"|"samples.jsonl"
---@param records table[]
function Folder:append(log, records)
  local lines = {}
  for i, record in ipairs(records) do
    lines[i] = json.encode(record) .. "\n"
  end
  fs.append(self.path .. "/" .. log, table.concat(lines))
end

---@param step integer
---@return string
function Folder:checkpoint_path(step)
  return ("%s/checkpoints/step-%d"):format(self.path, step)
end

--- The steps that have a checkpoint, oldest first.
---@param path string of a run folder
---@return integer[]
function Folder.checkpoints_in(path)
  local steps = {}
  for _, name in ipairs(fs.list_if_there(path .. "/checkpoints")) do
    if name:find("^step%-[1-9]%d*$") then
      table.insert(steps, tonumber(name:match("%d+")))
    end
  end
  table.sort(steps)
  return steps
end

--- Whether final/ is of this checkpoint's step. If neither has a record, the same release has written both.
---@param step integer
---@return boolean
function Folder:has_final_of(step)
  local final = self.path .. "/final"
  return fs.kind(final) ~= nil and outputs.record(final).step == outputs.record(self:checkpoint_path(step)).step
end

--- What a checkpoint holds, by name: objects like an optimizer, each in a file of its own, and plain tables.
---@alias rille.RunParts table<string, rille.AdamW|table>

---@param part table
---@return boolean
local function holds_tensors(part)
  return type(part.load_state) == "function"
end

--- Writes a checkpoint whole or not at all, and only then removes all but the newest `keep`.
---@param step integer
---@param parts rille.RunParts
---@param keep number
function Folder:save(step, parts, keep)
  local log_bytes = {}
  for _, log in ipairs(LOGS) do
    log_bytes[log] = fs.size(self.path .. "/" .. log)
    if log_bytes[log] > 0 then
      fs.sync(self.path .. "/" .. log)
    end
  end
  fs.replace(self:checkpoint_path(step), function(partial)
    fs.make_folder(partial)
    local state = { step = step, log_bytes = log_bytes }
    for _, name in ipairs(json.keys(parts)) do
      local part = parts[name]
      if holds_tensors(part) then
        scope(function()
          safetensors.save(("%s/%s.safetensors"):format(partial, name), (part._deferred_state or part.state)(part))
        end)
      else
        state.values = state.values or {}
        state.values[name] = part
      end
    end
    Folder.write_record(partial .. "/state.json", state)
    local network = parts.optimizer and parts.optimizer._network
    if type(network) == "table" and network._describe then -- so that the checkpoint loads as a model
      network:_describe(partial)
    end
    outputs.seal(partial, { step = step })
  end)
  local steps = Folder.checkpoints_in(self.path)
  for i = 1, #steps - keep do
    local path = self:checkpoint_path(steps[i])
    if not fs.kind(path .. KEEP) then
      outputs.remove(path, self:checkpoint_path(step), path .. ".kept")
    end
  end
end

--- Keeps other runs from pruning the checkpoints that hold any of these files, which this run needs to resume.
---@param paths string[]
function Folder:pin(paths)
  for _, path in ipairs(paths) do
    local checkpoint = path:match("^(.*/checkpoints/step%-%d+)/optimizer%.safetensors$")
    if checkpoint and not fs.kind(checkpoint .. KEEP) then
      local text = "The run in %s started from this checkpoint. Delete this file to let it be pruned.\n"
      pcall(fs.write, checkpoint .. KEEP, text:format(self.path)) -- it may be another user's
    end
  end
end

---@param target table
---@param saved table
local function refill(target, saved)
  for key in pairs(target) do
    target[key] = nil
  end
  tables.overlay(target, saved)
end

--- What rank 0 hands the others after a restore: the state of each part that every rank has whole.
---@param parts rille.RunParts
---@return table<string, table>
function Folder.copies_of(parts)
  local copies = {}
  for name, part in pairs(parts) do
    copies[name] = not holds_tensors(part) and part or not part.restores_all_ranks and part:state() or nil
  end
  return copies
end

---@param parts rille.RunParts
---@param copies table<string, table>
function Folder.load_copies(parts, copies)
  for name, copy in pairs(copies) do
    if holds_tensors(parts[name]) then
      parts[name]:load_state(copy)
    else
      refill(parts[name], copy)
    end
  end
end

--- A plain table that the checkpoint lacks stays as it is, so a recipe can gain one without shutting out older runs.
---@param path string
---@param parts rille.RunParts
---@return table<string, integer> log_bytes
local function load_checkpoint(path, parts)
  local state = Folder.read_record(path .. "/state.json")
  local values = check.type(state.values or {}, "table", "state.json: values")
  for _, name in ipairs(json.keys(parts)) do
    if holds_tensors(parts[name]) then
      local file = safetensors.open(("%s/%s.safetensors"):format(path, name))
      parts[name]:load_state(function(key)
        return file:read(key)
      end)
    elseif values[name] ~= nil then
      refill(parts[name], check.type(values[name], "table", "state.json: " .. name))
    end
  end
  return check.type(state.log_bytes, "table", "state.json: log_bytes")
end

--- Loads a step's checkpoint, and cuts the logs back to where they were then. Step 0 is the start.
---@param step integer
---@param parts rille.RunParts
function Folder:restore(step, parts)
  local log_bytes = {}
  outputs.settle(self.path .. "/final")
  outputs.settle(self.path .. "/best")
  if step > 0 then
    local steps, path = Folder.checkpoints_in(self.path), self:checkpoint_path(step)
    local way_out = steps[2] and (" (without that folder, the run goes on from step %d)"):format(steps[#steps - 1])
    log_bytes = errors.at("cannot resume from " .. path .. (way_out or ""), load_checkpoint, path, parts)
  elseif fs.kind(self.path .. "/final") then
    local text = "%s holds a finished run with no checkpoint; go on from it with --model %s/final and a new --out"
    errors.raise(text, self.path, self.path)
  end
  for _, log in ipairs(LOGS) do
    fs.truncate(self.path .. "/" .. log, log_bytes[log] or 0)
  end
  -- What a killed process was writing or removing.
  local folder = self.path .. "/checkpoints"
  for _, name in ipairs(fs.list_if_there(folder)) do
    if name:match("^%..*%.partial$") or name == ".discarded" then
      fs.remove(folder .. "/" .. name)
    end
  end
end

return Folder
