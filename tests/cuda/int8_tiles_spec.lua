-- A row of an int8 product has the same bits in either size of tile, alone or among others. Alone, forward splits its
-- depth between more blocks.
local command = require("support.command")
local files = require("support.files")
local numbers = require("support.numbers")
local rille = require("rille")

local ROWS, DEPTH, COLUMNS, RANK = 131, 3136, 192, 24

-- Results are f32, since rounding to bf16 would hide most differences.
local MULTIPLY = [[
  rille.device("cuda")
  local given = rille.safetensors.load(os.getenv("FOLDER") .. "/given.safetensors")
  local function product(first, count)
    local out = rille.zeros({ count, given.up:size(2) })
    local x, low = given.x:narrow(1, first, count), given.low:narrow(1, first, count)
    local is_backward = os.getenv("DIRECTION") == "backward"
    rille.kernels.get("int8_matmul")(out, x, given.codes, given.scales, is_backward, nil, nil, low, given.up)
    return out
  end
  local results = { all = product(1, given.x:size(1)), last = product(given.x:size(1), 1) }
  rille.safetensors.save(os.getenv("FOLDER") .. "/results.safetensors", results)]]

local function operands(direction)
  local shape = direction == "backward" and { 1, DEPTH, COLUMNS } or { 1, COLUMNS, DEPTH }
  return {
    codes = (rille.rand(shape) * 255 + 1):to("u8"),
    scales = rille.rand({ 1, shape[2] }) / 1000,
    x = rille.randn({ ROWS, DEPTH }):to("bf16"),
    low = rille.randn({ ROWS, RANK }):to("bf16"),
    up = rille.randn({ RANK, COLUMNS }):to("bf16"),
  }
end

describe("an int8 product", function()
  for _, direction in ipairs({ "forward", "backward" }) do
    it("has bits that depend on neither tiles nor rows: " .. direction, function()
      local folder = files.folder()
      rille.seed(1)
      rille.safetensors.save(folder .. "/given.safetensors", operands(direction))
      local function results_with(tiles)
        local env = { RILLE_CUDA_TILES = tiles, FOLDER = folder, DIRECTION = direction }
        local child = command.run({ "-e", MULTIPLY }, { env = env })
        assert.equal(0, child.status, child.stderr)
        return rille.safetensors.load(folder .. "/results.safetensors")
      end
      local small, large = results_with("small"), results_with("large")
      assert.is_true(small.all:abs():mean():item() > 1)
      numbers.close(small.all, large.all, 0, "large tiles")
      numbers.close(small.all:narrow(1, ROWS, 1), small.last, 0, "one row in small tiles")
      numbers.close(small.all:narrow(1, ROWS, 1), large.last, 0, "one row in large tiles")
    end)
  end
end)
