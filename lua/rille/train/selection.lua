--- Which of a data set's rows a run uses, and a walk over them for the checks before the first step.
local async = require("rille.base.async")
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

--- The rows that --where leaves.
---@class rille.RowSelection
---@field rows rille.Rows
---@field numbers integer[]
local Selection = {}
Selection.__index = Selection

--- A million rows take over a minute, in which people want to see progress and to be able to stop.
local ROWS_PER_LOOK = 1000

--- Calls `visit` for each row until it returns true, and puts the row's place before what it raises.
---@param visit fun(row: table, number: integer): boolean?
---@return boolean has_stopped
function Selection:each(visit)
  local has_stopped = false
  for position, number in ipairs(self.numbers) do
    if position % ROWS_PER_LOOK == 0 then
      terminal.status("checking row %d of %d", position, #self.numbers)
      async.check_interrupt()
      async.breathe()
    end
    if errors.at(self.rows:place(number), visit, self.rows:get(number), number) then
      has_stopped = true
      break
    end
  end
  terminal.clear()
  return has_stopped
end

--- One --where. `is_found` has each of its values, and says whether any row has had it.
---@alias rille.Condition { name: string, is_found: table<string, boolean> }

---@param text string
---@return rille.Condition
local function read_condition(text)
  local name, values = text:match("^([^=]+)=(.*[^,].*)$")
  if not name then
    errors.usage('--where must be like column=value,value; got "%s"', text)
  end
  local is_found = {}
  for value in values:gmatch("[^,]+") do
    is_found[value] = false
  end
  return { name = name, is_found = is_found }
end

---@param rows rille.Rows
---@param conditions rille.Condition[]
---@return rille.RowSelection
local function select_rows(rows, conditions)
  local self, fields, kept = setmetatable({ rows = rows, numbers = {} }, Selection), {}, {}
  for number = 1, rows:count() do
    self.numbers[number] = number
  end
  if not conditions[1] then
    return self
  end
  for i, condition in ipairs(conditions) do
    fields[i] = columns.find(rows, condition.name, "--where")
  end
  self:each(function(row, number)
    local is_wanted = true
    for i, condition in ipairs(conditions) do
      local value = columns.value(row, fields[i]) ~= nil and columns.text(row, fields[i]) or ""
      if condition.is_found[value] == nil then
        is_wanted = false
      else
        condition.is_found[value] = true
      end
    end
    if is_wanted then
      table.insert(kept, number)
    end
  end)
  self.numbers = kept
  return self
end

--- Selects from the training rows and the held-out ones. A value that neither has is a slip, and so an error.
---@param rows rille.Rows
---@param held_out? rille.Rows
---@param where string[]
---@return rille.RowSelection
---@return rille.RowSelection?
function Selection.of(rows, held_out, where)
  local conditions = tables.map(where, read_condition)
  local selections = { select_rows(rows, conditions), held_out and select_rows(held_out, conditions) }
  for _, condition in ipairs(conditions) do
    for _, value in ipairs(json.keys(condition.is_found)) do
      if not condition.is_found[value] then
        local text = "%s: neither this row nor any other has %s in %s, which --where asks for"
        errors.raise(text, rows:place(1), json.encode(value), json.encode(condition.name))
      end
    end
  end
  for _, selection in ipairs(selections) do
    if not selection.numbers[1] then
      errors.raise("%s: neither this row nor any other has all that --where asks for", selection.rows:place(1))
    end
  end
  return selections[1], selections[2]
end

return Selection
