--- A flow-matching model with its prompts and rewards, as a recipe's options describe them.
local Canvas = require("rille.tasks.flow.canvas")
local Embeddings = require("rille.tasks.flow.embeddings")
local Layout = require("rille.parallel.layout")
local Prompts = require("rille.tasks.flow.prompts")
local Rollout = require("rille.tasks.flow.rollout")
local Source = require("rille.models.source")
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local demo = require("rille.tasks.flow.demo")
local errors = require("rille.base.errors")
local loading = require("rille.train.loading")
local models = require("rille.models")
local origin = require("rille.formats.hub.origin")
local image_rewards = require("rille.tasks.flow.rewards")
local plan_memory = require("rille.tasks.flow.memory")
local rewards = require("rille.train.rewards")
local same_files = require("rille.comm.same_files")
local schedule = require("rille.tasks.flow.schedule")
local step = require("rille.tasks.flow.step")
local streams = require("rille.tasks.flow.streams")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local try_rollout = require("rille.train.try_rollout")

--- A flow-matching model with its prompts and rewards.
---@class rille.FlowJob
---@field model rille.FlowModel
---@field layout rille.Layout
---@field options table<string, any>
---@field sigmas number[] the noise levels of a path
---@field trained_steps integer how many steps of each sample's path are trained on
---@field prompts rille.FlowPrompts
---@field held_out? rille.FlowPrompts
---@field embeddings rille.Embeddings
---@field canvas rille.Canvas
---@field files rille.FlowFiles
---@field package reference? rille.FlowModel
---@field package scorer rille.Scorer
local Job = { __name = "job" }
Job.__index = Job

--- Of each file; there may be hundreds of gigabytes.
local EMBEDDING_BYTES_TO_COMPARE = 2 ^ 18

--- The options that name files, or what the demonstration has in their place.
---@class rille.FlowFiles
---@field model string
---@field vae? string
---@field data string
---@field eval_data? string
---@field embeddings string
---@field classifier? string
---@field measures? table<string, fun(samples: rille.FlowSample[]): number[]> more figures for evaluations, by name

--- What `flow.load` should know of a recipe's method, to refuse early what cannot fit or cannot learn.
---@class rille.FlowMethod
---@field reference? boolean it calls `job:reference_velocity`, so that model is planned for and loaded at once
---@field within_groups? boolean it compares a sample only with those of the same prompt

--- Refuses what could not learn, and gives how many steps of each path are trained on.
---@param options table<string, any>
---@param method rille.FlowMethod
---@return integer
local function check_options(options, method)
  local samples = options.batch_size * options.group_size
  local trained_steps = math.floor((options.sampling_steps - 1) * options.timestep_fraction + 1e-9)
  if options.eta == 0 then
    errors.usage("--eta 0 adds no noise, so no step has a log-prob to learn from; the usual value is 0.3")
  elseif samples == 1 or options.group_size == 1 and method.within_groups then
    local text = "--group-size 1 leaves an image nothing to be compared with; use 2 or more, "
      .. "or --advantage global with a --batch-size above 1"
    errors.usage(text)
  elseif trained_steps == 0 then
    local text = "--timestep-fraction %g of the %d steps before the last leaves none to train on"
    errors.usage(text, options.timestep_fraction, options.sampling_steps - 1)
  elseif samples > streams.SAMPLES then
    errors.usage("a step may have %d samples, but --batch-size and --group-size make %d", streams.SAMPLES, samples)
  elseif options.pretrain_steps and options.model then
    errors.usage("--pretrain-steps is for the demonstration, and does not go with --model")
  elseif options.classifier and not tables.contains(options.reward, "classifier") then
    errors.usage("--classifier needs --reward classifier")
  end
  return trained_steps
end

---@param options table<string, any>
local function check_lora(options)
  if options.adapter_only and not options.lora then
    errors.usage("--adapter-only needs --lora RANK")
  end
  loading.lora(options)
end

---@param options table<string, any>
---@param layout rille.Layout
---@return rille.FlowFiles
local function files_of(options, layout)
  if not options.model then
    check_lora(options) -- before its long pre-training
    return demo.prepare(options, layout)
  elseif not (options.data and options.embeddings) then
    errors.usage("--model needs --data and --embeddings; examples/flux/export_prompts.py writes both")
  elseif not options.vae and not Source.is_pipeline(options.model) then
    Source.open(options.model, nil, "transformer") -- which says so if there is no model at all
    errors.usage(
      "%s is no whole pipeline, so give --vae too: the decoder's folder, or none if it draws pixels",
      options.model
    )
  end
  return options
end

--- What gives the starting model's velocity: under LoRA the policy as it was loaded, or else a second copy.
---@param job rille.FlowJob
---@return rille.FlowModel
local function reference_of(job)
  if job.options.lora then
    return job.model
  end
  job.reference = job.reference or job.layout:load_model(job.files.model, { dtype = job.options.dtype, kind = "flow" })
  return job.reference
end

---@param job rille.FlowJob
---@param make_rewards fun(rows: rille.Rows): rille.Reward[]
local function load_prompts(job, make_rewards)
  job.embeddings = Embeddings.open(job.files.embeddings)
  same_files(job.layout.mesh.team, job.embeddings.paths, EMBEDDING_BYTES_TO_COMPARE)
  local function prompts_in(path, role)
    local rows = loading.rows(path, job.options, role)
    local prompts = Prompts.new(rows, make_rewards(rows), job.options)
    prompts:check_each(function(sample)
      job.embeddings:check_present(sample.prompt)
      rewards.check_row(prompts.rewards, sample.row)
    end)
    return prompts
  end
  job.prompts = prompts_in(job.files.data)
  job.held_out = job.files.eval_data and prompts_in(job.files.eval_data, "held-out")
  loading.count_steps(job.options, job.prompts:count())
