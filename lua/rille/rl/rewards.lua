--- Rewards: the built-in ones and users' Lua files. Several add up.
local async = require("rille.async")
local check = require("rille.check")
local columns = require("rille.rl.columns")
local errors = require("rille.errors")
local fs = require("rille.fs")
local json = require("rille.json")

local rewards = {}

---@class rille.ScoredSample: rille.Sample
---@field text string
---@field prompt string
---@field row table
---@field place string of the row
---@field reward? number nil if it is not scored
---@field advantage? number

---@class rille.Reward
---@field name string
---@field score fun(sample: { text: string, tokens: integer[], finish: string, prompt: string, row: table }): number?
---@field expected? fun(row: table): any what a built-in reward compares with; raises if the row lacks it

---@param text string
---@return string
local function trimmed(text)
  local first = text:find("%S")
  return first and text:match("^.*%S", first) or ""
end

--- The first number after the last "####", or else the last number. Commas may group thousands.
---@param text string
---@return number?
local function final_number(text)
  local marked, numbers, at = text:match("^.*####(.*)$"), {}, 1
  text = (marked or text):gsub("\226\136\146", "-")
  while text:find("%.?%d", at) do
    local first = text:find("%.?%d", at)
    first = first + (text:sub(first - 1, first):match("^[%w.]%.") and 1 or 0) -- a full stop, not a decimal point
    at = text:match("^%d*()", first)
    while at > first and text:match("^,%d%d%d%f[%D]", at) do
      at = at + 4
    end
    at = text:match("^%.%d+()", at) or at
    local before = text:sub(math.max(1, first - 3), first - 1)
    local sign = (" " .. before):match("[^%w)]%-%$?$") and -1 or 1
    numbers[#numbers + 1] = sign * tonumber((text:sub(first, at - 1):gsub(",", "")))
  end
  return numbers[marked and 1 or #numbers]
end

--- Each built-in reward reads the answer and the completion alike, and gives 1 where they agree.
---@type table<string, fun(text: string): any>
local READERS = { exact = trimmed, number = final_number }

---@param name string
---@param rows rille.Rows
---@param answer string
---@return rille.Reward
local function built_in(name, rows, answer)
  local read, column = READERS[name], columns.find(rows, answer, "--answer")
  local function expected(row)
    local value = name == "number" and type(row[column]) == "number" and row[column] or read(columns.text(row, column))
    if value == nil or value == "" or type(row[column]) == "table" then
      errors.raise('the reward "%s" finds no answer in "%s", which is %s', name, column, check.describe(row[column]))
    end
    return value
  end
  return {
    name = name,
    expected = expected,
    score = function(sample)
      return read(sample.text) == expected(sample.row) and 1 or 0
    end,
  }
end

--- Runs a reward file, and returns its reward.
---@param path string
---@return rille.Reward
function rewards.from_file(path)
  if path:match("^https?://") then
    errors.usage("--reward: this version of Rille cannot ask a URL; give exact, number or a Lua file")
  elseif not fs.kind(path) then
    errors.usage('--reward "%s" is not exact, number or a Lua file that exists', path)
  end
  local chunk, message = load(fs.read(path), "@" .. path, "t")
  local ok, score = false, message
  if chunk then
    ok, score = pcall(chunk)
  end
  if not ok then
    errors.raise("the reward %s does not load: %s", path, tostring(score))
  elseif type(score) ~= "function" then
    errors.raise(
      "the reward %s must end with `return function(sample) ... end`, but returns %s",
      path,
      check.describe(score)
    )
  end
  return { name = path, score = score }
end

--- A function that gives the rewards for a data set. Files are run now, and once only.
---@param names string[]
---@param answer string the column that built-in rewards compare with
---@return fun(rows: rille.Rows): rille.Reward[]
function rewards.load(names, answer)
  if #names == 0 then
    errors.usage("there is no reward; give --reward exact, number or a Lua file")
  end
  local files = {}
  for i, name in ipairs(names) do
    files[i] = not READERS[name] and rewards.from_file(name)
  end
  return function(rows)
    local list = {}
    for i, name in ipairs(names) do
      list[i] = files[i] or built_in(name, rows, answer)
    end
    return list
  end
end

---@param err any
---@return string
local function error_text(err)
  local encodes, text = pcall(json.encode, err)
  return type(err) == "table" and not getmetatable(err) and encodes and text or tostring(err)
end

---@param reward rille.Reward
---@param sample rille.ScoredSample
---@return number?
local function score_one(reward, sample)
  -- The reward gets a table and tokens of its own, so that it cannot change what is trained on.
  local ok, value = pcall(reward.score, {
    text = sample.text,
    tokens = table.move(sample.tokens, 1, #sample.tokens, 1, {}),
    finish = sample.finish,
    prompt = sample.prompt,
    row = sample.row,
  })
  if not ok and errors.status(value) == 130 then
    error(value, 0)
  elseif not ok then
    errors.raise("%s: the reward %s failed: %s", sample.place, reward.name, error_text(value))
  elseif value ~= nil and (type(value) ~= "number" or value - value ~= 0) then
    local got = value ~= value and "NaN" or check.describe(value)
    errors.raise(
      "%s: the reward %s returned %s; it must return a finite number, or nil for not scored",
      sample.place,
      reward.name,
      got
    )
  end
  return value
end

--- Sets each sample's `reward` to the sum of the rewards that score it. Rewards may wait, and `at_once` samples are
--- scored concurrently. The first failure cancels the rest.
---@param list rille.Reward[]
---@param samples rille.ScoredSample[]
---@param at_once integer
function rewards.score(list, samples, at_once)
  local workers, taken, failure = {}, 0, nil
  local function work()
    while taken < #samples and not failure do
      taken = taken + 1
      local sample = samples[taken]
      for _, reward in ipairs(list) do
        local value = score_one(reward, sample)
        if value then
          sample.reward = (sample.reward or 0) + value
        end
      end
    end
  end
  for i = 1, math.min(at_once, #samples) do
    workers[i] = async.spawn(function()
      local ok, err = pcall(work)
      if not ok and not failure then
        failure = err
        for _, worker in ipairs(workers) do
          worker:cancel()
        end
      end
    end)
  end
  for _, worker in ipairs(workers) do
    local ok, err = pcall(worker.await, worker)
    if not (ok or failure) then
      failure = err
    end
  end
  if failure then
    error(failure, 0)
  end
end

return rewards
