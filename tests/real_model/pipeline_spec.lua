-- The Banking77 pipeline in a short form. The project holds none of that data, so these model-labelled rows stand in.
local command = require("support.command")
local files = require("support.files")
local recipes = require("support.recipes")
local rille = require("rille")
local uv = require("luv")

local DATA = files.tree({
  ["train.csv"] = [[
text,category
My new card has not come yet.,card_arrival
How do I add my card to the app?,card_linking
What rate do you use for euros?,exchange_rate
The rate on my purchase abroad looks wrong.,card_payment_wrong_exchange_rate
Why is there an extra pound on my statement?,extra_charge_on_statement
The cash that I took out still shows as pending.,pending_cash_withdrawal
Which currencies can I hold?,fiat_currency_support
How long does a card take to ship?,card_delivery_estimate
Can my account top itself up?,automatic_top_up
The shop could not read my card.,card_not_working
I forgot my PIN.,pin_blocked
]],
  ["test.csv"] = "text,category\nWhere is the card that you sent?,card_arrival\nMy card is broken.,card_not_working\n",
})

describe("examples/banking77/pipeline.sh", function()
  it("goes through SFT, pairs, a reward model, GRPO and DPO", function()
    local out = files.folder()
    local env = { PATH = uv.exepath():match("^(.*)/") .. ":" .. os.getenv("PATH") }
    local flags = { DATA, out, "--steps=3", "--batch-size=4", "--save-every=0" }
    local child = command.run(flags, { program = "examples/banking77/pipeline.sh", env = env })
    assert.equal(0, child.status, child.stderr)
    assert.matches("reward exact +%d%.%d+ .- %d%.%d+ .- %d%.%d+", child.stdout)

    local labels = {}
    for _, row in ipairs(recipes.lines(out .. "/train.jsonl")) do
      labels[row.text] = row.category
    end
    assert.equal(10, #rille.json.keys(labels))
    for _, pair in ipairs(recipes.lines(out .. "/pairs.jsonl")) do
      assert.equal(labels[pair.text], pair.chosen)
    end
    for _, line in ipairs(recipes.lines(out .. "/grpo/metrics.jsonl")) do
      assert.same({ line.reward, 0, 0 }, { line["reward/model"], line.unscored, line.logprob_mismatch })
    end
    local dpo = recipes.lines(out .. "/dpo/metrics.jsonl")
    assert.near(math.log(2), dpo[1].loss, 1e-6)
    assert.is_true(dpo[3].margin > 0)
  end)
end)
