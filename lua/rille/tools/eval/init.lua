--- `rille eval`: several models side by side. All are checked first, and then loaded one at a time.
local PromptTask = require("rille.tasks.text.load.prompt_task")
local errors = require("rille.base.errors")
local eval_options = require("rille.tools.eval.options")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local loading = require("rille.train.loading")
local logging = require("rille.train.logging")
local models = require("rille.models")
local recipe = require("rille.tools.recipe")
local show = require("rille.tools.eval.show")
local summary = require("rille.tools.eval.summary")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

local eval = {}

---@param out? string
local function check_out(out)
  if out and (fs.kind(out) or "directory") ~= "directory" then
    errors.raise("--out %s is a file, not a folder", out)
  end
  for _, name in ipairs({ "samples.jsonl", "summary.json", "config.json" }) do
    if out and fs.kind(out .. "/" .. name) then
      errors.raise("%s has a %s already; choose another --out", out, name)
    end
  end
end

--- For each model, the positions of the same rows. --skip-long-prompts may leave out other rows for each.
---@param plans rille.PlannedJob[]
---@param numbers integer[] of the rows that --where leaves
---@param most? integer
---@return integer[][]
local function common_positions(plans, numbers, most)
  local position_of, takers = {}, {}
  for i, plan in ipairs(plans) do
    position_of[i] = {}
    for position = 1, plan.prompts:count() do
      local number = plan.prompts:count() == #numbers and numbers[position] or plan.prompts:get(position).row_number
      position_of[i][number] = position
      takers[number] = (takers[number] or 0) + 1
    end
  end
  local common = {}
  for _, number in ipairs(numbers) do
    if takers[number] == #plans then
      table.insert(common, number)
    end
  end
  if not common[1] then
    errors.raise("no row is short enough for all the models; lower --max-new-tokens")
  end
  return tables.map(position_of, function(own)
    return tables.map(tables.evenly_spaced(#common, most), function(i)
      return own[common[i]]
    end)
  end)
end

---@param out string
---@param list rille.Group[]
---@param name string of the model
local function save_samples(out, list, name)
  local lines = {}
  for _, group in ipairs(list) do
    for member, sample in ipairs(group.samples) do
      local record = tables.overlay(logging.record(sample), { model = name, sample = member })
      table.insert(lines, json.encode(json.object(record, { "model", "place", "sample" })) .. "\n")
    end
  end
  fs.append(out .. "/samples.jsonl", table.concat(lines))
end

--- Loads a model, and has it answer the rows.
---@param plan rille.PlannedJob
---@param positions integer[]
---@param name string
---@return rille.ModelResult
local function score_model(plan, positions, name)
  local job, rows = plan.load(), {}
  local options = job.options
  loading.introduce(job)
  for _, part in ipairs(tables.parts(positions, options.batch_size)) do
    terminal.status("%s: %d of %d rows done", name, #rows, #positions)
    local prompts = job.prompts:at(part)
    -- Greedy answers keep the keys of training's evaluation, from which an episode may seed its own draws.
    local is_as_in_training = options.temperature == 0 and options.samples == 1
    local list = job:roll_out(prompts, { keys = not is_as_in_training and tables.pluck(prompts, "row_number") or nil })
    tables.extend(rows, tables.map(tables.pluck(list, "samples"), summary.row))
    if options.out then
      save_samples(options.out, list, name)
    end
  end
  terminal.clear()
  job.model, job.engine = nil, nil
  return { name = name, options = options, rows = rows }
end

---@param whole table the summary
---@param options table<string, any>
---@return integer status
local function judge(whole, options)
  local status = 0
  for _, entry in ipairs(whole.models) do
    local has_own_limit = options.episode and entry.completion_length < entry.options.max_new_tokens / 2
    if entry.cut_off >= whole.rows * whole.samples / 2 and not has_own_limit then
      local text = "warning: half or more of the answers of %s were cut off at --max-new-tokens %d"
      terminal.say(text, entry.name, entry.options.max_new_tokens)
    end
    if not entry.reward.mean then
      terminal.alert(
        "rille: no answer of %s was scored; a reward must give a number for the rows it judges",
        entry.name
      )
      status = 1
    end
  end
  return status
end

---@param arguments string[]
---@return integer status
local function evaluate(arguments)
  local options = eval_options.parse(arguments)
  check_out(options.out)
  local each = eval_options.for_models(options)
  local task = PromptTask.load(options, "held-out")
  local plans = {}
  for i, own in ipairs(each) do
    plans[i] = task:plan(own, { trains = false })
  end
  local positions = common_positions(plans, task.training.numbers, options.eval_size)
  for _, own in ipairs(each) do
    models._outline(own.model, { kind = "language" }) -- which fetches the weights, and checks their names and shapes
  end
  if options.out then
    fs.make_folder(options.out)
  end
  local results = {}
  for i, name in ipairs(options.models) do
    jit.flush() -- compiled code may hold the last model's closures, and with them its weights
    collectgarbage()
    results[i] = score_model(plans[i], positions[i], name)
  end
  local whole = summary.of(results, task:reward_labels(), options)
  if options.out then
    json._write(options.out .. "/summary.json", whole)
  end
  show(whole, options.show)
  return judge(whole, options)
end

---@param arguments string[]
---@return integer status
function eval.run(arguments)
  return recipe.with_user_code(evaluate, arguments)
end

return eval
