--- Tasks that are stopped together: a task, and all that descend from it. A command is one family, and so is each entry
--- at the REPL and each run in the background. Ctrl-C reaches only the one in the foreground.
local errors = require("rille.base.errors")
local native = require("rille.base.native")

local C = native.C

--- What a script sets for all its tasks. A background run has a copy, so that it and the prompt leave each other alone.
---@class rille.Shared
---@field threads? integer
---@field device? rille.Device
---@field layouts? table<string, rille.Layout> by their options, as JSON
---@field folder? string from which its relative paths start, if not the working folder
---@field on_line? fun(line: string) takes what would go to the terminal
---@field on_metrics? fun(line: table, run?: rille.BackgroundRun) hears each line of metrics.jsonl
---@field on_job? fun(job: table) is shown what holds a recipe's model
---@field on_start? fun(run: rille.Run, optimizer?: rille.AdamW)

---@class rille.Family
---@field shared rille.Shared
---@field tasks table<rille.Task, boolean> those that have not ended
---@field is_stopping? boolean it is asked to stop, as by a Ctrl-C for it alone
---@field was_interrupted? boolean one of its tasks has raised Ctrl-C
---@field proxy? rille.Family a run that it waits for, which hears Ctrl-C too, as it might never give way
---@field deferral? { notice: function? }
local Family = {}
Family.__index = Family

---@param shared rille.Shared
---@return rille.Family
function Family.new(shared)
  return setmetatable({ shared = shared, tasks = {} }, Family)
end

Family.foreground = Family.new({})

---@param self rille.Family
---@return boolean
local function hears_ctrl_c(self)
  local foreground = Family.foreground
  return (self == foreground or self == foreground.proxy) and C.rille_interrupt_pending(native.host) > 0
end

---@return boolean
function Family:interrupt_pending()
  return self.is_stopping or hears_ctrl_c(self)
end

function Family:check_interrupt()
  if not self:interrupt_pending() then
    return
  elseif not self.deferral then
    self.is_stopping, self.was_interrupted = false, true
    if hears_ctrl_c(self) then
      Family.foreground.was_interrupted = true
      C.rille_interrupt_clear(native.host)
    end
    errors.interrupted()
  elseif self.deferral.notice then
    self.deferral.notice()
    self.deferral.notice = nil
  end
end

function Family:cancel()
  for task in pairs(self.tasks) do
    task:cancel()
  end
end

return Family
