--- Means of named figures that arrive in parts, such as a micro-batch at a time.
---@class rille.Tally
---@field package sums table<string, number>
---@field package counts table<string, integer>
local Tally = { __name = "tally" }
Tally.__index = Tally

--- Makes an empty tally.
---@return rille.Tally
function Tally.new()
  return setmetatable({ sums = {}, counts = {} }, Tally)
end

---@param figure number|rille.Tensor
---@return number
---@return integer
local function sum_and_count(figure)
  if type(figure) == "number" then
    return figure, 1
  end
  return figure:detach():sum():item(), figure:numel()
end

--- Takes in more figures. A number counts once, and a tensor once for each element; a mask gives the share that is
--- true.
---@param figures table<string, number|rille.Tensor>
function Tally:add(figures)
  for name, figure in pairs(figures) do
    local sum, count = sum_and_count(figure)
    self.sums[name] = (self.sums[name] or 0) + sum
    self.counts[name] = (self.counts[name] or 0) + count
  end
end

--- The tally of all ranks' micro-batches. Every rank must call it.
---@param layout rille.Layout
---@return rille.Tally
function Tally:across(layout)
  return setmetatable({ sums = layout:sum(self.sums), counts = layout:sum(self.counts) }, Tally)
end

--- The mean of each figure, by its name.
---@param into? table<string, any> a table to add them to
---@return table<string, any>
function Tally:means(into)
  into = into or {}
  for name, sum in pairs(self.sums) do
    into[name] = sum / self.counts[name]
  end
  return into
end

return Tally