end

--- The weights come last, when all that the configs decide has been checked.
---@param job rille.FlowJob
---@param method rille.FlowMethod
local function load_models(job, method)
  local options, files = job.options, job.files
  local outline = models._outline_config(files.model, "flow")
  schedule.check_pipeline(origin.of(files.model).model)
  loading.adopt_adapter(options, outline)
  check_lora(options)
  local decoder
  if files.vae ~= "none" then
    decoder = models._outline_config(files.vae or files.model, "decoder")
  end
  job.canvas = Canvas.new(outline, decoder, options.height, options.width)
  for _, prompts in ipairs({ job.prompts, job.held_out }) do
    prompts:check_each(function(sample)
      job.embeddings:check_shapes(sample.prompt, outline._network.sizes)
    end)
  end
  plan_memory(job, { policy = outline, decoder = decoder, reference = method.reference and outline or nil })
  if decoder then
    decoder = models.load(files.vae or files.model, { dtype = "f32", kind = "decoder" })
    job.canvas = Canvas.new(outline, decoder, options.height, options.width)
  end
  job.model = job.layout:load_model(files.model, { dtype = options.dtype, kind = "flow", lora = loading.lora(options) })
  if method.reference then
    reference_of(job) -- if it does not fit, that shows now
  end
end

---@param job rille.FlowJob
local function introduce(job)
  local options = job.options
  loading.introduce(job)
  local text = "%s: %d prompts; %d × %d pixels in %d tokens"
  terminal.say(text, job.files.data, job.prompts:count(), options.width, options.height, job.canvas.tokens)
  local busy, shares = math.min(options.accumulation, options.batch_size * options.group_size), job.layout.shares
  if busy < shares then
    terminal.say("note: an update's %d samples leave ranks idle; %d would give all of them work", busy, shares)
  end
end

--- Loads and checks what `rille.flow.OPTIONS` describes. The data and the rewards come first, since the model may need
--- a long download.
---@param options table<string, any> from `rille.run.options`
---@param method? rille.FlowMethod by default, what any --beta and --advantage mean in flow_grpo
---@return rille.FlowJob
function Job.load(options, method)
  if type(options) ~= "table" or not options.sampling_steps then
    errors.raise("flow.load needs the table that rille.run.options made from flow.OPTIONS")
  end
  -- Copies of the released flow_grpo give no method.
  method = method or { reference = (options.beta or 0) > 0, within_groups = options.advantage ~= "global" }
  method = check.options(method, { "reference", "within_groups" }, "flow.load") --[[@as rille.FlowMethod]]
  local job = setmetatable({ options = options, layout = Layout.of(options) }, Job)
  options.eta = options.eta or step.USUAL_ETA[options.variant]
  job.trained_steps = check_options(options, method)
  job.sigmas = schedule.sigmas(options.sampling_steps, options.shift)
  job.scorer = rewards.scorer(options, job.layout.size)
  local built_in = image_rewards.built_in(function()
    return job.files.classifier
  end)
  local make_rewards = rewards.load(built_in, options.reward, options.answer, options.reward_weights)
  job.files = files_of(options, job.layout)
  load_prompts(job, make_rewards)
  load_models(job, method)
  introduce(job)
  return job
end

--- How many samples go through the model at once, within this many tokens; at least one.
---@param tokens integer
---@return integer
function Job:samples_in(tokens)
  return math.max(1, math.floor(tokens / (self.canvas.tokens + self.embeddings.text_tokens)))
end

--- Adds the run's kind and amount of noise to the arguments of `flow.step` or `flow.kl`.
---@param arguments table
---@return table arguments
function Job:with_noise(arguments)
  local options = self.options
  return tables.overlay(arguments, { eta = options.eta, variant = options.variant, sde = options.sde == "on" })
end

--- Calls `fn` where it can sample without the other ranks, and gives every rank's result. If one fails, all do.
---@param fn function
---@return any[]
function Job:on_every_rank(fn)
  return self.model:_with_weights(function()
    return self.layout:_gather_rollouts(try_rollout(fn))
  end)
end

--- Sets each sample's `reward` and `rewards`.
---@param prompts rille.FlowPrompts that they are of
---@param samples rille.FlowSample[] with their images
function Job:score(prompts, samples)
  self.scorer:score(prompts.rewards, { { samples = samples } }, { rows = self.prompts:count() })
end

--- Samples and scores a step's prompts, timed as phases of `run` if that is given. Every rank must call it.
---@type fun(self: rille.FlowJob, step: integer, run?: rille.Run): rille.FlowRollout
Job.roll_out = Rollout.take

--- The starting model's velocity, with no gradient.
---@param inputs rille.FlowInputs
---@return rille.Tensor
function Job:reference_velocity(inputs)
  local reference = reference_of(self)
  return (autograd.no_grad(reference.forward, reference, inputs, { adapter = "initial" }))
end

--- Writes the transformer, as diffusers loads it. LoRA is merged, and also in adapter/.
---@param folder string
function Job:save(folder)
  self.layout:on_first_rank(function()
    if not self.options.adapter_only then
      self.model:save(folder)
    end
    if self.options.lora then
      self.model:save_adapter(folder .. "/adapter")
    end
  end)
end

return Job
