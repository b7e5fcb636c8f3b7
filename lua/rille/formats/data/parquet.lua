--- Rows from Parquet, which DuckDB turns into JSON Lines. So a row's line is its number.
local duckdb = require("rille.formats.data.duckdb")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local native = require("rille.base.native")
local query_of = require("rille.formats.data.parquet_query")

local C = native.declare("data")

local DEPTH_LIMIT = 1000

local SCHEMA = [[
SELECT json_object('rows', (SELECT num_rows FROM parquet_file_metadata($1)), 'nodes', list({
  name: coalesce(name, ''), count: coalesce(num_children, 0), type: coalesce(duckdb_type, ''),
  annotation: coalesce(converted_type, ''), repeats: repetition_type IS NOT DISTINCT FROM 'REPEATED',
  digits: coalesce(precision, 0)
})) FROM parquet_schema($1)]]

--- The tree of the file's columns, and the number of rows that it claims.
---@param path string
---@return rille.data.SchemaNode
---@return integer
local function read_schema(path)
  local pieces = {}
  duckdb.run(path, SCHEMA, function(bytes)
    table.insert(pieces, bytes)
  end)
  local schema, taken = json.decode(table.concat(pieces), path), 0
  local function take(depth)
    taken = taken + 1
    local node = json.is_array(schema.nodes) and schema.nodes[taken] ---@type any
    if not node or depth > DEPTH_LIMIT then
      errors.raise("%s: its schema is damaged, or nested deeper than the limit of %d", path, DEPTH_LIMIT)
    end
    node.children = {}
    for position = 1, node.count do
      node.children[position] = take(depth + 1)
    end
    return node
  end
  return take(0), schema.rows
end

---@param file rille.data.File with no text yet
---@param columns rille.data.Names to add to
---@return fun(i: integer): table decode
return function(file, columns)
  if fs.kind(file.path) ~= "file" then
    errors.raise("%s: Parquet cannot be read from a pipe; save it as a file", file.path)
  end
  local root, count = read_schema(file.path)
  local status = 0
  duckdb.run(file.path, errors.at(file.path, query_of, root), function(bytes)
    status = status < 0 and status or C.rille_data_append(native.host, file.handle, bytes, #bytes)
  end)
  file.check(status)
  file:measure()
  file.check(C.rille_data_index_json(native.host, file.handle))
  if file:count() ~= count then
    errors.raise("%s is damaged: it should have %s rows, and has %d", file.path, count, file:count())
  end
  for _, node in ipairs(root.children) do
    columns:add(node.name)
  end
  return function(i)
    return file:json_row(i)
  end
end
