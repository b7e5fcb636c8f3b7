--- The methods of strings, lists and dicts. As in transformers' sandbox, none of them changes anything.
local compare = require("rille.formats.jinja.compare")
local formatting = require("rille.formats.jinja.formatting")
local letters = require("rille.formats.jinja.letters")
local library = require("rille.formats.jinja.library")
local limits = require("rille.formats.jinja.limits")
local text = require("rille.formats.jinja.text")
local values = require("rille.formats.jinja.values")

local methods = {}

local need_string, is_given = values.need_string, values.is_given
local strings, lists, dicts = library.new("string method"), library.new("list method"), library.new("dict method")

--- How many times to cut or replace.
---@param count rille.template.Value? all if negative or left out
---@return number
local function most(count)
  local number = count == nil and -1 or values.need_int(count, "the count")
  return number < 0 and math.huge or number
end

---@param separator rille.template.Value
---@return string
local function need_separator(separator)
  local s = need_string(separator, "the separator")
  return s ~= "" and s or limits.fail("the separator is empty")
end

for name, sides in pairs({ strip = { true, true }, lstrip = { true, false }, rstrip = { false, true } }) do
  strings:define(name .. "(self, chars?)", function(s, chars)
    return text.strip(s, is_given(chars) and need_string(chars, "what to strip") or nil, sides[1], sides[2])
  end)
end

for _, name in ipairs({ "upper", "lower", "capitalize", "title" }) do
  strings:define(name .. "(self)", letters[name])
end

for name, categories in pairs({ isalpha = "^L", isalnum = "^[LN]", ["isdigit isdecimal"] = "^Nd" }) do
  strings:define(name .. "(self)", function(s)
    return letters.all(s, categories)
  end)
end

for name, category in pairs({ isupper = "Lu", islower = "Ll" }) do
  strings:define(name .. "(self)", function(s)
    return letters.all_cased(s, category)
  end)
end

strings:define("isspace(self)", function(s)
  return s ~= "" and text.strip(s, nil, true, false) == ""
end)

