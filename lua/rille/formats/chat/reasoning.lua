--- Tells a reasoning model's answer from its reasoning, which stands between tags.
local lpeg = require("lpeg")

local reasoning = {}

--- How a model sets off its reasoning.
---@class rille.ReasoningTags
---@field opening string
---@field closing string
---@field inner string white space between each tag and the reasoning
---@field outer string white space before the answer

--- Most models', Mistral's and Gemma 4's. A text does not say which model wrote it, so all count in any text.
---@type rille.ReasoningTags[]
reasoning.TAGS = {
  { opening = "<think>", closing = "</think>", inner = "\n", outer = "\n\n" },
  { opening = "[THINK]", closing = "[/THINK]", inner = "", outer = "" },
  { opening = "<|channel>thought", closing = "<channel|>", inner = "\n", outer = "" },
}

local P, C, Cp = lpeg.P, lpeg.C, lpeg.Cp

local OPENING, CLOSING = P(false), P(false)
for _, tags in ipairs(reasoning.TAGS) do
  OPENING = OPENING + P(tags.opening) * lpeg.Cc(tags)
  CLOSING = CLOSING + tags.closing
end

--- LPeg patterns of any opening tag and any closing tag, without captures.
reasoning.OPENING, reasoning.CLOSING = OPENING / 0, CLOSING

local TAG = reasoning.OPENING + CLOSING
local SPACE = lpeg.S(" \t\r\n\f\v") ^ 0
local REST = C(P(1) ^ 0)

--- Matches through the first occurrence of a pattern.
---@param pattern lpeg.Pattern
---@return lpeg.Pattern
local function through(pattern)
  return (1 - pattern) ^ 0 * pattern
end

local NEXT_TAG = C((1 - TAG) ^ 0) * C(TAG) * Cp()
local ANY_OPENING = through(reasoning.OPENING)
local THOUGHT_AND_REST = C(through(CLOSING) ^ 0) * REST
local LAST_OPENING = through(CLOSING) ^ 0 * (through(OPENING) * Cp()) ^ 1
local ENDS_CLOSED = through(CLOSING * SPACE * -1)
local OPENS_TWICE = through(TAG * SPACE * reasoning.OPENING)
local STARTS_OPEN = SPACE * reasoning.OPENING * REST
local LAST_CLOSING = P("\n") ^ -1 * CLOSING * SPACE * -1
local WITHOUT_TAGS = (SPACE * reasoning.OPENING * P("\n") ^ -1) ^ -1 * C((1 - LAST_CLOSING) ^ 0)

--- A text as far as its last closing tag, which is "" if it has none, and the rest.
---@param text string
---@return string
---@return string
function reasoning.split(text)
  return THOUGHT_AND_REST:match(text)
end

--- The text that follows all reasoning, or "" if the reasoning is unfinished. A closing tag needs no opening tag, since
--- many chat templates write that one into the prompt.
---@param text string
---@param starts_inside? boolean whether the prompt opened the reasoning
---@return string
function reasoning.after(text, starts_inside)
  local thought, rest = reasoning.split(text)
  if thought == "" and starts_inside or ANY_OPENING:match(rest) then
    return ""
  end
  return rest
end

--- What follows the last opening tag, and which tags those are; nil if no reasoning is open at the end of the text.
---@param text string
---@return string?
---@return rille.ReasoningTags?
function reasoning.unfinished(text)
  local found = lpeg.Ct(LAST_OPENING):match(text)
  if not found then
    return nil
  end
  return text:sub(found[#found]), found[#found - 1]
end

--- The white space after the opening tag that a prompt ends with; nil if it ends otherwise.
---@param prompt string
---@return string?
---@return rille.ReasoningTags?
function reasoning.gap_after_opening(prompt)
  local rest, tags = reasoning.unfinished(prompt:sub(-32))
  return rest and rest:match("^%s*$"), tags
end

--- Whether a prompt ends with a closing tag, as chat templates write it to turn reasoning off.
---@param prompt string
---@return boolean
function reasoning.is_closed_by(prompt)
  return ENDS_CLOSED:match(prompt:sub(-32)) ~= nil
end

--- The text from `at` to the next tag, that tag, and the position after it; nil if there is none.
---@param text string
---@param at integer
---@return string?
---@return string
---@return integer
function reasoning.next_tag(text, at)
  return NEXT_TAG:match(text, at)
end

--- Whether an opening tag comes right after another tag.
---@param text string
---@return boolean
function reasoning.opens_twice(text)
  return OPENS_TWICE:match(text) ~= nil
end

--- Reasoning as a model writes it before its answer.
---@param thought string
---@param tags rille.ReasoningTags
---@return string
function reasoning.with_tags(thought, tags)
  return tags.opening .. tags.inner .. thought .. tags.inner .. tags.closing .. tags.outer
end

--- Reasoning without the tags at its ends.
---@param thought string
---@return string
function reasoning.without_tags(thought)
  return WITHOUT_TAGS:match(thought)
end

--- A text with reasoning, less the opening that its prompt has already.
---@param prompt string
---@param text string
---@return string
function reasoning.continuing(prompt, text)
  local gap = reasoning.gap_after_opening(prompt)
  local rest = gap and STARTS_OPEN:match(text)
  if not (gap and rest) then
    return text
  end
  return rest:sub(1, #gap) == gap and rest:sub(#gap + 1) or rest
end

--- What a model must write after this prompt to answer with no reasoning.
---@param prompt string
---@return string
function reasoning.skipping(prompt)
  local gap, tags = reasoning.gap_after_opening(prompt)
  if not (gap and tags) then
    return ""
  end
  return tags.outer == "" and tags.closing or gap .. tags.closing .. gap .. gap
end

return reasoning
