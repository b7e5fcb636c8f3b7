--- The filters that work on the items of a list. Where Jinja gives a generator so do they, since a generator is true
--- even when empty and has no length.
local access = require("rille.formats.jinja.access")
local compare = require("rille.formats.jinja.compare")
local letters = require("rille.formats.jinja.letters")
local limits = require("rille.formats.jinja.limits")
local operators = require("rille.formats.jinja.operators")
local printing = require("rille.formats.jinja.printing")
local tests = require("rille.formats.jinja.tests")
local text = require("rille.formats.jinja.text")
local values = require("rille.formats.jinja.values")

local list_filters = {}

---@alias rille.template.Getter fun(item: rille.template.Value): rille.template.Value

local kind, is_true, is_given, collect = values.kind, values.is_true, values.is_given, values.collect

--- Reads a path such as "function.name" or "0" from an item.
---@param attribute rille.template.Value? none for the item itself
---@param default rille.template.Value? stands in for what is undefined
---@return rille.template.Getter
local function getter(attribute, default)
  ---@type any[]
  local path = type(attribute) == "string" and text.split(attribute, ".", math.huge) or {}
  for i, part in ipairs(path) do
    limits.spend(#part)
    path[i] = not part:find("%D") and tonumber(part) or part
  end
  if is_given(attribute) and #path == 0 then
    path[1] = attribute
  end
  return function(item)
    limits.spend(4 * #path)
    for _, key in ipairs(path) do
      item = access.item(item, key)
      if is_given(default) and kind(item) == "undefined" then
        item = default
      end
    end
    return item
  end
end

--- Reads what items are compared by. Jinja ignores letter case unless told not to.
---@param case_sensitive rille.template.Value?
---@param attribute rille.template.Value?
---@return rille.template.Getter
local function key_getter(case_sensitive, attribute)
  local get = getter(attribute)
  return is_true(case_sensitive) and get
    or function(item)
      local key = get(item)
      return values.string(key) and letters.lower(printing.str(key)) or key
    end
end

--- Calls a filter or a test on each item, with the arguments from position `first` on.
---@param call rille.template.Call
---@param arguments rille.template.Value[]
---@param first integer
---@param keywords rille.template.Dict?
---@return rille.template.Getter
local function applier(call, arguments, first, keywords)
  return function(item)
    limits.items(#arguments + (keywords and #keywords.keys or 0))
    local own = table.move(arguments, first, #arguments, 2, { item })
    limits.enter(4)
    local result = call(own, keywords)
    limits.leave(4)
    return result
  end
end

---@param filters rille.template.Library
local function define_generators(filters)
  filters:define("map(...)", function(arguments, keywords)
    if not is_true(arguments[1]) then
      return values.list({}, "generator")
    end
    local change
    if #arguments > 1 then
      change = applier(filters:need(values.need_string(arguments[2], "a filter's name")), arguments, 3, keywords)
    elseif
      keywords
      and keywords.map.attribute ~= nil
      and #keywords.keys == (keywords.map.default == nil and 1 or 2)
    then
      change = getter(keywords.map.attribute, keywords.map.default)
    else
      limits.fail('the filter "map" needs a filter\'s name, or the keywords attribute and default')
    end
    return values.list(collect(arguments[1], change), "generator")
  end)

  for _, name in ipairs({ "select", "reject", "selectattr", "rejectattr" }) do
    local wanted, test_position = name:find("^select") ~= nil, name:find("attr$") and 3 or 2
    filters:define(name .. "(...)", function(arguments, keywords)
      if not is_true(arguments[1]) then
        return values.list({}, "generator")
      elseif #arguments < test_position - 1 then
        limits.fail('the filter "%s" needs the name of an attribute', name)
      end
      local get, test = getter(test_position == 3 and arguments[2] or nil), is_true
      if #arguments >= test_position then
        local call = tests:need(values.need_string(arguments[test_position], "a test's name"))
        test = applier(call, arguments, test_position + 1, keywords)
      end
      local kept = collect(arguments[1], function(item)
        if test(get(item)) == wanted then
          return item
        end
      end)
      return values.list(kept, "generator")
    end)
  end

  filters:define("unique(value, case_sensitive?, attribute?)", function(value, case_sensitive, attribute)
    local key_of, seen = key_getter(case_sensitive, attribute), {}
    local kept = collect(value, function(item)
      local hash = values.hash(key_of(item))
      if not seen[hash] then
        seen[hash] = true
        return item
      end
    end)
    return values.list(kept, "generator")
  end)

  filters:define("items(value)", function(value)
    if kind(value) ~= "dict" and kind(value) ~= "undefined" then
      limits.fail('the filter "items" needs a dict, got %s', values.describe(value))
    end
    return values.list(kind(value) == "dict" and values.pairs(value) or {}, "generator")
  end)

  filters:define("reverse(value)", function(value)
    if values.string(value) then
      return access.slice(value, values.none, values.none, -1)
    end
    return values.list(text.reverse(collect(value)), kind(value) == "generator" and "list" or "generator")
  end)
end

---@param filters rille.template.Library
local function define_sorting(filters)
  filters:define("sort(value, reverse?, case_sensitive?, attribute?)", function(value, reverse, sensitive, attribute)
    local getters = type(attribute) == "string" and text.split(attribute, ",", math.huge)
      or { attribute or values.none }
    local key_getters = collect(values.list(getters), function(path)
      return key_getter(sensitive, path)
    end)
    return compare.sorted(values.iterate(value), function(item)
      limits.items(#key_getters)
      local keys = {}
      for i, key_of in ipairs(key_getters) do
        keys[i] = key_of(item)
      end
      return values.list(keys)
    end, is_true(reverse))
  end)

  filters:define("dictsort(value, case_sensitive?, by?, reverse?)", function(value, sensitive, by, reverse)
    if kind(value) ~= "dict" then
      limits.fail('the filter "dictsort" needs a dict, got %s', values.describe(value))
    elseif by ~= nil and by ~= "key" and by ~= "value" then
      limits.fail('the filter "dictsort" sorts by "key" or by "value"')
    end
    return compare.sorted(values.pairs(value), key_getter(sensitive, by == "value" and 1 or 0), is_true(reverse))
  end)

  for name, is_better in pairs({ min = operators["<"], max = operators[">"] }) do
    filters:define(name .. "(value, case_sensitive?, attribute?)", function(value, sensitive, attribute)
      local items = values.list(collect(value))
      local keys, best = collect(items, key_getter(sensitive, attribute)), 1
      for i = 2, #keys do
        best = is_better(keys[i], keys[best]) and i or best
      end
      return #items == 0 and values.undefined() or items[best]
    end)
  end
end

---@param filters rille.template.Library
function list_filters.define(filters)
  define_generators(filters)
  define_sorting(filters)

  filters:define("list(value)", function(value)
    return values.list(collect(value))
  end)

  for _, name in ipairs({ "first", "last" }) do
    filters:define(name .. "(value)", function(value)
      if name == "last" and kind(value) == "generator" then
        limits.fail("cannot take the last item of a generator; pass it through the filter list first")
      end
      local items = values.iterate(value)
      return #items == 0 and values.undefined() or items[name == "first" and 1 or #items]
    end)
  end

  filters:define("join(value, d?, attribute?)", function(value, separator, attribute)
    local get = getter(attribute)
    local pieces = collect(value, function(item)
      return printing.str(get(item))
    end)
    return text.join(pieces, separator == nil and "" or printing.str(separator))
  end)

  filters:define("sum(iterable, attribute?, start?)", function(value, attribute, start)
    local total = start == nil and 0 or start
    for _, item in ipairs(collect(value, getter(attribute))) do
      total = operators["+"](total, item)
    end
    return total
  end)
end

return list_filters
