local command = require("support.command")

-- A loop that the compiler tries, fails on and gives up while it runs. The empty loops steer it there.
local COUNT_SHORT_LOOPS = [[
  local rows, short = { x = { 1, 2, 3, 4 }, y = { 1, 2, 3, 4 }, z = { 1, 2, 3, 4 }, w = { 1, 2, 3, 4 } }, 0
  local function leave_compiled_code(...)
    for _ = 1, 80 do end
  end
  for _ = 1, 200000 do
    leave_compiled_code()
    local seen = 0
    for _, row in ITERATOR(rows) do
      for _ in ITERATOR(row) do end
      seen = seen + 1
    end
    short = short + (seen == 4 and 0 or 1)
  end
  io.write(short)
]]

describe("a hot loop", function()
  for name, form in pairs({ pairs = "pairs%1", next = "next, %1" }) do
    it("over " .. name .. " sees every entry", function()
      assert.equal("0", command.run({ "-e", (COUNT_SHORT_LOOPS:gsub("ITERATOR(%b())", form)) }).stdout)
    end)
  end
end)

describe("pairs", function()
  it("gives next, and blames its caller for what is no table", function()
    assert.equal(next, (pairs({})))
    local child = command.run({ "-e", "local t\nfor _ in pairs(t) do end" })
    assert.matches(":2: bad argument #1 to 'pairs' (table expected, got nil)", child.stderr, 1, true)
  end)
end)

describe("the workarounds", function()
  -- Whether they replace `pairs` and turn the compiler off, wholly or for `next`, in a LuaJIT with these fields.
  local function applied(jit)
    local is_off = false
    jit.opt = { start = function() end }
    function jit.off(only)
      is_off = is_off or only and "next" or true
    end
    local globals = setmetatable({ jit = jit }, { __index = _G })
    globals._G = globals
    assert(load(require("rille.host").files["lua/rille/base/jit_repairs.lua"], "repairs", "t", globals))()
    return { pairs = rawget(globals, "pairs") ~= nil, off = is_off }
  end

  it("apply only to the versions that need them", function()
    assert.same({ pairs = true, off = true }, applied({ version = "LuaJIT 2.1.0-beta3", arch = "arm64" }))
    assert.same({ pairs = true, off = "next" }, applied({ version = "LuaJIT 2.1.0-beta3", arch = "x64" }))
    assert.same({ pairs = true, off = false }, applied({ version = "LuaJIT 2.1.1737090214", arch = "arm64" }))
    assert.same({ pairs = false, off = false }, applied({ version = "LuaJIT 2.1.1790000000", arch = "arm64" }))
    assert.is_true(applied({ version = "LuaJIT 2.1.1790000000", prngstate = print }).pairs)
  end)
end)
