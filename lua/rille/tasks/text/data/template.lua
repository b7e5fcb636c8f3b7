--- `--template`: a prompt's text with `{column}` wherever a row's value goes. "{{" and "}}" are plain braces.
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local terminal = require("rille.base.terminal")

---@class rille.PromptTemplate
---@field fields rille.Field[]
---@field package parts (string|rille.Field)[]
local PromptTemplate = {}
PromptTemplate.__index = PromptTemplate

---@param rows rille.Rows
---@param source string
---@return rille.PromptTemplate
function PromptTemplate.compile(rows, source)
  local parts, fields, at = {}, {}, 1
  while at <= #source do
    local name, after = source:match("^{([^{}]+)}()", at)
    if name then
      table.insert(fields, columns.find(rows, name, "--template; {{ is a plain brace"))
      table.insert(parts, fields[#fields])
      at = after
    else
      local doubled = source:match("^{{", at) or source:match("^}}", at)
      if not doubled and source:match("^{", at) then
        errors.usage("--template has a { at character %d that starts no {column}; write {{ for a plain brace", at)
      end
      local plain = doubled and doubled:sub(2) or source:match("^.[^{}]*", at)
      table.insert(parts, plain)
      at = at + #(doubled or plain)
    end
  end
  if not fields[1] then
    terminal.say("warning: --template names no {column}, so every prompt is the same")
  end
  return setmetatable({ parts = parts, fields = fields }, PromptTemplate)
end

--- The field, if the template is nothing else.
---@return rille.Field?
function PromptTemplate:only_field()
  return not self.parts[2] and self.fields[1] or nil
end

--- The template's own text may hold control tokens. A row's may only if it starts the prompt, formatted already.
---@param row table
---@param format rille.ChatFormat
---@return rille.Escaped
function PromptTemplate:fill(row, format)
  local texts = {}
  for i, part in ipairs(self.parts) do
    if type(part) == "string" then
      texts[i] = escapes.none(part)
    else
      local value = columns.text(row, part)
      texts[i] = i == 1 and format:is_formatted(value) and escapes.none(value) or format.escape(value)
    end
  end
  return table.concat(texts)
end

return PromptTemplate
