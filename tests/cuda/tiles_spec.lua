-- Which size of tile a call takes depends on its batch and on the GPU, so every size must give the same bits.
-- tests/cuda_emulator/planted_attention_spec.lua shows that each setting launches the kernel that it names.
local command = require("support.command")
local tile_results = require("cuda.tile_results")

for kernel, others in pairs({ attention = { "large", "decode" }, matmul = { "large" } }) do
  describe(kernel .. " #" .. kernel, function()
    local small
    lazy_setup(function()
      small = tile_results.in_child(kernel, "small")
    end)

    it("gives finite numbers, and not only zeros, in small tiles", function()
      assert.truthy(next(small))
      for name, result in pairs(small) do
        assert.is_true(result.is_sound, name)
      end
    end)

    for _, tiles in ipairs(others) do
      it("gives the same bits with RILLE_CUDA_TILES=" .. tiles, function()
        assert.same(small, tile_results.in_child(kernel, tiles))
      end)
    end

    it("gives the same bits in the tiles that it picks itself", function()
      assert.same(small, tile_results.in_child(kernel, false))
    end)

    if kernel == "attention" then
      it("gives the same bits token by token as in prefill", function()
        for name, result in pairs(small) do
          assert.same(small[name:gsub("^decode", "prefill")], result, name)
        end
      end)
    end
  end)
end

describe("RILLE_CUDA_TILES", function()
  it("is refused unless it names a size", function()
    local child = command.run({ "-e", 'rille.device("cuda")' }, { env = { RILLE_CUDA_TILES = "huge" } })
    assert.equal(1, child.status)
    assert.matches("RILLE_CUDA_TILES must be small, large or decode, got huge", child.stderr, 1, true)
  end)
end)
