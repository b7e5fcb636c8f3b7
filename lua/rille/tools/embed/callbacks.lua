--- The application's C functions as Lua functions.
local errors = require("rille.base.errors")
local ffi = require("ffi")
local json = require("rille.base.json")
local scope = require("rille.tensor.scope")
local user_code = require("rille.train.user_code")
local values = require("rille.tools.embed.values")

local callbacks = {}

--- The anchors of the latest call. A compiled function may drop a local that it does not use again.
local held = {}

---@return rille.Anchors
local function new_anchors()
  held.anchors = {}
  return held.anchors
end

---@param name string
---@param address lightuserdata of a rille_function
---@param user_data? lightuserdata
---@return function
function callbacks.of_function(name, address, user_data)
  local fn = ffi.cast("rille_function", address) --[[@as function]]
  local function call(...)
    local count, anchors = select("#", ...), new_anchors()
    local slots = ffi.new("rille_value[?]", count + 1) --[[@as any]]
    table.insert(anchors, slots)
    for i = 1, count do
      values.write(slots + i, select(i, ...), anchors, ("%s: argument %d"):format(name, i))
    end
    local message = fn(user_data, count, slots + 1, slots)
    if message ~= nil then
      errors.raise("%s: %s", name, ffi.string(message))
    end
    return (values.read(slots + 0, name .. ": its result"))
  end
  return function(...)
    return scope(call, ...)
  end
end

---@param input rille.RewardInput
---@param anchors rille.Anchors
---@return any sample a rille_sample
local function sample_of(input, anchors)
  local text, tokens, row = input.text or "", input.tokens or {}, input.row or {}
  local names, cells = json.keys(row), {}
  for i, name in ipairs(names) do
    cells[i] = type(row[name]) == "string" and row[name] or json.encode(row[name])
  end
  local sample, ids = ffi.new("rille_sample"), ffi.new("int32_t[?]", #tokens, tokens)
  local picture = input.picture and ffi.new("rille_buffer")
  ---@cast sample any
  table.insert(anchors, { input, sample, ids, picture })
  if picture then
    values.describe(picture, input.picture, anchors)
  end
  sample.prompt = input.prompt or ""
  sample.finish = input.finish or "stop"
  sample.picture = picture
  sample.text, sample.length = text, #text
  sample.tokens, sample.token_count = ids, #tokens
  sample.column_names, sample.column_count = values.strings(names, anchors), #names
  sample.column_values = values.strings(cells, anchors)
  return sample
end

---@param address lightuserdata of a rille_reward
---@param user_data? lightuserdata
---@return fun(sample: rille.RewardInput): number?
function callbacks.of_reward(address, user_data)
  local fn = ffi.cast("rille_reward", address) --[[@as function]]
  local function score(input)
    local result = ffi.new("double[1]", 0 / 0)
    local message = fn(user_data, sample_of(input, new_anchors()), result)
    if message ~= nil then
      errors.raise("%s", ffi.string(message))
    end
    local reward = values.number_at(result)
    local is_nan = reward ~= reward
    return not is_nan and reward or nil
  end
  local function reward(input)
    return scope(score, input)
  end
  user_code.written_in_c[reward] = true
  return reward
end

---@param address lightuserdata of a rille_metrics_callback
---@param user_data? lightuserdata
---@return fun(line: table, run: string)
function callbacks.of_metrics(address, user_data)
  local fn = ffi.cast("rille_metrics_callback", address) --[[@as function]]
  return function(line, run)
    local names, numbers, anchors = {}, {}, new_anchors()
    for _, name in ipairs(json.keys(line)) do
      local value = line[name] == true and 1 or line[name] == false and 0 or line[name]
      if type(name) == "string" and type(value) == "number" then
        table.insert(names, name)
        table.insert(numbers, value)
      end
    end
    local array = ffi.new("double[?]", #numbers, numbers)
    local metrics = ffi.new("rille_metrics", run, line.step, #names, values.strings(names, anchors), array)
    table.insert(anchors, { array, metrics, run })
    fn(user_data, metrics)
  end
end

---@param address lightuserdata of a rille_message_callback
---@param user_data? lightuserdata
---@return fun(line: string)
function callbacks.of_messages(address, user_data)
  local fn = ffi.cast("rille_message_callback", address) --[[@as function]]
  return function(line)
    fn(user_data, line)
  end
end

return callbacks
