-- Attention checks the entries of key_rows that a segment lists, and no others. The op table shows that the others
-- have no effect. A GPU runs this too.
local refuses = require("support.refuses")
local rille = require("rille")

local STORED_KEYS, LENGTH = 2, 5200
-- The second has no query, and the third overlaps it. The last has more keys than a GPU's blocks read at once.
local SEGMENTS = { { 0, 1, 3, 2 }, { 1, 0, 9, 4 }, { 1, 1, 11, 70 }, { 2, 0, 90, 0 }, { 2, 1, 100, 5000 } }

-- Calls a kernel with a table whose entry number `place`, from 0, is `row`.
local function call(name, dtype, place, row)
  local q = rille.ones({ 1, 3, 2, 64 }, { dtype = dtype })
  local k = rille.ones({ 1, STORED_KEYS, 2, 64 }, { dtype = dtype })
  local key_rows = rille.zeros({ LENGTH }, { dtype = "i32" })
  key_rows:narrow(1, place + 1, 1):fill_(row)
  local arguments = { q, k, k, rille.tensor(SEGMENTS, { dtype = "i32" }), key_rows, 1, true, 8 }
  if name == "attention_backward" then
    table.move({ q, rille.full({ 1, 3, 2 }, 64), q }, 1, 3, #arguments + 1, arguments)
  end
  return rille.kernels.get(name)(unpack(arguments)):sum():item()
end

for _, name in ipairs({ "attention", "attention_backward" }) do
  for _, dtype in ipairs({ "f32", "bf16" }) do
    describe(name .. " in " .. dtype, function()
      it("refuses a stray row wherever a segment lists it, even before its window", function()
        for _, place in ipairs({ 3, 4, 9, 80, 100, 300, 1500, 2700, 5099 }) do
          for _, row in ipairs({ STORED_KEYS, -1 }) do
            local message = ("%s: key_rows holds %d, which is not from 0 to 1"):format(name, row)
            refuses(message, call, name, dtype, place, row)
          end
        end
      end)

      it("ignores a stray row that no segment lists", function()
        local expected = call(name, dtype, 0, 0)
        for _, place in ipairs({ 0, 2, 5, 8, 81, 90, 99, 5100, LENGTH - 1 }) do
          assert.equal(expected, call(name, dtype, place, 2 ^ 31 - 1))
        end
      end)
    end)
  end
end
