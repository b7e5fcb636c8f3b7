--- Each host reads its own copy of the data and the model, and a stale one would train on without a sign.
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local messages = require("rille.comm.messages")

--- Raises on all ranks if a file differs between them. One that is missing is left to the code that reads it.
---@param group rille.ProcessGroup
---@param paths string[] in the same order on every rank
---@param budget integer the most bytes to read of each
return function(group, paths, budget)
  if group.size == 1 then
    return
  end
  local own = {}
  for i, path in ipairs(paths) do
    own[i] = { path = path, hash = fs.kind(path) == "file" and digest.sample(path, budget) }
  end
  local all = messages.gather(group, own)
  for rank = 1, group.size - 1 do
    if #all[rank + 1] ~= #all[1] then
      local text = "rank %d finds %d files to read, and rank 0 finds %d; copy them to that host again"
      errors.repeat_here(text:format(rank, #all[rank + 1], #all[1]), 1)
    end
    for i, first in ipairs(all[1]) do
      local other = all[rank + 1][i]
      if first.hash and other.hash and other.hash ~= first.hash then
        local text = "%s on rank %d is not the same as on rank 0; copy it to that host again"
        errors.repeat_here(text:format(other.path, rank), 1)
      end
    end
  end
end
