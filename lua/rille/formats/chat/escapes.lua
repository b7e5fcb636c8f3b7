--- Keeps a control token's name in a message from becoming that token. The name gets an escape character in front,
--- which goes through the chat template with it, and which the tokenizer drops.
local escapes = {}

--- Text in which U+FDD0 makes the next character plain.
---@alias rille.Escaped string

--- A noncharacter, which Unicode sets aside for a program's own use.
local ESCAPE = "\u{FDD0}"

--- A function that escapes these names in a text.
---@param names string[]
---@return fun(text: string): rille.Escaped
function escapes.of_names(names)
  local is_name, has_length, first_bytes = { [ESCAPE] = true }, { [#ESCAPE] = true }, { ["\239"] = "\239" }
  for _, name in ipairs(names) do
    is_name[name] = true
    has_length[#name] = true
    first_bytes[name:sub(1, 1)] = name:sub(1, 1):gsub("%p", "%%%0"):gsub("%z", "%%z")
  end
  local class = ""
  for _, byte in pairs(first_bytes) do
    class = class .. byte
  end
  local pattern = "()([" .. class .. "])"
  return function(text)
    local escaped = text:gsub(pattern, function(at, first)
      for length in pairs(has_length) do
        if is_name[text:sub(at, at + length - 1)] then
          return ESCAPE .. first
        end
      end
    end)
    return (escaped:gsub("ufdd0", ESCAPE .. "%0")) -- or `restore` would take it for its own
  end
end

--- The text with every name left as a token.
---@type fun(text: string): rille.Escaped
escapes.none = escapes.of_names({})

---@param text rille.Escaped
---@return boolean
function escapes.are_in(text)
  return text:find(ESCAPE, 1, true) ~= nil
end

--- The text as people read it.
---@param text rille.Escaped
---@return string
function escapes.remove(text)
  return (text:gsub(ESCAPE .. "(.)", "%1"))
end

--- The text with a backslash before each name that is no token.
---@param text rille.Escaped
---@return string
function escapes.shown(text)
  return (text:gsub(ESCAPE .. "(.)", "\\%1"))
end

--- A text of the same length, in which a search finds only the names that are tokens.
---@param text rille.Escaped
---@return string
function escapes.masked(text)
  return (text:gsub(ESCAPE .. ".", "____"))
end

--- Brings back the escape characters that a template spelled out, as it does in printing a dict.
---@param rendered string
---@return rille.Escaped
function escapes.restore(rendered)
  return (rendered:gsub("\\ufdd0", ESCAPE))
end

return escapes
