--- Every name that has a page of help, and how a word or a value finds its page.
local check = require("rille.base.check")
local json = require("rille.base.json")
local kernels = require("rille.tensor.kernels")
local pages = require("rille.tools.help.pages")
local public = require("rille.tools.help.public")
local signature = require("rille.tools.help.signature")

local names = {}

---@class rille.help.Entry
---@field name string
---@field page fun(subject: any, field?: rille.help.Slot): string
---@field subject any
---@field field? rille.help.Slot

--- Where several fit a word equally well, the first is meant.
---@type rille.help.Entry[]
local entries = {}
--- By the value that a module holds, and by a function's comment.
---@type table<any, rille.help.Entry>
local entry_of = {}

---@param entry rille.help.Entry
---@param ... any by which it is found too
local function add(entry, ...)
  table.insert(entries, entry)
  for _, key in pairs({ ... }) do
    entry_of[key] = entry_of[key] or entry
  end
end

for _, name in ipairs(json.keys(pages.recipes)) do
  add({ name = name, page = pages.of_recipe, subject = name })
end
for _, topic in ipairs(public.topics) do
  add({ name = topic.title, page = pages.of_topic, subject = topic }, topic.value)
  for _, fn in ipairs(topic.functions) do
    add({ name = fn.name, page = pages.of_function, subject = fn }, topic.value and topic.value[fn.key], fn.comment)
  end
end
for _, topic in ipairs(public.topics) do
  for _, field in ipairs(topic.fields) do
    local entry = { name = topic.title .. "." .. field.name, page = pages.of_field, subject = topic, field = field }
    add(entry, topic.value and topic.value[field.name])
  end
end

--- The page of a public value, or of the public function that has this comment.
---@param key any
---@return string?
function names.page_of(key)
  local entry = entry_of[key]
  return entry and entry.page(entry.subject, entry.field)
end

--- The names that end in these words, with "." and ":" alike. Those that `word` spells out in full come first.
---@param word string
---@return rille.help.Entry[]? found nil if there is none
local function ending_in(word)
  local found, wanted, whole = {}, "." .. word:gsub(":", "."), 0
  for _, entry in ipairs(entries) do
    local name = "." .. entry.name:gsub(":", ".")
    if name == wanted or ".rille" .. name == wanted and not pages.recipes[entry.name] then
      whole = whole + 1
      table.insert(found, whole, entry)
    elseif name:sub(-#wanted) == wanted then
      table.insert(found, entry)
    end
  end
  return found[1] and found
end

---@param word string
---@return string
local function nearest(word)
  local spellings, meant = {}, {}
  for _, entry in ipairs(entries) do
    for _, spelling in ipairs({ entry.name, signature.short(entry.name), entry.name:match("[^.:]+$") }) do
      spellings[#spellings + 1], meant[spelling] = spelling, meant[spelling] or entry.name
    end
  end
  return meant[check.nearest(word, spellings)]
end

--- The page for a name or its end. A method may be written as the docs do: "model:logprobs", or "t:narrow".
---@param word string
---@return string
function names.look_up(word)
  word = word:sub(1, 100) -- it may be a whole completion, and the search for the nearest name is slow
  local found = ending_in(word)
    or ending_in((word:gsub("^%l", string.upper)))
    or ending_in(word:match("^%l[%w_]*:(.+)") or word)
  if not found then
    local is_kernel, kernel = pcall(kernels.get, word)
    return is_kernel and pages.of_kernel(kernel)
      or ('There is no help for %s; did you mean "%s"?'):format(check.describe(word), nearest(word))
  end
  local others = {}
  for i = 2, #found do
    others[i - 1] = found[i].name
  end
  local see_also = others[1] and signature.wrap(table.concat(others, ", "), "See also: ", "  ") or ""
  return pages.join(found[1].page(found[1].subject, found[1].field), see_also)
end

return names
