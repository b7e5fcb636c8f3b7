--- `--episode FILE`: a user's function that plays each sample over several turns.
local Conversation = require("rille.formats.chat.conversation")
local Episode = require("rille.engine.episode")
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local user_code = require("rille.train.user_code")

---@class rille.Episodes
---@field tools? table[] schemas for the chat template
---@field package path string
---@field package timeout? number
---@field package play fun(episode: rille.Episode): any
local Episodes = {}
Episodes.__index = Episodes

---@param path string
---@param timeout? number seconds that each may wait on its own code
---@return rille.Episodes
function Episodes.load(path, timeout)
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
function Episodes:sample(engine, prompts, settings)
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
    local ok, result = pcall(self.play, episode)
    if not ok and (Episode.is_ending(result) or errors.status(result) == 130 or async.is_cancelled()) then
      error(result, 0)
    elseif not ok then
      errors.raise("%s: the episode %s failed: %s", prompt.place, self.path, user_code.error_text(result))
    end
    return result
  end, settings, self.timeout)
end

return Episodes
