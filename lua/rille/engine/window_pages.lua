--- The cache's pages for layers with a sliding window. Each page of the full cache has a twin in this pool, but only
--- while it lies in some sequence's window.
local Pages = require("rille.engine.pages")

--- The pages of the full cache whose twins a sequence holds, oldest first.
---@class rille.WindowTable
---@field [integer] { page: integer, last: integer } with the position of the sequence's last token in it

---@class rille.WindowPages
---@field pages rille.Pages
---@field package window integer
---@field package twins table<integer, integer>
local WindowPages = {}
WindowPages.__index = WindowPages

--- Attention tiles a segment's keys from its first, so only whole tiles may go, or a token's bits would change.
local KEY_TILE = 128

--- The most tokens that a sequence holds between its passes.
---@param window integer
---@return integer
function WindowPages.most_tokens(window)
  return window + KEY_TILE + Pages.SIZE
end

---@param window integer
---@param pages rille.Pages
---@return rille.WindowPages
function WindowPages.new(window, pages)
  return setmetatable({ pages = pages, window = window, twins = {} }, WindowPages)
end

--- How many of a sequence's first keys no later token needs.
---@param self rille.WindowPages
---@param cached integer tokens
---@return integer
local function passed(self, cached)
  return math.floor(math.max(0, cached + 1 - self.window) / KEY_TILE) * KEY_TILE
end

---@param self rille.WindowPages
---@param page_table rille.PageTable
---@param page integer
local function drop(self, page_table, page)
  if self.pages:drop_holder(self.twins[page], page_table.is_unpinned) then
    self.twins[page] = nil
  end
end

--- Holds the twins of a table's slots, but for the first ones.
---@param self rille.WindowPages
---@param page_table rille.PageTable
---@param skipped integer
local function hold(self, page_table, skipped)
  local held = page_table.window or {}
  page_table.window = held
  local position = skipped + 1
  while page_table.slots[position] do
    local page = math.floor(page_table.slots[position] / Pages.SIZE)
    if not held[1] or held[#held].page ~= page then
      self.twins[page] = self.twins[page] or self.pages:take()
      self.pages:add_holder(self.twins[page], page_table.is_unpinned)
      table.insert(held, { page = page })
    end
    held[#held].last = position
    position = position + 1
  end
end

--- Holds the pages of a sequence's new tokens, and lets go of those that its window has passed.
---@param page_table rille.PageTable
---@param cached integer of its tokens, before this pass
function WindowPages:advance(page_table, cached)
  hold(self, page_table, cached)
  local held = page_table.window --[[@as rille.WindowTable]]
  while held[1].last <= passed(self, cached) do
    drop(self, page_table, table.remove(held, 1).page)
  end
end

--- Whether the pool still has the window that follows a table's first tokens.
---@param page_table rille.PageTable
---@param length integer
---@return boolean
function WindowPages:can_share(page_table, length)
  for position = passed(self, length) + 1, length do
    if not self.twins[math.floor(page_table.slots[position] / Pages.SIZE)] then
      return false
    end
  end
  return true
end

--- Holds the window of a table that has just got another's slots.
---@param page_table rille.PageTable
function WindowPages:share(page_table)
  hold(self, page_table, passed(self, #page_table.slots))
end

---@param page_table rille.PageTable
function WindowPages:release(page_table)
  for _, entry in ipairs(page_table.window or {}) do
    drop(self, page_table, entry.page)
  end
  page_table.window = nil
end

--- The twin of a slot of the full cache, while it has one.
---@param slot integer
---@return integer?
function WindowPages:twin_of(slot)
  local page = self.twins[math.floor(slot / Pages.SIZE)]
  return page and page * Pages.SIZE + slot % Pages.SIZE
end

--- How many of a segment's first keys this pool need not have.
---@param segment rille.BatchSegment
---@return integer
function WindowPages:passed_by(segment)
  return passed(self, segment.length - segment.count)
end

return WindowPages
