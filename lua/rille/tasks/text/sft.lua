--- `rille.sft`: a language model with answers to imitate, as a recipe's options describe them.
local examples = require("rille.tasks.text.data.examples")
local loading = require("rille.tasks.text.load")

local sft = { OPTIONS = require("rille.tasks.text.options").EXAMPLES }

--- A job on examples: it has `examples`, and does not sample.
---@alias rille.SftJob rille.Job

--- Loads what `rille.sft.OPTIONS` describes, and checks every row.
---@param options table<string, any> from `rille.run.options`
---@param settings? rille.JobSettings
---@return rille.SftJob
function sft.load(options, settings)
  local training, held_out = loading.rows(options)
  return loading.on_examples(options, examples.kind(options), training, held_out, settings)
end

return sft
