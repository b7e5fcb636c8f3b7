--- Compiles the tree of an expression to a Lua closure. No Lua source is ever made from a template.
local access = require("rille.formats.jinja.access")
local filters = require("rille.formats.jinja.filters")
local limits = require("rille.formats.jinja.limits")
local methods = require("rille.formats.jinja.methods")
local operators = require("rille.formats.jinja.operators")
local tables = require("rille.base.tables")
local tests = require("rille.formats.jinja.tests")
local values = require("rille.formats.jinja.values")

local expressions = {}

---@alias rille.template.Evaluate fun(scope: rille.template.Scope): rille.template.Value

--- Where the scope of a `set` or `filter` block holds the block's text. No name can be spelled like this.
expressions.CAPTURED = "(captured)"

local is_true = values.is_true

---@type table<string, fun(node: rille.template.Node, frame: rille.template.Frame): rille.template.Evaluate>
local COMPILERS = {}

---@param node rille.template.Node
---@param frame rille.template.Frame
---@return rille.template.Evaluate
function expressions.compile(node, frame)
  return frame:compile(COMPILERS, node)
end

---@param nodes rille.template.Node[]
---@param frame rille.template.Frame
---@return rille.template.Evaluate[]
local function compile_all(nodes, frame)
  return tables.map(nodes, expressions.compile, frame)
end

function COMPILERS.constant(node)
  local value = node.value
  return function()
    return value
  end
end

function COMPILERS.captured()
  return function(scope)
    return scope[expressions.CAPTURED]
  end
end

function COMPILERS.name(node, frame)
  local name, undefined = node.name, values.undefined(node.name)
  frame:note_read(name)
  return function(scope)
    repeat
      local value = scope[name]
      if value ~= nil then
        return value
      end
      scope = scope[1]
    until not scope
    return undefined
  end
end

function COMPILERS.list(node, frame)
  local items, kind = compile_all(node, frame), node.type
  return function(scope)
    local list = { kind = kind }
    for i = 1, #items do
      list[i] = items[i](scope)
    end
    return list
  end
end
COMPILERS.tuple = COMPILERS.list

function COMPILERS.dict(node, frame)
  local parts = compile_all(node, frame)
  return function(scope)
    local dict = values.dict()
    for i = 1, #parts, 2 do
      values.store(dict, parts[i](scope), parts[i + 1](scope))
    end
    return dict
  end
end

function COMPILERS.attribute(node, frame)
  local owner, name = expressions.compile(node[1], frame), node.name
  return function(scope)
    return access.attribute(owner(scope), name)
  end
end

function COMPILERS.item(node, frame)
  local owner, key = unpack(compile_all(node, frame))
  return function(scope)
    return access.item(owner(scope), key(scope))
  end
end

function COMPILERS.slice(node, frame)
  local owner, start, stop, step = unpack(compile_all(node, frame))
  return function(scope)
    return access.slice(owner(scope), start(scope), stop(scope), step(scope))
  end
end

---@param keywords rille.template.Dict
---@param name rille.template.Value
---@param value rille.template.Value
local function add_keyword(keywords, name, value)
  if keywords.map[values.need_string(name, "an argument's name")] ~= nil then
    limits.fail('the argument "%s" is repeated', values.string(name))
  end
  values.store(keywords, values.string(name), value)
end

