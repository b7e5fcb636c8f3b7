--- What Tab does: it completes names, fields and methods, and paths inside quotes. It calls nothing that is typed.
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local tables = require("rille.base.tables")

local completion = {}

local KEYWORDS =
  "and break do else elseif end false for function if in local nil not or repeat return then true until while"
local MOST_SHOWN, WIDTH, MOST_ANCESTORS = 200, 80, 10

--- The value of a path such as `a.b[1].c`.
---@param path string
---@return any
local function value_at(path)
  local value = _G ---@type any
  for key in path:gmatch("[%w_]+") do
    value = value[tonumber(key) or key]
  end
  return value
end

--- Of Rille's own modules and objects, the public names; of any other value, all that it has and inherits.
---@param value any
---@return string[]
local function members_of(value)
  local names = {}
  for _ = 1, MOST_ANCESTORS do
    if type(value) == "table" then
      for _, list in ipairs({ require("rille.tools.help").members(value) }) do
        tables.extend(names, list)
      end
    end
    local metatable = getmetatable(value)
    value = type(metatable) == "table" and not metatable.__name and rawget(metatable, "__index") or nil
  end
  return names
end

--- What could stand in place of the text's last word, and that word.
---@param text string
---@return string[] candidates
---@return string word
local function candidates_for(text)
  local quoted = text:gsub([[(["']).-%1]], ""):match([=[["'](.*)$]=])
  if quoted then
    local folder, word = quoted:match("^(.-)([^/]*)$")
    local names = fs.list(folder .. ".")
    for i, name in ipairs(names) do
      if fs.kind(folder .. name) == "directory" then
        names[i] = name .. "/"
      end
    end
    return names, word
  end
  local path, separator, word = text:gsub("%.%.", " "):match("([%w_.%[%]]*)([.:])([%w_]*)$")
  if not path then
    return tables.extend(members_of(_G), json.keys(tables.set(KEYWORDS))), text:match("[%w_]*$")
  elseif path == "" then
    return {}, word
  end
  local value, names = value_at(path), {}
  for _, name in ipairs(members_of(value)) do
    if separator == "." or type(value[name]) == "function" then
      table.insert(names, name)
    end
  end
  return names, word
end

---@param names string[]
---@return string
local function in_columns(names)
  local width, cells = 0, {}
  for _, name in ipairs(names) do
    width = math.max(width, #name + 2)
  end
  local columns = math.max(1, math.floor(WIDTH / width))
  for i = 1, math.min(#names, MOST_SHOWN) do
    local gap = i % columns == 0 and "\n" or (" "):rep(width - #names[i])
    cells[i] = i == #names and names[i] or names[i] .. gap
  end
  return table.concat(cells) .. (#names > MOST_SHOWN and "..." or "")
end

--- May raise, as for a path that leads to no value.
---@param text string before the cursor
---@return string insertion
---@return string? choices to show, if there are several and they share nothing more
function completion.complete(text)
  if text:match("^%s*$") then
    return "  "
  end
  local candidates, word = candidates_for(text)
  local fitting = {}
  for _, name in ipairs(candidates) do
    local is_hidden = word == "" and name:match("^[_.]")
    if name:sub(1, #word) == word and not is_hidden then
      fitting[name] = true
    end
  end
  local names = json.keys(fitting)
  local common = names[1] or word
  while names[1] and names[#names]:sub(1, #common) ~= common do
    common = common:gsub("[^\128-\191]?[\128-\191]*$", "", 1) -- drops its last character
  end
  return common:sub(#word + 1), names[2] and common == word and in_columns(names) or nil
end

return completion
