-- Three steps of each loss on two ranks, against TRL's own trainers in one process.
local trl_losses = require("support.trl_losses")

local TWO_RANKS = { ranks = 2, env = { RILLE_DIST_CHECK = "1" } }

-- Where each of five units goes alone, one rank's third micro-batch is empty. In the cases of one row, its only one is.
local LAYOUTS = {
  { "DDP", { shard = "none", ["micro-tokens"] = 2048 } },
  { "FSDP", { shard = "full", ["micro-tokens"] = 1 } },
}

for turn, layout in ipairs(LAYOUTS) do
  local title, flags = unpack(layout)

  describe(("under %s, a recipe takes TRL's steps for"):format(title), function()
    for number, name in ipairs(trl_losses.NAMES) do
      local case = trl_losses.CASES[name]
      -- A quick pass has the layouts take turns, but for the cases of one row.
      local is_quick = number % #LAYOUTS + 1 == turn or case.rows and #trl_losses.ROWS[case.rows] == 1
      it(is_quick and name or name .. " #slow", function()
        trl_losses.assert_as_trl(case, trl_losses.run(case, flags, TWO_RANKS))
      end)
    end
  end)
end
