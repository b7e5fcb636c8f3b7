--- Python's equality, order and membership.
local limits = require("rille.formats.jinja.limits")
local tables = require("rille.base.tables")
local text = require("rille.formats.jinja.text")
local values = require("rille.formats.jinja.values")

local compare = {}

local kind, number, string_of = values.kind, values.number, values.string

---@param a rille.template.Value
---@param b rille.template.Value
---@return boolean
local function equal_contents(a, b)
  local is_dict = a.kind == "dict"
  local count = #(is_dict and a.keys or a)
  if count ~= #(is_dict and b.keys or b) then
    return false
  end
  for i = 1, count do
    limits.items(1)
    local key = is_dict and values.hash(a.keys[i]) or i
    local other = (is_dict and b.map or b)[key]
    if other == nil or not compare.equal((is_dict and a.map or a)[key], other) then
      return false
    end
  end
  return true
end

---@param a rille.template.Value
---@param b rille.template.Value
---@return boolean
function compare.equal(a, b)
  if type(a) == "string" and type(b) == "string" then
    return a == b
  end
  local plain, a_kind = string_of(a) or number(a), kind(a)
  if plain then
    return plain == (string_of(b) or number(b))
  elseif a_kind ~= kind(b) then
    return false
  elseif values.VIEWS[a_kind] then
    return limits.fail("comparing two %s is not supported; pass them through the filter list first", a_kind)
  elseif a_kind ~= "dict" and not values.SEQUENCES[a_kind] then
    return a == b or a_kind == "undefined" or a_kind == "long" and a.digits == b.digits
  end
  limits.enter(1)
  local is_equal = equal_contents(a, b)
  limits.leave(1)
  return is_equal
end

---@param a rille.template.Value
---@param b rille.template.Value
---@param or_equal? boolean
---@return boolean
function compare.less(a, b, or_equal)
  ---@type any, any
  local x, y = string_of(a) or number(a), string_of(b) or number(b)
  if x and type(x) == type(y) then
    limits.bytes(type(x) == "string" and math.min(#x, #y) or 0)
    return x < y or or_equal == true and x == y
  elseif kind(a) ~= kind(b) or kind(a) ~= "list" and kind(a) ~= "tuple" then
    return limits.fail("cannot order %s and %s", values.describe(a), values.describe(b))
  end
  for i = 1, math.min(#a, #b) do
    limits.items(1)
    if not compare.equal(a[i], b[i]) then
      return compare.less(a[i], b[i], or_equal)
    end
  end
  return compare.less(#a, #b, or_equal)
end

---@param container rille.template.Value
---@param item rille.template.Value
---@return boolean
function compare.contains(container, item)
  local s = string_of(container)
  if s then
    return text.find(s, values.need_string(item, "what is looked for in a string"), 1) ~= nil
  elseif kind(container) == "dict" then
    return container.map[values.hash(item)] ~= nil
  end
  for _, candidate in ipairs(values.iterate(container)) do
    limits.items(1)
    if compare.equal(candidate, item) then
      return true
    end
  end
  return false
end

--- A stable merge sort of the positions from `first` to `last`. Unlike table.sort, it survives keys with no order.
---@param keys rille.template.Value[]
---@param first integer
---@param last integer
---@param is_reversed boolean
---@return integer[]
local function sorted_positions(keys, first, last, is_reversed)
  if first >= last then
    return { first == last and first or nil }
  end
  limits.items(last - first + 1)
  local middle = math.floor((first + last) / 2)
  local left = sorted_positions(keys, first, middle, is_reversed)
  local right = sorted_positions(keys, middle + 1, last, is_reversed)
  local merged, l, r = {}, 1, 1
  for i = 1, last - first + 1 do
    local a, b = right[r], left[l]
    if a and b and is_reversed then
      a, b = b, a
    end
    if not b or a and compare.less(keys[a], keys[b]) then
      merged[i], r = right[r], r + 1
    else
      merged[i], l = left[l], l + 1
    end
  end
  return merged
end

--- A new list of the items in the order of their keys.
---@param items rille.template.Value[]
---@param key_of fun(item: rille.template.Value): rille.template.Value
---@param is_reversed boolean
---@return rille.template.Value
function compare.sorted(items, key_of, is_reversed)
  local keys, result = tables.map(items, key_of), {}
  for i, position in ipairs(sorted_positions(keys, 1, #items, is_reversed)) do
    result[i] = items[position]
  end
  return values.list(result)
end

return compare
