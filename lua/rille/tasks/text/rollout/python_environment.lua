--- `--episode FILE.py` with a class: a TRL environment. The model calls its methods until a turn has no call.
local Attempt = require("rille.tasks.text.rollout.python_attempt")
local Conversation = require("rille.formats.chat.conversation")
local Episode = require("rille.engine.episode")
local Instance = require("rille.tasks.text.rollout.python_instance")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local trl = require("rille.tasks.text.rollout.trl_shapes")

---@class rille.PythonEnvironment: rille.PythonEpisodes
---@field package pool rille.InstancePool
---@field package is_async table<string, boolean> by method
---@field package run function
local Environment = {}
Environment.__index = Environment

---@param worker rille.PythonWorker
---@param target rille.PythonTarget
---@param run rille.EpisodeRunner
---@return rille.PythonEnvironment
function Environment.new(worker, target, run)
  local reply = worker:call({ handler = "environments.describe", arguments = { key = target.key }, target = target })
  local described = reply.result or errors.raise("%s does not load: %s", target.title, reply.error or reply.lost)
  return setmetatable({
    pool = { worker = worker, target = target, released = json.array() },
    run = Attempt.runner(worker, run),
    tools = described.tools[1] and described.tools,
    is_async = described.is_async,
    reward_label = described.has_reward and described.name or nil,
  }, Environment)
end

--- The ids of the prompt, with what `reset` gave at the end of its last message.
---@param prompt rille.Prompt
---@param observation? string
---@return integer[]
local function ids_with(prompt, observation)
  local conversation = assert(prompt.conversation)
  if not observation then
    return prompt.ids
  end
  local list = tables.deep_copy(conversation.messages)
  list[#list].content = list[#list].content .. observation
  local rendered = Conversation.new(conversation.format, list, conversation.variables):prompt()
  return conversation.format.tokenizer:_encode_part(rendered)
end

--- Calls a method of the instance, or several.
---@alias rille.InstanceCaller fun(handler: string, arguments: table, is_async: boolean?): any

--- The tools' messages. As in TRL, the plain tools run one after the other, and then the async ones together.
---@param self rille.PythonEnvironment
---@param call rille.InstanceCaller
---@param tool_calls table[]
---@return table[]
local function call_tools(self, call, tool_calls)
  local plain, concurrent, answers = {}, {}, {}
  for _, tool_call in ipairs(tool_calls) do
    local name = tool_call["function"].name
    local is_async = self.is_async[name] and name ~= "reset" and name ~= "get_reward"
    table.insert(is_async and concurrent or plain, tool_call["function"])
  end
  for _, calls in ipairs({ plain, concurrent }) do
    if calls[1] then
      local is_async = calls == concurrent
      for i, content in ipairs(call(is_async and "call_async_tools" or "call_tools", { calls = calls }, is_async)) do
        table.insert(answers, trl.tool_message(calls[i].name, content))
      end
    end
  end
  return answers
end

--- Plays turns until one has no call, or the tokens are used up. Results that the model never read are left out.
---@param self rille.PythonEnvironment
---@param episode rille.Episode
---@param call rille.InstanceCaller
---@param messages table[] to which it adds
local function take_turns(self, episode, call, messages)
  local answers = {}
  repeat
    local ok, reply = xpcall(episode.generate, errors.trace, episode)
    if not ok and not Episode.is_ending(reply) then
      error(reply, 0)
    elseif not ok then
      return
    end
    tables.extend(messages, answers)
    local message = trl.assistant_message(reply.text, reply.starts_in_reasoning, self.tools)
    table.insert(messages, message)
    answers = self.tools and call_tools(self, call, message.tool_calls or {}) or {}
    for _, answer in ipairs(answers) do
      episode:add_message(answer)
    end
  until not answers[1]
end

---@param self rille.PythonEnvironment
---@param episode rille.Episode
---@param prompt rille.Prompt
---@param instance rille.PythonInstance
---@param attempt rille.PythonAttempt
---@return number?
local function play(self, episode, prompt, instance, attempt)
  local function call(...)
    local result, is_lost = instance:call(attempt, ...)
    if is_lost then
      error(Episode.AGAIN, 0)
    end
    return result
  end
  local pool = self.pool
  local arguments = { key = pool.target.key, row = prompt.row, released = pool.released }
  pool.released = json.array()
  instance.observation = call("reset", arguments, self.is_async.reset)
  local ids = ids_with(prompt, instance.observation)
  if ids[1] ~= prompt.ids[1] then
    errors.raise("the chat template must start every prompt with the same token")
  end
  episode:append(table.move(ids, 2, #ids, 1, {}))
  take_turns(self, episode, call, instance.messages)
  return self.reward_label and call("get_reward", {}, self.is_async.get_reward)
end

--- Shows the observation among the sample's turns, in place of the rest of the prompt.
---@param sample rille.Sample
---@param observation? string
local function show_observation(sample, observation)
  if sample.turns[1].role ~= "assistant" then
    table.remove(sample.turns, 1)
  end
  if observation then
    table.insert(sample.turns, 1, { role = "user", text = observation })
  end
end

--- A prompt is known only after `reset`, so the engine is given just its first token.
---@param engine rille.Engine
---@param prompts rille.Prompt[]
---@param settings rille.GenerateOptions
---@return rille.Sample[]
---@return integer[][] starts
function Environment:sample(engine, prompts, settings)
  local beginnings, instances = {}, {}
  for i, prompt in ipairs(prompts) do
    if not prompt.conversation then
      errors.raise("%s: an environment needs a prompt that goes through the chat template", prompt.place)
    end
    beginnings[i] = tables.overlay(tables.overlay({}, prompt), { ids = { prompt.ids[1] } })
  end
  local function play_one(episode, attempt, number)
    if instances[number] then
      instances[number]:release(false)
    end
    instances[number] = Instance.new(self.pool, { settings.seed or 0, episode.step, episode.key, episode.member })
    return play(self, episode, prompts[math.ceil(number / settings.n)], instances[number], attempt)
  end
  local ok, samples, starts = xpcall(self.run, errors.trace, engine, beginnings, settings, play_one)
  if not ok then
    for _, instance in pairs(instances) do
      instance:release(false)
    end
    error(samples, 0)
  end
  for number, instance in pairs(instances) do
    Instance.of_sample[samples[number]] = instance
    show_observation(samples[number], instance.observation)
  end
  return samples, starts
end

return Environment
