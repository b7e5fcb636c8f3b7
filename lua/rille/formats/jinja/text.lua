--- Python's strings on UTF-8 bytes: positions count code points. Nothing here is worse than linear without paying.
local limits = require("rille.formats.jinja.limits")
local tables = require("rille.base.tables")
local utf8 = require("rille.base.utf8")

local text = {}

-- Matches any bytes at all, so that invalid UTF-8 passes through whole.
text.CHARACTER = ".[\128-\191]*"

local STEPS_PER_CALLBACK = 6

--- Whether a byte is one of those after a character's first.
---@param byte integer
---@return boolean
local function is_continuation(byte)
  return bit.band(byte, 0xC0) == 0x80
end

---@param s string
---@return integer
function text.length(s)
  limits.spend(#s / 4)
  local count = math.min(#s, 1)
  for i = 2, #s do
    count = count + (is_continuation(s:byte(i)) and 0 or 1)
  end
  return count
end

--- The number of bytes in the first `count` characters.
---@param s string
---@param count integer
---@return integer
function text.offset(s, count)
  local offset = 0
  while count > 0 and offset < #s do
    offset = offset + 1
    count = count - (is_continuation(s:byte(offset + 1) or 0) and 0 or 1)
  end
  limits.spend(offset / 4)
  return offset
end

---@param s string
---@return string[]
function text.characters(s)
  limits.items(text.length(s))
  local characters = {}
  for character in s:gmatch(text.CHARACTER) do
    characters[#characters + 1] = character
  end
  return characters
end

--- Replaces each character that `pattern` matches by what `replace` gives for it, if anything.
---@param s string
---@param pattern string
---@param replace fun(character: string): string?
---@return string
function text.translate(s, pattern, replace)
  limits.spend(#s / 2)
  local size = #s
  return (
    s:gsub(pattern, function(character)
      local replacement = replace(character) or character
      limits.spend(STEPS_PER_CALLBACK)
      limits.string(#replacement, size - #character)
      size = size + #replacement - #character
      return replacement
    end)
  )
end

--- What Python counts as white space.
---@type table<string, true>
text.SPACES = {}
for _, range in ipairs({ { 9, 13 }, { 28, 32 }, { 0x2000, 0x200A }, { 0x2028, 0x2029 } }) do
  for code = range[1], range[2] do
    text.SPACES[utf8.char(code)] = true
  end
end
for _, code in ipairs({ 0x85, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000 }) do
  text.SPACES[utf8.char(code)] = true
end

---@param s string
---@param characters string? white space if nil
---@param left boolean
---@param right boolean
---@return string
function text.strip(s, characters, left, right)
  local set = characters and tables.set(text.characters(characters)) or text.SPACES
  local first, last = 1, #s
  while left and first <= last do
    local character = s:match(text.CHARACTER, first)
    if not set[character] then
      break
    end
    first = first + #character
  end
  while right and first <= last do
    local start = last
    while start > math.max(first, last - 3) and is_continuation(s:byte(start)) do
      start = start - 1
    end
    if not set[s:sub(start, last)] then
      break
    end
    last = start - 1
  end
  limits.spend(2 * (first + #s - last))
  limits.bytes(#s)
  return s:sub(first, last)
end

-- A plain search costs the product of both lengths at worst, so it looks for no more than this much of the needle.
local SEARCHED_BYTES = 64

--- The byte at which `needle` first occurs from byte `from` on.
---@param s string
---@param needle string
---@param from integer
---@return integer?
function text.find(s, needle, from)
  local head = needle:sub(1, SEARCHED_BYTES)
  while true do
    local at = s:find(head, from, true)
    limits.spend(2 + ((at or #s) - from) / 8)
    if not at or #head == #needle then
      return at
    end
    limits.bytes(#needle)
    if s:sub(at, at + #needle - 1) == needle then
      return at
    end
    from = at + 1
  end
end

---@param pieces string[]
---@param piece string
local function add(pieces, piece)
  limits.items(1, #pieces)
  limits.bytes(#piece)
  pieces[#pieces + 1] = piece
end

--- Cuts at the first `most` separators.
---@param s string
---@param separator string not empty
---@param most number
---@return string[]
function text.split(s, separator, most)
  local pieces, from = {}, 1
  while #pieces < most do
    local at = text.find(s, separator, from)
    if not at then
      break
    end
    add(pieces, s:sub(from, at - 1))
    from = at + #separator
  end
  add(pieces, s:sub(from))
  return pieces
end

--- Cuts at the first `most` runs of white space between words.
---@param s string
---@param most number
---@return string[]
function text.words(s, most)
  limits.spend(2 * #s)
  local words, start = {}, nil
  for at, character in s:gmatch("()(" .. text.CHARACTER .. ")") do
    if not text.SPACES[character] then
      start = start or at
    elseif start and #words < most then
      add(words, s:sub(start, at - 1))
      start = nil
    end
  end
  if start then
    add(words, s:sub(start))
  end
  return words
end

local LINE_BREAKS = tables.set({ "\n", "\r", "\v", "\f", "\28", "\29", "\30", "\u{85}", "\u{2028}", "\u{2029}" })

---@param s string
---@param keep_ends boolean
---@return string[]
function text.lines(s, keep_ends)
  limits.spend(2 * #s)
  local lines, start = {}, 1
  for position, character in s:gmatch("()([\n-\r\28-\30\194\226][\128-\191]*)") do
    local at = position --[[@as integer]]
    if LINE_BREAKS[character] and at >= start then
      local next_start = s:sub(at, at + 1) == "\r\n" and at + 2 or at + #character
      add(lines, s:sub(start, (keep_ends and next_start or at) - 1))
      start = next_start
    end
  end
  if start <= #s then
    add(lines, s:sub(start))
  end
  return lines
end

---@param pieces string[]
---@param separator string
---@return string
function text.join(pieces, separator)
  local size = (#pieces - 1) * #separator
  for _, piece in ipairs(pieces) do
    size = size + #piece
  end
  limits.spend(#pieces)
  limits.string(math.max(size, 0))
  return table.concat(pieces, separator)
end

---@param s string
---@param count integer
---@return string
function text.times(s, count)
  count = s == "" and 0 or math.max(count, 0)
  limits.string(#s * count)
  limits.spend(count / 4)
  return s:rep(count)
end

---@param s string
---@param old string
---@param new string
---@param most number
---@return string
function text.replace(s, old, new, most)
  if old ~= "" then
    return text.join(text.split(s, old, most), new)
  end
  local pieces = text.characters(s)
  pieces[#pieces + 1] = ""
  for i = 1, math.min(most, #pieces) do
    limits.string(#new)
    pieces[i] = new .. pieces[i]
  end
  return text.join(pieces, "")
end

---@generic T
---@param items T[]
---@return T[] items the same list, reversed in place
function text.reverse(items)
  for i = 1, #items / 2 do
    items[i], items[#items + 1 - i] = items[#items + 1 - i], items[i]
  end
  return items
end

return text
