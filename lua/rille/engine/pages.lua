--- The paged KV cache's bookkeeping, which vLLM calls the block manager; models/kv_cache.lua has the tensors. A slot is
--- one token's place: page * SIZE + its place in the page. Pages count their holders, so sequences can share a prefix.

--- What the cache holds of a sequence: a prefix of it, or nothing.
---@class rille.PageTable
---@field slots integer[] of each token
---@field pages integer[]
---@field window? rille.WindowTable if the model has sliding layers
---@field state? integer the slot of its state after those tokens, if the model has states
---@field has_next_turn? boolean it is an episode's, and stays between turns until the room is needed
---@field is_unpinned? boolean it is the prefix cache's, and gives way when a page is wanted

--- Lets go of some unpinned table, unless the pool should rather grow.
---@alias rille.Reclaim fun(pool: rille.Pages): boolean

---@class rille.Pages
---@field pinned integer pages that a sequence or an episode holds
---@field made integer pages that were ever needed at once; the cache has at least these
---@field holders table<integer, integer>
---@field package pins table<integer, integer> the holders that are not the prefix cache's
---@field package free integer[]
---@field package reclaim rille.Reclaim
local Pages = { SIZE = 16 }
Pages.__index = Pages

---@param reclaim rille.Reclaim
---@return rille.Pages
function Pages.new(reclaim)
  return setmetatable({ pinned = 0, made = 0, holders = {}, pins = {}, free = {}, reclaim = reclaim }, Pages)
end

--- How many pages this many tokens fill.
---@param tokens integer
---@return integer
function Pages.needed(tokens)
  return math.ceil(tokens / Pages.SIZE)
end

--- A page with no holder yet, which counts as pinned until its first.
---@return integer
function Pages:take()
  local may_reclaim = true
  while may_reclaim and not self.free[1] and self.pinned < self.made do
    may_reclaim = self.reclaim(self)
  end
  local page = table.remove(self.free)
  if not page then
    page = self.made
    self.made = self.made + 1
  end
  self.holders[page], self.pins[page] = 0, 0
  self.pinned = self.pinned + 1
  return page
end

---@param page integer
---@param is_unpinned? boolean
function Pages:add_holder(page, is_unpinned)
  if not is_unpinned then
    if self.pins[page] == 0 and self.holders[page] > 0 then
      self.pinned = self.pinned + 1
    end
    self.pins[page] = self.pins[page] + 1
  end
  self.holders[page] = self.holders[page] + 1
end

---@param page integer
---@param is_unpinned? boolean
---@return boolean is_free
function Pages:drop_holder(page, is_unpinned)
  if not is_unpinned then
    self.pins[page] = self.pins[page] - 1
    if self.pins[page] == 0 then
      self.pinned = self.pinned - 1
    end
  end
  self.holders[page] = self.holders[page] - 1
  if self.holders[page] == 0 then
    table.insert(self.free, page)
  end
  return self.holders[page] == 0
end

--- Has a table hold the pages of its slots, but for the first ones, whose pages it holds already.
---@param page_table rille.PageTable
---@param skipped integer
function Pages:hold(page_table, skipped)
  local slots, position = page_table.slots, skipped + 1
  local held = skipped > 0 and math.floor(slots[skipped] / Pages.SIZE)
  while slots[position] do
    local page = math.floor(slots[position] / Pages.SIZE)
    if page ~= held then
      table.insert(page_table.pages, page)
      self:add_holder(page, page_table.is_unpinned)
      held = page
    end
    position = position + 1
  end
end

--- Empties a table, and frees the pages that no other holds.
---@param page_table rille.PageTable
function Pages:release(page_table)
  for _, page in ipairs(page_table.pages) do
    self:drop_holder(page, page_table.is_unpinned)
  end
  page_table.slots, page_table.pages = {}, {}
end

return Pages
