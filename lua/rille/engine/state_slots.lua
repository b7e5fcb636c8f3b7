--- The cache's slots for convolution and recurrent layers: one for each sequence. A group shares its prompt's, and each
--- member's first step writes to a slot of its own (copy on write).
local branches = require("rille.models.branches")

---@class rille.StateSlots
---@field pages rille.Pages one for each slot
---@field package targets table<integer, integer> by row of the pass that is being planned
---@field package passing integer[] held only until that pass has run
local StateSlots = {}
StateSlots.__index = StateSlots

---@param pages rille.Pages
---@return rille.StateSlots
function StateSlots.new(pages)
  return setmetatable({ pages = pages, targets = {}, passing = {} }, StateSlots)
end

function StateSlots:end_pass()
  for _, slot in ipairs(self.passing) do
    self.pages:drop_holder(slot)
  end
  self.targets, self.passing = {}, {}
end

--- Whether a table has a state that nothing else needs, and that can be updated in place.
---@param page_table rille.PageTable
---@return boolean
function StateSlots:is_own(page_table)
  return self.pages.holders[page_table.state] == 1
end

--- Gives a sequence the state after a row. If it has one already, the segment that it has just added goes on from that.
---@param page_table rille.PageTable
---@param batch rille.Batch
---@param row integer its last
function StateSlots:advance(page_table, batch, row)
  local source = page_table.state
  if source then
    local segment = batch.segments[#batch.segments]
    if segment.keys == page_table.slots then -- or else it shares all its rows
      segment.source = source
    end
    table.insert(self.passing, source)
    if self:is_own(page_table) then
      self.targets[row] = self.targets[row] or source
    end
  end
  self.targets[row] = self.targets[row] or self.pages:take()
  self.pages:add_holder(self.targets[row])
  page_table.state = self.targets[row]
end

--- Once all sequences are in the batch.
---@param batch rille.Batch
---@return rille.Branch[]
function StateSlots:branches_of(batch)
  return branches.of(batch, self.targets, function()
    local slot = self.pages:take()
    self.pages:add_holder(slot)
    table.insert(self.passing, slot)
    return slot
  end)
end

---@param page_table rille.PageTable
---@param source rille.PageTable
function StateSlots:share(page_table, source)
  page_table.state = source.state
  self.pages:add_holder(source.state, page_table.is_unpinned)
end

---@param page_table rille.PageTable
function StateSlots:release(page_table)
  if page_table.state then
    self.pages:drop_holder(page_table.state, page_table.is_unpinned)
    page_table.state = nil
  end
end

return StateSlots
