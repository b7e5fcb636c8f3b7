--- The functions that every template can name: Jinja's and those that transformers adds.
local async = require("rille.base.async")
local library = require("rille.formats.jinja.library")
local limits = require("rille.formats.jinja.limits")
local printing = require("rille.formats.jinja.printing")
local text = require("rille.formats.jinja.text")
local values = require("rille.formats.jinja.values")

local functions = library.new("function")

local LONGEST_MESSAGE = 1000
-- As in Jinja's sandbox.
local LONGEST_RANGE = 100000

functions:define("raise_exception(message)", function(message)
  message = printing.str(message)
  local shown = message:sub(1, text.offset(message, LONGEST_MESSAGE))
  limits.fail("%s%s", shown, shown == message and "" or "...")
end)

functions:define("strftime_now(format)", function(format)
  local now = async.state().template_time or os.time()
  return text.translate(values.need_string(format, "the format"), "%%[-_0^]?[%a%%]", function(directive)
    limits.spend(100)
    if directive == "%f" then
      limits.fail("strftime_now: %%f is not supported")
    end
    -- Python's `datetime.now()` knows no time zone.
    return directive:find("[zZ]") and "" or os.date(directive, now) --[[@as string]]
  end)
end)

functions:define("range(start, stop?, step?)", function(start, stop, step)
  if stop == nil then
    start, stop = 0, start
  end
  start, stop = values.need_int(start, "the start of a range"), values.need_int(stop, "the end of a range")
  step = step == nil and 1 or values.need_int(step, "the step of a range")
  local count = step ~= 0 and math.max(math.ceil((stop - start) / step), 0) or limits.fail("a range cannot step by 0")
  if count > LONGEST_RANGE then
    limits.fail("a range cannot have more than %d items", LONGEST_RANGE)
  end
  limits.spend(16 + count)
  local range =
    { kind = "range", text = (step == 1 and "range(%d, %d)" or "range(%d, %d, %d)"):format(start, stop, step) }
  for i = 1, count do
    range[i] = start + (i - 1) * step
  end
  return range
end)

---@param dict rille.template.Dict
---@param source rille.template.Value a dict, or pairs
local function update(dict, source)
  for _, pair in ipairs(values.kind(source) == "dict" and values.pairs(source) or values.collect(source)) do
    pair = values.iterate(pair)
    if #pair ~= 2 then
      limits.fail("a dict is made of pairs, got %d items", #pair)
    end
    values.store(dict, pair[1], pair[2])
  end
end

for _, name in ipairs({ "dict", "namespace" }) do
  functions:define(name .. "(...)", function(arguments, keywords)
    if #arguments > 1 then
      limits.fail('too many arguments for the function "%s"', name)
    end
    local dict = values.dict()
    for _, source in ipairs(arguments) do
      update(dict, source)
    end
    for _, key in ipairs(keywords and keywords.keys or {}) do
      values.store(dict, key, keywords.map[key])
    end
    dict.kind = name
    return dict
  end)
end

for _, name in ipairs({ "cycler", "joiner", "lipsum" }) do
  functions:define(name .. "(...)", function()
    limits.fail('the function "%s" is not supported', name)
  end)
end

---@type rille.template.Scope
local globals = {}
for name, call in pairs(functions.calls) do
  globals[name] = values.callable(call)
end
return globals
