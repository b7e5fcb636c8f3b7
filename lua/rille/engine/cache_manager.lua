--- The pools of the KV cache as one: what a page table holds in each, and what that costs in `cache_tokens`.
local Pages = require("rille.engine.pages")
local StateSlots = require("rille.engine.state_slots")
local WindowPages = require("rille.engine.window_pages")

---@class rille.CacheManager
---@field pages rille.Pages
---@field windows? rille.WindowPages
---@field states? rille.StateSlots
---@field package costs table<rille.Pages, number> of one page in each pool
---@field package page_cost number of a page with its twin
local CacheManager = {}
CacheManager.__index = CacheManager

---@param limits rille.SchedulerLimits
---@param reclaim rille.Reclaim
---@return rille.CacheManager
function CacheManager.new(limits, reclaim)
  local worth = limits.slot_tokens or { full = 1, window = 0, state = 0 }
  local self = setmetatable({ pages = Pages.new(reclaim) }, CacheManager)
  self.costs = { [self.pages] = Pages.SIZE * worth.full }
  self.page_cost = Pages.SIZE * (worth.full + worth.window)
  if limits.window then
    self.windows = WindowPages.new(limits.window, Pages.new(reclaim))
    self.costs[self.windows.pages] = Pages.SIZE * worth.window
  end
  if worth.state > 0 then
    self.states = StateSlots.new(Pages.new(reclaim))
    self.costs[self.states.pages] = worth.state
  end
  return self
end

--- How many slots the cache must have.
---@return rille.ByPool
function CacheManager:slots_made()
  return {
    full = self.pages.made * Pages.SIZE,
    window = self.windows and self.windows.pages.made * Pages.SIZE or 0,
    state = self.states and self.states.pages.made or 0,
  }
end

--- What sequences and episodes hold.
---@return number
function CacheManager:pinned_tokens()
  local tokens = 0
  for pool, cost in pairs(self.costs) do
    tokens = tokens + pool.pinned * cost
  end
  return tokens
end

--- The size of the cache if a pool gets another page.
---@param growing rille.Pages
---@return number
function CacheManager:tokens_after_growth(growing)
  local tokens = self.costs[growing]
  for pool, cost in pairs(self.costs) do
    tokens = tokens + pool.made * cost
  end
  return tokens
end

--- What it costs to add pages to a table. It also needs a state of its own.
---@param page_table rille.PageTable
---@param pages integer
---@return number
function CacheManager:cost_of_growth(page_table, pages)
  local states = self.states
  if states and not states:is_own(page_table) then
    return pages * self.page_cost + self.costs[states.pages]
  end
  return pages * self.page_cost
end

--- Notes that a table has got slots after its first `cached`, the last of them for this row of the batch.
---@param page_table rille.PageTable
---@param cached integer
---@param batch rille.Batch
---@param row integer
function CacheManager:advance(page_table, cached, batch, row)
  self.pages:hold(page_table, cached)
  if self.windows then
    self.windows:advance(page_table, cached)
  end
  if self.states then
    self.states:advance(page_table, batch, row)
  end
end

--- Whether any start of a table can be shared. A window has moved on, and a state is that after its last token.
---@return boolean
function CacheManager:has_every_prefix()
  return not (self.windows or self.states)
end

--- Whether a sequence could go on from the first tokens of a table.
---@param page_table rille.PageTable
---@param length integer
---@return boolean
function CacheManager:can_share(page_table, length)
  if self.states and length < #page_table.slots then
    return false
  end
  return not self.windows or self.windows:can_share(page_table, length)
end

--- Gives an empty table the first tokens of another.
---@param page_table rille.PageTable
---@param source rille.PageTable
---@param length integer
function CacheManager:share(page_table, source, length)
  page_table.slots = table.move(source.slots, 1, length, 1, {})
  self.pages:hold(page_table, 0)
  if self.windows then
    self.windows:share(page_table)
  end
  if self.states then
    self.states:share(page_table, source)
  end
end

---@param page_table rille.PageTable
function CacheManager:release(page_table)
  self.pages:release(page_table)
  if self.windows then
    self.windows:release(page_table)
  end
  if self.states then
    self.states:release(page_table)
  end
end

return CacheManager
