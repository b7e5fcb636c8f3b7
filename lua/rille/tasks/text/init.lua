--- `rille.rl`: the parts that language-model recipes are written with.
local Rollouts = require("rille.tasks.text.rollout.stream")
local groups = require("rille.train.groups")
local loading = require("rille.train.loading")
local memory_plan = require("rille.train.memory_plan")
local minibatches = require("rille.tasks.text.training.minibatches")
local rewards = require("rille.train.rewards")
local tables = require("rille.base.tables")

local rl = {
  load = require("rille.tasks.text.job").load,
  report = require("rille.tasks.text.rollout.report").new,
  rollouts = Rollouts.new,
  ROLLOUT_OPTIONS = Rollouts.OPTIONS,
  advantages = groups.advantages,
  critic = require("rille.tasks.text.training.critic").new,
  micro_batches = require("rille.tasks.text.training.micro_batch").pack,
  minibatches = minibatches.deal,
  moments = require("rille.train.moments").new,
  pack = require("rille.tasks.text.training.per_token").new,
  samples = groups.samples,
  scored = minibatches.scored,
  summary = groups.summary,
  tally = require("rille.train.tally").new,
}

--- What `rl.load` reads: the model, the data, the rewards and how to sample.
---@type rille.Option[]
rl.OPTIONS = {
  { "model", "string", "HuggingFaceTB/SmolLM2-135M-Instruct", "A model, adapter or checkpoint", file = "model" },
  { "dtype", { "bf16", "f32" }, "bf16", "Of weights and activations", fixed = true },
  { "lora", "integer", nil, "Train LoRA adapters of this rank [every weight]", min = 1, max = 4096, fixed = true },
  { "lora-alpha", "number", nil, "Their scale, times the rank [twice the rank]", min = 1e-9, fixed = true },
  { "data", "string", nil, "JSON Lines, JSON, CSV or TSV [a generated word task]", file = "data" },
  { "eval-data", "string", nil, "Held-out rows, answered greedily", file = "data" },
  { "eval-size", "integer", nil, "Evaluate on this many of them, evenly spread [all]", min = 1 },
  { "where", "list", nil, "Such as 'topic=a,b': use only the rows that have one of these values" },
  { "template", "string", nil, "Such as 'Q: {question}' [the prompt, messages or question column]", escapes = true },
  { "chat", { "auto", "on", "off" }, "auto", "Wrap prompts in the chat template; auto: if there is one" },
  { "system", "string", nil, "The system message of rows that have none", escapes = true },
  { "chat-template", "string", nil, "A Jinja file in place of the model's template", file = true },
  { "chat-kwargs", "object", nil, 'Variables of the template, such as {"enable_thinking": false}' },
  { "preview", "flag", false, "Show the first rows as the model will see them, and stop" },
  { "max-prompt-tokens", "integer", nil, "A longer prompt is an error [what the model has room for]", min = 1 },
  { "skip-long-prompts", "flag", false, "Count and leave out such rows instead" },
  { "episode", "string", nil, "A Lua file that plays each sample over several turns", file = true },
  { "episode-timeout", "number", 300, "Seconds that one may wait on its own code; 0: no limit", min = 0, max = 1e6 },
  { "answer", "string", nil, "The column, or column.field, that built-in rewards compare with [answer]" },
  { "reward", "list", nil, "exact, number, episode, a Lua file or a URL; they add up [number or exact]", file = true },
  { "batch-size", "integer", 4, "Prompts per step", min = 1, max = 2 ^ 20, fixed = true },
  { "group-size", "integer", 8, "Samples per prompt", min = 1, max = 2 ^ 20 },
  { "max-new-tokens", "integer", 64, "The longest completion", min = 1 },
  { "ignore-eos", "flag", false, "Go on past the model's end token" },
  { "stop", "list", nil, "A string that ends a completion; may be repeated", escapes = true },
  { "temperature", "number", 1, "0 is greedy", min = 0 },
  { "top-p", "number", 1, "Sample from the likeliest tokens with this much mass", min = 1e-9, max = 1 },
  { "top-k", "integer", 0, "Sample from this many likeliest tokens; 0: all", min = 0, max = 2 ^ 31 - 1 },
  { "cache-tokens", "integer", nil, "Room in the KV cache [2 GiB of them, or an eighth of a GPU]", min = 1 },
  { "graph-capture", { "on", "off" }, "on", "Record decode steps once and replay them; changes speed only" },
  memory_plan.OPTION,
}
tables.extend(rl.OPTIONS, loading.FILE_OPTIONS)
tables.extend(rl.OPTIONS, rewards.OPTIONS)

return rl
