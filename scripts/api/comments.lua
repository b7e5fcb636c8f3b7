--- Reads the LuaCATS comments of a Lua file, line by line. Nothing in the file is run.
local comments = {}

--- A parameter, a result or a field.
---@class rille.help.Slot
---@field name? string
---@field type? string
---@field text string
---@field is_optional? boolean
---@field is_hidden? boolean

--- A comment, and the line of code below it.
---@class rille.help.Comment
---@field text string
---@field params rille.help.Slot[]
---@field returns rille.help.Slot[]
---@field type? string
---@field is_hidden? boolean
---@field code string
---@field line integer
---@field file rille.help.File

--- A class or an alias. Several files may each declare a part of one class.
---@class rille.help.Declaration
---@field name string
---@field text string
---@field type? string what an alias stands for
---@field parent? string
---@field fields rille.help.Slot[]
---@field variable? string the local that holds its methods

---@class rille.help.File
---@field path string
---@field heading string the comment at its top
---@field at table<integer, rille.help.Comment> by the line of the code
---@field named table<string, rille.help.Comment> by what the code defines: "ops.linear", "Tensor:narrow" or "unary_op"
---@field declarations rille.help.Declaration[]

local HIDDEN = { package = true, private = true, protected = true }

--- Cuts the text at the first character outside brackets and quotes for which `is_end` holds.
---@param text string
---@param is_end fun(at: integer): any
---@return string before
---@return string after
local function cut(text, is_end)
  local depth, is_quoted = 0, false
  for at = 1, #text do
    local character = text:sub(at, at)
    if character == '"' then
      is_quoted = not is_quoted
    elseif not is_quoted then
      depth = depth + (character:find("[({[<]") and 1 or character:find("[]>})]") and -1 or 0)
      if depth == 0 and is_end(at) then
        return text:sub(1, at - 1), text:match("^%s*(.*)", at + 1)
      end
    end
  end
  return text, ""
end

--- The type that the text starts with, and the words after it.
---@param text string
---@return string
---@return string
local function type_and_words(text)
  local type_text, words = cut(text, function(at)
    return at > 1 and text:find("^[^:,|] [^|]", at - 1)
  end)
  return type_text, (words:gsub("^# *", ""))
end

--- The items of a list such as "a: integer, b: table<string, any>".
---@param text string
---@return string[]
local function items_of(text)
  local items = {}
  while text ~= "" do
    items[#items + 1], text = cut(text, function(at)
      return text:find("^,", at)
    end)
  end
  return items
end

---@param text string as in "dim? integer from 1" or "dim?: integer"
---@return rille.help.Slot
local function slot_of(text)
  local name, mark, rest = text:match("^([^%s?:]*)(%??):?%s*(.*)")
  local type_text, words = type_and_words(rest)
  return { name = name, type = type_text ~= "" and type_text or nil, text = words, is_optional = mark == "?" }
end

--- The parameters and results of a type such as "fun(x: number): number"; nil for any other type.
---@param type_text string
---@return rille.help.Slot[]? params
---@return rille.help.Slot[] returns
function comments.function_type(type_text)
  local inside, results = type_text:match("^fun(%b()):?%s*(.*)")
  local params, returns = {}, {}
  for i, item in ipairs(items_of(inside and inside:sub(2, -2) or "")) do
    params[i] = slot_of(item)
  end
  for i, item in ipairs(items_of(results or "")) do
    returns[i] = { type = item, text = "" }
  end
  return inside and params, returns
end

--- Takes in one tag, and gives what a following line of plain words belongs to.
---@param comment rille.help.Comment
---@param tag string
---@param rest string
---@return { text: string }
local function add_tag(comment, tag, rest)
  local declarations = comment.file.declarations
  if tag == "param" then
    table.insert(comment.params, slot_of(rest))
    return comment.params[#comment.params]
  elseif tag == "return" then
    local type_text, words = type_and_words(rest)
    local name, text = words:match("^([%w_.]*)%s*(.*)")
    if rest:find(" # ", #type_text + 1, true) == #type_text + 1 or name == "" then
      name, text = nil, words
    end
    table.insert(comment.returns, { name = name, type = type_text, text = text })
    return comment.returns[#comment.returns]
  elseif tag == "field" and declarations[1] then
    local scope, after = rest:match("^(%l+) (%S+ .*)")
    local field = slot_of((HIDDEN[scope] or scope == "public") and after or rest)
    field.is_hidden = HIDDEN[scope]
    table.insert(declarations[#declarations].fields, field)
    return field
  elseif tag == "class" or tag == "alias" then
    local slot = slot_of(rest)
    local declaration = { name = slot.name, text = comment.text ~= "" and comment.text or slot.text, fields = {} }
    declaration[tag == "class" and "parent" or "type"], comment.text = slot.type, ""
    table.insert(declarations, declaration)
  elseif tag == "type" then
    comment.type = type_and_words(rest)
  end
  comment.is_hidden = comment.is_hidden or HIDDEN[tag]
  return comment
end

--- What a line of code defines.
---@param code string
---@return string[]
local function names_in(code)
  code = code:gsub("^%s*", ""):gsub("^local ", "")
  local names = {}
  for name in (code:match("^function%s+([%w_.:]+)") or code:match("^([%w_., ]+)=[^=]") or ""):gmatch("[^, ]+") do
    names[#names + 1] = name
  end
  return names
end

---@param file rille.help.File
---@param lines string[] of the comment, without their dashes
---@param code string
---@param line integer
local function add_comment(file, lines, code, line)
  local comment = { text = "", params = {}, returns = {}, code = code, line = line, file = file }
  local target, declared = comment, #file.declarations
  for _, words in ipairs(lines) do
    local tag, rest = words:match("^@(%l+)%s*(.*)")
    if tag then
      target = add_tag(comment, tag, rest)
    elseif words ~= "" and not words:find("^stylua:") and not words:find("^luacheck:") then
      target.text = target.text .. (target.text == "" and "" or " ") .. words
    end
  end
  if #file.declarations > declared then
    file.declarations[#file.declarations].variable = code:match("^local ([%w_]+) =")
  end
  file.at[line] = comment
  file.heading = line == #lines + 1 and comment.text or file.heading
  for _, name in ipairs(names_in(code)) do
    file.named[name] = file.named[name] or comment
  end
end

--- Code that is indented counts only if it has a comment.
---@param path string
---@param source string
---@return rille.help.File
function comments.parse(path, source)
  local file, lines, number = { path = path, heading = "", at = {}, named = {}, declarations = {} }, {}, 0
  for line in (source .. "\n"):gmatch("([^\n]*)\n") do
    number = number + 1
    local words = line:match("^%s*%-%-+%s*(.-)%s*$")
    if words then
      lines[#lines + 1] = words
    elseif lines[1] or line:find("^%a") then
      add_comment(file, lines, line, number)
      lines = {}
    end
  end
  return file
end

return comments
