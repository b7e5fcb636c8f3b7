--- What recipes do alike with their options, whatever they train.
local ChatFormat = require("rille.chat.format")
local Layout = require("rille.dist.layout")
local Selection = require("rille.rl.selection")
local async = require("rille.async")
local data = require("rille.data")
local default_task = require("rille.rl.default_task")
local device = require("rille.device")
local errors = require("rille.errors")
local fs = require("rille.fs")
local json = require("rille.json")
local models = require("rille.models")
local peft = require("rille.models.peft")
local scope = require("rille.scope")
local terminal = require("rille.terminal")
local tokenizers = require("rille.tokenizer")

local loading = {}

--- How data files are read.
---@type rille.Option[]
loading.FILE_OPTIONS = {
  { "encoding", "string", nil, "Of the data files, as iconv names it [UTF-8]" },
  { "columns", "list", nil, "Such as 'question,answer': names for a CSV file that has no header" },
}

---@type rille.Option
loading.TRAIN_EPOCHS = {
  "train-epochs",
  "number",
  nil,
  "Passes over the data, in place of --steps",
  min = 1e-9,
  max = 1e6,
  replaces = "steps",
}

--- Loads a data file, and shows its notes.
---@param path string
---@param options table<string, any>
---@return rille.Rows
function loading.rows(path, options)
  if not fs.kind(path) and path:match("^[%w-]+/[%w_-]+$") then
    errors.raise("there is no file %s; a data set on the hub must first be saved as JSON Lines or CSV", path)
  end
  local names
  if options.columns[1] then
    names = {}
    for name in (table.concat(options.columns, ",") .. ","):gmatch("%s*([^,]-)%s*,") do
      table.insert(names, name)
    end
  end
  local rows = data.load(path, { encoding = options.encoding, columns = names })
  for _, note in ipairs(rows.notes) do
    terminal.say("note: %s", note)
  end
  return rows
end

--- What `add_lora` takes, if the options ask for adapters.
---@param options table<string, any>
---@return table?
function loading.lora(options)
  if options.lora_alpha and not options.lora then
    errors.usage("--lora-alpha needs --lora RANK")
  end
  return options.lora and { rank = options.lora, alpha = options.lora_alpha, seed = options.seed }
end

--- A run trains on in the adapter that --model comes with. This checks it, and sets --lora and --lora-alpha from it.
---@param options table<string, any>
---@param outline rille.BaseModel of --model
function loading.adopt_adapter(options, outline)
  local adapter = outline._source.adapter
  if adapter then
    local settings = scope(function()
      return (peft.read(outline, adapter))
    end)
    peft.check_settings(outline._name, settings, { rank = options.lora, alpha = options.lora_alpha })
    options.lora, options.lora_alpha = settings.rank, settings.alpha
  end
  loading.lora(options)
end

--- The rows to train on, and the held-out ones.
---@param options table<string, any>
---@return rille.RowSelection
---@return rille.RowSelection?
function loading.data(options)
  local rows = options.data and loading.rows(options.data, options) or default_task.training()
  local held_out = options.eval_data and loading.rows(options.eval_data, options)
  if not (options.data or held_out) then
    held_out = default_task.held_out()
  end
  return Selection.of(rows, held_out, options.where)
end

--- Sets the steps that --train-epochs asks for.
---@param options table<string, any>
---@param count integer of the rows
function loading.count_steps(options, count)
  if options.train_epochs then
    -- 0.07 * 100 is a little over 7.
    options.steps = math.max(1, math.ceil(options.train_epochs * count / options.batch_size - 1e-9))
  end
end

--- All of a language model but its weights, so that whatever is refused is refused before they are downloaded.
---@param options table<string, any>
---@return rille.Model outline
---@return rille.ChatFormat
function loading.outline(options)
  local outline, tokenizer = models._outline_config(options.model, "language"), tokenizers.load(options.model)
  loading.adopt_adapter(options, outline)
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
  local request = { dtype = options.dtype, device = options.device, lora = loading.lora(options) }
  local model = Layout.of(options):load_model(options.model, request)
  device.default(model.device)
  return model
end

--- Says which model runs where, and shows it to a run in the background.
---@param job { model: rille.BaseModel, layout: rille.Layout }
function loading.introduce(job)
  local ranks = job.layout.grid.world.size
  local place = (ranks > 1 and ranks .. " ranks, each " or "") .. device.describe(job.model.device)
  terminal.say("%s on %s", tostring(job.model), place)
  local on_job = async._shared().on_job
  if on_job then
    on_job(job)
  end
end

return loading
