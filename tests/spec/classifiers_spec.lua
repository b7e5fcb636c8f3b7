-- Sequence classifiers, against what tests/oracles/classifier_fixture.py got from transformers.
local classifiers = require("support.classifiers")
local files = require("support.files")
local json = require("rille.base.json")
local models = require("support.models")
local numbers = require("support.numbers")
local rille = require("rille")

local SEQUENCES = classifiers.EXPECTED.sequences

local function tensor_names(folder)
  return json.keys(rille.safetensors.open(folder .. "/model.safetensors").entries)
end

describe("a sequence classifier has transformers' scores, also once saved, for", function()
  for _, name in ipairs(json.keys(classifiers.EXPECTED.models)) do
    it(name, function()
      local case, folder = classifiers.EXPECTED.models[name], classifiers.folder(name)
      local model = models.load(folder, "f32")
      local scores = model:scores(SEQUENCES)
      numbers.close(case.scores, scores, 2e-5)

      local saved = files.folder()
      model:save(saved)
      numbers.close(scores, models.load(saved, "f32"):scores(SEQUENCES))
      assert.same(case.config.architectures, json.read(saved .. "/config.json").architectures)
      assert.same(tensor_names(folder), tensor_names(saved))
    end)
  end
end)
