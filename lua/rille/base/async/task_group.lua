--- Tasks that are stopped together: a task, and all that descend from it. A command is one task group, and so is each
--- entry at the REPL and each run in the background. Ctrl-C reaches only the one in the foreground.
local errors = require("rille.base.errors")
local native = require("rille.base.native")

local C = native.C

---@class rille.TaskGroup
---@field shared rille.Shared
---@field tasks table<rille.Task, boolean> those that have not ended
---@field is_stopping? boolean it is asked to stop, as by a Ctrl-C for it alone
---@field was_interrupted? boolean one of its tasks has raised Ctrl-C
---@field proxy? rille.TaskGroup a run that it waits for, which hears Ctrl-C too, as it might never give way
---@field deferral? { notice: function? }
local TaskGroup = {}
TaskGroup.__index = TaskGroup

---@param shared rille.Shared
---@return rille.TaskGroup
function TaskGroup.new(shared)
  return setmetatable({ shared = shared, tasks = {} }, TaskGroup)
end

TaskGroup.foreground = TaskGroup.new({})

---@param self rille.TaskGroup
---@return boolean
local function hears_ctrl_c(self)
  local foreground = TaskGroup.foreground
  return (self == foreground or self == foreground.proxy) and C.rille_interrupt_pending(native.host) > 0
end

---@return boolean
function TaskGroup:interrupt_pending()
  return self.is_stopping or hears_ctrl_c(self)
end

function TaskGroup:check_interrupt()
  if not self:interrupt_pending() then
    return
  elseif not self.deferral then
    self.is_stopping, self.was_interrupted = false, true
    if hears_ctrl_c(self) then
      TaskGroup.foreground.was_interrupted = true
      C.rille_interrupt_clear(native.host)
    end
    errors.interrupted()
  elseif self.deferral.notice then
    self.deferral.notice()
    self.deferral.notice = nil
  end
end

function TaskGroup:cancel()
  for task in pairs(self.tasks) do
    task:cancel()
  end
end

return TaskGroup
