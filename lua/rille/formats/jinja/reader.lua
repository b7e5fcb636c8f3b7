--- A cursor over the tokens, shared by the two parsers.
local check = require("rille.base.check")
local limits = require("rille.formats.jinja.limits")

local reader = {}

---@class rille.template.Reader
---@field tokens rille.template.Token[]
---@field position integer
---@field token rille.template.Token the one at `position`
---@field depth integer
local Reader = {}
Reader.__index = Reader

---@param tokens rille.template.Token[]
---@return rille.template.Reader
function reader.new(tokens)
  return setmetatable({ tokens = tokens, position = 1, token = tokens[1], depth = 0 }, Reader)
end

--- Moves on, and gives the value of the token passed.
---@return any
function Reader:take()
  local token = self.token
  self.position = math.min(self.position + 1, #self.tokens)
  self.token = self.tokens[self.position]
  return token.value
end

--- The spelling of the current token, or of one further on, if it is a name or a symbol.
---@param ahead? integer
---@return string?
function Reader:word(ahead)
  local token = self.tokens[self.position + (ahead or 0)]
  return token and (token.type == "name" or token.type == "symbol") and token.value or nil
end

--- Passes this name or symbol if it comes next.
---@param word string
---@return boolean
function Reader:accept(word)
  return self:word() == word and self:take() ~= nil
end

---@param format string
---@param ... any
---@return any nothing
function Reader:fail(format, ...)
  limits.line = self.token.line
  return limits.fail(format, ...)
end

---@param expected string
---@return any nothing
function Reader:unexpected(expected)
  local word = self:word()
  local found = word and check.describe(word) or self.token.type == "end" and "the end" or "a " .. self.token.type
  return self:fail("expected %s, found %s", expected, found)
end

---@param word string
function Reader:expect(word)
  if not self:accept(word) then
    self:unexpected('"' .. word .. '"')
  end
end

---@return string
function Reader:name()
  return self.token.type == "name" and self:take() or self:unexpected("a name")
end

--- Calls `parse` for each item of a list with commas, and passes the word that ends the list.
---@param closing string
---@param parse function
function Reader:each(closing, parse)
  while not self:accept(closing) do
    parse()
    if not self:accept(",") then
      return self:expect(closing)
    end
  end
end

--- Calls `parse` one level further in.
---@generic T
---@param parse fun(input: rille.template.Reader, argument: any): T
---@param argument? any
---@return T
function Reader:nested(parse, argument)
  self.depth = self.depth + 1
  if self.depth > limits.NESTING then
    self:fail("tags or expressions are nested more than %d levels deep", limits.NESTING)
  end
  local result = parse(self, argument)
  self.depth = self.depth - 1
  return result
end

return reader
