--- A bounded queue between tasks. A waiter is only told to look again, so cancelling it never loses a value.
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")

--- A queue between tasks that holds a limited number of values.
---@class rille.Channel
---@field package capacity integer
---@field package values table<integer, any>
---@field package sent integer
---@field package received integer
---@field package closed boolean
---@field package senders function[] that wait for room
---@field package receivers function[] that wait for a value
local Channel = { __name = "channel" }
Channel.__index = Channel

---@param capacity integer
---@return rille.Channel
function Channel.new(capacity)
  local fields = { values = {}, sent = 0, received = 0, closed = false, senders = {}, receivers = {} }
  fields.capacity = check.integer(capacity, "channel: the capacity", 1)
  return setmetatable(fields, Channel)
end

--- How many values are waiting.
---@return integer
function Channel:count()
  check.self(self, Channel, "count")
  return self.sent - self.received
end

--- Waits for room, and adds the value.
---@param value any not nil
function Channel:send(value)
  check.self(self, Channel, "send")
  if value == nil then
    errors.raise("send: a channel cannot carry nil, which is what receive gives once it is closed")
  end
  while not self.closed and self:count() == self.capacity do
    async._wait_in(self.senders)
  end
  if self.closed then
    errors.raise("send: the channel is closed")
  end
  self.sent = self.sent + 1
  self.values[self.sent] = value
  async._wake_all(self.receivers)
end

--- Waits for the oldest value; nil once the channel is closed and empty.
---@return any
function Channel:receive()
  check.self(self, Channel, "receive")
  while self:count() == 0 do
    if self.closed then
      return nil
    end
    async._wait_in(self.receivers)
  end
  self.received = self.received + 1
  local value = self.values[self.received]
  self.values[self.received] = nil
  async._wake_all(self.senders)
  return value
end

--- Refuses further values. Those that it holds can still be received.
function Channel:close()
  check.self(self, Channel, "close")
  self.closed = true
  async._wake_all(self.senders)
  async._wake_all(self.receivers)
end

return Channel
