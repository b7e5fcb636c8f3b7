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
  local job = loading.job(options, examples.kind(options), training, held_out, settings)
  job.examples = job._dataset
  local passes = options.steps * options.batch_size / job.examples:count()
  loading.introduce(job, ("; %d steps make %.3g passes"):format(options.steps, passes))
  return job
end

return sft
