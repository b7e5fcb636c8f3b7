-- refuses(text, fn, ...): the call must raise bad input, not a fault in code, with `text` in its message.
local assert = require("luassert")
local errors = require("rille.base.errors")
local gpu = require("rille.tensor.gpu")

return function(expected, fn, ...)
  local ok, message = pcall(fn, ...)
  if ok then
    ok, message = pcall(gpu.block) -- a GPU tells of bad contents only when it is waited for
  end
  assert.is_false(ok, "nothing was raised; expected: " .. expected)
  assert.matches(expected, message, 1, true)
  assert.equal(1, errors.status(message))
  return message
end
