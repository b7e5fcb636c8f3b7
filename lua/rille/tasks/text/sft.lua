--- `rille.sft`: a language model with answers to imitate, as a recipe's options describe them.
local errors = require("rille.base.errors")
local examples = require("rille.tasks.text.data.examples")
local loading = require("rille.tasks.text.load")
local tables = require("rille.base.tables")
local text_options = require("rille.tasks.text.options")

local sft = { OPTIONS = text_options.EXAMPLES }

--- A job on examples: it has `examples`, and does not sample.
---@alias rille.SftJob rille.Job

--- A distillation recipe takes the options of both kinds of job. The temperature is also that of its distributions.
---@param options table<string, any>
local function refuse_sampling(options)
  local is_read = tables.set(tables.extend({ "temperature" }, tables.pluck(sft.OPTIONS, 1)))
  for _, option in ipairs(text_options.PROMPTS) do
    if not is_read[option[1]] and options._run.flags[option[1]:gsub("%-", "_")] then
      errors.usage("--%s is for sampling, and this run learns from the answers in its data", option[1])
    end
  end
end

--- Loads what `rille.sft.OPTIONS` describes, and checks every row.
---@param options table<string, any> from `rille.run.options`
---@param settings? rille.JobSettings
---@return rille.SftJob
function sft.load(options, settings)
  if settings and settings.teacher then
    refuse_sampling(options)
  end
  local training, held_out = loading.rows(options)
  return loading.on_examples(options, examples.kind(options), training, held_out, settings)
end

return sft
