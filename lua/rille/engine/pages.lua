--- Who holds which page of the KV cache. A slot is one token's place: page * SIZE + its place in the page.

---@class rille.Pages
---@field used integer pages that someone holds
---@field made integer pages that were ever needed at once; the cache has at least these
---@field package holders table<integer, integer>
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
    page, self.made = self.made, self.made + 1
  end
  self.holders[page], self.used = 0, self.used + 1
  return page
end

--- Adds a page to an owner's list.
---@param owned integer[]
---@param page integer
function Pages:hold(owned, page)
  owned[#owned + 1], self.holders[page] = page, self.holders[page] + 1
end

--- Gives up the pages in an owner's list.
---@param owned integer[]
function Pages:release(owned)
  for _, page in ipairs(owned) do
    self.holders[page] = self.holders[page] - 1
    if self.holders[page] == 0 then
      self.free[#self.free + 1], self.used = page, self.used - 1
    end
  end
end

return Pages
