--- Tokens to a tree of statements. A statement's `cost` is the number of tokens that it may evaluate itself.
local expression_parser = require("rille.formats.jinja.expression_parser")
local reader = require("rille.formats.jinja.reader")

local parser = {}

local expression, tuple = expression_parser.expression, expression_parser.tuple

--- For each tag, what parses the rest of it, up to but not including the last "%}".
---@type table<string, fun(input: rille.template.Reader, node: rille.template.Node)>
local TAGS = {}

---@param input rille.template.Reader
---@return rille.template.Node
local function statement(input)
  local start = input.position
  ---@type rille.template.Node
  local node = { type = "text", line = input.token.line, cost = 0 }
  if input.token.type == "text" then
    node.text = input:take()
  elseif input:accept("{{") then
    node.type, node.value = "print", tuple(input, expression)
    input:expect("}}")
  else
    input:expect("{%")
    node.type = input:name()
    local is_stray = node.type:find("^end") or node.type == "else" or node.type == "elif"
    local refusal = is_stray and 'unexpected "%s"' or 'the tag "%s" is not supported'
    local parse = TAGS[node.type] or input:fail(refusal, node.type)
    parse(input, node)
    input:expect("%}")
  end
  node.cost = node.cost + input.position - start
  return node
end

--- Ends the current tag, and parses statements up to one of the tags in `ends`, whose name it passes.
---@param input rille.template.Reader
---@param owner rille.template.Node
---@param ends table<string, true>? besides the owner's own end tag
---@return rille.template.Node[] statements
---@return string tag
local function body(input, owner, ends)
  input:accept(":")
  input:expect("%}")
  local statements, start, closing = {}, input.position, "end" .. owner.type
  while input:word() ~= "{%" or input:word(1) ~= closing and not (ends and ends[input:word(1)]) do
    if input.token.type == "end" then
      input:fail('the "%s" of line %d is never closed by "%s"', owner.type, owner.line, closing)
    end
    statements[#statements + 1] = input:nested(statement)
  end
  owner.cost = owner.cost - (input.position - start)
  input:take()
  return statements, input:take()
end

TAGS["if"] = function(input, node)
  node.conditions, node.bodies = {}, {}
  local tag
  repeat
    table.insert(node.conditions, tuple(input, expression_parser.unconditional))
    node.bodies[#node.conditions], tag = body(input, node, { elif = true, ["else"] = true })
  until tag ~= "elif"
  node.otherwise = tag == "else" and body(input, node) or {}
end

TAGS["for"] = function(input, node)
  node.target = expression_parser.target(input)
  input:expect("in")
  node.value = tuple(input, expression_parser.unconditional)
  node.condition = input:accept("if") and expression(input)
  if input:word() == "recursive" then
    input:fail("recursive loops are not supported; use a macro")
  end
  local tag
  node.body, tag = body(input, node, { ["else"] = true })
  node.otherwise = tag == "else" and body(input, node)
end

--- Parses a block whose text goes through any filters that come next.
---@param input rille.template.Reader
---@param node rille.template.Node
---@param has_filter boolean whether a filter's name comes next, with no "|" before it
local function captured(input, node, has_filter)
  node.value = { type = "captured", line = node.line }
  while has_filter or input:accept("|") do
    node.value = expression_parser.filter(input, node.value)
    has_filter = false
  end
  node.body = body(input, node)
end

function TAGS.set(input, node)
  node.target = expression_parser.target(input)
  if input:accept("=") then
    node.value = tuple(input, expression)
  else
    captured(input, node, false)
  end
end

function TAGS.filter(input, node)
  captured(input, node, true)
end

function TAGS.with(input, node)
  node.targets, node.values = {}, {}
  while input:word() ~= "%}" and (#node.targets == 0 or input:accept(",")) do
    table.insert(node.targets, expression_parser.target(input))
    input:expect("=")
    table.insert(node.values, expression(input))
  end
  node.body = body(input, node)
end

function TAGS.macro(input, node)
  node.name, node.parameters, node.defaults = input:name(), {}, {}
  input:expect("(")
  input:each(")", function()
    table.insert(node.parameters, input:name())
    node.defaults[#node.parameters] = input:accept("=") and expression(input)
  end)
  node.body = body(input, node)
end

function TAGS.generation(input, node)
  node.body = body(input, node)
end

TAGS["break"] = function() end
TAGS["continue"] = function() end

---@param tokens rille.template.Token[]
---@return rille.template.Node[]
function parser.parse(tokens)
  local input, statements = reader.new(tokens), {}
  while input.token.type ~= "end" do
    statements[#statements + 1] = statement(input)
  end
  return statements
end

return parser
