--- `rille.preferences`: a model with answers that are judged better or worse, as a recipe's options describe them.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local loading = require("rille.tasks.text.load")
local preference_data = require("rille.tasks.text.data.preferences")

local preferences = { OPTIONS = require("rille.tasks.text.options").PREFERENCES }

--- Loads what `rille.preferences.OPTIONS` describes, and checks every row. `job:batch` then gives a group for each row,
--- which is never split: its chosen sample and then its rejected one, or its one sample.
---@param options table<string, any> from `rille.run.options`
---@param settings? rille.PreferenceSettings
---@return rille.Job
function preferences.load(options, settings)
  settings = check.options(settings, { "unpaired", "reward_model", "reference" }, "preferences.load")
  local training, held_out = loading.rows(options, nil, true)
  local fewest = math.min(options.batch_size, #training.numbers, held_out and options.eval_size or math.huge)
  if settings.unpaired and (fewest < 2 or held_out and #held_out.numbers < 2) then
    local text = "KTO gives each prompt another row's answer to estimate its KL, so a step and an evaluation need 2 "
    errors.usage(text .. "rows or more; raise --batch-size or --eval-size, or add rows")
  end
  local kind = preference_data.kind(options, settings)
  return loading.on_examples(options, kind, training, held_out, { reference = settings.reference })
end

--- Each prompt with the answers of the group before it, and the first with the last's: KTO's estimate of the KL is made
--- on those. An answer is cut after its first turn, and where the model would have no room for it.
---@param groups rille.Group[]
---@param model rille.Model
---@return rille.Group[]
function preferences.mismatched(groups, model)
  local list = {}
  for i, group in ipairs(check.list(groups, "mismatched: the groups")) do
    list[i] = { prompt = group.prompt, samples = {} }
    for j, sample in ipairs((groups[i - 1] or groups[#groups]).samples) do
      local length = math.min(#sample.tokens, model.max_length - #group.prompt)
      for place in pairs(sample.inserts or {}) do
        length = place > 1 and math.min(length, place - 1) or length
      end
      list[i].samples[j] = { tokens = table.move(sample.tokens, 1, length, 1, {}) }
    end
  end
  return list
end

return preferences
