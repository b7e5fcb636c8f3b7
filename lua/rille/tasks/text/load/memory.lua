--- How many tokens a language model's run works on at once. The seed decides its batches, so the first ones are made
--- here, and packed as training will pack them.
local Batch = require("rille.models.batch")
local Cache = require("rille.models.kv_cache")
local MicroBatch = require("rille.tasks.text.training.micro_batch")
local Pages = require("rille.engine.pages")
local Runner = require("rille.engine.runner")
local Scheduler = require("rille.engine.scheduler")
local WindowPages = require("rille.engine.window_pages")
local memory_plan = require("rille.train.memory_plan")
local models = require("rille.models")
local tables = require("rille.base.tables")
local units = require("rille.tasks.text.training.units")

--- The plan looks no further than this, so that it stays quick.
local MOST = { steps = 64, tokens = 2 ^ 17, rows = 4096, batches = 16, reply = 2 ^ 20 }

--- The rows of the run's first steps. If it has more, one with the longest row stands for those.
---@param prompts rille.Prompts
---@param options table<string, any>
---@return rille.Prompt[][] certain
---@return rille.Prompt[][] possible
local function first_steps(prompts, options)
  local steps, tokens = {}, 0
  local size = math.min(options.batch_size, MOST.rows)
  local count = math.max(1, options.steps or math.ceil(prompts:count() / options.batch_size))
  if not options.micro_tokens then
    size = math.min(size, prompts:count()) -- as in the recipe rollout, which takes each row once
  end
  local per_step = size * (options.group_size or 0) * (options.max_new_tokens or 0)
  while #steps < math.min(count, MOST.steps) and tokens < MOST.tokens do
    table.insert(steps, prompts:shuffled_batch(#steps + 1, size, options.seed or 0))
    tokens = tokens + per_step
    for _, row in ipairs(steps[#steps]) do
      tokens = tokens + #row.ids
    end
  end
  if #steps == count then
    return steps, steps
  end
  local with_longest = tables.extend({}, steps[1])
  with_longest[size] = prompts:get(prompts.longest)
  local possible = tables.extend({ with_longest }, steps)
  return count * options.batch_size >= prompts:count() and possible or steps, possible
end

--- A step's groups: an example's own, or a prompt with samples of this length.
---@param rows (rille.Prompt|rille.Example)[]
---@param members integer
---@param reply integer[]
---@return rille.Group[]
local function groups_of(rows, members, reply)
  local groups, samples = {}, {}
  for i = 1, members do
    samples[i] = { tokens = reply }
  end
  for _, row in ipairs(rows) do
    tables.extend(groups, row.groups or { { prompt = row.ids, samples = samples } })
  end
  return groups
end

--- The units of the last of a step's equal parts, up to about `most`. A step may have millions of samples.
---@param groups rille.Group[]
---@param parts integer
---@param most integer
---@return rille.SampleUnit[]
local function last_part(groups, parts, most)
  local sizes, count = {}, 0
  for i, group in ipairs(groups) do
    sizes[i] = group.indivisible and 1 or #group.samples
    count = count + sizes[i]
  end
  local list, skipped = {}, count - math.ceil(count / parts)
  for i, group in ipairs(groups) do
    if skipped < sizes[i] and #list < most then
      table.move(units.of({ group }), skipped + 1, sizes[i], #list + 1, list)
    end
    skipped = math.max(0, skipped - sizes[i])
  end
  return list
end

--- A prefix that prompts share counts once.
---@param prompts integer[][]
---@return integer
local function distinct_tokens(prompts)
  local trie = Batch.new()
  for _, ids in ipairs(prompts) do
    trie:add(ids, #ids)
  end
  return #trie.ids
end

---@param batch rille.MicroBatch
---@return integer rows that go through the blocks
---@return integer scored
local function size_of(batch)
  local rows, scored = 0, 0
  for _, sample in ipairs(batch.samples) do
    rows = rows + units.length_of(sample) - 1
    scored = scored + #sample.tokens
  end
  return rows + distinct_tokens(tables.pluck(batch.groups, "prompt")), scored
end

--- Raises the workload to what this rank's micro-batches of one update need. It has a part of the step's samples.
---@param work rille.Workload
---@param groups rille.Group[]
---@param micro_tokens integer
---@param parts integer
local function add_update(work, groups, micro_tokens, parts)
  local batches = MicroBatch.pack(last_part(groups, parts, MOST.batches * micro_tokens), micro_tokens)
  for i = 1, math.min(#batches, MOST.batches) do
    local rows, scored = size_of(batches[i])
    local key = i == 1 and "first" or "later"
    work[key] = math.max(work[key], rows)
    work.scored = math.max(work.scored, scored)
  end
end

--- Raises the workload to what sampling these prompts needs. The scheduler takes one sequence whatever its size.
---@param work rille.Workload
---@param rows rille.Prompt[]
---@param members integer
---@param length integer of a reply
---@param limits { slots: number, sequences: number, tokens_of: fun(length: number): number } the last of one sequence
local function add_rollout(work, rows, members, length, limits)
  local at_once = math.min(#rows, math.max(1, math.floor(limits.sequences / members)))
  local prompts, longest = {}, 0
  for i = 1, at_once do
    prompts[i] = rows[#rows + 1 - i].ids
    longest = math.max(longest, #prompts[i])
  end
  local read = distinct_tokens(prompts)
  local sequences = math.min(at_once * members, math.max(1, math.floor(limits.sequences)))
  local reply = Pages.needed(length - 1) * Pages.SIZE
  work.cached = math.max(work.cached, longest + reply, math.min(read + sequences * reply, limits.slots))
  local unlimited = math.min(#rows * members, Scheduler.MAX_SEQUENCES)
  local wanted = unlimited * limits.tokens_of(read / sequences + reply + Pages.SIZE)
  work.cache_wanted = math.max(work.cache_wanted or 0, wanted)
  work.sampled = math.max(work.sampled, math.min(read, Scheduler.PREFILL_TOKENS))
  work.sequences = math.max(work.sequences, sequences)
end

--- The workload of a job, under any options. It trains if its recipe takes `rl.TRAINING_OPTIONS`.
---@param job rille.Job
---@param outline rille.Model
---@param minibatches integer
---@return rille.WorkloadOf
local function workload(job, outline, minibatches)
  local certain, possible = first_steps(job._dataset, job.options)
  local members = job._kind.samples_per_row
  local evaluated = {} -- the held-out prompts that one rank answers together
  if members > 0 and job.held_out and job.options.eval_every ~= 0 then
    local most = math.min(job.options.eval_size or math.huge, Scheduler.MAX_SEQUENCES)
    evaluated = job.held_out:at(tables.evenly_spaced(job.held_out:count(), most))
  end
  return function(options, shares, is_upper_bound)
    local work = { first = 0, later = 0, scored = 0, sampled = 0, sequences = 0, cached = 0, rolled_out = 0 }
    local reply = {}
    local length = members > 0 and (is_upper_bound or options.ignore_eos) and options.max_new_tokens or 1
    for i = 1, math.min(length, MOST.reply) do
      reply[i] = 0
    end
    local network, dtype = outline._network, options.dtype
    local room = options.cache_tokens or Cache.default_tokens(network, dtype, options.device)
    local worth = Cache.slot_tokens(network, dtype)
    local limits = { slots = room / worth.full, sequences = math.min(Scheduler.MAX_SEQUENCES, room / worth.state) }
    function limits.tokens_of(tokens)
      local in_window = math.min(tokens, WindowPages.most_tokens(network.window or 0))
      return tokens * worth.full + in_window * worth.window + worth.state
    end
    work.cache_limit = members > 0 and room or nil
    local function add_share(rows, count)
      local own = table.move(rows, #rows + 1 - math.ceil(#rows / shares), #rows, 1, {})
      add_rollout(work, own, count, length, limits)
    end
    for _, rows in ipairs(is_upper_bound and possible or certain) do
      if options.micro_tokens and options.steps ~= 0 then
        add_update(work, groups_of(rows, members, reply), options.micro_tokens, shares * minibatches)
      end
      if members > 0 then
        add_share(rows, members)
        local tokens = distinct_tokens(tables.pluck(rows, "ids")) + #rows * members * (length - 1)
        work.rolled_out = math.max(work.rolled_out, tokens)
      end
    end
    if evaluated[1] then
      add_share(evaluated, 1)
    end
    if is_upper_bound then
      local grown = work.cached * Runner.CACHE_GROWTH
      work.cached = work.cached > limits.slots and grown or math.min(grown, limits.slots)
    end
    return work
  end
end

--- Says what the run needs, and raises if it cannot fit.
---@param job rille.Job
---@param outline rille.Model
---@param settings rille.JobSettings
---@param frozen rille.FrozenModel[]
---@return rille.EngineSizes
return function(job, outline, settings, frozen)
  local outlines = { policy = outline, frozen = frozen }
  if settings.reference then
    outlines.reference = outline
  end
  if settings.critic then
    outlines.critic = models._outline_config(settings.critic, "language")
  end
  return memory_plan.check(job, outlines, workload(job, outline, settings.minibatches or 1))
end
