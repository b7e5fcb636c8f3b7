-- Published weights against transformers, whose results tests/oracles/real_model_fixture.py wrote. The models are
-- downloaded unless they are cached.
local json = require("rille.base.json")
local numbers = require("support.numbers")
local rille = require("rille")

local FIXTURE = json.read("tests/fixtures/real_models.json")
local TOLERANCE = 1e-3

for _, expected in ipairs(FIXTURE.models) do
  describe(expected.name, function()
    local pinned = expected.name .. "@" .. expected.revision

    it("has transformers' token ids, and decodes them to the text", function()
      local tokenizer = rille.tokenizer.load(pinned)
      for i, text in ipairs(FIXTURE.texts) do
        assert.same(expected.cases[i].ids, tokenizer:encode(text))
        assert.equal(text, tokenizer:decode(expected.cases[i].ids))
      end
    end)

    it("has transformers' log-probs in f32", function()
      local model = rille.models.load(pinned, { dtype = "f32" })
      for i, case in ipairs(expected.cases) do
        local logprobs = rille.no_grad(model.logprobs, model, { case.ids })
        numbers.close(case.logprobs, logprobs, TOLERANCE, "text " .. i)
      end
    end)
  end)
end
