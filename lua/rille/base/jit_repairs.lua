--- Keeps clear of faults in LuaJIT's compiler. The host runs this before any other Lua.

-- Since 2023, a version ends in the time of its last commit; those before are all 2.1.0-beta3.
local committed = tonumber(jit.version:match("^LuaJIT 2%.1%.(%d+)$")) or 0

-- On Arm, code from Debian 12's 2.1.0-beta3 loses its base register and crashes. Kernels do the heavy work, so the
-- interpreter will do.
if jit.arch == "arm64" and committed == 0 then
  jit.off()
end

-- A training step needs more traces than the default limits allow. At a limit LuaJIT drops them all and starts again,
-- which for a small model took a quarter of the time.
jit.opt.start("maxtrace=16000", "maxmcode=32768", "sizemcode=512")

-- A `for` loop over the built-in `next` has a special form. When the compiler gives that form up in the middle of a
-- loop, the loop silently skips entries (LuaJIT's bugs 827 and 1510). No other iterator gets the special form.
-- LuaJIT mended the second in August 2026. OpenResty's fork, which has `jit.prngstate`, merges at times of its own.
local SEPTEMBER_2026 = 1788220800
if committed >= SEPTEMBER_2026 and not rawget(jit, "prngstate") then
  return
end

local builtin_next, builtin_pairs, type = next, pairs, type

---@param t table
---@param key any
---@return any key
---@return any value
local function plain_next(t, key)
  return builtin_next(t, key)
end

-- On x64, compiled code for `next` now and then cuts a pointer to 32 bits, and crashes (bug 829, mended in April 2022).
if committed == 0 then
  jit.off(plain_next)
end

---@param t any
---@return function iterator
---@return any state
---@return any first
local function plain_pairs(t)
  if type(t) ~= "table" then
    return builtin_pairs(t)
  end
  local iterator, state, first = builtin_pairs(t)
  return iterator == builtin_next and plain_next or iterator, state, first
end

rawset(_G, "next", plain_next)
rawset(_G, "pairs", plain_pairs)
