--- When a sample ends, and what its text is.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local tables = require("rille.base.tables")

---@class rille.Stopping
---@field continues_text? boolean a sample goes on from its prompt's last word, so a leading space stays
---@field package tokenizer? rille.Tokenizer
---@field package format? rille.ChatFormat
---@field package ids table<integer, boolean>
---@field package strings string[]
---@field package tail integer how many of the last tokens a stop string can span
local Stopping = {}
Stopping.__index = Stopping

---@param model rille.Model
---@param format? rille.ChatFormat nil if there is no tokenizer
---@param options rille.GenerateOptions
---@return rille.Stopping
function Stopping.new(model, format, options)
  local tokenizer = format and format.tokenizer
  local self = setmetatable({ tokenizer = tokenizer, format = format, ids = {}, strings = {}, tail = 0 }, Stopping)
  if not check.type(options.ignore_eos or false, "boolean", "generate: ignore_eos") then
    self.ids = tables.set(format and format.stop_ids or model.eos_ids)
  end
  model:_check_ids(options.stop_ids or {}, "generate: stop_ids")
  tables.overlay(self.ids, tables.set(options.stop_ids or {}))
  ---@type any
  local strings = type(options.stop) == "string" and { options.stop } or options.stop or {}
  for i, text in ipairs(check.list(strings, "generate: stop")) do
    if check.type(text, "string", "generate: a stop string (ids go in stop_ids)") == "" then
      errors.raise("generate: a stop string is empty")
    elseif not tokenizer then
      errors.raise("generate: stop strings need a tokenizer; pass one to rollout.new")
    end
    self.strings[i] = text
    self.tail = math.max(self.tail, #text)
  end
  return self
end

--- Where the first stop string starts in a text.
---@param text string
---@return integer?
function Stopping:find(text)
  local earliest
  for _, stop in ipairs(self.strings) do
    local at = text:find(stop, 1, true)
    if at then
      earliest = math.min(at, earliest or at)
    end
  end
  return earliest
end

--- Whether the newest token is a stop token, or completes a stop string.
---@param tokens integer[]
---@param count integer of them
---@return boolean
function Stopping:has_ended(tokens, count)
  if self.ids[tokens[count]] then
    return true
  elseif self.tail == 0 then
    return false
  end
  local first = math.max(1, count - self.tail)
  -- A run of fallback bytes that starts inside a character would all be decoded as U+FFFD.
  while first > 1 and self.tokenizer:_is_byte(tokens[first]) do
    first = first - 1
  end
  local decode = (first > 1 or self.continues_text) and self.tokenizer._decode_part or self.tokenizer.decode
  return self:find(decode(self.tokenizer, table.move(tokens, first, count, 1, {}))) ~= nil
end

--- The text before the stop token, with any stop string.
---@param tokens integer[]
---@return string
function Stopping:uncut_text(tokens)
  local spoken = self.ids[tokens[#tokens]] and table.move(tokens, 1, #tokens - 1, 1, {}) or tokens
  return self.format:spoken_text(spoken, self.continues_text)
end

--- The text before the stop token or string, without special tokens; nil if there is no tokenizer.
---@param tokens integer[]
---@return string?
function Stopping:text(tokens)
  if not self.format then
    return nil
  end
  local text = self:uncut_text(tokens)
  return text:sub(1, (self:find(text) or #text + 1) - 1)
end

--- How much of a text comes before a stop string, or before what may yet become one.
---@param text string
---@return integer
function Stopping:safe_length(text)
  for at = 1, #text do
    for _, stop in ipairs(self.strings) do
      if text:sub(at, at + #stop - 1) == stop:sub(1, #text - at + 1) then
        return at - 1
      end
    end
  end
  return #text
end

--- Incremental detokenization. The function takes each token in turn, with all the tokens if it is the last, and gives
--- the text that no later token can change; nil if there is no tokenizer.
---@return fun(id: integer, all: integer[]?): string?
function Stopping:detokenizer()
  local ids, taken = {}, 0 -- the tokens since the last that ended on a whole character, and the bytes used of them
  local held, shown = "", 0 -- text that may begin a stop string, and the bytes before it
  local has_begun = self.continues_text
  return function(id, all)
    if not self.format then
      return nil
    elseif all then
      return self:text(all):sub(shown + 1)
    end
    table.insert(ids, id)
    -- One broken byte turns a whole run of fallback bytes into U+FFFD, and only other text ends the run.
    if self.tokenizer:_is_byte(id) or self.format:spoken_text({ id }, true) == "" then
      return ""
    end
    local text, cut_characters = self.format:spoken_text(ids, has_begun):gsub("\u{FFFD}$", "")
    held = held .. text:sub(taken + 1)
    taken = #text
    if cut_characters == 0 then
      ids, taken = {}, 0
      has_begun = true
    end
    local safe = held:sub(1, self:safe_length(held))
    held = held:sub(#safe + 1)
    shown = shown + #safe
    return safe
  end
end

return Stopping
