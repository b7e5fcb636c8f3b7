--- `rille export`: a language model as one GGUF file for llama.cpp, with a Modelfile for Ollama beside it.
local ChatFormat = require("rille.formats.chat.format")
local declared = require("rille.base.options")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local gguf = require("rille.formats.gguf")
local json = require("rille.base.json")
local model_command = require("rille.tools.cli.model")
local model_export = require("rille.models.gguf")
local modelfile = require("rille.formats.chat.modelfile")
local models = require("rille.models")
local origin = require("rille.formats.hub.origin")
local outputs = require("rille.train.run.outputs")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local tokenizers = require("rille.formats.tokenizer")
local uv = require("luv")
local vocabulary = require("rille.formats.gguf.vocabulary")

local export = {}

local USAGE = [[
Usage: rille export MODEL FILE.gguf [options]
Writes a file for llama.cpp, and a Modelfile for Ollama beside it.
MODEL is a name on the Hugging Face hub, or the folder of a model, an adapter, a checkpoint or a run.]]

local OPTIONS = declared.declare({
  { "type", { "bf16", "q8_0" }, "bf16", "Of the matrices; q8_0 is about half the size" },
  { "max-length", "integer", nil, "The longest sequence, by which Phi's longrope picks its factors", min = 1 },
  { "system", "string", nil, "The Modelfile's system message, where there is no other", escapes = true },
  { "chat", { "auto", "on", "off" }, "auto", "Prompt it through its chat template; auto: if there is one" },
  { "chat-template", "string", nil, "A Jinja file in place of the model's template" },
  { "chat-kwargs", "object", nil, 'Variables for the Modelfile\'s template, such as {"enable_thinking": false}' },
  { "run-settings", { "on", "off" }, "on", "Prompt a run's model as it was prompted in training; flags win" },
})

---@param arguments string[]
---@return table<string, any> options with `model` and `path`
local function parse(arguments)
  if tables.contains(arguments, "--help") or tables.contains(arguments, "-h") then
    errors.finished(USAGE .. "\n\n" .. OPTIONS:help())
  end
  local names, words = model_command.split_arguments(OPTIONS, arguments)
  local flags = OPTIONS:from_flags(words)
  if #names ~= 2 then
    errors.usage("export needs a model and a file, as in: rille export runs/mine mine.gguf")
  elseif not names[2]:lower():find("[^/]%.gguf$") or names[2]:match("[^/]*$"):find('[%c"]') then
    errors.usage("%s must be a file whose name ends in .gguf, and has no quote", terminal.quoted(names[2], 200))
  end
  local options = tables.overlay(OPTIONS:defaults(), flags)
  return tables.overlay(options, { model = names[1], path = names[2], _set = OPTIONS, _run = { flags = flags } })
end

--- Only an earlier GGUF file is replaced.
---@param path string
local function check_target(path)
  local kind, start = fs.kind(path), nil
  if kind == "file" then
    fs.with_descriptor(path, "r", function(descriptor)
      start = uv.fs_read(descriptor, #gguf.MAGIC, 0)
    end)
  end
  if kind and start ~= "" and start ~= gguf.MAGIC then
    errors.raise("%s exists already, and is no GGUF file; choose another name", path)
  end
end

--- Turns a run folder into its model, and takes over how the run held and prompted it.
---@param options table<string, any>
local function find_model(options)
  local given = options.model
  local found = model_command.find(options)
  local is_last = found.name == tostring(found.run) .. "/final" and found.name ~= given
  local best = is_last and fs.kind(found.run .. "/best") and outputs.record(found.run .. "/best")
  if best and best.step ~= outputs.record(found.name).step then
    terminal.say("note: this is the run's last model; its best one is %s/best", found.run)
  end
  -- f32 holds any stored weight, so nothing is rounded before the file's own type. A checkpoint has the optimizer's
  -- wider weights, though, and the run's policy is those in the run's dtype.
  local is_f32_run = found.record and found.record.dtype == "f32"
  options.dtype = origin.checkpoint(found.name) and not is_f32_run and "bf16" or "f32"
end

---@param word string
---@return string
local function for_shell(word)
  return word:find("[^%w._/@%-]") and ("'%s'"):format(word:gsub("'", [['\'']])) or word
end

---@param options table<string, any>
---@param tensors rille.GgufTensor[]
---@return string[]
local function notes_on(options, tensors)
  local notes, wider = {}, 0
  for _, tensor in ipairs(tensors) do
    wider = wider + (tensor.type == "bf16" and 1 or 0)
  end
  if options.type == "q8_0" and wider > 0 then
    table.insert(notes, ("%d matrices stay bf16, since their rows are no multiple of 32"):format(wider))
  end
  if options.system then
    table.insert(notes, "the Modelfile has the system message; to llama.cpp, send it with each conversation")
  end
  if options.chat_kwargs then
    table.insert(notes, "give llama.cpp --chat-template-kwargs " .. for_shell(json.encode(options.chat_kwargs)))
  end
  return notes
end

--- Raises on all that can be refused before the weights are fetched.
---@param options table<string, any>
---@return rille.GgufVocabulary
---@return string settings for the Modelfile
local function describe_text(options)
  local outline = models._outline_config(options.model, "language")
  local architecture, tokenizer = model_export.plan(outline).architecture, tokenizers.load(options.model)
  if options.chat_template then
    tokenizer:_use_template(options.chat_template)
  elseif options.chat == "on" and not tokenizer:has_chat_template() then
    errors.usage("--chat on needs a chat template, and %s has none; give --chat-template FILE", options.model)
  end
  local format = ChatFormat.new(tokenizer, outline)
  local words = errors.at(("the tokenizer of %s cannot be exported"):format(options.model), vocabulary.of, format, {
    name = options.path:match("([^/]*)%.%a+$"),
    rows = outline.vocab_size,
    uses_chat = options.chat ~= "off" and tokenizer:has_chat_template(),
    is_gemma4 = architecture == "gemma4",
  })
  return words, modelfile.settings(format, options, words)
end

---@param arguments string[]
function export.run(arguments)
  local options = parse(arguments)
  local path = options.path
  check_target(path)
  find_model(options)
  local words, settings = describe_text(options)
  local request = { kind = "language", dtype = options.dtype, device = "cpu", max_length = options.max_length }
  local plan = model_export.plan((models._outline(options.model, request)))
  local metadata = tables.overlay(plan.metadata, words.metadata)
  metadata["general.file_type"] = { "u32", gguf.TYPES[options.type].file_type }
  metadata["general.quantization_version"] = { "u32", 2 }
  local tensors = model_export.tensors(plan, options.type, function(name)
    terminal.status("writing %s", name)
  end)
  fs.make_folder(path:match("^(.+)/") or ".")
  errors.finally(terminal.clear, gguf.write, path, metadata, tensors)

  for _, note in ipairs(tables.extend(tables.extend(plan.notes, words.notes), notes_on(options, tensors))) do
    terminal.say("note: %s", note)
  end
  terminal.print("Wrote %s (%s, %.1f MB) from %s", path, options.type, fs.size(path) / 1e6, options.model)
  terminal.print("  llama-server -m %s", for_shell(path))
  if plan.ollama_obstacle then
    modelfile.remove_beside(path)
    terminal.say("note: there is no Modelfile, since Ollama would not follow this model's %s", plan.ollama_obstacle)
  else
    terminal.print("  ollama create NAME -f %s", for_shell(modelfile.write_beside(path, settings)))
  end
end

return export
