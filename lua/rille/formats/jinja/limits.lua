--- What a template may use, and where it is when it fails. Compiling and rendering never yield, so one set of
--- counters serves every template.
local errors = require("rille.base.errors")

local limits = {
  SOURCE_BYTES = 2 ^ 20,
  TOKENS = 1e5,
  -- Of tags and expressions within one another.
  NESTING = 200,
  -- Of loops, macros and other scopes within one another.
  SCOPES = 32,
  -- Of macro calls and of values within values. Lua's own stack ends at a few times this.
  DEPTH = 1000,
  -- A step is about the work of evaluating one token.
  STEPS = 5e7,
  STRING_BYTES = 2 ^ 25,
  ITEMS = 2 ^ 21,
  MEMORY_BYTES = 2 ^ 27,
  ---@type integer? the line being compiled or rendered
  line = nil,
}

local STEPS_PER_ITEM = 4
local STEPS_PER_COPIED_BYTE = 1 / 32
local STEPS_BETWEEN_CHECKS = 2 ^ 18

local name, depth, spent, until_check, memory_at_start = "", 0, 0, 0, 0

--- Starts compiling or rendering the template of this name.
---@param template_name string
function limits.begin(template_name)
  name, depth, spent, until_check = template_name, 0, 0, STEPS_BETWEEN_CHECKS
  memory_at_start = collectgarbage("count") * 1024
  limits.line = nil
end

--- Raises bad input at the template's current line.
---@param format string
---@param ... any
---@return any nothing so that callers can write `return limits.fail(...)`
function limits.fail(format, ...)
  errors.raise("%s%s: %s", name, limits.line and ":" .. limits.line or "", format:format(...))
end

---@return number
local function memory_used()
  return collectgarbage("count") * 1024 - memory_at_start
end

local function check_totals()
  spent = spent + STEPS_BETWEEN_CHECKS - until_check
  until_check = STEPS_BETWEEN_CHECKS
  if spent > limits.STEPS then
    limits.fail("the template takes more than %d steps", limits.STEPS)
  end
  -- Waiting for twice the limit keeps full collections rare.
  if memory_used() > 2 * limits.MEMORY_BYTES then
    collectgarbage()
    if memory_used() > limits.MEMORY_BYTES then
      limits.fail("the template holds more than %d MiB of memory", limits.MEMORY_BYTES / 2 ^ 20)
    end
  end
end

---@param steps number
local function spend(steps)
  until_check = until_check - steps
  if until_check < 0 then
    check_totals()
  end
end
limits.spend = spend

--- Pays for copying, searching or comparing this many bytes in C.
---@param count number
function limits.bytes(count)
  spend(count * STEPS_PER_COPIED_BYTE)
end

--- Pays for making or visiting a list of this many items.
---@param count number
---@param existing? integer how many items the list has already
function limits.items(count, existing)
  if count + (existing or 0) > limits.ITEMS then
    limits.fail("a list would have more than %d items", limits.ITEMS)
  end
  spend(count * STEPS_PER_ITEM)
end

--- Pays for a string of this size, before it is made.
---@param size number
---@param existing? integer how many bytes the string has already
function limits.string(size, existing)
  if size + (existing or 0) > limits.STRING_BYTES then
    limits.fail("a string would be longer than %d MiB", limits.STRING_BYTES / 2 ^ 20)
  end
  spend(1 + size * STEPS_PER_COPIED_BYTE)
end

---@param levels integer
function limits.enter(levels)
  depth = depth + levels
  if depth > limits.DEPTH then
    limits.fail("macro calls or values are nested more than %d levels deep", limits.DEPTH)
  end
end

---@param levels integer
function limits.leave(levels)
  depth = depth - levels
end

---@class rille.template.Buffer the pieces of a string, for `table.concat`
---@field count integer
---@field size integer
---@field [integer] string

---@return rille.template.Buffer
function limits.buffer()
  return { count = 0, size = 0 }
end

---@param buffer rille.template.Buffer
---@param piece string
function limits.put(buffer, piece)
  limits.string(#piece, buffer.size)
  local count = buffer.count + 1
  buffer[count] = piece
  buffer.count = count
  buffer.size = buffer.size + #piece
end

return limits
