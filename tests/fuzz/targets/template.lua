-- An input is a template. It gets the variables of the specs' templates, and a conversation.
local json = require("rille.base.json")
local limits = require("rille.formats.jinja.limits")
local target = require("fuzz.target")
local template = require("rille.formats.jinja")

-- The full allowance takes minutes under the line hook. With a small one, a timeout shows work that is not paid for.
limits.STEPS = 2e5

local variables = json.read("tests/fixtures/templates/expected.json").variables
variables.messages = { { role = "user", content = " Hello " }, { role = "assistant", content = "<think>a</think>b" } }

local function run(input)
  local compiled = target.try(template.compile, input)
  if compiled then
    target.try(compiled.render, compiled, variables)
  end
  -- Nearly every mutation is a new syntax error. Kept, those would crowd out the templates that run.
  return compiled ~= nil
end

-- stylua: ignore
local VALUES = {
  "none", "true", "missing", "0", "-1", "0.5", "1e999", "(1e999 - 1e999)", "9007199254740991", "-9007199254740991",
  "''", "'%s{}'", "('a b' * 999)", "(s | safe)", "[]", "[[]]", "()", "{}", "range(999)", "namespace(a=1)", "loop",
  "range", "s.upper", "d.items()", "(xs | select)", "s", "d", "xs", "people", "numbers[5]", "huge",
}

local OPERANDS = { "()'[^']*'()", '()"[^"]*"()', "()%b[]()", "()%d[%d.]*()", "[{(,=] *()%a[%w_]*()", "| *()%a+()" }

return { run = run, mutate = target.swapping(OPERANDS, VALUES) }
