--- `--episode FILE`: a user's Lua function, Python agent or TRL environment, which plays each sample over several turns.
local Conversation = require("rille.formats.chat.conversation")
local Episode = require("rille.engine.episode")
local RowReader = require("rille.tasks.text.data.row_reader")
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local user_code = require("rille.train.user_code")

--- Plays the prompts' episodes with that function.
---@alias rille.EpisodeRunner fun(engine: rille.Engine, prompts: rille.Prompt[], settings: table, play: function): table[]

---@class rille.PythonEpisodes
---@field tools? table[]
---@field sample fun(self: any, engine: rille.Engine, prompts: table[], settings: table, run: rille.EpisodeRunner): ...

---@class rille.Episodes
---@field encoder? fun(reader: rille.RowReader, rows: rille.Rows, options: table): function? for rows with no prompt
---@field tools? table[] schemas for the chat template
---@field package path string
---@field package timeout? number
---@field package play? fun(episode: rille.Episode): any
---@field package python? rille.PythonEpisodes in place of that
local Episodes = {}
Episodes.__index = Episodes

--- Python may make its own prompt from the row, so one that stands in for it will do.
---@param reader rille.RowReader
---@param rows rille.Rows
---@param options table<string, any>
---@return (fun(row: table): rille.Prompt)?
local function encoder_without_prompts(reader, rows, options)
  if options.template or RowReader.has_prompts(rows) then
    return nil
  end
  return function(row)
    local conversation = reader:conversation(row, { { role = "user", content = "" } })
    local rendered = conversation:render(#conversation.messages, {}, true)
    local ids = reader.format.tokenizer:_encode_part(rendered)
    return { text = "", rendered = rendered, ids = ids, conversation = conversation }
  end
end

---@param path string
---@return rille.PythonEpisodes
local function load_python(path)
  local worker = require("rille.train.python.worker").get()
  local target = worker:load("episode", path)
  local kind = target.is_factory and "python_environment" or "python_agent"
  return require("rille.tasks.text.rollout." .. kind).new(worker, target)
end

---@param path string
---@param timeout? number seconds that each may wait on its own code
---@return rille.Episodes
function Episodes.load(path, timeout)
  if user_code.python_file(path) then
    local python = load_python(path)
    local self = { path = path, python = python, tools = python.tools, timeout = timeout }
    self.encoder = encoder_without_prompts
    return setmetatable(self, Episodes)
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

---@param self rille.Episodes
---@param engine rille.Engine
---@param prompts rille.Prompt[]
---@param settings rille.GenerateOptions
---@param play fun(episode: rille.Episode, position: integer): any
---@return rille.Sample[]
local function run(self, engine, prompts, settings, play)
  local ids, conversations = {}, {}
  for i, prompt in ipairs(prompts) do
    ids[i], conversations[i] = prompt.ids, prompt.conversation
    if prompt.is_formatted then -- any conversation shows what the template writes between turns
      conversations[i] = Conversation.new(engine.format, { { role = "user", content = "." } })
    end
  end
  return engine:_episodes(ids, conversations, function(episode, position)
    local prompt = prompts[position]
    episode.prompt, episode.row = prompt.text, user_code.own_row(prompt.row)
    local ok, result = pcall(play, episode, position)
    local is_signal = Episode.is_ending(result) or result ~= nil and result == Episode.AGAIN
    if not ok and (is_signal or errors.status(result) == 130 or async.is_cancelled()) then
      error(result, 0)
    elseif not ok then
      errors.raise("%s: the episode %s failed: %s", prompt.place, self.path, user_code.error_text(result))
    end
    return result
  end, settings, self.timeout)
end

---@param engine rille.Engine
---@param prompts rille.Prompt[]
---@param settings rille.GenerateOptions
---@return rille.Sample[]
---@return integer[][]? starts the ids that each prompt's samples follow, where those are not its own
function Episodes:sample(engine, prompts, settings)
  if self.python then
    return self.python:sample(engine, prompts, settings, function(...)
      return run(self, ...)
    end)
  end
  return run(self, engine, prompts, settings, function(episode)
    return self.play(episode)
  end)
end

return Episodes
