--- What to make of a file that is neither cached nor marked absent, when the hub cannot be asked. A cache that
--- transformers filled has no marks for the files that it does not look for, and a whole snapshot has none at all.
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local tables = require("rille.base.tables")

local gaps = {}

--- Most models do without these, and transformers fetches them, where they exist, with the files that are judged below.
local RARE = {
  ["adapter_config.json"] = true,
  ["added_tokens.json"] = true,
  ["model_index.json"] = true,
  ["special_tokens_map.json"] = true,
  ["tool_use.jinja"] = true,
}

--- A JSON file's object; an empty one where there is none. Whoever loads the file reports its faults.
---@param path string
---@return table
local function object_in(path)
  local ok, value = pcall(json.read, path)
  return ok and type(value) == "table" and value or {}
end

--- True if the model would load wrongly, or not at all, without the file; false if the cache looks complete without it;
--- nil if there is no telling.
---@param cache rille.hub.Cache
---@param file string
---@return boolean?
function gaps.is_needed(cache, file)
  local folder, name = (cache:snapshot() .. "/" .. file):match("^(.*)/(.*)$")
  local listing = cache:read_listing()
  if listing then
    return listing[file] ~= nil
  elseif RARE[name] then
    return false
  elseif name == "tokenizer.json" or name == "tokenizer_config.json" then
    return true
  elseif name == "chat_template.jinja" then
    local template = object_in(folder .. "/tokenizer_config.json").chat_template
    return template == nil or template == json.null
  elseif name == "generation_config.json" then
    return cache:has_absence_marks() -- then it was filled file by file, and this one was not reached
  elseif name == "config.json" then
    return not (fs.kind(folder .. "/model_index.json") or fs.kind(folder .. "/adapter_config.json"))
  elseif name:find("%.safetensors") then
    local has_weights = tables.any(fs.list_if_there(folder), function(other) -- in one file, or by an index of shards
      return other:find("^[^-]*%.safetensors$") or other:find("%.safetensors%.index%.json$")
    end)
    return name:find("%-of%-") ~= nil or not has_weights
  end
end

return gaps
