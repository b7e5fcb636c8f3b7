--- `rille.sft`: a language model with answers to imitate, as a recipe's options describe them.
local Examples = require("rille.sft.examples")
local Job = require("rille.rl.job")
local Layout = require("rille.dist.layout")
local Prompts = require("rille.rl.prompt_set")
local loading = require("rille.rl.loading")
local rl = require("rille.rl")
local tables = require("rille.tables")
local terminal = require("rille.terminal")

local sft = {}

--- The options that mean the same as in the RL recipes.
local SHARED = " model dtype lora lora-alpha data eval-size where template chat "

--- What `sft.load` reads: the model and the data.
---@type rille.Option[]
sft.OPTIONS = {}
for _, option in ipairs(rl.OPTIONS) do
  sft.OPTIONS[#sft.OPTIONS + 1] = SHARED:find(" " .. option[1] .. " ", 1, true) and option or nil
end
tables.extend(sft.OPTIONS, {
  { "eval-data", "string", nil, "Held-out rows, whose loss is measured", file = true },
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

---@param job rille.SftJob
---@param rows rille.Rows
---@return rille.Prompts
local function examples_of(job, rows)
  local options, model = job.options, job.model
  local encode = Examples.encoder(rows, model, job.tokenizer, options)
  return Prompts.select(rows, options.where, function(row)
    local example = encode(row)
    model:_check_ids(example.ids, "this row")
    return example
  end, {
    limit = math.min(model.max_length, options.max_row_tokens or math.huge),
    skip = options.skip_long_rows,
    noun = "example",
    advice = "raise --max-row-tokens if set, or add --skip-long-rows",
  })
end

--- Loads what `rille.sft.OPTIONS` describes, and checks every row.
---@param options table<string, any> from `rille.run.options`
---@return rille.SftJob
function sft.load(options)
  local job, rows, held_out = setmetatable({ options = options }, SftJob), loading.data(options)
  job.layout, job.model, job.tokenizer = Layout.of(options), loading.language_model(options)
  job.examples, job.held_out = examples_of(job, rows), held_out and examples_of(job, held_out)
  loading.introduce(job)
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
