--- Prefix caching across requests. An entry is a page table as it was after a chunk of a prompt or at the end of an
--- answer. It pins nothing: the least recently used gives way when its pages are wanted. With batch invariance, a hit
--- changes no bit.
local tables = require("rille.base.tables")

---@class rille.PrefixEntry: rille.PageTable
---@field ids integer[] that it holds

---@class rille.PrefixCache
---@field package manager rille.CacheManager
---@field package entries rille.PrefixEntry[] the least recently used first
---@field package by_last_slot table<integer, rille.PrefixEntry> a slot stands for its token and all before that
local PrefixCache = {}
PrefixCache.__index = PrefixCache

--- A lookup visits them all.
local MOST_ENTRIES = 1024

---@param manager rille.CacheManager
---@return rille.PrefixCache
function PrefixCache.new(manager)
  return setmetatable({ manager = manager, entries = {}, by_last_slot = {} }, PrefixCache)
end

---@param self rille.PrefixCache
---@param entry rille.PrefixEntry
local function unlist(self, entry)
  for i = #self.entries, 1, -1 do
    if self.entries[i] == entry then
      table.remove(self.entries, i)
      return
    end
  end
end

---@param self rille.PrefixCache
---@param entry rille.PrefixEntry
local function remove(self, entry)
  unlist(self, entry)
  self.by_last_slot[entry.slots[#entry.slots]] = nil
  self.manager:release(entry)
end

--- Drops the least recently used entry.
---@return boolean evicted
function PrefixCache:evict()
  local oldest = self.entries[1]
  if oldest then
    remove(self, oldest)
  end
  return oldest ~= nil
end

function PrefixCache:clear()
  while self.entries[1] do
    remove(self, self.entries[#self.entries])
  end
end

--- Remembers what a table holds now. Its rows must have been computed.
---@param page_table rille.PageTable
---@param ids integer[] which start with those of the table
function PrefixCache:add(page_table, ids)
  local slots = page_table.slots
  if not slots[1] or self.by_last_slot[slots[#slots]] then
    return
  end
  if self.manager:has_every_prefix() then
    for _, slot in ipairs(slots) do
      if self.by_last_slot[slot] then
        remove(self, self.by_last_slot[slot]) -- it is a start of the new one
      end
    end
  end
  local entry = { slots = {}, pages = {}, is_unpinned = true, ids = table.move(ids, 1, #slots, 1, {}) }
  self.manager:share(entry, page_table, #slots)
  self.by_last_slot[slots[#slots]] = entry
  table.insert(self.entries, entry)
  if #self.entries > MOST_ENTRIES then
    self:evict()
  end
end

--- Gives an empty table the longest start of these ids that it can go on from. That is never all of them, since the
--- last one's logits are wanted.
---@param page_table rille.PageTable
---@param ids integer[]
---@return integer common the longest start that an entry has, which is longer if its state or window there is gone
function PrefixCache:fill(page_table, ids)
  local best, best_length, common = nil, 0, 0
  for _, entry in ipairs(self.entries) do
    local known = entry.ids
    if known[best_length + 1] == ids[best_length + 1] then -- or else it cannot be longer than the best
      local length = math.min(tables.common_length(known, ids), #ids - 1)
      common = math.max(common, length)
      if length > best_length and self.manager:can_share(entry, length) then
        best, best_length = entry, length
      end
    end
  end
  if best then
    self.manager:share(page_table, best, best_length)
    unlist(self, best)
    table.insert(self.entries, best)
  end
  return common
end

return PrefixCache
