local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local limits = require("rille.formats.jinja.limits")
local template = require("rille.formats.jinja")

local FOLDER = "tests/fixtures/templates/"

local function render(source, variables)
  return template.compile(source, "chat.jinja"):render(variables)
end

-- The message of a template that is refused as bad input, rather than by a fault in our code.
local function refusal(source, variables)
  local ok, message = pcall(render, source, variables)
  assert(not ok, "not refused: " .. source:sub(1, 200))
  assert.equal(1, errors.status(message), message)
  return message:match("chat%.jinja.*") or message
end

describe("templates render as Jinja does in transformers:", function()
  local expected = json.read(FOLDER .. "expected.json")

  local function compare(source, variables, text)
    if text == json.null then
      assert.matches("^chat%.jinja:%d+: ", refusal(source, variables))
    else
      assert.equal(text, render(source, variables), source)
    end
  end

  for _, topic in ipairs(json.keys(expected.topics)) do
    it(topic, function()
      for _, case in ipairs(expected.topics[topic]) do
        compare(case.template, expected.variables, case.text)
      end
    end)
  end

  for _, chat in ipairs(expected.chats) do
    it("the conversation " .. chat.name, function()
      for file, text in pairs(chat.texts) do
        compare(fs.read(FOLDER .. file), chat.variables, text)
      end
    end)
  end
end)

describe("template variables", function()
  it("may be plain tables, whose keys go in sorted order", function()
    local value = { b = { 1, 2.5, json.null }, a = true, c = {}, d = json.array() }
    assert.equal('{"a": true, "b": [1, 2.5, null], "c": {}, "d": []}', render("{{ v | tojson }}", { v = value }))
    assert.equal("inf 1e+300", render("{{ a }} {{ b }}", { a = math.huge, b = 1e300 }))
  end)

  it("are read anew for each rendering, and nothing is left over from the last", function()
    local compiled = template.compile("{{ kept }}{% set kept = 1 %}{% set xs = xs + [0] %}{{ xs }}")
    local variables = { xs = { 1 } }
    assert.equal("[1, 0]", compiled:render(variables))
    assert.same({ xs = { 1 } }, variables)
    variables.xs[2] = 2
    assert.equal("[1, 2, 0]", compiled:render(variables))
  end)

  it("may hold bytes that are not UTF-8, which pass through whole", function()
    local s = "\128\191a\226\130 \255\240\159"
    assert.equal(s:rep(4), render("{{ s }}{{ s | list | join }}{{ s[:2] + s[2:] }}{{ s | trim | lower }}", { s = s }))
  end)

  it("are refused by place if they are not data", function()
    local cycle = {}
    cycle.again = cycle
    assert.matches('v[1]["f"] is a function', refusal("", { v = { { f = print } } }), 1, true)
    assert.matches("the variable v is neither a list", refusal("", { v = { 1, nil, 3 } }))
    assert.matches("the variable v is neither a list", refusal("", { v = json.array({ 1, x = 2 }) }))
    assert.matches("contains itself", refusal("", { v = cycle }))
    assert.matches("must be a table of names", refusal("", { { role = "user" } }))
    assert.matches("the variables must be a table", refusal("", "messages"))
  end)
end)

describe("strftime_now", function()
  it("gives the local date", function()
    local before, text, after = os.date("%d %b %Y"), render("{{ strftime_now('%d %b %Y') }}"), os.date("%d %b %Y")
    assert.is_true(text == before or text == after)
  end)
end)

