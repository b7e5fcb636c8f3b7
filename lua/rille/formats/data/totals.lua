--- Finds the row of totals that a spreadsheet may have below its table, which would be trained on as an example.
local errors = require("rille.base.errors")

local LABELS = { total = true, totals = true, ["grand total"] = true, sum = true }

---@param cell string
---@return number?
local function number_in(cell)
  return tonumber((cell:gsub(",", ".")))
end

---@param row table<string, string>
---@return boolean
local function has_label(row)
  for _, cell in pairs(row) do
    if #cell < 20 and LABELS[cell:lower():match("^%s*(.-)[%s:]*$")] then
      return true
    end
  end
  return false
end

--- Raises if the last row has such a label, and a cell that is the sum of two or more above it.
---@param file rille.data.File
---@param columns string[]
---@param decode fun(i: integer): table
return function(file, columns, decode)
  local last = decode(file:count())
  if file:count() < 3 or not has_label(last) then
    return
  end
  local sums = {}
  for i = 1, file:count() - 1 do
    for name, cell in pairs(decode(i)) do
      sums[name] = (sums[name] or 0) + (number_in(cell) or 0)
    end
  end
  for _, name in ipairs(columns) do
    local total = number_in(last[name])
    if total and math.abs(total - sums[name]) < 1e-6 * math.abs(total) then
      local place = file:place(file:row(file:count()).start)
      errors.raise('%s: this row holds the total of the column "%s", and is no example; delete it', place, name)
    end
  end
end