---@param node rille.template.Node
---@param operands rille.template.Evaluate[]
---@param scope rille.template.Scope
---@return rille.template.Dict?
local function evaluate_keywords(node, operands, scope)
  local keywords = values.dict()
  for i, name in ipairs(node.keywords) do
    local value = operands[#operands - #node.keywords + i](scope)
    if name ~= "**" then
      add_keyword(keywords, name, value)
    elseif values.kind(value) ~= "dict" then
      limits.fail('cannot unpack %s with "**"', values.describe(value))
    else
      for _, pair in ipairs(values.pairs(value)) do
        add_keyword(keywords, pair[1], pair[2])
      end
    end
  end
  return #keywords.keys > 0 and keywords or nil
end

--- Compiles the operands from position `first` on to what gives the arguments and keywords of a call.
---@param node rille.template.Node
---@param operands rille.template.Evaluate[]
---@param first integer
---@return fun(scope: rille.template.Scope): rille.template.Value[], rille.template.Dict?
local function arguments_of(node, operands, first)
  local last, line, has_star = #operands - #node.keywords, node.line, node.has_star
  return function(scope)
    local arguments = {}
    for i = first, last do
      arguments[i - first + 1] = operands[i](scope)
    end
    if has_star then
      tables.extend(arguments, values.collect(table.remove(arguments)))
    end
    local keywords = last < #operands and evaluate_keywords(node, operands, scope) or nil
    limits.line = line
    return arguments, keywords
  end
end

---@param callee rille.template.Value
local function refuse_call(callee)
  if values.kind(callee) == "undefined" and methods.is_changing(callee.owner, callee.key) then
    limits.fail('the method "%s" is not allowed: a template cannot change a %s', callee.key, callee.owner)
  end
  limits.fail("cannot call %s", values.describe(callee))
end

function COMPILERS.call(node, frame)
  local operands = compile_all(node, frame)
  local evaluate_callee, evaluate_arguments = operands[1], arguments_of(node, operands, 2)
  -- Each enclosing tag and expression has a Lua call under way while the callee runs.
  local depth, line = frame.depth, node.line
  return function(scope)
    local callee = evaluate_callee(scope)
    local arguments, keywords = evaluate_arguments(scope)
    if values.kind(callee) ~= "function" then
      refuse_call(callee)
    end
    limits.enter(depth)
    local result = callee.call(arguments, keywords)
    limits.leave(depth)
    limits.line = line
    return result
  end
end

function COMPILERS.filter(node, frame)
  local library, name = node.type == "filter" and filters or tests, node.name
  -- As in Jinja, what a branch lacks matters only if the branch is taken.
  local call = library.calls[name] or frame.branches == 0 and library:need(name)
  local evaluate_arguments = arguments_of(node, compile_all(node, frame), 1)
  return function(scope)
    local arguments, keywords = evaluate_arguments(scope)
    return (call or library:need(name))(arguments, keywords)
  end
end
COMPILERS.test = COMPILERS.filter

function COMPILERS.sign(node, frame)
  local operand, factor = expressions.compile(node[1], frame), node.symbol == "-" and -1 or 1
  return function(scope)
    local value = operand(scope)
    if not values.number(value) then
      limits.fail("cannot apply %s to %s", node.symbol, values.describe(value))
    end
    return operators["*"](value, factor)
  end
end

COMPILERS["not"] = function(node, frame)
  local operand = expressions.compile(node[1], frame)
  return function(scope)
    return not is_true(operand(scope))
  end
end

COMPILERS["and"] = function(node, frame)
  local operands, decisive = compile_all(node, frame), node.type == "or"
  return function(scope)
    local value
    for i = 1, #operands do
      value = operands[i](scope)
      if is_true(value) == decisive then
        break
      end
    end
    return value
  end
end
COMPILERS["or"] = COMPILERS["and"]

function COMPILERS.arithmetic(node, frame)
  local operands, symbols = compile_all(node, frame), node.symbols
  return function(scope)
    local value = operands[1](scope)
    for i = 1, #symbols do
      value = operators[symbols[i]](value, operands[i + 1](scope))
    end
    return value
  end
end

function COMPILERS.comparison(node, frame)
  local operands, symbols = compile_all(node, frame), node.symbols
  return function(scope)
    local left = operands[1](scope)
    for i = 1, #symbols do
      local right = operands[i + 1](scope)
      if not operators[symbols[i]](left, right) then
        return false
      end
      left = right
    end
    return true
  end
end

function COMPILERS.conditional(node, frame)
  frame.branches = frame.branches + 1
  local chosen, condition, otherwise = unpack(compile_all(node, frame))
  frame.branches = frame.branches - 1
  return function(scope)
    return (is_true(condition(scope)) and chosen or otherwise)(scope)
  end
end

return expressions
