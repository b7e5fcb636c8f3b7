--- Queries over a Parquet file. The plug-in that `make parquet` builds runs them, in a process of its own.
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local native = require("rille.base.native")
local process = require("rille.base.async.process")
local utf8 = require("rille.base.utf8")

local duckdb = {}

local CAUSE_BYTES = 300
local FAILED = 1

--- Why Parquet cannot be read; nil if it can.
---@return string?
function duckdb.obstacle()
  if not fs.kind(native.plugin_path("parquet/rille-parquet")) then
    return "run `make parquet` in Rille's source folder, and install Rille again if you use an installed one"
  end
end

--- Text as a constant of SQL.
---@param text string
---@return string
function duckdb.quote(text)
  return "'" .. text:gsub("'", "''") .. "'"
end

--- Runs a query in which $1 is the file. Its rows come as lines, piece by piece.
---@param path string
---@param query string
---@param receive fun(bytes: string)
function duckdb.run(path, query, receive)
  if duckdb.obstacle() then
    errors.raise("%s is a Parquet file, which needs a plug-in; %s", path, duckdb.obstacle())
  end
  local command = { native.plugin_path("parquet/rille-parquet"), path }
  local result = process.exec(command, { input = query, limit = 2 ^ 31 - 2 ^ 20 })
  receive(result.stdout)
  local cause = utf8.shortened(utf8.repair(result.stderr:match("^[^\n]*")), CAUSE_BYTES)
  if result.status == FAILED then
    cause = cause:gsub(" ?[\"']/proc/self/fd/%d+[\"']", ""):gsub("%c", "?")
    errors.raise("cannot read %s as Parquet; it may be damaged or cut short (%s)", path, cause)
  elseif result.status ~= 0 then
    local text = "cannot read %s: DuckDB ended with status %d; the file may be damaged, or too large for the memory. %s"
    errors.raise(text, path, result.status, cause)
  end
end

return duckdb
