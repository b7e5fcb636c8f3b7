--- The options of an update that recipes share, and the optimizer that they describe.
local check = require("rille.base.check")
local declared = require("rille.base.options")
local optim = require("rille.nn.optim")
local tables = require("rille.base.tables")

local optimizer = {}

--- What recipes that fine-tune a model share: what `run.adamw` reads, and gradient checkpointing.
---@type rille.Option[]
optimizer.OPTIONS = {
  { "lr-schedule", optim.SCHEDULES, "constant_with_warmup", "How the learning rate changes" },
  { "warmup-steps", "integer", 0, "Updates over which it rises from 0", min = 0 },
  { "weight-decay", "number", 0, "AdamW's weight decay, which spares norms and biases", min = 0 },
  { "max-grad-norm", "number", 1, "Each network's gradient is clipped to this norm; 0: never", min = 0 },
  { "recompute", "flag", false, "Recompute activations in backward, to save memory (gradient checkpointing)" },
  { "recompute-fraction", "number", nil, "Do so in this share of the blocks, evenly spaced", min = 0, max = 1 },
}

--- `layout:adamw`, with the schedule, weight decay and clipping of `TRAINING_OPTIONS`, or else with their defaults.
---@param layout rille.Layout
---@param network table a model, or anything else with `parameters`
---@param options table<string, any> from `rille.run.options`
---@param settings { lr: number, updates: integer, ema: number? } the peak rate, the run's updates, an EMA's decay
---@return rille.AdamW
function optimizer.adamw(layout, network, options, settings)
  settings = check.options(settings, { "lr", "updates", "ema" }, "run.adamw")
  options = tables.overlay(declared.declare(optimizer.OPTIONS):defaults(), options)
  local schedule = { lr = settings.lr, steps = settings.updates, warmup = options.warmup_steps }
  return layout:adamw(network, {
    lr = optim.schedule(options.lr_schedule, schedule),
    weight_decay = options.weight_decay,
    max_grad_norm = options.max_grad_norm,
    average = settings.ema,
  })
end

return optimizer
