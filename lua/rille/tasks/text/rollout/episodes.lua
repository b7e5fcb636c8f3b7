--- `--episode FILE`: a user's Lua function, Python agent or TRL environment, which plays each sample's turns.
local Conversation = require("rille.formats.chat.conversation")
local Episode = require("rille.engine.episode")
local RowReader = require("rille.tasks.text.data.row_reader")
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local prompt_data = require("rille.tasks.text.data.prompts")
local tables = require("rille.base.tables")
local user_code = require("rille.train.user_code")

--- Plays the prompts' episodes with that function.
---@alias rille.EpisodeRunner fun(engine: rille.Engine, prompts: rille.Prompt[], settings: table, play: function): ...

---@class rille.PythonEpisodes
---@field tools? table[]
---@field is_agent? boolean
---@field reward_label? string of an environment that has `get_reward`
---@field sample fun(self: any, engine: rille.Engine, prompts: rille.Prompt[], settings: table): table[], integer[][]

---@class rille.Episodes
---@field encoder? fun(reader: rille.RowReader, rows: rille.Rows, options: table): function in place of the usual
---@field tools? table[] schemas for the chat template
---@field package path string
---@field package timeout? number
---@field package play? fun(episode: rille.Episode): any
---@field python? rille.PythonEpisodes in place of that
local Episodes = {}
Episodes.__index = Episodes

--- Python may make its own prompt from the row, so an empty one stands in where the data has none. An agent never sends
--- the row's prompt, so what only looks like one is no error.
---@param is_agent? boolean
---@return fun(reader: rille.RowReader, rows: rille.Rows, options: table): fun(row: table): rille.Prompt
local function encoder_for_python(is_agent)
  return function(reader, rows, options)
    local encode = (options.template or RowReader.has_prompts(rows)) and prompt_data.encoder(reader, rows, options)
    if encode and (options.template or not is_agent) then
      return encode
    end
    return function(row)
      local prompt = encode and errors.attempt(encode, row)
      if prompt then
        return prompt
      elseif is_agent and (options.chat == "off" or not reader.format.tokenizer:has_chat_template()) then
        return { text = "", rendered = ".", ids = reader.format.tokenizer:_encode_prompt(".") }
      end
      local conversation = reader:conversation(is_agent and {} or row, { { role = "user", content = "" } })
      local rendered = conversation:render(#conversation.messages, {}, true)
      local ids = reader.format.tokenizer:_encode_part(rendered)
      return { text = "", rendered = rendered, ids = ids, conversation = conversation }
    end
  end
end

--- An episode may write its own prompt. What all of a group's have in common goes back to the group, so that
--- micro-batches count it once.
---@param given integer[] the prompt that the engine had
---@param samples rille.Sample[]
---@return integer[]
local function shared_start(given, samples)
  local openings, length = {}, math.huge
  for i, sample in ipairs(samples) do
    local insert = sample.inserts[1] or {}
    openings[i] = insert.prompt or tables.extend(tables.extend({}, given), insert)
    length = math.min(length, tables.common_length(openings[1], openings[i]))
  end
  if length == 0 then
    return given
  end
  for i, opening in ipairs(openings) do
    samples[i].inserts[1] = opening[length + 1] and table.move(opening, length + 1, #opening, 1, {})
  end
  return table.move(openings[1], 1, length, 1, {})
end

---@param self rille.Episodes
---@param engine rille.Engine
---@param prompts rille.Prompt[]
---@param settings rille.GenerateOptions
---@param play fun(episode: rille.Episode, position: integer): any
---@return rille.Sample[]
---@return integer[][] starts
local function run(self, engine, prompts, settings, play)
  local ids, conversations = {}, {}
  for i, prompt in ipairs(prompts) do
    ids[i], conversations[i] = prompt.ids, prompt.conversation
    if prompt.is_formatted then -- any conversation shows what the template writes between turns
      conversations[i] = Conversation.new(engine.format, { { role = "user", content = "." } })
    end
  end
  local samples = engine:_episodes(ids, conversations, function(episode, position)
    local prompt = prompts[position]
    episode.prompt, episode.row = prompt.text, user_code.own_row(prompt.row)
    local ok, result = pcall(play, episode, position)
    local is_signal = Episode.is_ending(result) or result == Episode.AGAIN
    if not ok and (is_signal or errors.status(result) == 130 or async.is_cancelled()) then
      error(result, 0)
    elseif not ok then
      errors.raise("%s: the episode %s failed: %s", prompt.place, self.path, user_code.error_text(result))
    end
    return result
  end, settings, self.timeout)
  local starts = {}
  for i, group in ipairs(tables.parts(samples, settings.n)) do
    starts[i] = shared_start(ids[i], group)
  end
  return samples, starts
end

---@param path string
---@param timeout? number
---@return rille.Episodes
local function load_python(path, timeout)
  local self = setmetatable({ path = path, timeout = timeout }, Episodes)
  local worker = require("rille.train.python.worker").get()
  local target = worker:load("episode", path)
  local kind = target.is_factory and "python_environment" or "python_agent"
  self.python = require("rille.tasks.text.rollout." .. kind).new(worker, target, function(...)
    return run(self, ...)
  end)
  self.tools = self.python.tools
  self.encoder = encoder_for_python(self.python.is_agent)
  return self
end

---@param path string
---@param timeout? number seconds that each may wait on its own code
---@return rille.Episodes
function Episodes.load(path, timeout)
  if user_code.python_file(path) then
    return load_python(path, timeout)
  end
  local returned = user_code.load("the episode", path)
  local file = type(returned) == "table" and returned or { play = returned }
  if type(file.play) ~= "function" then
    local text = "the episode %s must return function(episode) or { play = that function, tools = a list }, not %s"
    errors.raise(text, path, check.describe(returned))
  elseif file.tools ~= nil and not json.is_array(file.tools) then
    errors.raise("the episode %s: tools must be a list of schemas, got %s", path, check.describe(file.tools))
  end
  check.options(file, { "play", "tools" }, path)
  return setmetatable({ path = path, play = file.play, tools = file.tools, timeout = timeout }, Episodes)
end

---@param engine rille.Engine
---@param prompts rille.Prompt[]
---@param settings rille.GenerateOptions
---@return rille.Sample[]
---@return integer[][] starts the ids that each prompt's samples follow
function Episodes:sample(engine, prompts, settings)
  if self.python then
    return self.python:sample(engine, prompts, settings)
  end
  return run(self, engine, prompts, settings, function(episode)
    return self.play(episode)
  end)
end

return Episodes
