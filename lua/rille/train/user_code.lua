--- Files that users hand to a recipe, such as rewards and episodes, and the values that those are given.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local task_local = require("rille.base.task_local")

local user_code = {}

--- An application's rewards. They get a row as JSON text, which has its nulls and cannot be written to.
---@type table<function, boolean>
user_code.written_in_c = setmetatable({}, { __mode = "k" })

-- In a reward or an episode, os.exit would end the run unsaved, and perhaps with the status of success.
local exit = os.exit
rawset(os, "exit", function(status, ...)
  if async.state().user_call then
    error(("it called os.exit(%s)"):format(status == nil and "" or status), 2)
  end
  return exit(status, ...)
end)

--- Calls `fn(...)`, in which users' code may run.
---@param fn function
---@param ... any
---@return any ...
function user_code.call(fn, ...)
  return task_local.with("user_call", true, fn, ...)
end

--- Runs a file, and gives what it returns.
---@param kind string for messages, such as "the reward"
---@param path string
---@return any
function user_code.load(kind, path)
  local ok, result = user_code.call(fs.run_lua, path)
  if not ok then
    errors.raise("%s %s does not load: %s", kind, path, tostring(result))
  end
  return result
end

--- The file and the name in `FILE.py:NAME` or `FILE.py`; nil for anything else, such as a URL.
---@param text string
---@return string? path
---@return string? name
function user_code.python_file(text)
  if text:find("^%a[%w+.-]*://") then
    return nil
  end
  local path, name = text:match("^(.*%.py):([^:/]+)$")
  return path or text:match("^.*%.py$"), name
end

--- What such code raised, as text; a plain table as JSON.
---@param err any
---@return string
function user_code.error_text(err)
  local encodes, text = pcall(json.encode, err)
  return type(err) == "table" and not getmetatable(err) and encodes and text or tostring(err)
end

--- A deep copy of a row, in whose objects JSON's null is nil. In a list it stays `json.null`, since nil would end the
--- list there.
---@param row table
---@return table
function user_code.own_row(row)
  return tables.deep_copy(row, json.null)
end

--- The NAME of a reward that is given as "model:NAME".
---@param value string
---@return string?
function user_code.model_name(value)
  return value:match("^model:(.+)$")
end

return user_code
