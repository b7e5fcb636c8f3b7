--- Lua values between ranks: numbers, strings, tables, JSON values and tensors. Functions and the like are left out.
local buffer = require("string.buffer")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local handle = require("rille.tensor.handle")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local shape = require("rille.base.json.shape")

local messages = {}

local PLAIN = { number = true, string = true, boolean = true }
--- Keys that say what a table stands for.
local NULL, TENSOR, SHAPE = "\0null", "\0tensor", "\0shape"

--- A copy that LuaJIT's serialiser takes.
---@param value any
---@param inside table<table, boolean> the tables that it is part of
---@return any
local function flatten(value, inside)
  if PLAIN[type(value)] then
    return value
  elseif value == shape.null then
    return { [NULL] = true }
  elseif handle.is_tensor(value) then
    return { [TENSOR] = scope(raw.bytes_of, value), value._shape, value._dtype }
  elseif type(value) ~= "table" or inside[value] then
    return nil
  end
  local copy = { [SHAPE] = flatten(shape.of(value), inside) }
  inside[value] = true
  for key, item in pairs(value) do
    if PLAIN[type(key)] then
      copy[key] = flatten(item, inside)
    end
  end
  inside[value] = nil
  return copy
end

---@param value any
---@return any
local function revive(value)
  if type(value) ~= "table" then
    return value
  elseif value[NULL] then
    return shape.null
  elseif value[TENSOR] then
    return raw.from_bytes(value[TENSOR], value[1], value[2])
  end
  local known = value[SHAPE]
  value[SHAPE] = nil
  for key, item in pairs(value) do
    value[key] = revive(item)
  end
  return setmetatable(value, known)
end

---@param value any
---@return string
local function encode(value)
  return buffer.encode({ flatten(value, {}) })
end

---@param bytes string
---@return any
local function decode(bytes)
  return revive((buffer.decode(bytes) --[[@as table]])[1])
end

--- Every rank's value, by rank + 1. Tensors arrive on the CPU, and this rank's own value is itself.
---@param group rille.ProcessGroup
---@param value any
---@return any[]
function messages.gather(group, value)
  if group.size == 1 then
    return { value }
  end
  local values = {}
  local bytes = encode(value)
  scope(function()
    local lengths = group:all_gather(raw.full(#bytes, {}, "i64", "cpu"))
    local longest = lengths:max():item()
    -- Zeros, since old memory may hold data that the others must not see.
    local all = group:all_gather(raw.from_bytes(bytes .. ("\0"):rep(longest - #bytes)))
    for i, length in ipairs(lengths:totable()) do
      values[i] = i ~= group.rank + 1 and ffi.string(handle.pointer(all) + (i - 1) * longest, length)
    end
  end)
  for i = 1, group.size do
    values[i] = values[i] and decode(values[i])
  end
  values[group.rank + 1] = value
  return values
end

--- Sends a value from the group's first rank. The others call `hear`.
---@param group rille.ProcessGroup
---@param value any
---@param waits? boolean until it has left
function messages.announce(group, value, waits)
  scope(function()
    local bytes = encode(value)
    local options = { async = not waits }
    group:broadcast(raw.full(#bytes, {}, "i64", "cpu"), 0, options)
    group:broadcast(raw.from_bytes(bytes), 0, options)
  end)
end

---@param group rille.ProcessGroup
---@return any
function messages.hear(group)
  return decode(scope(function()
    local length = group:broadcast(handle.empty({}, "i64", "cpu"), 0):item()
    return raw.bytes_of(group:broadcast(handle.empty({ length }, "u8", "cpu"), 0))
  end))
end

--- How a call ended, as it can be sent.
---@alias rille.Outcome { value: any, failure: string?, status: rille.ExitStatus? }

---@param fn function
---@return rille.Outcome
function messages.attempt(fn)
  local ok, result = xpcall(fn, errors.trace)
  return ok and { value = result } or { failure = errors.describe(result), status = errors.status(result) }
end

--- Calls `fn` on every rank, and gives all their results. If it fails on any, all of them raise the same error.
---@param group rille.ProcessGroup
---@param fn function
---@param on_failure? fun(message: string) called just before that
---@return any[]
function messages.gather_results(group, fn, on_failure)
  if group.size == 1 then
    return { (fn()) }
  end
  local own = messages.attempt(fn)
  local is_gathered, outcomes = xpcall(messages.gather, errors.trace, group, own)
  if not is_gathered then
    error(own.failure or outcomes, 0)
  end
  local values, is_alike = {}, true
  local failed
  for i, outcome in ipairs(outcomes) do
    values[i] = outcome.value
    failed = failed or outcome.failure and i
    is_alike = is_alike and outcome.failure == outcomes[1].failure
  end
  if failed then
    local message = (is_alike and "" or ("rank %d: "):format(failed - 1)) .. outcomes[failed].failure
    if on_failure then
      on_failure(message)
    end
    errors.repeat_here(message, outcomes[failed].status)
  end
  return values
end

return messages
