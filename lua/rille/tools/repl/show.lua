--- A value as the REPL prints it: a table on one line if it fits, and otherwise a field to a line.
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local terminal = require("rille.base.terminal")

local WIDTH, MOST_ENTRIES, MOST_DEPTH, MOST_TEXT_BYTES = 100, 50, 3, 200

---@alias rille.Shower fun(value: any, depth: integer, open: table<table, boolean>): string
---@type rille.Shower
local show

--- The texts of a table's list and then of its fields. An object's private fields are left out.
---@param t table
---@param is_object boolean
---@param depth integer
---@param open table<table, boolean>
---@return string[] texts
---@return boolean has_fields
local function entries_of(t, is_object, depth, open)
  local keys, texts = {}, {}
  for i = 1, #t do
    keys[i] = i
  end
  for _, key in ipairs(json.keys(t)) do
    local is_private = is_object and type(key) == "string" and key:sub(1, 1) == "_"
    local is_in_list = type(key) == "number" and key <= #t and keys[key]
    if not (is_private or is_in_list) then
      table.insert(keys, key)
    end
  end
  for i = 1, math.min(#keys, MOST_ENTRIES) do
    local key = keys[i]
    texts[i] = show(t[key], depth, open)
    if i > #t then
      local name = type(key) == "string" and key:match("^[%a_][%w_]*$") or ("[%s]"):format(show(key, MOST_DEPTH, open))
      texts[i] = name .. " = " .. texts[i]
    end
  end
  if #keys > MOST_ENTRIES then
    table.insert(texts, ("... %d more"):format(#keys - MOST_ENTRIES))
  end
  return texts, #keys > #t
end

--- The short entries of a plain list share lines.
---@param texts string[]
---@param has_fields boolean
---@param room integer
---@return string
local function in_braces(texts, has_fields, room)
  local line = "{ " .. table.concat(texts, ", ") .. " }"
  if #line <= room and not line:find("\n") then
    return texts[1] and line or "{}"
  end
  local lines = {}
  for _, text in ipairs(texts) do
    local last = lines[#lines]
    if last and not has_fields and not (last .. text):find("[\n{]") and #last + #text + 4 <= room then
      lines[#lines] = last .. " " .. text .. ","
    else
      lines[#lines + 1] = text .. ","
    end
  end
  return "{\n  " .. table.concat(lines, "\n"):gsub("\n", "\n  ") .. "\n}"
end

function show(value, depth, open)
  local class = type(getmetatable(value)) == "table" and getmetatable(value) or {}
  if type(value) == "string" then
    return depth > 0 and terminal.quoted(value, MOST_TEXT_BYTES) or value
  elseif depth > 0 and handle.is_tensor(value) and value._count > 8 then
    return "tensor " .. handle.describe(value)
  elseif type(value) == "function" and depth > 0 then
    return "function"
  elseif type(value) ~= "table" or class.__tostring then
    return tostring(value)
  elseif class.__name and depth > 0 then
    return ("<%s>"):format(class.__name)
  elseif open[value] or depth == MOST_DEPTH then
    return next(value) == nil and "{}" or "{ ... }"
  end
  open[value] = true
  local texts, has_fields = entries_of(value, class.__name ~= nil, class.__name and MOST_DEPTH or depth + 1, open)
  open[value] = nil
  return (class.__name and ("<%s> "):format(class.__name) or "") .. in_braces(texts, has_fields, WIDTH - 2 * depth)
end

---@param value any
---@return string
return function(value)
  return show(value, 0, {})
end