---@param s string
---@param affix string
---@param is_suffix boolean
---@return boolean
local function has_affix(s, affix, is_suffix)
  limits.string(#affix)
  return (is_suffix and s:sub(math.max(#s - #affix, 0) + 1) or s:sub(1, #affix)) == affix
end

for name, is_suffix in pairs({ startswith = false, endswith = true }) do
  strings:define(name .. "(self, affix)", function(s, affixes)
    for _, affix in ipairs(values.kind(affixes) == "tuple" and affixes or { affixes }) do
      limits.items(1)
      if has_affix(s, need_string(affix, "the argument of " .. name), is_suffix) then
        return true
      end
    end
    return false
  end)
end

for name, is_suffix in pairs({ removeprefix = false, removesuffix = true }) do
  strings:define(name .. "(self, affix)", function(s, affix)
    affix = need_string(affix, "the argument of " .. name)
    limits.bytes(#s)
    return not has_affix(s, affix, is_suffix) and s or is_suffix and s:sub(1, #s - #affix) or s:sub(#affix + 1)
  end)
end

---@param s string
---@param separator rille.template.Value?
---@param count rille.template.Value?
---@return rille.template.Value
local function split(s, separator, count)
  local is_by_space = not is_given(separator)
  return values.list(
    is_by_space and text.words(s, most(count)) or text.split(s, need_separator(separator), most(count))
  )
end

---@param s string
---@return string
local function backwards(s)
  return table.concat(text.reverse(text.characters(s)))
end

---@param s string
---@param separator rille.template.Value?
---@param count rille.template.Value?
---@return rille.template.Value
local function rsplit(s, separator, count)
  local pieces = split(backwards(s), is_given(separator) and backwards(need_separator(separator)) or nil, count)
  return values.list(text.reverse(values.collect(pieces, backwards)))
end

strings:define("split(self, sep?, maxsplit?)", split)
strings:define("rsplit(self, sep?, maxsplit?)", rsplit)

strings:define("partition(self, sep)", function(s, separator)
  local pieces = split(s, need_separator(separator), 1)
  return values.list({ pieces[1], pieces[2] and separator or "", pieces[2] or "" }, "tuple")
end)

strings:define("rpartition(self, sep)", function(s, separator)
  local pieces = rsplit(s, need_separator(separator), 1)
  return values.list({ pieces[2] and pieces[1] or "", pieces[2] and separator or "", pieces[#pieces] }, "tuple")
end)

strings:define("splitlines(self, keepends?)", function(s, keep_ends)
  return values.list(text.lines(s, values.is_true(keep_ends)))
end)

strings:define("replace(self, old, new, count?)", function(s, old, new, count)
  return text.replace(s, need_string(old, "what to replace"), need_string(new, "the replacement"), most(count))
end)

strings:define("join(self, iterable)", function(s, iterable)
  local pieces = values.collect(iterable, function(item)
    return need_string(item, "each item to join")
  end)
  return text.join(pieces, s)
end)

---@param s string
---@param needle rille.template.Value
---@param start rille.template.Value?
---@return integer position from 0, or -1
local function find(s, needle, start)
  local length, skipped = text.length(s), is_given(start) and values.need_int(start, "the start") or 0
  local from = text.offset(s, skipped < 0 and length + skipped or skipped) + 1
  local at = skipped <= length and text.find(s, need_string(needle, "what to find"), from)
  return at and text.length(s:sub(1, at - 1)) or -1
end

strings:define("find(self, sub, start?)", find)

strings:define("index(self, sub, start?)", function(s, needle, start)
  local position = find(s, needle, start)
  return position >= 0 and position or limits.fail("index: the string does not hold what is looked for")
end)

strings:define("rfind(self, sub)", function(s, needle)
  needle = need_string(needle, "what to find")
  local position = find(backwards(s), backwards(needle))
  return position >= 0 and text.length(s) - position - text.length(needle) or -1
end)

strings:define("count(self, sub)", function(s, needle)
  needle = need_string(needle, "what to count")
  return needle == "" and text.length(s) + 1 or #text.split(s, needle, math.huge) - 1
end)

strings:define("format(...)", function(arguments, keywords)
  return formatting.braces(table.remove(arguments, 1), arguments, keywords)
end)

lists:define("count(self, value)", function(list, value)
  return #values.collect(list, function(item)
    return compare.equal(item, value) or nil
  end)
end)

lists:define("index(self, value)", function(list, value)
  for i, item in ipairs(list) do
    limits.items(1)
    if compare.equal(item, value) then
      return i - 1
    end
  end
  return limits.fail("index: the list does not hold what is looked for")
end)

-- Nothing can change a list or a dict, so each is as good as its copy.
for _, owner in ipairs({ lists, dicts }) do
  owner:define("copy(self)", function(value)
    return value
  end)
end

dicts:define("get(self, key, default?)", function(dict, key, default)
  local value = dict.map[values.hash(key)]
  if value ~= nil then
    return value
  end
  return default == nil and values.none or default
end)

dicts:define("keys(self)", function(dict)
  return values.list(values.collect(dict), "dict_keys")
end)

dicts:define("values(self)", function(dict)
  local found = values.collect(dict, function(key)
    return dict.map[values.hash(key)]
  end)
  return values.list(found, "dict_values")
end)

dicts:define("items(self)", function(dict)
  return values.list(values.pairs(dict), "dict_items")
end)

-- Python's other methods exist too, so that they hide a dict's keys and fail by name as they do in Jinja.
local LACKING = [[casefold center encode expandtabs format_map isascii isidentifier isnumeric isprintable istitle ljust
  maketrans rindex rjust swapcase translate zfill]]
for owner, names in pairs({ [strings] = LACKING, [dicts] = "fromkeys" }) do
  for name in names:gmatch("%S+") do
    owner:define(name .. "(...)", function()
      limits.fail('the %s "%s" is not supported', owner.noun, name)
    end)
  end
end

local OWNERS = { string = strings, markup = strings, list = lists, tuple = lists, range = lists, dict = dicts }
local CHANGING = {
  list = { append = true, clear = true, extend = true, insert = true, pop = true, remove = true, sort = true },
  dict = { clear = true, pop = true, popitem = true, setdefault = true, update = true },
}

--- The method of this name, which takes its owner as the first argument.
---@param owner rille.template.Value
---@param name string
---@return rille.template.Call?
function methods.find(owner, name)
  local owner_kind = values.kind(owner)
  local call = OWNERS[owner_kind] and OWNERS[owner_kind].calls[name]
  if call and owner_kind == "markup" then
    limits.fail('the method "%s" of a string marked safe is not supported', name)
  end
  return call
end

--- Whether Python has a method of this name that would change its owner.
---@param owner_kind string
---@param name any
---@return boolean
function methods.is_changing(owner_kind, name)
  return CHANGING[owner_kind] ~= nil and CHANGING[owner_kind][name] == true
end

--- Calls a string method for a filter of the same meaning.
---@param name string
---@param ... rille.template.Value
---@return rille.template.Value
function methods.of_string(name, ...)
  return strings.calls[name]({ ... })
end

return methods
