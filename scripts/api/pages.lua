--- What `help` shows for each kind of thing, as plain text.
local host = require("rille.host")
local json = require("rille.base.json")
local public = require("api.public")
local signature = require("api.signature")

local pages = {}

local LONGEST_LABEL = 34

--- The parts that are not empty, with a blank line between them.
---@param ... string
---@return string
function pages.join(...)
  local parts = {}
  for _, part in ipairs({ ... }) do
    if part ~= "" then
      table.insert(parts, part)
    end
  end
  return table.concat(parts, "\n\n")
end

---@param text string
---@return string
local function paragraph(text)
  return signature.wrap(text, "", "")
end

--- Two columns under a title. A label that is too long has a line to itself.
---@param title string
---@param rows string[][]
---@return string
local function columns(title, rows)
  local lines, width = { title }, 0
  for _, row in ipairs(rows) do
    width = #row[1] <= LONGEST_LABEL and math.max(width, #row[1]) or width
  end
  local indent = (" "):rep(width + 4)
  for _, row in ipairs(rows) do
    local first = "  " .. row[1] .. indent:sub(#row[1] + 3)
    if #row[1] > width and row[2] ~= "" then
      table.insert(lines, "  " .. row[1])
      first = indent
    end
    lines[#lines + 1] = signature.wrap(row[2], first, indent)
  end
  return rows[1] and table.concat(lines, "\n") or ""
end

--- A row for each function, with the names of its parameters and its first sentence.
---@param functions rille.help.Function[]
---@return string[][]
local function function_rows(functions)
  local rows = {}
  for i, fn in ipairs(functions) do
    local names = {}
    for j, param in ipairs(fn.params) do
      names[j] = param.name .. (param.is_optional and "?" or "")
    end
    rows[i] = { ("%s(%s)"):format(fn.key, table.concat(names, ", ")), signature.summary(fn.text) }
  end
  return rows
end

--- A function, with the fields of the plain tables that it takes and gives.
---@param fn rille.help.Function
---@return string
function pages.of_function(fn)
  local notes = columns("", signature.notes(fn)):gsub("^\n", "")
  local text = pages.join(signature.call(fn), paragraph(fn.text), notes)
  for _, name in ipairs(public.mentioned(fn.params, fn.returns)) do
    local topic = public.types[name]
    if topic and not topic.functions[1] then
      text = pages.join(text, pages.of_topic(topic))
    end
  end
  return text
end

---@param owner rille.help.Topic
---@param field rille.help.Slot
---@return string
function pages.of_field(owner, field)
  return pages.join(owner.title .. "." .. signature.slot(field), paragraph(field.text))
end

--- A module, a class or an alias.
---@param topic rille.help.Topic
---@return string
function pages.of_topic(topic)
  local heading = paragraph(topic.title .. (topic.type and " = " .. signature.short(topic.type) or ""))
  if not (topic.value or topic.functions[1]) then
    heading = topic.text == "" and heading or heading .. "\n" .. signature.wrap(topic.text, "  ", "  ")
    return topic.fields[1] and columns(heading, signature.fields(topic.fields)) or heading
  end
  return pages.join(
    heading,
    paragraph(topic.text),
    columns(topic.value and "Values" or "Fields", signature.fields(topic.fields)),
    columns(topic.value and "Functions" or "Methods", function_rows(topic.functions))
  )
end

--- The comment at the top of each built-in recipe, by its name.
---@type table<string, string>
pages.recipes = {}
for path, source in pairs(host.files) do
  local name = path:match("^recipes/([%w_]+)%.lua$")
  if name then
    pages.recipes[name] = ("\n" .. source):match("^(.-)\n[^-]"):gsub("\n%-%- ?", "\n"):sub(2)
  end
end

---@param name string
---@return string
function pages.of_recipe(name)
  return pages.join(pages.recipes[name], ("`rille run %s --help` lists its options."):format(name))
end

---@return string
function pages.overview()
  local rows = {}
  for i, module in ipairs(public.modules) do
    rows[i] = { module.name, signature.summary(module.text) }
  end
  return pages.join(
    'help(x) describes a function, a module, an object or a name: help(rille.ops), help("Tensor:narrow").',
    columns("Modules", rows),
    paragraph("Recipes: " .. table.concat(json.keys(pages.recipes), ", ") .. '. Try help("grpo").')
  )
end

return pages
