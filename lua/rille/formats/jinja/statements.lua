--- Compiles a tree of statements to Lua closures.
local expressions = require("rille.formats.jinja.expressions")
local frames = require("rille.formats.jinja.frame")
local library = require("rille.formats.jinja.library")
local limits = require("rille.formats.jinja.limits")
local loop = require("rille.formats.jinja.loop")
local printing = require("rille.formats.jinja.printing")
local tables = require("rille.base.tables")
local values = require("rille.formats.jinja.values")

local statements = {}

--- Writes to `out`. What it returns tells the enclosing loop how to go on.
---@alias rille.template.Run fun(scope: rille.template.Scope, out: rille.template.Buffer): "break"|"continue"|nil

local put, is_true = limits.put, values.is_true

---@type table<string, fun(node: rille.template.Node, frame: rille.template.Frame): rille.template.Run>
local COMPILERS = {}

---@param nodes rille.template.Node[]
---@param frame rille.template.Frame
---@return rille.template.Run
local function compile_body(nodes, frame)
  local runs, lines, costs = {}, {}, {}
  for i, node in ipairs(nodes) do
    runs[i], lines[i], costs[i] = frame:compile(COMPILERS, node), node.line, node.cost
  end
  return function(scope, out)
    for i = 1, #runs do
      limits.line = lines[i]
      limits.spend(costs[i])
      local jump = runs[i](scope, out)
      if jump then
        return jump
      end
    end
  end
end

