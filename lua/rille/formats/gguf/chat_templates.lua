--- A tokenizer's chat templates as GGUF's metadata. llama.cpp gives a template other variables than transformers does,
--- so one that would notice starts by setting them. Most are left as they are.
local json = require("rille.base.json")
local tables = require("rille.base.tables")

---@param source string
---@param tokens table<string, string> such as eos_token, as transformers gives them
---@param given table<string, string> as llama.cpp does
---@return string
local function preamble(source, tokens, given)
  local parts = {}
  for _, name in ipairs({ "tools", "documents" }) do
    if source:find(name .. " is [not ]*none") and not source:find(name .. " is [not un]*defined") then
      table.insert(parts, ("{%% if %s is not defined %%}{%% set %s = none %%}{%% endif %%}"):format(name, name))
    end
  end
  for _, name in ipairs(json.keys(tables.overlay(tables.overlay({}, tokens), given))) do
    if name:find("^%a[%w_]*$") and source:find("%f[%w_]" .. name .. "%f[^%w_]") and tokens[name] ~= given[name] then
      table.insert(parts, ("{%% set %s = %s %%}"):format(name, json.encode(tokens[name] or "")))
    end
  end
  return table.concat(parts)
end

---@param tokenizer rille.Tokenizer
---@param given table<string, string> the bos_token and eos_token that llama.cpp will take from the file
---@param lead string to write first
---@return rille.GgufMetadata
return function(tokenizer, given, lead)
  local metadata, sources, tokens = {}, tokenizer:_template_sources()
  for name, source in pairs(sources) do
    local start = preamble(source, tokens, given)
    if start ~= "" or lead ~= "" then
      source = ("%s{{ %s }}%s"):format(start, json.encode(lead), source)
    end
    metadata["tokenizer.chat_template" .. (name == "default" and "" or "." .. name)] = { "string", source }
  end
  return metadata
end
