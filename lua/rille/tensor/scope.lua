--- `rille.scope`: frees temporaries as soon as a function is done with them, without waiting for the collector.
local async = require("rille.base.async")
local check = require("rille.base.check")
local clear = require("table.clear")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local new_table = require("table.new")

-- A scope lists its tensors weakly, so that a long loop inside one does not hold all that it has dropped.
local WEAK = { __mode = "v" }

--- What the scope that is ending returns. Every op has a scope, so this is reused, unless it has grown so large that
--- clearing it would slow all later ones.
local returned, MOST_REUSED = {}, 64

--- Adds the tensors in `value`, at any depth of tables, to the set `seen`.
---@param value any
---@param seen table<table, boolean>
---@return integer added tensors and other tables
local function mark(value, seen)
  if type(value) ~= "table" or seen[value] then
    return 0
  end
  seen[value] = true
  local added = 1
  if not handle.is_tensor(value) then
    for _, item in pairs(value) do
      added = added + mark(item, seen)
    end
  end
  return added
end

---@param state table
---@param outer table?
---@param ok boolean
---@param ... any
---@return any ...
local function leave(state, outer, ok, ...)
  local made, marked = assert(state.scope), 0
  state.scope = outer
  for i = 1, select("#", ...) do
    marked = marked + mark((select(i, ...)), returned)
  end
  for i = 1, made.count do
    local tensor = made[i]
    if tensor and not (returned[tensor] or tensor._kept) then
      tensor:free()
    elseif tensor and outer then
      outer.count = outer.count + 1
      outer[outer.count] = tensor
    end
  end
  returned = marked > MOST_REUSED and {} or returned
  clear(returned)
  if not ok then
    error((...), 0)
  end
  return ...
end

--- Calls `fn(...)` and frees the tensors that it made, except those that it returns (in tables too) and those marked
--- with `keep`. The tape holds handles of its own, so backward still works afterwards.
---@param fn function
---@param ... any
---@return any ...
return function(fn, ...)
  check.type(fn, "function", "scope: its argument")
  local state = async.state()
  local outer = state.scope
  state.scope = setmetatable(new_table(8, 1), WEAK)
  state.scope.count = 0
  return leave(state, outer, xpcall(fn, errors.trace, ...))
end
