--- Files' formats by their names, for telling a data set's rows from its other files.
local tables = require("rille.base.tables")

local formats = {}

local ALIASES = { ndjson = "jsonl", parq = "parquet" }
local PACKED = tables.set("gz zst xz bz2 lz4")

formats.READABLE = { "parquet", "jsonl", "json", "csv", "tsv" }

--- The file's ending in lower case, without that of a compressor; empty if there is none.
---@param path string
---@return string
function formats.ending(path)
  local stem, ending = path:lower():match("^(.*)%.(%w+)$")
  ending = PACKED[ending] and stem:match("%.(%w+)$") or ending or ""
  return ALIASES[ending] or ending
end

--- The files by format, and the formats from the commonest down.
---@param files string[]
---@param endings string[] those that count; the earlier wins a tie
---@return table<string, string[]>
---@return string[]
function formats.group(files, endings)
  local rank, groups, found = {}, {}, {}
  for i, ending in ipairs(endings) do
    rank[ending] = i
  end
  for _, file in ipairs(files) do
    local ending = formats.ending(file)
    if rank[ending] then
      if not groups[ending] then
        groups[ending] = {}
        table.insert(found, ending)
      end
      table.insert(groups[ending], file)
    end
  end
  table.sort(found, function(a, b)
    return #groups[a] > #groups[b] or #groups[a] == #groups[b] and rank[a] < rank[b]
  end)
  return groups, found
end

return formats