describe("a refusal names the cause and the line:", function()
  for _, case in ipairs({
    { "{% include 'other' %}", 'the tag "include" is not supported' },
    { "{% call m() %}{% endcall %}", 'the tag "call" is not supported' },
    { "{% for x in y recursive %}{% endfor %}", "recursive loops are not supported; use a macro" },
    { "{% macro m() %}{{ varargs }}{% endmacro %}", '"varargs" in a macro is not supported' },
    { "{{ 'a' | wordwrap }}", 'the filter "wordwrap" is not supported' },
    { "{% if true %}{{ 1 is filter }}{% endif %}", 'the test "filter" is not supported' },
    { "{{ 'a'.zfill(3) }}", 'the string method "zfill" is not supported' },
    { "{{ lipsum() }}", 'the function "lipsum" is not supported' },
    { "{{ '%e' % 1.0 }}", 'the format "%e" is not supported' },
    { "{{ 2 ** 53 }}", "integers of 2^53 and beyond are not supported" },
    { "{{ [1] | select }}", "printing a generator is not supported" },
    { "{{ [].append(1) }}", 'the method "append" is not allowed: a template cannot change a list' },
    { "{{ 'a' + {}.content }}", 'cannot apply + to a string and "content", which is undefined in the dict' },
    { "{{ turn.role }}", 'cannot read "role" of "turn", which is undefined' },
    { "{{ raise_exception('100% wrong') }}", "100% wrong" },
    { "{{ 1 +* 2 }}", 'expected an expression, found "*"' },
    { "{% if x %}", 'the "if" of line 4 is never closed by "endif"' },
  }) do
    it(case[1], function()
      assert.equal("chat.jinja:4: " .. case[2], refusal("{# one\ntwo #}\r\n{{ 'three' -}}\n" .. case[1]))
    end)
  end

  it("within a macro, after one, and in a later branch", function()
    local macro = "{% macro m(x) %}\n{{ 1 / x }}\n{% endmacro %}\n"
    assert.equal("chat.jinja:2: division by zero", refusal(macro .. "{{ m(0) }}"))
    assert.matches("^chat.jinja:4: ", refusal(macro .. "{{ m(1) + 1 }}"))
    assert.matches("^chat.jinja:3: ", refusal("{% if false %}\n\n{% elif 1 / 0 %}{% endif %}"))
  end)
end)

