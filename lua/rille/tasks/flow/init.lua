--- `rille.flow`: flow matching, and the parts that recipes for image models are written with.
local flags = require("rille.parallel.options")
local loading = require("rille.train.loading")
local memory_plan = require("rille.train.memory_plan")
local patches = require("rille.models.image.patches")
local rewards = require("rille.train.rewards")
local schedule = require("rille.tasks.flow.schedule")
local step = require("rille.tasks.flow.step")
local tables = require("rille.base.tables")

local flow = {
  sigmas = schedule.sigmas,
  timestep = schedule.timestep,
  step = step.sde,
  ode_step = step.ode,
  kl = step.kl,
  pack = patches.pack,
  unpack = patches.unpack,
  image_ids = patches.ids,
  load = require("rille.tasks.flow.job").load,
  report = require("rille.tasks.flow.report").new,
}

--- What `flow.load` reads: the model, the prompts, the rewards, how to sample, and the layout.
---@type rille.Option[]
-- stylua: ignore
flow.OPTIONS = {
  { "model", "string", nil, "A FLUX pipeline's hub name or folder, or its transformer's [the demonstration]",
    file = "model" },
  { "vae", "string", nil, "The decoder's, or none if the model draws pixels [the pipeline's]", file = "model" },
  { "dtype", { "bf16", "f32" }, "bf16", "Of weights and activations", fixed = true, without_model = "f32" },
  { "lora", "integer", nil, "Train LoRA adapters of this rank [every weight]", min = 1, max = 4096, fixed = true },
  { "lora-alpha", "number", nil, "Their scale, times the rank [twice the rank]", min = 1e-9, fixed = true },
  { "adapter-only", "flag", false, "Leave the merged model out of final/" },
  { "pretrain-steps", "integer", nil, "In the demonstration, the steps of flow matching before GRPO [4000]",
    min = 1, max = 2 ^ 24, fixed = true },
  { "data", "string", nil, "Prompts in Parquet, JSON Lines, JSON or CSV: a file, folder, pattern or hf:OWNER/NAME",
    file = "data" },
  { "prompt", "string", "prompt", "The column that has them" },
  { "embeddings", "string", nil, "Their stored embeddings: a safetensors file, or a folder of such", file = "tensors" },
  { "eval-data", "string", nil, "Held-out prompts [those of --data]", file = "data" },
  { "eval-size", "integer", nil, "Evaluate on this many, evenly spread [all held-out ones, or 4]", min = 1 },
  { "eval-samples", "integer", 4, "Images of each, by the ODE and from fixed noise", min = 1, without_model = 100 },
  { "reward", "list", { "jpeg" }, "jpeg, classifier, FILE.py[:NAME], a Lua file or a URL; several add up",
    without_model = { "classifier" }, file = true },
  { "classifier", "string", nil, "The ViT of that reward: a hub name or a folder", file = "model" },
  { "answer", "string", "answer", "The column with the class that it should see" },
  { "batch-size", "integer", 1, "Prompts per step", min = 1, max = 2 ^ 20, fixed = true, without_model = 10 },
  { "group-size", "integer", 12, "Samples per prompt", min = 1, max = 2 ^ 20, without_model = 8 },
  { "first-noise", { "shared", "own" }, "shared", "Whether a prompt's samples start alike" },
  { "height", "integer", 720, "Of the images, in pixels", min = 1, max = 2 ^ 13, without_model = 28 },
  { "width", "integer", 720, "Likewise", min = 1, max = 2 ^ 13, without_model = 28 },
  { "sampling-steps", "integer", 16, "From noise to an image", min = 2, max = 1000, without_model = 8 },
  { "shift", "number", 3, "Above 1, more of those are at high noise", min = 1e-3, max = 1e3 },
  { "guidance", "number", 3.5, "For a model that takes it", min = 0 },
  { "variant", step.VARIANTS, "dance_grpo", "Whether the noise is even, or falls with the level" },
  { "eta", "number", nil, "How much noise a step adds [0.3, or 0.7 with --variant flow_grpo]", min = 0 },
  { "sde", { "on", "off" }, "on", "Add the drift that makes up for that noise" },
  { "timestep-fraction", "number", 0.6, "The share of its steps that a sample trains on", min = 0, max = 1 },
  { "accumulation", "integer", 4, "Samples per update, over all ranks", min = 1, without_model = 40 },
  { "rollout-tokens", "integer", 4096, "Tokens per batch in sampling; changes memory and speed only", min = 1 },
  { "micro-tokens", "integer", 4096, "Tokens per micro-batch, or on a GPU as many as fit; changes rounding", min = 1,
    sized_on_gpu = true },
  memory_plan.OPTION,
}
tables.extend(flow.OPTIONS, { loading.TRAIN_EPOCHS, unpack(loading.FILE_OPTIONS) })
tables.extend(flow.OPTIONS, rewards.OPTIONS)
tables.extend(flow.OPTIONS, flags.only({ "shard", "shard-size", "offload", "ulysses" }))

return flow
