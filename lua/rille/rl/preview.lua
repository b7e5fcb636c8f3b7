--- `--preview`: the first rows as the model will see them.
local errors = require("rille.errors")
local terminal = require("rille.terminal")

local preview = {}

local ROWS_SHOWN = 3

--- A sequence's text, with what is trained between [[ and ]].
---@param tokenizer rille.Tokenizer
---@param group rille.Group with one sample
---@return string
function preview.sequence(tokenizer, group)
  local sample, parts, trained = group.samples[1], { tokenizer:decode(group.prompt) }, {}
  for i, id in ipairs(sample.tokens) do
    local insert = sample.inserts and sample.inserts[i]
    if insert then
      table.insert(parts, ("[[%s]]%s"):format(tokenizer:decode(trained), tokenizer:decode(insert)))
      trained = {}
    end
    table.insert(trained, id)
  end
  return ("%s[[%s]]"):format(table.concat(parts), tokenizer:decode(trained))
end

--- Shows the first rows of each data set, and ends the command.
---@param training rille.Prompts
---@param held_out? rille.Prompts
---@param describe fun(prompt: any): string
function preview.show(training, held_out, describe)
  for _, prompts in ipairs({ training, held_out }) do
    for _, prompt in ipairs(prompts:range(1, prompts == training and ROWS_SHOWN or 1)) do
      local label = prompts == training and "" or "held out, "
      terminal.print("--- %s (%s%d tokens)\n%s\n", prompt.place, label, #prompt.ids, describe(prompt))
    end
  end
  local text = "What is trained stands between [[ and ]]. Every row was checked, and %d can be used; nothing was run."
  errors.finished(text:format(training:count()))
end

return preview
