--- The Modelfile with which Ollama imports a saved model. Ollama runs no Jinja, and has Go templates for only a few
--- chat templates, which it knows by their spelling. So this one is made from what the chat template writes.
local ChatFormat = require("rille.formats.chat.format")
local digest = require("rille.base.digest")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local messages = require("rille.formats.chat.messages")
local probe = require("rille.formats.chat.probe")
local uv = require("luv")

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
---@return table<string, string>
local function chat_texts(tokenizer, options)
  local texts = probe.turns(tokenizer, messages.without_nulls(options.chat_kwargs or {}))
  if not texts.before_system then
    texts.before_system, texts.after_system = texts.before_user, "\n\n"
  end
  if options.system then
    texts.before_user = texts.before_system .. options.system .. texts.after_system
  end
  return texts
end

--- All of a Modelfile but its FROM lines.
---@param format rille.ChatFormat
---@param options table<string, any> chat, system and chat_kwargs, as the model was trained with them
---@param start? { implied: string, lead: string } what Ollama puts before a prompt by itself, and what it does not
---@return string
function modelfile.settings(format, options, start)
  local tokenizer = format.tokenizer
  local uses_chat = options.chat ~= "off" and tokenizer:has_chat_template()
  local texts = uses_chat and chat_texts(tokenizer, options) or { start = tokenizer:_start_text() }
  for _, key in ipairs({ "start", "before_system", "before_user" }) do
    if start and texts[key] and texts[key]:sub(1, #start.implied) == start.implied then
      texts[key] = start.lead .. texts[key]:sub(#start.implied + 1)
    end
  end
  local lines = { ('TEMPLATE """%s"""'):format(filled(uses_chat and CHAT or PLAIN, texts)) }
  -- Ollama's default penalty would steer a reply away from a format that repeats its own tokens.
  table.insert(lines, "PARAMETER repeat_penalty 1")
  for _, id in ipairs(format.stop_ids) do
    local name = tokenizer:decode({ id })
    if name:match('^[^%c"]+$') then -- a parameter has no escapes
      table.insert(lines, ('PARAMETER stop "%s"'):format(name))
    end
  end
  return table.concat(lines, "\n") .. "\n"
end

--- Writes it into the folder that holds the model.
---@param folder string
---@param model rille.Model
---@param tokenizer rille.Tokenizer
---@param options table<string, any> as for `settings`
function modelfile.write(folder, model, tokenizer, options)
  local lines = {}
  for _, file in ipairs(FILES) do
    if fs.kind(folder .. "/" .. file) then
      table.insert(lines, ("FROM ./%s\n"):format(file))
    end
  end
  fs.write(folder .. "/Modelfile", table.concat(lines) .. modelfile.settings(ChatFormat.new(tokenizer, model), options))
end

--- The whole text for a GGUF file. Its last line shows later whether it has been edited.
---@param file string that one's name
---@param settings string
---@return string
local function signed(file, settings)
  local text = ("FROM ./%s\n%s"):format(file, settings)
  return ("%s# rille export replaces this only while it is unedited: %s\n"):format(text, digest.of("sha256", text))
end

--- The unedited Modelfile that was written for this GGUF file, if there is one.
---@param folder string with its closing slash, or empty
---@param file string
---@return string? path
local function find_own(folder, file)
  for _, name in ipairs(fs.list(folder .. ".")) do
    local text = name:find("Modelfile$") and fs.kind(folder .. name) == "file" and fs.read(folder .. name)
    local settings = text and text:match("^[^\n]*\n(.*\n)[^\n]*\n$")
    if settings and text == signed(file, settings) then
      return folder .. name
    end
  end
end

--- Writes one beside NAME.gguf. It is `Modelfile`, or where that is another's, `NAME.Modelfile` and so on.
---@param gguf_path string
---@param settings string
---@return string path
function modelfile.write_beside(gguf_path, settings)
  local folder, file = gguf_path:match("^(.-)([^/]*)$")
  local own, stem = find_own(folder, file), folder .. file:match("^(.*)%.")
  local path, tries = own or (folder .. "Modelfile"), 0
  while not own and uv.fs_lstat(fs.locate(path)) do
    tries = tries + 1
    path = tries == 1 and stem .. ".Modelfile" or ("%s.%d.Modelfile"):format(stem, tries)
  end
  fs.write(path, signed(file, settings))
  return path
end

--- Removes the one that `write_beside` would replace.
---@param gguf_path string
function modelfile.remove_beside(gguf_path)
  local own = find_own(gguf_path:match("^(.-)([^/]*)$"))
  if own then
    fs.remove(own)
  end
end

return modelfile
