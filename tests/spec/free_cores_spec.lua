local free_cores = require("rille.base.free_cores")

describe("the cores that are free", function()
  local STATUS = "Cpus_allowed:\t0d\nCpus_allowed_list:\t0,2-3\nMems_allowed_list:\t0-7\n"
  local STAT = "cpu  9 9 9 9\ncpu0 100 1000 20 7\ncpu1 5000 0 0 7\ncpu2 200 0 30 7\ncpu3 300 0 50 7\nintr 1 2 3\n"

  it("are among those that the process may use, and are not taken by processes that give way", function()
    assert.same({ 3, 7 }, { free_cores.parse(STATUS, STAT, false) })
    assert.same({ 3, 17 }, { free_cores.parse(STATUS, STAT, true) })
    assert.same({ 0, 0 }, { free_cores.parse("", "", false) })
  end)

  it("fall by each that others keep busy, to no fewer than one", function()
    local function with_busy(cores)
      return free_cores.between({ at = 1, others = 5 }, { at = 3, cores = 4, others = 5 + 2 * cores })
    end
    assert.same(
      { math.huge, math.huge, 3, 3, 2, 1 },
      require("rille.base.tables").map({ -1, 0.2, 0.5, 1, 2.1, 4 }, with_busy)
    )
  end)
end)
