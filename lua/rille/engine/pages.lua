--- The paged KV cache's bookkeeping, which vLLM calls the block manager; models/kv_cache.lua has the tensors. A slot is
--- one token's place: page * SIZE + its place in the page. Pages count their holders, so sequences can share a prefix.

--- What the cache holds of a sequence: a prefix of it, or nothing.
---@class rille.PageTable
---@field slots integer[] of each token
---@field pages integer[]
---@field window? rille.WindowTable if the model has sliding layers
---@field state? integer the slot of its state after those tokens, if the model has states
---@field has_next_turn? boolean it is an episode's, and stays between turns until the room is needed

---@class rille.Pages
---@field used integer pages that someone holds
---@field made integer pages that were ever needed at once; the cache has at least these
---@field holders table<integer, integer>
---@field package free integer[]
local Pages = { SIZE = 16 }
Pages.__index = Pages

---@return rille.Pages
function Pages.new()
  return setmetatable({ used = 0, made = 0, holders = {}, free = {} }, Pages)
end

--- How many pages this many tokens fill.
---@param tokens integer
---@return integer
function Pages.needed(tokens)
  return math.ceil(tokens / Pages.SIZE)
end

--- A page with no holder yet.
---@return integer
function Pages:take()
  local page = table.remove(self.free)
  if not page then
    page = self.made
    self.made = self.made + 1
  end
  self.holders[page] = 0
  self.used = self.used + 1
  return page
end

---@param page integer
function Pages:add_holder(page)
  self.holders[page] = self.holders[page] + 1
end

---@param page integer
---@return boolean is_free
function Pages:drop_holder(page)
  self.holders[page] = self.holders[page] - 1
  if self.holders[page] == 0 then
    table.insert(self.free, page)
    self.used = self.used - 1
  end
  return self.holders[page] == 0
end

--- Adds a page to a table, unless it is its last already.
---@param page_table rille.PageTable
---@param page integer
function Pages:hold(page_table, page)
  if page ~= page_table.pages[#page_table.pages] then
    table.insert(page_table.pages, page)
    self:add_holder(page)
  end
end

--- Empties a table, and frees the pages that no other holds.
---@param page_table rille.PageTable
function Pages:release(page_table)
  for _, page in ipairs(page_table.pages) do
    self:drop_holder(page)
  end
  page_table.slots, page_table.pages = {}, {}
end

return Pages
