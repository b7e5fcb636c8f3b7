--- `rille.async.map`: one task for each item of a list, none of which outlives the call.
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")

---@param list any[]
---@param fn fun(item: any, index: integer): any
---@return any[]
return function(list, fn)
  check.type(fn, "function", "map: its second argument")
  local unfinished = #check.list(list, "map: its first argument")
  local results, tasks = {}, {}
  local function cancel_all()
    for _, task in ipairs(tasks) do
      task:cancel()
    end
  end
  local function start(done)
    for i, item in ipairs(list) do
      tasks[i] = async.spawn(function()
        local ok, result = xpcall(fn, errors.trace, item, i)
        results[i] = result
        unfinished = unfinished - 1
        if not ok then
          cancel_all()
          done(false, result)
        elseif unfinished == 0 then
          done(true)
        end
      end)
    end
    return cancel_all
  end
  if unfinished > 0 then
    local ok, err = async.wait(start)
    if not ok then
      error(err, 0)
    end
  end
  return results
end
