--- The Modelfile with which Ollama imports a saved model. Ollama runs no Jinja, and has Go templates for only a few
--- chat templates, which it knows by their spelling. So this one is made from what the chat template writes.
local ChatFormat = require("rille.formats.chat.format")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local messages = require("rille.formats.chat.messages")
local probe = require("rille.formats.chat.probe")

local modelfile = {}

--- Named one by one: of a whole folder, Ollama may take a subfolder's file instead, such as a critic's config.json.
local FILES =
  { "model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json" }

--- Each $name becomes a quoted string. A last message of the assistant's is left open, to be continued.
local CHAT = [[
{{- if .System }}{{ $before_system }}{{ .System }}{{ $after_system }}
{{- else }}{{ $before_user }}
{{- end }}
{{- range $i, $_ := .Messages }}
  {{- $last := eq (len (slice $.Messages $i)) 1 }}
  {{- if eq .Role "user" }}{{ .Content }}
    {{- if $last }}{{ $before_reply }}{{ else }}{{ $before_past_reply }}{{ end }}
  {{- else if eq .Role "assistant" }}{{ .Content }}
    {{- if not $last }}{{ $between }}{{ end }}
  {{- end }}
{{- end }}]]

local PLAIN = "{{ $start }}{{ .Prompt }}"

--- Go reads a JSON string as its own, and in one no text can end the Modelfile's quotes.
---@param template string
---@param texts table<string, string>
---@return string
local function filled(template, texts)
  return (template:gsub("%$([%l_]+)", function(name)
    return texts[name] and json.encode(texts[name])
  end))
end

---@param tokenizer rille.Tokenizer
---@param options table<string, any>
---@return string
local function chat_template(tokenizer, options)
  local texts = probe.turns(tokenizer, messages.without_nulls(options.chat_kwargs or {}))
  if not texts.before_system then
    texts.before_system, texts.after_system = texts.before_user, "\n\n"
  end
  if options.system then
    texts.before_user = texts.before_system .. options.system .. texts.after_system
  end
  return filled(CHAT, texts)
end

--- Writes it into the folder that holds the model.
---@param folder string
---@param model rille.Model
---@param tokenizer rille.Tokenizer
---@param options table<string, any> chat, system and chat_kwargs, as the model was trained with them
function modelfile.write(folder, model, tokenizer, options)
  local uses_chat = options.chat ~= "off" and tokenizer:has_chat_template()
  local template = uses_chat and chat_template(tokenizer, options) or filled(PLAIN, { start = tokenizer:_start_text() })
  local lines = {}
  for _, file in ipairs(FILES) do
    if fs.kind(folder .. "/" .. file) then
      table.insert(lines, "FROM ./" .. file)
    end
  end
  table.insert(lines, ('TEMPLATE """%s"""'):format(template))
  -- Ollama's default penalty would steer a reply away from a format that repeats its own tokens.
  table.insert(lines, "PARAMETER repeat_penalty 1")
  for _, id in ipairs(ChatFormat.new(tokenizer, model).stop_ids) do
    local name = tokenizer:decode({ id })
    if name:match('^[^%c"]+$') then -- a parameter has no escapes
      table.insert(lines, ('PARAMETER stop "%s"'):format(name))
    end
  end
  fs.write(folder .. "/Modelfile", table.concat(lines, "\n") .. "\n")
end

return modelfile
