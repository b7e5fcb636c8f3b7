--- Task-local values, like Python's contextvars. All are declared here, and the type checker refuses any other. Prefer
--- an argument: each of these has to cross code that cannot pass it on, such as a user's function or a model's block.
local async = require("rille.base.async")
local errors = require("rille.base.errors")

--- `async.state()`: what belongs to one task. A new task starts with none but those marked as inherited.
---@class rille.TaskLocals
---@field scope? table lists each new tensor, for `rille.scope` to free
---@field no_grad? boolean ops record no gradients, while other tasks go on training
---@field graph? rille.Graph under capture: kernels are recorded and not run, and the task may not wait
---@field product_hook? rille.ProductHook keeps or looks up the activations of the linear layers inside a block
---@field adapter_choice? rille.AdapterChoice turns off LoRA inside a block, which makes it the reference model's
---@field memory_advice? string what an out-of-memory error recommends, which only a caller far above knows
---@field template_time? integer what a chat template's `strftime_now` gives, so that a run does not depend on the day
---@field user_call? boolean inside a reward or an episode: no os.exit, and no hub token for its programs; inherited
---@field queue_listeners? rille.OnQueue[] the timeouts around it, which pause while its programs are queued; inherited
---@field may_abandon? boolean on several ranks, Ctrl-C may drop this rank's part of a rollout that a recipe has started
---@field progress? any changes while a rollout gets on, so that Ctrl-C does not drop it as idle
---@field is_last_batch? boolean of gradient accumulation: the backward of a recipe's loss also reduces across ranks
---@field pipeline_queue? table the pipeline schedule of the micro-batch that a recipe's loss works on
---@field sampling_model? table a sharded flow model whose weights are whole, for this task's sampling alone

--- Those that are set for the length of a call.
---@alias rille.TaskLocalName rille.PassLocalName|"template_time"|"user_call"|"may_abandon"|"memory_advice"
---@alias rille.PassLocalName "scope"|"no_grad"|"graph"|"product_hook"|"adapter_choice"|"is_last_batch"|"sampling_model"

--- `async._shared()`: what a script sets for its whole task group. A background run has a copy, so that it and the
--- prompt leave each other alone.
---@class rille.Shared
---@field threads? integer for kernels
---@field has_chosen_threads? boolean that number was given, and is no default
---@field device? rille.Device of new tensors
---@field layouts? table<string, rille.Layout> by their options, as JSON
---@field folder? string from which its relative paths start, if not the working folder
---@field python? rille.PythonWorker runs the user's .py files
---@field steps_done? integer by its run, for the `trainer_state` of Python rewards
---@field on_line? fun(line: string) takes what would go to the terminal, for the REPL or an application
---@field on_metrics? fun(line: table, run?: rille.BackgroundRun) hears each line of metrics.jsonl
---@field on_job? fun(job: table) shows a background run's starter what holds the recipe's model
---@field on_start? fun(run: rille.Run, optimizer?: rille.AdamW) tells that starter that training begins

local task_local = {}

---@param state rille.TaskLocals
---@param key rille.TaskLocalName
---@param before any
---@param ok boolean
---@param ... any
---@return any ...
local function restore(state, key, before, ok, ...)
  state[key] = before
  if not ok then
    error((...), 0)
  end
  return ...
end

--- Calls `fn(...)` with `async.state()[key]` set to `value`.
---@param key rille.TaskLocalName
---@param value any
---@param fn function
---@param ... any
---@return any ...
function task_local.with(key, value, fn, ...)
  local state = async.state()
  local before = state[key]
  state[key] = value
  return restore(state, key, before, xpcall(fn, errors.trace, ...))
end

return task_local
