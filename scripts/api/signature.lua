--- Types and calls as help and the reference write them.
local signature = {}

local WIDTH = 100

--- Types lose their "rille.".
---@param text string
---@return string
function signature.short(text)
  return (text:gsub("rille%.", ""))
end

--- A description's first sentence.
---@param text string
---@return string
function signature.summary(text)
  return text:match("^(.-[^.]%.) ") or text
end

--- As in "dim?: integer".
---@param slot rille.help.Slot
---@return string
function signature.slot(slot)
  local name = slot.name and slot.name .. (slot.is_optional and "?" or "")
  local type_text = slot.type and signature.short(slot.type)
  return name and type_text and name .. ": " .. type_text or name or type_text or ""
end

--- As in "Tensor:size(dim: integer) -> integer". A long one has a line for each parameter.
---@param fn rille.help.Function
---@return string
function signature.call(fn)
  local params, returns = {}, {}
  for i, param in ipairs(fn.params) do
    params[i] = signature.slot(param)
  end
  for i, result in ipairs(fn.returns) do
    returns[i] = signature.slot(result)
  end
  local results = returns[1] and " -> " .. table.concat(returns, ", ") or ""
  local line = ("%s(%s)%s"):format(fn.name, table.concat(params, ", "), results)
  if #line <= WIDTH or not params[1] then
    return line
  end
  return ("%s(\n  %s\n)%s"):format(fn.name, table.concat(params, ",\n  "), results)
end

--- Each field with its type, and its text.
---@param fields rille.help.Slot[]
---@return string[][]
function signature.fields(fields)
  local rows = {}
  for i, field in ipairs(fields) do
    rows[i] = { signature.slot(field), field.text }
  end
  return rows
end

--- The name and the text of each parameter and result that has a text.
---@param fn rille.help.Function
---@return string[][]
function signature.notes(fn)
  local notes = {}
  for _, slots in ipairs({ fn.params, fn.returns }) do
    for _, slot in ipairs(slots) do
      if slot.text ~= "" then
        table.insert(notes, { slot.name or "result", slot.text })
      end
    end
  end
  return notes
end

--- The text in lines that start with `first` and then with `indent`.
---@param text string
---@param first string
---@param indent string
---@return string
function signature.wrap(text, first, indent)
  local lines, is_empty = { first }, true
  for word in text:gmatch("%S+") do
    if not is_empty and #(lines[#lines] .. " " .. word):gsub("[\128-\191]", "") > WIDTH then
      lines[#lines + 1], is_empty = indent, true
    end
    lines[#lines], is_empty = lines[#lines] .. (is_empty and "" or " ") .. word, false
  end
  return (table.concat(lines, "\n"):gsub(" +$", ""))
end

return signature
