-- Runs the model cases of invariance_spec.lua from a JSON file, and prints a line for each: "ok", or what went wrong.
-- It is a script because a process has one ISA.
package.path = "tests/?.lua;" .. package.path -- as under busted
local rille = require("rille")
local fixtures = require("support.models")

local take_gradients = fixtures.take_gradients

-- The distance allowed between two gradients, over their length. Sharing changes the order of sums, and in bf16 also
-- which of them are rounded to 8 bits. A sequence that is lost or counted twice makes it 0.1 or more.
local GRADIENT_ROUNDING = { f32 = 2 ^ -16, bf16 = 2 ^ -5 }

local function random_ids(count, model, start)
  for i = #start + 1, count do
    start[i] = math.random(0, model.vocab_size - 1)
  end
  return start
end

-- Each group is a call of its own, so that a pass mixes prefill with decode, and long completions with short ones.
local function sampled_groups(model, case)
  rille.threads(case.sampling_threads)
  local engine, common = rille.rollout.new(model, nil, case.engine), random_ids(model.max_length, model, {})
  local stop_ids, groups, tasks = random_ids(case.stop_ids, model, {}), {}, {}
  for g, group in ipairs(case.groups) do
    groups[g] = { prompt = random_ids(group.prompt, model, { unpack(common, 1, group.common) }) }
    tasks[g] = rille.async.spawn(engine.generate, engine, { groups[g].prompt }, {
      n = group.n,
      max_new_tokens = group.max_new_tokens,
      temperature = case.temperature,
      top_k = group.top_k,
      seed = case.seed,
      keys = { g },
      ignore_eos = true,
      stop_ids = stop_ids,
    })
  end
  for g, task in ipairs(tasks) do
    groups[g].samples = task:await()
    assert(#groups[g].samples == case.groups[g].n, "samples are missing")
    for s, sample in ipairs(groups[g].samples) do
      sample.name, sample.weight = ("group %d, sample %d"):format(g, s), math.random() + 0.5
    end
  end
  return groups
end

-- Fails unless a micro-batch's log-probs are the sampled ones; with `backward`, it then adds to the gradients.
local function score(model, batch, options, backward, how)
  local logprobs = model:completion_logprobs(batch.groups, options)
  local scored, at = logprobs:totable(), 0
  for _, sample in ipairs(batch.samples) do
    for i = 1, #sample.tokens do
      if scored[at + i] ~= sample.logprobs[i] then
        local text = "%s, token %d has the log-prob %a when sampled, and %a when scored %s"
        error(text:format(sample.name, i, sample.logprobs[i], scored[at + i], how), 0)
      end
    end
    at = at + #sample.tokens
  end
  assert(at > 0 and at == #scored, "the number of log-probs is wrong")
  if backward then
    (logprobs * batch:per_token("weight")):sum():backward()
  end
end

local function length(tensor)
  return math.sqrt(tensor:square():sum():item())
end

local function compare_gradients(expected, actual, dtype, how)
  -- Some gradients cancel to nothing but rounding, as that of a query with a single key does.
  local least = 0
  for _, gradient in pairs(expected) do
    least = math.max(least, length(gradient) / 100)
  end
  assert(least > 0, "there is no gradient")
  for name, gradient in pairs(expected) do
    local distance = length(actual[name] - gradient) / math.max(least, length(gradient))
    local is_close = distance <= GRADIENT_ROUNDING[dtype]
    if not is_close then
      error(("the gradient of %s is off by %.2g of its length when scored %s"):format(name, distance, how), 0)
    end
  end
end

local function shuffled(list)
  local copy = {}
  for i, item in ipairs(list) do
    table.insert(copy, math.random(i), item)
  end
  return copy
end

local function check(case, folders)
  math.randomseed(case.seed)
  local model = fixtures.load(folders[case.model], case.dtype)
  local groups = sampled_groups(model, case)

  rille.threads(1)
  for _, batch in ipairs(rille.rl.micro_batches(groups, 1)) do
    rille.scope(score, model, batch, { temperature = case.temperature }, true, "alone")
  end
  local unshared = take_gradients(model)

  for _, scoring in ipairs(case.scorings) do
    rille.threads(scoring.threads)
    local how, options = "as " .. rille.json.encode(scoring), { temperature = case.temperature }
    options.recompute = scoring.recompute
    local function wanted(sample)
      return not scoring.one_per_group or sample.name:match(" 1$") ~= nil
    end
    local within = scoring.gradients and rille.scope or rille.no_grad
    for _, batch in ipairs(rille.rl.micro_batches(shuffled(groups), scoring.micro_tokens, wanted)) do
      within(score, model, batch, options, scoring.gradients, how)
    end
    if scoring.gradients then
      compare_gradients(unshared, take_gradients(model), case.dtype, how)
    end
  end
end

local job = rille.json.read(arg[1])
rille.device(job.device)
for _, case in ipairs(job.cases) do
  local ok, failure = pcall(rille.scope, check, case, job.folders)
  print(ok and "ok" or (tostring(failure):gsub("\n", " ")))
  io.stdout:flush()
end
