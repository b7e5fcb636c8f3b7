--- A weight has the name that transformers gives its parameter. Files and adapters may spell it otherwise.

--- Where a wrapper's text model is, and where the oldest wrappers' files have it.
local WRAPPED, WRAPPED_IN_FILES = "model.language_model.", "language_model.model."

---@class rille.Naming
---@field prefix string of the text model's weights
---@field package nests boolean files put the text model and its head under `language_model`
---@field package is_optional boolean the text model also loads without its wrapper
---@field package respelled table<string, string> parts of names, and what files have for them
local Naming = {}
Naming.__index = Naming

---@param text string
---@param old string
---@param new string
---@return string
local function replaced(text, old, new)
  local first, last = text:find(old, 1, true)
  return first and text:sub(1, first - 1) .. new .. text:sub(last + 1) or text
end

---@param wrapper? rille.Wrapper
---@param respelled? table<string, string>
---@return rille.Naming
function Naming.new(wrapper, respelled)
  local fields = { prefix = wrapper and WRAPPED or "model.", respelled = respelled or {} }
  fields.nests = wrapper and wrapper.nests
  fields.is_optional = wrapper and wrapper.is_optional
  return setmetatable(fields, Naming)
end

--- Of a name in a file, or in an adapter for the wrapper or for its text model alone.
---@param stored string
---@return string
function Naming:parameter(stored)
  local name = stored:gsub("^language_model%.lm_head%.", "lm_head.")
  for _, start in ipairs({ WRAPPED_IN_FILES, WRAPPED }) do
    if name:sub(1, #start) == start then
      name = self.prefix .. name:sub(#start + 1)
    end
  end
  name = name:gsub("^model%.layers%.", self.prefix .. "layers.")
  for ours, theirs in pairs(self.respelled) do
    name = replaced(name, theirs, ours)
  end
  return name
end

--- As transformers would save it.
---@param name string
---@return string
function Naming:stored(name)
  if self.nests then
    name = replaced(name, WRAPPED, WRAPPED_IN_FILES):gsub("^lm_head%.", "language_model.lm_head.")
  end
  for ours, theirs in pairs(self.respelled) do
    name = replaced(name, ours, theirs)
  end
  return name
end

--- The names of a layer in an adapter. Given the other class's alone, PEFT would only warn, and add nothing.
---@param name string
---@return string[]
function Naming:in_adapters(name)
  return { name, self.is_optional and replaced(name, WRAPPED, "model.") or nil }
end

return Naming
