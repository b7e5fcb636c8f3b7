--- How tokenizer.json writes its stages: the normalizer, the pre-tokenizer, the post-processor and the decoder.
local errors = require("rille.base.errors")
local field = require("rille.formats.tokenizer.field")
local json = require("rille.base.json")

local stages = {}

-- The key under which a Sequence lists its stages.
local MEMBERS =
  { normalizer = "normalizers", pre_tokenizer = "pretokenizers", post_processor = "processors", decoder = "decoders" }

--- Appends the stages in `stage` to `list`, with each Sequence opened.
---@param list table[]
---@param stage any
---@param members string
---@return table[] list
local function flatten(list, stage, members)
  if field.need(field.check(stage, "object", "a stage"), "type", "string") ~= "Sequence" then
    list[#list + 1] = stage
    return list
  end
  for _, member in ipairs(field.need(stage, members, "list")) do
    flatten(list, member, members)
  end
  return list
end

--- Gives `target` and each stage under one key of the file to the function for its type. Returns the types, as in
--- "Digits ByteLevel".
---@param target table
---@param outline table
---@param key string
---@param known table<string, fun(target: any, stage: table)>
---@return string
function stages.apply(target, outline, key, known)
  local root, types = field.get(outline, key, "object"), {}
  for i, stage in ipairs(root and errors.at(key, flatten, {}, root, MEMBERS[key]) or {}) do
    if not known[stage.type] then
      errors.raise('unsupported %s "%s"; Rille has %s', key, stage.type, table.concat(json.keys(known), ", "))
    end
    errors.at(key, known[stage.type], target, stage)
    types[i] = stage.type
  end
  return table.concat(types, " ")
end

--- Whether a value of the file has the effect of the wanted one. Offsets are not computed, so their trimming has none.
---@param found any
---@param wanted any
---@return boolean
local function agrees(found, wanted)
  if wanted == json.null then
    return found == nil or found == json.null
  elseif type(wanted) ~= "table" or field.kind(found) ~= field.kind(wanted) then
    return found == wanted
  end
  for _, key in ipairs(json.keys(wanted)) do
    if key ~= "trim_offsets" and not agrees(found[key], wanted[key]) then
      return false
    end
  end
  return #found == #wanted
end

--- Puts other stages and options of the model into tokenizer.json. Returns whether that makes a difference.
---@param file table
---@param changes table with the keys of the file
---@return boolean
function stages.change(file, changes)
  local differs = not agrees(file, changes)
  for key, value in pairs(changes) do
    if key ~= "model" then
      file[key] = value
    end
  end
  for key, value in pairs(changes.model or {}) do
    file.model[key] = value
  end
  return differs
end

--- What a Replace stage looks for, and what it writes.
---@param stage table
---@return string
---@return string
function stages.read_replace(stage)
  local pattern = field.need(stage, "pattern", "object")
  if pattern.Regex then
    errors.raise("unsupported: Replace with a Regex")
  end
  return field.character(pattern, "String"), field.character(stage, "content")
end

---@param stage table
---@return string replacement
---@return "always"|"first"|"never" prepend_scheme
function stages.read_metaspace(stage)
  local scheme = field.get(stage, "prepend_scheme", "string", "always")
  if scheme ~= "always" and scheme ~= "first" and scheme ~= "never" then
    errors.raise('unsupported prepend_scheme "%s"; Rille has always, first and never', scheme)
  elseif field.get(stage, "add_prefix_space", "boolean") == false and scheme ~= "never" then
    errors.raise('add_prefix_space is false, but prepend_scheme is "%s"; make that "never"', scheme)
  end
  return field.character(stage, "replacement"), scheme
end

--- The text with one character in the place of another.
---@param text string
---@param from string
---@param to string may be empty
---@return string
function stages.replace(text, from, to)
  local pattern = from == "\0" and "%z" or from:match("^%p$") and "%" .. from or from
  return (text:gsub(pattern, to == "%" and "%%" or to))
end

return stages
