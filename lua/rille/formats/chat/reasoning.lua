--- Tells a reasoning model's answer from its reasoning, which stands between <think> tags.
local reasoning = { OPENING = "<think>", CLOSING = "</think>" }

--- The text that follows all reasoning, or "" if the reasoning is unfinished. A closing tag needs no opening tag, since
--- many chat templates write that one into the prompt.
---@param text string
---@param starts_inside? boolean whether the prompt opened the reasoning
---@return string
function reasoning.after(text, starts_inside)
  local rest = text:match("^.*" .. reasoning.CLOSING .. "(.*)$")
  if not rest and starts_inside then
    return ""
  end
  rest = rest or text
  if rest:find(reasoning.OPENING, 1, true) then
    return ""
  end
  return rest
end

--- The white space after the opening tag that a prompt ends with; nil if it ends otherwise.
---@param prompt string
---@return string?
local function gap_after_opening(prompt)
  return prompt:sub(-32):match(reasoning.OPENING .. "(%s*)$")
end

--- Whether a prompt ends with the closing tag, as chat templates write it to turn reasoning off.
---@param prompt string
---@return boolean
function reasoning.is_closed_by(prompt)
  return prompt:sub(-32):find(reasoning.CLOSING .. "%s*$") ~= nil
end

--- A text with reasoning, less the opening that its prompt has already.
---@param prompt string
---@param text string
---@return string
function reasoning.continuing(prompt, text)
  local gap = gap_after_opening(prompt)
  local rest = gap and text:match("^%s*" .. reasoning.OPENING .. "(.*)$")
  if not rest then
    return text
  end
  return rest:sub(1, #gap) == gap and rest:sub(#gap + 1) or rest
end

--- What a model must write after this prompt to answer with no reasoning.
---@param prompt string
---@return string
function reasoning.skipping(prompt)
  local gap = gap_after_opening(prompt)
  return gap and gap .. reasoning.CLOSING .. gap .. gap or ""
end

return reasoning
