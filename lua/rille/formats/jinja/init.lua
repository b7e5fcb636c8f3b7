--- `rille.template`: the part of Jinja that chat templates use, rendered as transformers renders it.
local check = require("rille.base.check")
local globals = require("rille.formats.jinja.globals")
local inputs = require("rille.formats.jinja.inputs")
local lexer = require("rille.formats.jinja.lexer")
local limits = require("rille.formats.jinja.limits")
local parser = require("rille.formats.jinja.parser")
local statements = require("rille.formats.jinja.statements")

local template = {}

--- A compiled template, which can be rendered any number of times.
---@class rille.Template
---@field package name string
---@field package run rille.template.Run
local Template = { __name = "template" }
Template.__index = Template

--- Compiles a template, which need not be trusted.
---@param source string
---@param name? string what messages call it, such as its file's path
---@return rille.Template
function template.compile(source, name)
  check.type(source, "string", "template.compile: the source")
  name = name == nil and "template" or check.type(name, "string", "template.compile: the name") --[[@as string]]
  limits.begin(name)
  if #source > limits.SOURCE_BYTES then
    limits.fail("the template is longer than %d MiB", limits.SOURCE_BYTES / 2 ^ 20)
  end
  return setmetatable({ name = name, run = statements.compile(parser.parse(lexer.tokens(source))) }, Template)
end

--- The template's text for these variables, which it leaves unchanged. A nil is undefined, a whole number is an int
--- unless it was decoded as a float, and a dict has the order of `json.keys`.
---@param variables? table<string, any> whatever `json.encode` takes; `json.null` is none
---@return string
function Template:render(variables)
  check.self(self, Template, "render")
  variables = variables == nil and {} or check.type(variables, "table", "render: the variables") --[[@as table]]
  limits.begin(self.name)
  local out = limits.buffer()
  self.run(inputs.scope(variables, globals), out)
  return table.concat(out)
end

return template
