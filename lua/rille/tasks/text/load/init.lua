--- Loads the data and the model of a text recipe, as its options describe them.
local ChatFormat = require("rille.formats.chat.format")
local Layout = require("rille.parallel.layout")
local Selection = require("rille.train.selection")
local common = require("rille.train.loading")
local default_task = require("rille.tasks.text.data.default_task")
local device = require("rille.tensor.device")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local models = require("rille.models")
local terminal = require("rille.base.terminal")
local tokenizers = require("rille.formats.tokenizer")

local loading = {}

--- The rows to train on, and the held-out ones.
---@param options table<string, any>
---@return rille.RowSelection
---@return rille.RowSelection?
function loading.data(options)
  local rows = options.data and common.rows(options.data, options) or default_task.training()
  local held_out = options.eval_data and common.rows(options.eval_data, options)
  if not (options.data or held_out) then
    held_out = default_task.held_out()
  end
  return Selection.of(rows, held_out, options.where)
end

--- All of a language model but its weights, so that whatever is refused is refused before they are downloaded.
---@param options table<string, any>
---@return rille.Model outline
---@return rille.ChatFormat
function loading.outline(options)
  local outline, tokenizer = models._outline_config(options.model, "language"), tokenizers.load(options.model)
  common.adopt_adapter(options, outline)
  if options.chat_template then
    tokenizer:_use_template(options.chat_template)
  end
  for _, flag in ipairs({ "chat-template", "chat-kwargs" }) do
    if options.chat == "off" and options[flag:gsub("-", "_")] then
      errors.usage("--%s does not go with --chat off", flag)
    end
  end
  if options.chat == "on" and not tokenizer:has_chat_template() then
    errors.usage("--chat on: %s has no chat template; give one with --chat-template", options.model)
  end
  for _, name in ipairs(json.keys(options.chat_kwargs or {})) do
    if not tokenizer:_template_mentions(name) then
      terminal.say('warning: --chat-kwargs sets "%s", which the chat template does not use', name)
    end
  end
  local format = ChatFormat.new(tokenizer, outline)
  local closing = format.frames.after_reply
  if options.chat_template and closing:find("%S") and not format:through_end(closing) then
    local text =
      "note: %s closes a turn with %s, which is no token of this model, so replies end with its own end token"
    terminal.say(text, options.chat_template, terminal.quoted(closing, 60))
  end
  return outline, format
end

--- Makes the options' device the default one, since that is where a micro-batch's tensors go.
---@param options table<string, any>
---@return rille.Model
function loading.language_model(options)
  local request = { dtype = options.dtype, device = options.device, lora = common.lora(options) }
  local model = Layout.of(options):load_model(options.model, request)
  device.default(model.device)
  return model
end

return loading
