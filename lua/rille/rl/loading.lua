--- What recipes do alike with their options, whatever they train.
local Layout = require("rille.dist.layout")
local async = require("rille.async")
local data = require("rille.data")
local default_task = require("rille.rl.default_task")
local device = require("rille.device")
local errors = require("rille.errors")
local fs = require("rille.fs")
local terminal = require("rille.terminal")
local tokenizers = require("rille.tokenizer")

local loading = {}

--- Loads a data file, and shows its notes.
---@param path string
---@return rille.Rows
function loading.rows(path)
  if not fs.kind(path) and path:match("^[%w-]+/[%w_-]+$") then
    errors.raise("there is no file %s; a data set on the hub must first be saved as JSON Lines or CSV", path)
  end
  local rows = data.load(path)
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

--- The rows to train on, and the held-out ones.
---@param options table<string, any>
---@return rille.Rows
---@return rille.Rows?
function loading.data(options)
  local rows = options.data and loading.rows(options.data) or default_task.training()
  return rows,
    options.eval_data and loading.rows(options.eval_data) or not options.data and default_task.held_out() or nil
end

--- Makes the options' device the default one, since that is where a micro-batch's tensors go.
---@param options table<string, any>
---@return rille.Model
---@return rille.Tokenizer
function loading.language_model(options)
  local request = { dtype = options.dtype, device = options.device, lora = loading.lora(options) }
  local model = Layout.of(options):load_model(options.model, request)
  device.default(model.device)
  local tokenizer = tokenizers.load(options.model)
  if options.chat == "on" and not tokenizer:has_chat_template() then
    errors.usage("--chat on: %s has no chat template", options.model)
  end
  return model, tokenizer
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
