--- `--preview`: the first rows as the model will see them.
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local terminal = require("rille.base.terminal")

local preview = { NEW_SEQUENCE = "\n--- and then, as a sequence of its own\n" }

local ROWS_SHOWN = 3

--- The text of these ids. A control token's name that is only text gets a backslash in front.
---@param format rille.ChatFormat
---@param ids integer[]
---@return string
function preview.text(format, ids)
  local parts, plain = {}, {}
  local function end_stretch()
    table.insert(parts, escapes.shown(format.escape(format.tokenizer:_decode_part(plain))))
    plain = {}
  end
  for _, id in ipairs(ids) do
    if format.is_control[id] then
      end_stretch()
      table.insert(parts, format.tokenizer:decode({ id }))
    else
      table.insert(plain, id)
    end
  end
  end_stretch()
  return table.concat(parts)
end

--- A sequence's text, with what is trained between [[ and ]].
---@param format rille.ChatFormat
---@param group rille.Group with one sample
---@return string
function preview.sequence(format, group)
  local sample, parts, trained = group.samples[1], { preview.text(format, group.prompt) }, {}
  for i, id in ipairs(sample.tokens) do
    local insert = sample.inserts and sample.inserts[i]
    if insert then
      local between = insert.prompt and preview.NEW_SEQUENCE .. preview.text(format, insert.prompt)
      table.insert(parts, ("[[%s]]%s"):format(preview.text(format, trained), between or preview.text(format, insert)))
      trained = {}
    end
    table.insert(trained, id)
  end
  return ("%s[[%s]]"):format(table.concat(parts), preview.text(format, trained))
end

--- Shows the first rows of each data set, and ends the command.
---@param training rille.Prompts
---@param held_out? rille.Prompts
---@param describe fun(prompt: any, format: rille.ChatFormat): string
---@param format rille.ChatFormat
function preview.show(training, held_out, describe, format)
  for _, prompts in ipairs({ training, held_out }) do
    for _, prompt in ipairs(prompts:range(1, prompts == training and ROWS_SHOWN or 1)) do
      local label = prompts == training and "" or "held out, "
      terminal.print("--- %s (%s%d tokens)\n%s\n", prompt.place, label, #prompt.ids, describe(prompt, format))
    end
  end
  local text = "What is trained stands between [[ and ]]. Every row was checked, and %d can be used; nothing was run."
  errors.finished(text:format(training:count()))
end

return preview
