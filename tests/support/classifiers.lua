-- Sequence classifiers made of the tiny causal models and the heads of tests/oracles/classifier_fixture.py.
local fs = require("rille.base.fs")
local models = require("support.models")
local rille = require("rille")

local classifiers = {}

classifiers.EXPECTED = rille.json.read("tests/fixtures/classifiers.json")

-- A new folder, as transformers saves that classifier, with the tiny Llama's tokenizer.
function classifiers.folder(name)
  local case = classifiers.EXPECTED.models[name]
  local folder = models.with_tokenizer(name, {
    ["config.json"] = function(config)
      for key, value in pairs(case.config) do
        config[key] = value
      end
      local text_config = config.text_config or config
      text_config.pad_token_id = 0
    end,
  })
  local weights = { ["score.weight"] = rille.tensor({ case.head }) }
  for _, file in ipairs(fs.list(folder)) do
    if file:match("^model.*%.safetensors$") then
      for key, weight in pairs(rille.safetensors.load(folder .. "/" .. file)) do
        if not key:match("lm_head%.weight$") then
          weights[key] = weight
        end
      end
    end
    if file:match("^model") or file == "generation_config.json" then
      fs.remove(folder .. "/" .. file)
    end
  end
  rille.safetensors.save(folder .. "/model.safetensors", weights)
  return folder
end

return classifiers
