--- Tokens to the tree of an expression. A node has a `type` and a `line`, and lists its operands from 1.
local values = require("rille.formats.jinja.values")

local parser = {}

---@class rille.template.Node
---@field type string
---@field line integer
---@field [integer] rille.template.Node
---@field [string] any

local CONSTANTS =
  { ["true"] = true, True = true, ["false"] = false, False = false, none = values.none, None = values.none }

-- Jinja's precedence, which is not Python's: `~` binds tighter than `+`, `**` groups from the left and binds looser
-- than a sign, and filters and tests bind tighter than them all.
local NOT, COMPARISON = 3, 4
---@type table<string, integer>
local PRECEDENCE = {}
for level, words in ipairs({ "or", "and", "", "== != < <= > >= in", "+ -", "~", "* / // %", "**" }) do
  for word in words:gmatch("%S+") do
    PRECEDENCE[word] = level
  end
end
PRECEDENCE["not in"] = COMPARISON

---@param input rille.template.Reader
---@param node_type string
---@param fields table
---@return rille.template.Node
local function node(input, node_type, fields)
  fields.type, fields.line = node_type, input.token.line
  return fields
end

---@param input rille.template.Reader
---@return rille.template.Node
local function literal_or_name(input)
  local token = input.token
  local result = node(input, "constant", { value = token.value })
  if token.type == "name" then
    result.value = CONSTANTS[token.value]
    result.type, result.name = result.value == nil and "name" or "constant", token.value
  elseif token.type ~= "string" and token.type ~= "number" then
    input:unexpected("an expression")
  end
  local pieces = { input:take() }
  while token.type == "string" and input.token.type == "string" do
    pieces[#pieces + 1] = input:take()
  end
  result.value = #pieces > 1 and table.concat(pieces) or result.value
  return result
end

---@param input rille.template.Reader
---@return rille.template.Node
local function primary(input)
  local result = node(input, "tuple", {})
  if input:accept("(") then
    result = input:word() == ")" and result or parser.tuple(input, parser.expression)
    input:expect(")")
  elseif input:accept("[") then
    result.type = "list"
    input:each("]", function()
      result[#result + 1] = parser.expression(input)
    end)
  elseif input:accept("{") then
    result.type = "dict"
    input:each("}", function()
      result[#result + 1] = parser.expression(input)
      input:expect(":")
      result[#result + 1] = parser.expression(input)
    end)
  else
    return literal_or_name(input)
  end
  return result
end

--- Adds the arguments in brackets, if any, to a call, a filter or a test. The last operands have `keywords` as names,
--- "**" for a dict to unpack. If `has_star`, the operand before them is a list to unpack.
---@param input rille.template.Reader
---@param call rille.template.Node
---@return rille.template.Node call
local function with_arguments(input, call)
  local keywords = {}
  call.keywords = keywords
  if input:accept("(") then
    input:each(")", function()
      if input:accept("**") then
        keywords[#keywords + 1] = "**"
      elseif input:word(1) == "=" then
        keywords[#keywords + 1] = input:name()
        input:take()
      elseif #keywords > 0 or call.has_star then
        input:fail('a positional argument cannot follow a keyword argument or "*"')
      else
        call.has_star = input:accept("*")
      end
      call[#call + 1] = parser.expression(input)
    end)
  end
  return call
end

--- What follows an opening square bracket.
---@param input rille.template.Reader
---@param owner rille.template.Node
---@return rille.template.Node
local function subscript(input, owner)
  local result, none = node(input, "item", { owner }), node(input, "constant", { value = values.none })
  result[2] = input:word() == ":" and none or parser.expression(input)
  for i = 3, 4 do
    if input:accept(":") then
      result.type, result[4] = "slice", none
      result[i] = (input:word() == ":" or input:word() == "]") and none or parser.expression(input)
    end
  end
  input:expect("]")
  return result
end

---@param input rille.template.Reader
---@param result rille.template.Node
---@return rille.template.Node
local function with_suffixes(input, result)
  while true do
    if input:accept(".") then
      if type(input.token.value) == "number" then
        result = node(input, "item", { result, literal_or_name(input) })
      else
        result = node(input, "attribute", { result })
        result.name = input:name()
      end
    elseif input:accept("[") then
      result = subscript(input, result)
    elseif input:word() == "(" then
      result = with_arguments(input, node(input, "call", { result }))
    else
      return result
    end
  end
end

--- A filter's name and arguments.
---@param input rille.template.Reader
---@param operand rille.template.Node
---@return rille.template.Node
function parser.filter(input, operand)
  local result = node(input, "filter", { operand })
  result.name = input:name()
  return with_arguments(input, result)
end

local NOT_AN_ARGUMENT = { ["else"] = true, ["and"] = true, ["or"] = true }

--- What follows `is`. One argument may come without brackets, as in `is divisibleby 3`.
---@param input rille.template.Reader
---@param operand rille.template.Node
---@return rille.template.Node
local function test(input, operand)
  local is_negated, result = input:accept("not"), node(input, "test", { operand })
  result.name = input:name()
  local word = input:word()
  with_arguments(input, result)
  if word == "[" or word == "{" or word ~= "(" and input.token.type ~= "symbol" and not NOT_AN_ARGUMENT[word] then
    result[2] = with_suffixes(input, primary(input))
  end
  return is_negated and node(input, "not", { result }) or result
end

---@param input rille.template.Reader
---@return rille.template.Node
local function signed(input)
  if input:word() == "-" or input:word() == "+" then
    local result = node(input, "sign", {})
    result.symbol = input:take()
    result[1] = input:nested(signed)
    return result
  end
  return with_suffixes(input, primary(input))
end

---@param input rille.template.Reader
---@return rille.template.Node
local function filtered(input)
  local result = signed(input)
  while true do
    if input:accept("|") then
      result = parser.filter(input, result)
    elseif input:accept("is") then
      result = test(input, result)
    else
      return result
    end
  end
end

--- Operators of this precedence and tighter. A run of one precedence becomes one node, with `symbols` between operands.
---@param input rille.template.Reader
---@param lowest integer
---@return rille.template.Node
local function operation(input, lowest)
  local result, run_level
  if lowest <= NOT and input:accept("not") then
    result = node(input, "not", { input:nested(operation, NOT) })
  else
    result = filtered(input)
  end
  while true do
    local symbol = input:word() == "not" and input:word(1) == "in" and "not in" or input:word()
    local level = PRECEDENCE[symbol]
    if not level or level < lowest then
      return result
    elseif level ~= run_level then
      local node_type = level < NOT and symbol or level == COMPARISON and "comparison" or "arithmetic"
      result, run_level = node(input, node_type, { result, symbols = {} }), level
    end
    input:accept("not")
    input:take()
    table.insert(result.symbols, symbol)
    result[#result + 1] = input:nested(operation, level + 1)
  end
end

--- An expression that stops before `if`.
---@param input rille.template.Reader
---@return rille.template.Node
function parser.unconditional(input)
  return input:nested(operation, 1)
end

---@param input rille.template.Reader
---@return rille.template.Node
function parser.expression(input)
  local result = parser.unconditional(input)
  while input:accept("if") do
    result = node(input, "conditional", { result, parser.unconditional(input) })
    result[3] = input:accept("else") and input:nested(parser.expression)
      or node(input, "constant", { value = values.undefined() })
  end
  return result
end

local TUPLE_ENDS = { ["}}"] = true, ["%}"] = true, [")"] = true, ["in"] = true }

--- One item, or a tuple of them if there is a comma.
---@param input rille.template.Reader
---@param parse_item fun(input: rille.template.Reader): rille.template.Node
---@return rille.template.Node
function parser.tuple(input, parse_item)
  local result = node(input, "tuple", { parse_item(input) })
  if input:word() ~= "," then
    return result[1]
  end
  while input:accept(",") and not TUPLE_ENDS[input:word()] do
    result[#result + 1] = parse_item(input)
  end
  return result
end

---@param input rille.template.Reader
---@return rille.template.Node
local function target_item(input)
  if input:accept("(") then
    local result = input:nested(parser.target)
    input:expect(")")
    return result
  end
  local result = CONSTANTS[input:word()] == nil and node(input, "name", {}) or input:unexpected("a name")
  result.name = input:name()
  if input:accept(".") then
    result = node(input, "attribute", { result, name = input:name() })
  end
  return result
end

--- What can be assigned to: a name, a namespace's attribute, or a tuple of these.
---@param input rille.template.Reader
---@return rille.template.Node
function parser.target(input)
  return parser.tuple(input, target_item)
end

return parser
