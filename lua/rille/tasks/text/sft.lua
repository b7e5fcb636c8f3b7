--- `rille.sft`: a language model with answers to imitate, as a recipe's options describe them.
local Job = require("rille.tasks.text.job")
local Layout = require("rille.parallel.layout")
local Prompts = require("rille.tasks.text.data.dataset")
local end_token = require("rille.tasks.text.load.end_token")
local errors = require("rille.base.errors")
local example_encoding = require("rille.tasks.text.data.examples")
local common = require("rille.train.loading")
local loading = require("rille.tasks.text.load")
local plan_memory = require("rille.tasks.text.load.memory")
local preview = require("rille.tasks.text.data.preview")
local rl = require("rille.tasks.text")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

local sft = {}

--- The options that mean the same as in the RL recipes.
local SHARED = " model dtype lora lora-alpha data eval-size where template chat system chat-template chat-kwargs "
  .. "preview encoding columns memory-check "

--- What `sft.load` reads: the model and the data.
---@type rille.Option[]
sft.OPTIONS = {}
for _, option in ipairs(rl.OPTIONS) do
  sft.OPTIONS[#sft.OPTIONS + 1] = SHARED:find(" " .. option[1] .. " ", 1, true) and option or nil
end
tables.extend(sft.OPTIONS, {
  common.TRAIN_EPOCHS,
  { "eval-data", "string", nil, "Held-out rows, whose loss is measured", file = "data" },
  { "answer", "string", nil, "The column to imitate [the assistant's turns in messages, or completion, or answer]" },
  { "max-row-tokens", "integer", nil, "A longer row is an error [what the model has room for]", min = 2 },
  { "skip-long-rows", "flag", false, "Count and leave out such rows instead" },
  { "batch-size", "integer", 16, "Rows per step", min = 1, max = 2 ^ 20, fixed = true },
})

--- A language model with answers to imitate.
---@class rille.SftJob
---@field model rille.Model
---@field layout rille.Layout
---@field tokenizer rille.Tokenizer
---@field package options table<string, any>
---@field examples rille.Prompts
---@field held_out? rille.Prompts those of --eval-data
local SftJob = {}
SftJob.__index = SftJob

--- Writes the model and its tokenizer, as transformers loads them. LoRA is merged, and also in adapter/.
---@type fun(self: rille.SftJob, folder: string)
SftJob.save = Job.save

--- This rank's part of the groups, in micro-batches of --micro-tokens. Run them with `layout:each`.
---@type fun(self: rille.SftJob, groups: rille.Group[]): rille.MicroBatch[]
SftJob.micro_batches = Job.micro_batches

--- Checks every row, and sets the job's `examples` and `held_out`.
---@param job rille.SftJob
---@return rille.ChatFormat
---@return integer end_id that the examples end with
---@return rille.Model outline
local function load_examples(job)
  local options, readers = job.options, {}
  local training, held_out = loading.data(options)
  local outline, format = loading.outline(options)
  if not format.turn_end then
    errors.raise("%s names no end token, so it could not learn where an answer stops", options.model)
  end
  local function encoder(rows)
    local encode
    encode, readers[rows] = example_encoding.encoder(rows, format, options)
    return function(row)
      local example = encode(row)
      outline:_check_ids(example.ids, "this row")
      return example
    end
  end
  job.examples, job.held_out = Prompts.load(training, held_out, encoder, {
    limit = math.min(outline.max_length, options.max_row_tokens or math.huge),
    skip = options.skip_long_rows,
    noun = "example",
    advice = "raise --max-row-tokens if set, or add --skip-long-rows",
  })
  return format, readers[training.rows]:end_id(), outline
end

--- Loads what `rille.sft.OPTIONS` describes, and checks every row.
---@param options table<string, any> from `rille.run.options`
---@return rille.SftJob
function sft.load(options)
  local job = setmetatable({ options = options, layout = Layout.of(options) }, SftJob)
  local format, end_id, outline = load_examples(job)
  common.count_steps(options, job.examples:count())
  plan_memory(job, outline, job.examples)
  if options.preview then
    preview.show(job.examples, job.held_out, function(example)
      local sequences = {}
      for i, group in ipairs(example.groups) do
        sequences[i] = preview.sequence(format, group)
      end
      return table.concat(sequences, "\n--- and then, as a sequence of its own\n")
    end)
  end
  job.model, job.tokenizer = loading.language_model(options), format.tokenizer
  job.model._tokenizer = job.tokenizer
  if options.lora then
    end_token.check_learnable(job, format, { end_id })
  end
  end_token.record(job.model, format, end_id)
  common.introduce(job)
  local count, name = job.examples:count(), options.data or "The default task"
  local evaluated = job.held_out and ("%d held out"):format(job.held_out:count()) or "no --eval-data"
  local passes = options.steps * options.batch_size / count
  terminal.say("%s: %d examples, %s; %d steps make %.3g passes", name, count, evaluated, options.steps, passes)
  return job
end

---@param examples rille.Example[]
---@return rille.Group[] groups for `rl.micro_batches`
---@return integer tokens how many of theirs are trained on
local function groups_of(examples)
  local groups, tokens = {}, 0
  for _, example in ipairs(examples) do
    for _, group in ipairs(example.groups) do
      groups[#groups + 1], tokens = group, tokens + #group.samples[1].tokens
    end
  end
  return groups, tokens
end

--- The examples of a training step.
---@param step integer
---@return rille.Group[] groups
---@return integer tokens
function SftJob:batch(step)
  return groups_of(self.examples:shuffled_batch(step, self.options.batch_size, self.options.seed))
end

--- The held-out examples, or --eval-size of them, evenly spread.
---@return rille.Group[] groups
---@return integer tokens
function SftJob:held_out_batch()
  local all, examples = assert(self.held_out), {}
  for i, position in ipairs(tables.spread(all:count(), self.options.eval_size)) do
    examples[i] = all:get(position)
  end
  return groups_of(examples)
end

return sft
