-- Three steps of each loss, against TRL's own trainers.
local trl_losses = require("support.trl_losses")

local function is_plain_dpo(case)
  local loss = case.flags.loss
  return (loss == "sigmoid" or loss == "sigmoid_norm") and not case.flags["sft-weight"]
end

for _, split in ipairs({ { 2048, "in one micro-batch" }, { 1, "with a micro-batch for each unit" } }) do
  local micro_tokens, how = unpack(split)

  describe(("%s, a recipe takes TRL's steps for"):format(how), function()
    for _, name in ipairs(trl_losses.NAMES) do
      it(name, function()
        local case = trl_losses.CASES[name]
        local run = trl_losses.run(case, { ["micro-tokens"] = micro_tokens })
        trl_losses.assert_as_trl(case, run)
        if is_plain_dpo(case) then -- whose policy starts as its reference
          assert.near(math.log(2), trl_losses.steps(run)[1].loss, 2e-7)
        end
      end)
    end
  end)
end
