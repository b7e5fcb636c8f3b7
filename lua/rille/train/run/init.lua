--- `rille.run`: what every recipe needs around its loop: options, the run folder, checkpoints and progress.
local Folder = require("rille.train.run.folder")
local Run = require("rille.train.run.loop")
local async = require("rille.base.async")
local check = require("rille.base.check")
local config = require("rille.train.run.config")
local errors = require("rille.base.errors")
local inputs = require("rille.train.run.inputs")
local optimizers = require("rille.train.optimizer")
local settings = require("rille.train.run.settings")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

local run = { options = settings.resolve }
run.TRAINING_OPTIONS = optimizers.OPTIONS
run.adamw = optimizers.adamw

---@param optimizer? rille.AdamW
---@param extras? rille.RunParts
---@return rille.RunParts
local function parts_of(optimizer, extras)
  local parts = { optimizer = optimizer, unfinished = {} } -- the second is for what the run has yet to make good
  for name, part in pairs(check.type(extras or {}, "table", "run.start: extras")) do
    if type(name) ~= "string" or not name:match("^[%w_]+$") or parts[name] then
      local text = "run.start: an extra needs a plain name other than optimizer and unfinished, got %s"
      errors.raise(text, check.describe(name))
    end
    parts[name] = check.type(part, "table", "run.start: the extra " .. name)
  end
  return parts
end

--- Locks the run's folder and restores its parts, on rank 0. Gives it its `folder`, `step` and `hashes`.
---@param new table the fields of a run
local function open_folder(new)
  local options, path = new.options, new._path
  local hashes = options._run.hashes
  if options.out ~= options._run.out then -- the script has made another run of these options, perhaps on other data
    hashes = config.hash_inputs(options, false)
  end
  local model_hashes, model_files = config.hash_inputs(options, true)
  new.hashes = tables.overlay(model_hashes, hashes)
  new.folder = Folder.open(path)
  if not options.resume and Folder.holds_run(path) then
    errors.raise("%s holds an earlier run; choose another --out", options.out)
  end
  new.step = options.resume and table.remove(Folder.checkpoints_in(path)) or 0
  if new.step > options.steps then
    errors.usage("--steps is %d, but the run in %s has done %d already", options.steps, options.out, new.step)
  elseif options.resume then
    new.folder:restore(new.step, new._parts)
    local text = new.step > 0 and "Resuming %s after step %d" or "%s has no checkpoint; starting at step 1"
    terminal.say(text, options.out, new.step)
  end
  if new._parts.optimizer then
    new.folder:pin(model_files)
  end
end

--- As `open_folder`, and the other ranks get the step and a copy of what was restored.
---@param new table
---@param layout rille.Layout
local function open_on_ranks(new, layout)
  for name, part in pairs(new._parts) do
    if layout.size > 1 and getmetatable(part) == require("rille.nn.optim")._AdamW then
      errors.raise("run.start: %s would see only this rank's gradients; make it with layout:adamw", name)
    end
  end
  local opened = layout:on_first_rank(function()
    open_folder(new)
    return { step = new.step, copies = new.step > 0 and layout.size > 1 and Folder.copies_of(new._parts) or {} }
  end)
  if not new.folder then
    new.step = opened.step
    Folder.load_copies(new._parts, opened.copies)
  end
end

--- Opens the run folder. With --resume, restores the optimizer, its weights and the extras from the newest checkpoint.
---@param options table<string, any> from `run.options`, or a copy of that
---@param optimizer? rille.AdamW
---@param extras? rille.RunParts more for checkpoints to hold
---@return rille.Run
function run.start(options, optimizer, extras)
  if type(options) ~= "table" or not options._run then
    errors.raise("run.start needs the table that rille.run.options returned, or a copy with all its fields")
  end
  local new = { options = options, _parts = parts_of(optimizer, extras) }
  new._path = inputs.within(options._run.working, options.out)
  if options._layout then
    -- A sharded optimizer saves through the layout that made it, though a later `run.options` may have made another.
    new._layout = rawget(optimizer or {}, "layout") or require("rille.parallel.layout").of(options)
    open_on_ranks(new, new._layout)
  else
    open_folder(new)
  end
  local self = Run._new(new)
  local on_start = async._shared().on_start
  if on_start then
    on_start(self, optimizer)
  end
  return self
end

return run
