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

return reasoning