describe("an untrusted template", function()
  local defaults = { STEPS = limits.STEPS, MEMORY_BYTES = limits.MEMORY_BYTES }
  after_each(function()
    limits.STEPS, limits.MEMORY_BYTES = defaults.STEPS, defaults.MEMORY_BYTES
  end)

  it("sees neither Lua's globals nor metatables nor the fields of our own values", function()
    local secret = setmetatable({}, { __index = { hidden = "x" } })
    local source = "{{ _G }}{{ os }}{{ load }}{{ 'a'.rep }}{{ 'a'.__index }}{{ 'a'.__class__ }}{{ t.hidden }}"
      .. "{{ t.map }}{{ [1].kind }}{{ range.call }}{{ none['kind'] }}{{ 1.5.value }}"
      .. "{% for x in [1] %}{{ loop.items }}{% endfor %}"
    assert.equal("", render(source, { t = secret }))
  end)

  local DOUBLED = "{% set n = namespace(a=[1]) %}{% for _ in range(80) %}{% set n.a = [n.a, n.a] %}{% endfor %}"
  local function forever(body)
    return "{% set s = 'a' * 99999 %}{% set xs = range(9999) | list %}"
      .. "{% for _ in xs %}{% for _ in xs %}"
      .. body
      .. "{% endfor %}{% endfor %}"
  end

  it("cannot run for ever", function()
    assert.matches("more than 50000000 steps", refusal(forever("")))
    limits.STEPS = 5e5
    for _, source in ipairs({
      "{% macro m(k) %}{{ m(k - 1) ~ m(k - 1) if k }}{% endmacro %}{{ m(60) }}",
      DOUBLED .. "{{ n.a == n.a }}",
      DOUBLED .. "{{ n.a }}",
      DOUBLED .. "{{ n.a | tojson }}",
      "{{ 'a' * 99999 ~ 'b' in 'a' * 999999 }}",
    }) do
      assert.matches("steps", refusal(source))
    end
    local costly = "s|length s|upper s.title() s[1:] s[-1] s.strip('a') s.split() s.splitlines() s.isalpha() s|tojson "
      .. "s|float s<s s~s s.format() s%() s.count('a') xs|sort xs|join xs|max xs|sum xs==xs xs[1:] xs+xs xs.index(9998)"
    for expression in costly:gmatch("%S+") do
      local source = forever("{% set _ = " .. expression .. " %}{% break %}")
      assert.matches("steps", refusal(source))
    end
  end)

  it("cannot fill memory", function()
    for _, source in ipairs({
      "{{ 'a' * 10 ** 12 }}",
      "{% set n = namespace(s='a') %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
      "{% set s = 'a' * 99999 %}{{ s.replace('a', s) }}",
      "{% set s = 'a' * 99999 %}{{ s.join(s) }}",
      "{{ '%9999999999d' % 1 }}",
      "{{ [1] | tojson(indent=10 ** 12) }}",
      forever("{{ s }}"),
    }) do
      assert.matches("longer than 32 MiB", refusal(source))
    end
    assert.matches("more than 2097152 items", refusal("{{ [1] * 10 ** 12 }}"))
    limits.MEMORY_BYTES = 2 ^ 23
    collectgarbage()
    local hoard = "{% set n = namespace(a=[]) %}" .. forever("{% set n.a = [n.a, s ~ loop.index] %}")
    assert.matches("more than 8 MiB of memory", refusal(hoard))
  end)

  it("cannot overflow the stack", function()
    local deep_value = "{% set n = namespace(a=[]) %}{% for _ in range(9999) %}{% set n.a = [n.a] %}{% endfor %}"
    for _, source in ipairs({
      "{{ " .. ("("):rep(9999) .. (")"):rep(9999) .. " }}",
      "{{ " .. ("not "):rep(9999) .. "1 }}",
      "{{ " .. ("-"):rep(9999) .. "1 }}",
      "{{ 1" .. ("|abs"):rep(9999) .. " }}",
      "{{ " .. ("1 if 0 else "):rep(9999) .. "1 }}",
      "{% set " .. ("("):rep(9999) .. (")"):rep(9999) .. " %}",
      ("{% if 1 %}"):rep(9999),
      ("{% with %}"):rep(40) .. ("{% endwith %}"):rep(40),
      "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
      "{% macro m(a=m()) %}{% endmacro %}{{ m() }}",
      "{% macro m() %}{{ m()" .. ("|trim"):rep(190) .. " }}{% endmacro %}{{ m() }}",
      "{% macro m() %}"
        .. ("{% for _ in [1] %}"):rep(30)
        .. "{{ m() }}"
        .. ("{% endfor %}"):rep(30)
        .. "{% endmacro %}{{ m() }}",
      "{% set n = namespace() %}{% for x in range(9999) if x == 0 or n.l.last %}{% set n.l = loop %}{% endfor %}",
      "{{ 'a' | map(" .. ("'map', "):rep(999) .. "'trim') | list }}",
      deep_value .. "{{ n.a }}",
      deep_value .. "{{ n.a | tojson }}",
      deep_value .. "{{ n.a < [n.a] }}",
    }) do
      assert.matches("levels deep", refusal(source))
    end
  end)

  it("cannot be of any length", function()
    assert.equal("chat.jinja: the template is longer than 1 MiB", refusal(("a"):rep(2 ^ 20 + 1)))
    assert.equal("chat.jinja:1: the template has more than 100000 tokens", refusal(("{{a}}"):rep(40000)))
  end)
end)

describe("a long conversation", function()
  it("is well within the limits", function()
    local messages, content = {}, ("word "):rep(400)
    for i = 1, 2000 do
      messages[i] = { role = i % 2 == 1 and "user" or "assistant", content = content }
    end
    local text = render(fs.read(FOLDER .. "agent.jinja"), { messages = messages, tools = json.null })
    assert.equal(2000 * 400, select(2, text:gsub("word", "")))
  end)
end)
