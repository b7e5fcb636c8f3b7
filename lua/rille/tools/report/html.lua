--- Builds HTML in which a string is always text. Only what these functions return counts as markup.
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local utf8 = require("rille.base.utf8")

local html = {}

---@class rille.Markup
---@field source string
local Markup = {}

--- Text, a number, markup, or a list of those. false is nothing.
---@alias rille.Content string|number|false|rille.Markup|table

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;" }

--- Control characters become their pictures, U+2400 and on.
---@param text string|number
---@return string
local function escaped(text)
  return (
    utf8.repair(tostring(text)):gsub('[&<>"]', ENTITIES):gsub("[%z\1-\8\11-\31]", function(character)
      return utf8.char(0x2400 + character:byte())
    end)
  )
end

---@param content rille.Content
---@return string
function html.source(content)
  if type(content) ~= "table" then
    return content and escaped(content --[[@as string|number]]) or ""
  elseif getmetatable(content) == Markup then
    return content.source
  end
  return table.concat(tables.map(content, html.source))
end

--- For the page's own constants alone.
---@param source string
---@return rille.Markup
function html.trusted(source)
  return setmetatable({ source = source }, Markup)
end

--- An element, from a table whose list is its content and whose other keys are its attributes.
---@param name string
---@param parts table
---@return rille.Markup
function html.element(name, parts)
  local opening = { name }
  for _, key in ipairs(json.keys(parts)) do
    if type(key) == "string" then
      table.insert(opening, ('%s="%s"'):format(key, escaped(parts[key])))
    end
  end
  local closing = name == "img" and "" or ("%s</%s>"):format(html.source(parts), name)
  return html.trusted(("<%s>%s"):format(table.concat(opening, " "), closing))
end

---@param headings rille.Content[]
---@param rows rille.Content[][]
---@return rille.Markup
function html.table(headings, rows)
  local function line(cell, contents)
    local cells = {}
    for i, content in ipairs(contents) do
      cells[i] = html.element(cell, { content })
    end
    return html.element("tr", cells)
  end
  local lines = { line("th", headings) }
  for i, row in ipairs(rows) do
    lines[i + 1] = line("td", row)
  end
  return html.element("table", lines)
end

return html
