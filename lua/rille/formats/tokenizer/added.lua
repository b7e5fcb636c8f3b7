--- Added tokens, such as <|im_end|>: text that always becomes one id. Several files may list the same one.
local errors = require("rille.base.errors")
local field = require("rille.formats.tokenizer.field")
local native = require("rille.base.native")

local C = native.declare("tokenizer")

local added = {}

---@class rille.tokenizer.AddedToken
---@field content string
---@field id? integer
---@field special boolean decoding can skip it
---@field normalized boolean it is looked for after normalization
---@field single_word boolean it does not count inside a word
---@field lstrip boolean it takes the white space before it
---@field rstrip boolean it takes the white space after it

local FLAGS = { "special", "normalized", "single_word", "lstrip", "rstrip" }

--- A token as the files write it: an object with flags, or its text alone.
---@param value any
---@param is_special? boolean whatever its own flag says
---@return rille.tokenizer.AddedToken
function added.read(value, is_special)
  local object = type(value) == "string" and { content = value } or field.check(value, "object", "a token")
  local special = is_special or field.get(object, "special", "boolean", false)
  return {
    content = field.need(object, "content", "string"),
    id = field.get(object, "id", "number"),
    special = special,
    normalized = field.get(object, "normalized", "boolean", not special),
    single_word = field.get(object, "single_word", "boolean", false),
    lstrip = field.get(object, "lstrip", "boolean", false),
    rstrip = field.get(object, "rstrip", "boolean", false),
  }
end

---@param tokens rille.tokenizer.AddedToken[]
---@param names table<string, string> the texts of those to make special, as values
function added.make_special(tokens, names)
  local is_named = {}
  for _, text in pairs(names) do
    is_named[text] = true
  end
  for _, token in ipairs(tokens) do
    token.special = is_named[token.content] or token.special
  end
end

---@param handle ffi.cdata*
---@param token rille.tokenizer.AddedToken
local function register(handle, token)
  local flags = 0
  for _, flag in ipairs(FLAGS) do
    flags = flags + (token[flag] and C["RILLE_TOKEN_" .. flag:upper()] or 0)
  end
  local id = native.check(C.rille_tokenizer_add_token(native.host, handle, token.content, #token.content, flags))
  if token.id and token.id ~= id then
    errors.raise(
      'the added token "%s" is listed with id %s, but the vocabulary gives it %d',
      token.content,
      token.id,
      id
    )
  end
  token.id = id
end

--- Gives the tokens to C and returns them, each once and with its id.
---@param handle ffi.cdata*
---@param listed rille.tokenizer.AddedToken[] of two with the same text, the later one's flags count
---@param mentioned rille.tokenizer.AddedToken[] added only where they are not listed
---@return rille.tokenizer.AddedToken[]
function added.register(handle, listed, mentioned)
  local tokens, positions = {}, {}
  for _, group in ipairs({ listed, mentioned }) do
    for _, token in ipairs(group) do
      if group == listed or not positions[token.content] then
        positions[token.content] = positions[token.content] or #tokens + 1
        tokens[positions[token.content]] = token
      end
    end
  end
  -- As in the tokenizers library, an empty token takes no id, so those after it move up from the ids in the file.
  local registered, follows_empty = {}, false
  for _, token in ipairs(tokens) do
    if token.content == "" then
      follows_empty = true
    else
      if follows_empty then
        token.id = nil
      end
      register(handle, token)
      registered[#registered + 1] = token
    end
  end
  return registered
end

return added
