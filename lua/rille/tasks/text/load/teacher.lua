--- A teacher for distillation: a frozen model that every rank holds whole, and that reads the student's token ids.
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local models = require("rille.models")
local tokenizers = require("rille.formats.tokenizer")

local teacher = {}

--- Merges and normalisers show only in how a text is cut.
teacher.PROBE = "The 12 quick foxes don't jump over naïve dogs, do they?\n"

--- How two tokenizers differ, if they do.
---@param a rille.Tokenizer
---@param b rille.Tokenizer
---@return string?
local function difference(a, b)
  if a:vocab_size() ~= b:vocab_size() then
    return ("they have %d and %d tokens"):format(a:vocab_size(), b:vocab_size())
  end
  for id = 0, a:vocab_size() - 1 do
    if a:_bytes_of(id) ~= b:_bytes_of(id) then
      local text = "token %d is %s in one and %s in the other"
      return text:format(id, json.encode(a:decode({ id })), json.encode(b:decode({ id })))
    end
  end
  local plain = { add_special_tokens = false }
  if table.concat(a:encode(teacher.PROBE, plain), " ") ~= table.concat(b:encode(teacher.PROBE, plain), " ") then
    return "they cut the same text into other tokens"
  end
end

--- Checks a teacher against its student before any weights are fetched, and gives its outline.
---@param name string
---@param student rille.Model an outline
---@param tokenizer rille.Tokenizer the student's
---@param longest integer the most tokens that a sequence will have
---@return rille.Model
function teacher.outline(name, student, tokenizer, longest)
  local outline = models._outline_config(name, "language")
  local how = difference(tokenizers.load(name), tokenizer)
  if how then
    local text = "the teacher %s and the student %s have different tokenizers: %s. Distillation compares them token by "
      .. "token, so choose two of one family, or train with sft on what the teacher writes"
    errors.raise(text, name, student._name, how)
  elseif outline.max_length < longest then
    local text = "the teacher %s takes at most %d tokens, and a row with its answer may have %d"
    errors.raise(text, name, outline.max_length, longest)
  end
  student:_check_teacher(outline)
  return outline
end

return teacher
