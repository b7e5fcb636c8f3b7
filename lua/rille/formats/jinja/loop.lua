--- The variable `loop`. A loop's `if` may read what earlier turns changed, so items are tested only as they are needed.
local compare = require("rille.formats.jinja.compare")
local limits = require("rille.formats.jinja.limits")
local values = require("rille.formats.jinja.values")

local loop = {}

---@class rille.template.Loop
---@field kind "loop"
---@field index integer of the current item, from 1
---@field items rille.template.Value[] those known to be visited
---@field candidates? rille.template.Value[]
---@field tested integer how many candidates have been tested
---@field keep? fun(item: rille.template.Value): boolean
---@field watched? rille.template.Value the last arguments of `loop.changed`

---@param items rille.template.Value[]
---@param keep? fun(item: rille.template.Value): boolean
---@return rille.template.Loop
function loop.new(items, keep)
  local known, candidates = keep and {} or items, keep and items
  return { kind = "loop", index = 0, items = known, candidates = candidates, tested = 0, keep = keep }
end

--- The item that the loop visits at this index; nil past the end.
---@param state rille.template.Loop
---@param index number
---@return rille.template.Value?
local function item_at(state, index)
  local items, candidates = state.items, state.candidates
  while candidates and #items < index and state.tested < #candidates do
    state.tested = state.tested + 1
    local candidate = candidates[state.tested]
    if state.keep(candidate) then
      items[#items + 1] = candidate
    end
  end
  return items[index]
end

--- Moves on, and gives the next item; nil at the end.
---@param state rille.template.Loop
---@return rille.template.Value?
function loop.advance(state)
  state.index = state.index + 1
  return item_at(state, state.index)
end

---@param state rille.template.Loop
---@return integer
local function length(state)
  item_at(state, math.huge)
  return #state.items
end

---@param state rille.template.Loop
---@param name "cycle"|"changed"
---@param arguments rille.template.Value[]
---@return rille.template.Value
local function call(state, name, arguments)
  if name == "cycle" then
    return arguments[#arguments > 0 and (state.index - 1) % #arguments + 1 or limits.fail("loop.cycle needs items")]
  end
  local previous = state.watched
  state.watched = values.list(arguments)
  return not previous or not compare.equal(previous, state.watched)
end

---@param state rille.template.Loop
---@param name string
---@return rille.template.Value?
function loop.attribute(state, name)
  local index = state.index
  if name == "index" or name == "index0" then
    return name == "index" and index or index - 1
  elseif name == "first" then
    return index == 1
  elseif name == "last" then
    return item_at(state, index + 1) == nil
  elseif name == "previtem" or name == "nextitem" then
    return item_at(state, name == "previtem" and index - 1 or index + 1)
  elseif name == "length" then
    return length(state)
  elseif name == "revindex" or name == "revindex0" then
    return length(state) - index + (name == "revindex" and 1 or 0)
  elseif name == "depth" or name == "depth0" then
    return name == "depth" and 1 or 0
  elseif name == "cycle" or name == "changed" then
    return values.callable(function(arguments)
      return call(state, name, arguments)
    end)
  end
end

return loop
