--- `--profile`: the time that each kernel takes in each phase of a run.
local gpu = require("rille.tensor.gpu")
local kernels = require("rille.tensor.kernels")
local terminal = require("rille.base.terminal")

---@class rille.ProfileRow
---@field phase string
---@field op string
---@field calls number
---@field seconds number

---@class rille.Profile
---@field package rows table<string, rille.ProfileRow>
---@field package seen table<string, { calls: number, seconds: number }> each kernel's tally when it was last read
local Profile = {}
Profile.__index = Profile

local NO_KERNEL = "(Lua, files, waiting)"

---@return rille.Profile
function Profile.new()
  gpu.time_kernels()
  local seen = {}
  for _, name in ipairs(kernels.list()) do
    local tally = kernels.get(name).tally
    seen[name] = { calls = tally.calls, seconds = tally.seconds }
  end
  return setmetatable({ rows = {}, seen = seen }, Profile)
end

---@param profile rille.Profile
---@param phase string
---@param op string
---@param calls number
---@param seconds number
local function add_row(profile, phase, op, calls, seconds)
  local key = phase .. "\n" .. op
  local row = profile.rows[key] or { phase = phase, op = op, calls = 0, seconds = 0 }
  row.calls = row.calls + calls
  row.seconds = row.seconds + seconds
  profile.rows[key] = row
end

--- Charges a phase that lasted this long with the kernels that ran since the last call.
---@param phase string
---@param seconds number
function Profile:add(phase, seconds)
  for _, name in ipairs(kernels.list()) do
    local tally, before = kernels.get(name).tally, self.seen[name] or { calls = 0, seconds = 0 }
    if tally.calls > before.calls then
      add_row(self, phase, name, tally.calls - before.calls, tally.seconds - before.seconds)
      seconds = seconds - (tally.seconds - before.seconds)
    end
    self.seen[name] = { calls = tally.calls, seconds = tally.seconds }
  end
  add_row(self, phase, NO_KERNEL, 0, seconds)
end

--- Prints a table of the rows, the slowest first.
function Profile:print()
  local rows, total = {}, 0
  for _, row in pairs(self.rows) do
    table.insert(rows, row)
    total = total + row.seconds
  end
  table.sort(rows, function(a, b)
    return a.seconds > b.seconds
  end)
  terminal.print("%-12s %-24s %9s %9s %6s", "phase", "op", "calls", "seconds", "share")
  for _, row in ipairs(rows) do
    local calls = row.op == NO_KERNEL and "" or ("%d"):format(row.calls)
    terminal.print("%-12s %-24s %9s %9.3f %5.1f%%", row.phase, row.op, calls, row.seconds, 100 * row.seconds / total)
  end
  terminal.print("%-47s %9.3f", "total", total)
end

return Profile
