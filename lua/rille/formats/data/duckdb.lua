--- Queries over a Parquet file. The plug-in that `make parquet` builds runs them, in a process of its own.
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local native = require("rille.base.native")
local process = require("rille.base.async.process")
local utf8 = require("rille.base.utf8")

local duckdb = {}

local CAUSE_BYTES = 300
--- Its status after an error that it can name, such as a lack of arguments.
local FAILED = 1

---@return string
local function program()
  return native.plugin_path("parquet/rille-parquet")
end

---@param result rille.ExecResult
---@return string
local function cause_of(result)
  local line = result.stderr:match("^[^\n]*"):gsub(" ?[\"']/proc/self/fd/%d+[\"']", ""):gsub("%c", "?")
  return utf8.shortened(utf8.repair(line), CAUSE_BYTES)
end

--- Why Parquet cannot be read; nil if it can.
---@return string?
function duckdb.obstacle()
  if not fs.kind(program()) then
    return "run `make parquet` in Rille's source folder, and install Rille again if you use an installed one"
  end
  local result = process.exec({ program() })
  return result.status ~= FAILED and "it does not start: " .. cause_of(result) or nil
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
  local result = fs.kind(program())
    and process.exec({ program(), fs.real_path(path) or path }, { input = query }, receive)
  if result and result.status == 0 then
    return
  end
  local obstacle = duckdb.obstacle()
  if obstacle or not result then
    errors.raise("%s is a Parquet file, which needs a plug-in; %s", path, obstacle)
  elseif result.status == FAILED then
    errors.raise("cannot read %s as Parquet; it may be damaged or cut short (%s)", path, cause_of(result))
  else
    local text = "cannot read %s: DuckDB ended with status %d; the file may be damaged, or too large for the memory"
    errors.raise(text, path, result.status)
  end
end

return duckdb
