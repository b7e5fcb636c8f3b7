--- The options that text jobs read.
local built_in = require("rille.tasks.text.rewards")
local loading = require("rille.train.loading")
local memory_plan = require("rille.train.memory_plan")
local optimizer = require("rille.train.optimizer")
local rewards = require("rille.train.rewards")
local tables = require("rille.base.tables")

local options = { DEFAULT_MICRO_TOKENS = 2048 }

---@param ... rille.Option[]
---@return rille.Option[]
local function joined(...)
  local all = {}
  for _, list in ipairs({ ... }) do
    tables.extend(all, list)
  end
  return all
end

local DATA_HELP = "Parquet, JSON Lines, JSON or CSV: a file, folder, pattern or hf:OWNER/NAME [a generated word task]"

local MODEL_AND_DATA = joined({
  { "model", "string", "HuggingFaceTB/SmolLM2-135M-Instruct", "A model, adapter or checkpoint", file = "model" },
  { "dtype", { "bf16", "f32" }, "bf16", "Of weights and activations", fixed = true },
  { "lora", "integer", nil, "Train LoRA adapters of this rank [every weight]", min = 1, max = 4096, fixed = true },
  { "lora-alpha", "number", nil, "Their scale, times the rank [twice the rank]", min = 1e-9, fixed = true },
  {
    "quantize",
    { "int8" },
    nil,
    "Hold and multiply the frozen weights as integers; training needs --lora",
    fixed = true,
  },
  { "data", "string", nil, DATA_HELP, file = "data" },
  { "eval-size", "integer", nil, "Evaluate on this many of them, evenly spread [all]", min = 1 },
  { "where", "list", nil, "Such as 'topic=a,b': use only the rows that have one of these values" },
  { "template", "string", nil, "Such as 'Q: {question}' [the prompt, messages or question column]", escapes = true },
  { "chat", { "auto", "on", "off" }, "auto", "Wrap prompts in the chat template; auto: if there is one" },
  { "system", "string", nil, "The system message of rows that have none", escapes = true },
  { "chat-template", "string", nil, "A Jinja file in place of the model's template", file = true },
  { "chat-kwargs", "object", nil, 'Variables of the template, such as {"enable_thinking": false}' },
  { "preview", "flag", false, "Show the first rows as the model will see them, and stop" },
  memory_plan.OPTION,
}, loading.FILE_OPTIONS)

local REWARD_HELP = built_in.names .. ", model:NAME, FILE.py[:NAME], a Lua file or a URL; they add up [number or exact]"

--- What `rl.load` reads: the model, the data, the rewards and how to sample.
---@type rille.Option[]
options.PROMPTS = joined(MODEL_AND_DATA, {
  { "eval-data", "string", nil, "Held-out rows, answered greedily", file = "data" },
  { "max-prompt-tokens", "integer", nil, "A longer prompt is an error [what the model has room for]", min = 1 },
  { "skip-long-prompts", "flag", false, "Count and leave out such rows instead" },
  {
    "episode",
    "string",
    nil,
    "For several turns: an agent or environment in FILE.py[:NAME], or a Lua file",
    file = true,
  },
  { "episode-timeout", "number", 300, "Seconds that one may wait on its own code; 0: no limit", min = 0, max = 1e6 },
  { "answer", "string", nil, "The column, or column.field, that built-in rewards compare with [answer]" },
  { "reward", "list", nil, REWARD_HELP, file = true },
  { "batch-size", "integer", 4, "Prompts per step", min = 1, max = 2 ^ 20, fixed = true },
  { "group-size", "integer", 8, "Samples per prompt", min = 1, max = 2 ^ 20 },
  { "max-new-tokens", "integer", 64, "The longest completion", min = 1 },
  { "ignore-eos", "flag", false, "Go on past the model's end token" },
  { "stop", "list", nil, "A string that ends a completion; may be repeated", escapes = true },
  { "temperature", "number", 1, "0 is greedy", min = 0 },
  { "top-p", "number", 1, "Sample from the likeliest tokens with this much mass", min = 1e-9, max = 1 },
  { "top-k", "integer", 0, "Sample from this many likeliest tokens; 0: all", min = 0, max = 2 ^ 31 - 1 },
  { "min-p", "number", 0, "Sample from tokens at least this share as likely as the likeliest", min = 0, max = 1 },
  { "cache-tokens", "integer", nil, "Room in the KV cache [2 GiB of them, or what a GPU has room for]", min = 1 },
  { "graph-capture", { "on", "off" }, "on", "Record decode steps once and replay them; changes speed only" },
}, rewards.OPTIONS)

--- What both kinds of rows that bring their own answers need.
local GIVEN_ANSWERS = joined(MODEL_AND_DATA, {
  loading.TRAIN_EPOCHS,
  { "eval-data", "string", nil, "Held-out rows, whose loss is measured", file = "data" },
  { "max-row-tokens", "integer", nil, "A longer row is an error [what the model has room for]", min = 2 },
  { "skip-long-rows", "flag", false, "Count and leave out such rows instead" },
  { "batch-size", "integer", 16, "Rows per step", min = 1, max = 2 ^ 20, fixed = true },
})

--- What `sft.load` reads: the model and the data.
---@type rille.Option[]
options.EXAMPLES = joined(GIVEN_ANSWERS, {
  { "answer", "string", nil, "The column to imitate [the assistant's turns in messages, or completion, or answer]" },
})

--- What `preferences.load` reads: the model and the data.
---@type rille.Option[]
options.PREFERENCES = joined(GIVEN_ANSWERS, {
  { "chosen", "string", nil, "The column of the better answers [chosen]" },
  { "rejected", "string", nil, "The column of the worse ones [rejected]" },
  {
    "skip-bad-rows",
    "flag",
    false,
    "Count and leave out rows that lack an answer or a label, or have two equal answers",
  },
})

--- What `rl.rollouts` reads: how long it goes on, how far sampling runs ahead, and dynamic sampling.
---@type rille.Option[]
options.ROLLOUTS = {
  loading.TRAIN_EPOCHS,
  { "max-staleness", "integer", 0, "Steps by which sampling may run ahead of training", min = 0, max = 1024 },
  { "max-stale-weight", "number", 5, "A stale token is left out once it has become this much likelier", min = 1 },
  { "dynamic-sampling", "flag", false, "Replace a group whose rewards are all equal with another prompt's" },
  { "max-redraws", "integer", 8, "How often it tries for each group", min = 0, max = 1000 },
}

local MICRO_TOKENS_HELP = "Tokens per micro-batch (gradient accumulation), or on a GPU as many as fit; changes rounding"

--- `rille.run.TRAINING_OPTIONS` and --micro-tokens. With them, the memory plan of a text job counts training.
---@type rille.Option[]
options.TRAINING = joined(optimizer.OPTIONS, {
  { "micro-tokens", "integer", options.DEFAULT_MICRO_TOKENS, MICRO_TOKENS_HELP, min = 1, sized_on_gpu = true },
})

local KEEP_HELP = "Reuse the work of a rollout of up to this many tokens; 0: none [as a CPU has room]"

--- For a recipe that trains the policy on its own rollouts: the engine keeps their activations for the forward pass.
---@type rille.Option
options.KEEP_ACTIVATIONS = { "keep-activations", "integer", nil, KEEP_HELP, min = 0, max = 2 ^ 24 }

return options
