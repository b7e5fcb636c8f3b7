--- What recipes do alike with their options, whatever they train.
local async = require("rille.base.async")
local data = require("rille.formats.data")
local device = require("rille.tensor.device")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local peft = require("rille.models.peft")
local scope = require("rille.tensor.scope")
local terminal = require("rille.base.terminal")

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

--- Loads a data set, and shows its notes.
---@param path string
---@param options table<string, any>
---@param use? "held-out" for evaluation, which decides the default split
---@return rille.Rows
function loading.rows(path, options, use)
  if not fs.kind(path) and path:match("^[%w-]+/[%w_-]+$") then
    errors.raise("there is no file %s; for a data set on the hub, write hf:%s", path, path)
  end
  local names
  if options.columns and options.columns[1] then
    names = {}
    for name in (table.concat(options.columns, ",") .. ","):gmatch("%s*([^,]-)%s*,") do
      table.insert(names, name)
    end
  end
  local rows = data.load(path, { encoding = options.encoding, columns = names, held_out = use == "held-out" })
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

--- A run trains on in the adapter that --model comes with. This checks it, and writes its rank and alpha into
--- `options.lora` and `options.lora_alpha`, where the recipe and config.json find them.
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

--- Writes the steps that --train-epochs asks for into `options.steps`, where the recipe and the run find them.
---@param options table<string, any>
---@param count integer of the rows
function loading.count_steps(options, count)
  if options.train_epochs then
    -- 0.07 * 100 is a little over 7.
    options.steps = math.max(1, math.ceil(options.train_epochs * count / options.batch_size - 1e-9))
  end
end

--- Says which model runs where, and shows it to a run in the background.
---@param job { model: rille.BaseModel, layout: rille.Layout }
function loading.introduce(job)
  local ranks = job.layout.mesh.world.size
  local place = (ranks > 1 and ranks .. " ranks, each " or "") .. device.describe(job.model.device)
  terminal.say("%s on %s", tostring(job.model), place)
  local on_job = async._shared().on_job
  if on_job then
    on_job(job)
  end
end

return loading
