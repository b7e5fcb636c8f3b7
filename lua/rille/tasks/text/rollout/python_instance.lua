--- One episode's instance of a TRL environment. Its calls are remembered, to make it again in a new process.
local Slots = require("rille.train.rewards.slots")
local Worker = require("rille.train.python.worker")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local tables = require("rille.base.tables")

--- What the instances of one class share.
---@class rille.InstancePool
---@field worker rille.PythonWorker
---@field target rille.PythonTarget
---@field released integer[] the numbers of instances that Python may use again

---@class rille.PythonInstance
---@field number integer by which Python knows it
---@field observation? string that `reset` gave
---@field messages table[] of its episode after the prompt, as TRL has them
---@field pool rille.InstancePool
---@field package stream any[] from which its random numbers follow
---@field package process? rille.PythonProcess that has it
---@field package history { request: rille.PythonRequest, result: string }[]
---@field package restoring rille.Slots
---@field package let_go? fun()
local Instance = {}
Instance.__index = Instance

--- The instance of each sample that came from one.
---@type table<rille.Sample, rille.PythonInstance>
Instance.of_sample = setmetatable({}, { __mode = "k" })

local count = 0

---@param pool rille.InstancePool
---@param stream any[]
---@return rille.PythonInstance
function Instance.new(pool, stream)
  count = count + 1
  local self = { pool = pool, number = count, stream = stream, history = {}, messages = {}, restoring = Slots.new(1) }
  self.let_go = pool.worker:hold()
  return setmetatable(self, Instance)
end

---@param self rille.PythonInstance
---@param send fun(request: rille.PythonRequest): rille.PythonReply?
---@return rille.PythonProcess?
local function replay(self, send)
  local process = self.pool.worker:process(self.pool.target)
  if self.process == process then
    return process
  end
  for _, past in ipairs(self.history) do
    past.request.process = process
    past.request.arguments.number = self.number
    local reply = send(past.request)
    if not reply then
      return replay(self, send)
    elseif reply.result == nil or json.encode(reply.result) ~= past.result then
      return nil
    end
  end
  self.process = process
  return process
end

--- The running process, with this instance in it; nil if that is a new one, in which the calls give other results.
---@param send fun(request: rille.PythonRequest): rille.PythonReply?
---@return rille.PythonProcess?
function Instance:restore(send)
  return self.restoring:with(replay, self, send)
end

--- Calls a function of python/rille_worker/environments.py, and gives its result.
---@param attempt rille.PythonAttempt
---@param handler string
---@param arguments table
---@param is_async? boolean
---@return any result nil for None
---@return boolean? is_lost the instance is gone, and cannot be made again
function Instance:call(attempt, handler, arguments, is_async)
  local request = {
    handler = "environments." .. handler,
    arguments = tables.overlay({ number = self.number }, arguments),
    lane = is_async and "loop" or "main",
    seed = Worker.seed(#self.history, unpack(self.stream)),
    target = self.pool.target,
  }
  local reply
  while not reply do
    request.process = self:restore(function(past)
      return attempt:call(past)
    end)
    if not request.process then
      return nil, true
    end
    reply = attempt:call(request)
  end
  if reply.error then
    errors.repeat_here(reply.error)
  end
  table.insert(self.history, { request = request, result = json.encode(reply.result) })
  return reply.result ~= json.null and reply.result or nil
end

--- Lets a later episode have the instance, unless it was stopped in the middle of a call.
---@param is_sound boolean
function Instance:release(is_sound)
  if self.let_go then
    if is_sound then
      table.insert(self.pool.released, self.number)
    end
    self.let_go()
    count = count + 1 -- if a reward asks for it again, it is made anew
    self.number, self.process, self.let_go = count, nil, nil
  end
end

return Instance