---@param node rille.template.Node
---@param frame rille.template.Frame
---@return fun(scope: rille.template.Scope, value: rille.template.Value)
local function compile_target(node, frame)
  local name = node.name
  if node.type == "name" then
    frame:note_set(name)
    return function(scope, value)
      scope[name] = value
    end
  elseif node.type == "attribute" then
    local evaluate_owner = expressions.compile(node[1], frame)
    return function(scope, value)
      local owner = evaluate_owner(scope)
      if values.kind(owner) ~= "namespace" then
        limits.fail('cannot set "%s" of %s: only a namespace can be changed', name, values.describe(owner))
      end
      values.store(owner, name, value)
    end
  end
  local assigns = tables.map(node, compile_target, frame)
  return function(scope, value)
    local items = values.iterate(value)
    if #items ~= #assigns then
      limits.fail("expected %d values to unpack, got %d", #assigns, #items)
    end
    for i, assign in ipairs(assigns) do
      assign(scope, items[i])
    end
  end
end

function COMPILERS.text(node)
  local text = node.text
  return function(_, out)
    put(out, text)
  end
end

function COMPILERS.print(node, frame)
  local evaluate = expressions.compile(node.value, frame)
  return function(scope, out)
    put(out, printing.str(evaluate(scope)))
  end
end

COMPILERS["if"] = function(node, frame)
  frame.branches = frame.branches + 1
  local conditions, bodies, lines = {}, {}, {}
  for i, condition in ipairs(node.conditions) do
    conditions[i], lines[i] = expressions.compile(condition, frame), condition.line
    bodies[i] = compile_body(node.bodies[i], frame)
  end
  local otherwise = compile_body(node.otherwise, frame)
  frame.branches = frame.branches - 1
  return function(scope, out)
    for i = 1, #conditions do
      limits.line = lines[i]
      if is_true(conditions[i](scope)) then
        return bodies[i](scope, out)
      end
    end
    return otherwise(scope, out)
  end
end

--- Compiles a body that has a scope of its own.
---@param nodes rille.template.Node[]
---@param inner rille.template.Frame
---@return rille.template.Run
local function compile_scoped(nodes, inner)
  local run = compile_body(nodes, inner)
  return function(scope, out)
    return run(inner:open(scope), out)
  end
end

--- Compiles a loop's `if` to what makes the test for its items.
---@param node rille.template.Node
---@param frame rille.template.Frame
---@return fun(scope: rille.template.Scope): fun(item: rille.template.Value): boolean
local function compile_loop_test(node, frame)
  local inner = frames.new(frame)
  local assign, condition = compile_target(node.target, inner), expressions.compile(node.condition, inner)
  -- `loop.last` runs the test from within any expression, and the test may read `last` of another loop.
  local levels = 4 + math.min(node.cost, limits.NESTING)
  return function(scope)
    local own = inner:open(scope)
    return function(item)
      limits.spend(node.cost)
      assign(own, item)
      limits.enter(levels)
      local is_kept = is_true(condition(own))
      limits.leave(levels)
      return is_kept
    end
  end
end

COMPILERS["for"] = function(node, frame)
  local evaluate = expressions.compile(node.value, frame)
  local make_test = node.condition and compile_loop_test(node, frame)
  local inner = frames.new(frame, true)
  local assign, run = compile_target(node.target, inner), compile_body(node.body, inner)
  local otherwise = node.otherwise and compile_scoped(node.otherwise, frames.new(frame))
  return function(scope, out)
    local state = loop.new(values.iterate(evaluate(scope)), make_test and make_test(scope) or nil)
    local has_finished_a_turn = false
    for item in loop.advance, state do
      limits.line = node.line
      limits.spend(node.cost)
      local turn = inner:open(scope)
      turn.loop = state
      assign(turn, item)
      local jump = run(turn, out)
      if jump == "break" then
        break
      end
      has_finished_a_turn = has_finished_a_turn or not jump
    end
    -- Jinja also takes `else` when every turn ended in `break` or `continue`.
    return otherwise and not has_finished_a_turn and otherwise(scope, out) or nil
  end
end

COMPILERS["break"] = function(node, frame)
  if not frame.in_loop then
    limits.fail('"%s" is outside a loop', node.type)
  end
  return function()
    return node.type
  end
end
COMPILERS["continue"] = COMPILERS["break"]

--- Compiles a block whose text goes through filters, and then to `use`.
---@param node rille.template.Node
---@param frame rille.template.Frame
---@param use fun(scope: rille.template.Scope, value: rille.template.Value, out: rille.template.Buffer)
---@return rille.template.Run
local function compile_capture(node, frame, use)
  local inner = frames.new(frame)
  local run, evaluate = compile_body(node.body, inner), expressions.compile(node.value, inner)
  return function(scope, out)
    local own, captured = inner:open(scope), limits.buffer()
    local jump = run(own, captured)
    if not jump then
      own[expressions.CAPTURED] = table.concat(captured)
      use(scope, evaluate(own), out)
    end
    return jump
  end
end

function COMPILERS.set(node, frame)
  if node.body then
    return compile_capture(node, frame, compile_target(node.target, frame))
  end
  local evaluate, assign = expressions.compile(node.value, frame), compile_target(node.target, frame)
  return function(scope)
    assign(scope, evaluate(scope))
  end
end

function COMPILERS.filter(node, frame)
  return compile_capture(node, frame, function(_, value, out)
    put(out, values.need_string(value, "the result of a filter block"))
  end)
end

function COMPILERS.with(node, frame)
  local evaluates, inner = tables.map(node.values, expressions.compile, frame), frames.new(frame)
  local assigns = tables.map(node.targets, compile_target, inner)
  local run = compile_body(node.body, inner)
  return function(scope, out)
    local own = inner:open(scope)
    for i, assign in ipairs(assigns) do
      assign(own, evaluates[i](scope))
    end
    return run(own, out)
  end
end

function COMPILERS.generation(node, frame)
  return compile_scoped(node.body, frames.new(frame, false))
end

function COMPILERS.macro(node, frame)
  frame:note_set(node.name)
  local inner, what = frames.new(frame, false), ('the macro "%s"'):format(node.name)
  local names, positions, defaults = node.parameters, {}, {}
  for i, name in ipairs(names) do
    inner:note_set(name)
    positions[name] = i
    defaults[i] = node.defaults[i] and expressions.compile(node.defaults[i], inner)
  end
  local run = compile_body(node.body, inner)
  for _, name in ipairs({ "varargs", "kwargs" }) do
    if not positions[name] and (inner.is_set_first[name] == false or inner.read_within[name]) then
      limits.line = node.line
      limits.fail('"%s" in a macro is not supported', name)
    end
  end
  return function(scope)
    scope[node.name] = values.callable(function(arguments, keywords)
      if #arguments > #names then
        limits.fail("too many arguments for %s", what)
      elseif keywords then
        library.place_keywords(what, positions, arguments, keywords)
      end
      limits.spend(2 * node.cost)
      local own, out = inner:open(scope), limits.buffer()
      for i, name in ipairs(names) do
        own[name] = arguments[i] == nil and values.undefined(name) or arguments[i]
      end
      for i, name in ipairs(names) do
        if arguments[i] == nil and defaults[i] then
          own[name] = defaults[i](own)
        end
      end
      run(own, out)
      return table.concat(out)
    end)
  end
end

--- The function that renders a whole template from the scope of the caller's variables.
---@param nodes rille.template.Node[]
---@return rille.template.Run
function statements.compile(nodes)
  return compile_scoped(nodes, frames.new())
end

return statements
