--- One completion, from when it is submitted to its last token. The driver appends to it, and one task at a time
--- consumes it: token by token with `stream`, or whole with `await_all`.
local async = require("rille.base.async")

--- A prompt and how to sample from it. Its sequences share it, and never change it.
---@class rille.Request
---@field prompt integer[]
---@field max_new_tokens integer
---@field sampling rille.Sampling
---@field stopping rille.Stopping
---@field seed integer with the step, the key and a sequence's member, picks the random streams
---@field step integer
---@field key integer
---@field drawn integer tokens of an episode's earlier turns; the random streams go on from there
---@field opens_reasoning? boolean
---@field biases? fun(tokens: integer[]): table<integer, number> what is added to some logits after those tokens, by id
---@field top_logprobs? integer how many of the likeliest tokens to note beside each draw

---@class rille.Sequence
---@field request rille.Request
---@field member integer its number among the prompt's samples
---@field tokens integer[] drawn so far
---@field ids integer[] the prompt and those, once it has started
---@field generated integer the length of `tokens`, which unlike `#` costs the same for a long list
---@field length integer of the prompt and those
---@field logprobs number[]
---@field alternatives { ids: integer[], logprobs: number[] }[] for each token, if the request has `top_logprobs`
---@field cached_tokens? integer of its prompt, that it did not have to compute
---@field finish? "stop"|"length"|"cancelled"|"failed" nil while it waits or runs
---@field is_streamed boolean its consumer wants each token as it is drawn
---@field page_table rille.PageTable where the KV cache holds it
---@field is_decoding? boolean the cache holds all but its newest token
---@field free_slots integer in its last page, while it is decoding
---@field package versions integer[] the `model.version` that drew each token
---@field package entropy number summed over its tokens
---@field package failure any what the pass raised
---@field package wake? function its consumer
local Sequence = {}
Sequence.__index = Sequence

---@param request rille.Request
---@param member integer
---@param page_table? rille.PageTable of an episode, whose earlier turns may still be cached
---@return rille.Sequence
function Sequence.new(request, member, page_table)
  return setmetatable({
    request = request,
    member = member,
    tokens = {},
    ids = {},
    generated = 0,
    length = #request.prompt,
    alternatives = {},
    is_streamed = false,
    page_table = page_table or { slots = {}, pages = {} },
    free_slots = 0,
    logprobs = {},
    versions = {},
    entropy = 0,
  }, Sequence)
end

---@param id integer
---@param logprob number
---@param entropy number
---@param version integer
function Sequence:append(id, logprob, entropy, version)
  if self.finish then
    return -- it was cancelled during the pass
  end
  local length = self.generated + 1
  self.generated, self.length = length, self.length + 1
  self.tokens[length] = id
  self.ids[self.length] = id
  self.logprobs[length] = logprob
  self.versions[length] = version
  self.entropy = self.entropy + entropy
  if self.request.stopping:has_ended(self.tokens, length) then
    self.finish = "stop"
  elseif length == self.request.max_new_tokens then
    self.finish = "length"
  end
  if self.wake and (self.finish or self.is_streamed) then
    self.wake()
  end
end

--- Ends it early, if it has not ended. Its pages are free before the next pass.
---@param failure? any for its consumer to raise
function Sequence:cancel(failure)
  if not self.finish then
    self.finish = failure and "failed" or "cancelled"
    self.failure = failure
    if self.wake then
      self.wake()
    end
  end
end

--- Waits until the sequence has that many tokens or has ended, and raises what a pass raised.
---@param self rille.Sequence
---@param length number
---@param give_up fun() called if the task stops waiting, as when it is cancelled
local function wait_for(self, length, give_up)
  while not self.finish and #self.tokens < length do
    local ok, err = pcall(async.wait, function(done)
      self.wake = done
      return give_up -- at once, since the engine may run many passes before this task runs again
    end)
    if not ok then
      give_up()
      error(err, 0)
    end
  end
  if self.failure then
    error(self.failure, 0)
  end
end

--- Token streaming: `for id, logprob, text in sequence:stream() do`. The texts join up to the sample's; each is what
--- has become safe to show, and may be empty. A consumer that leaves the loop early must call `cancel`.
---@return fun(): integer?, number?, string?
function Sequence:stream()
  self.is_streamed = true
  local detokenize, position = self.request.stopping:detokenizer(), 0
  local function give_up()
    self:cancel()
  end
  return function()
    position = position + 1
    wait_for(self, position, give_up)
    local id = self.tokens[position]
    if not id or self.finish == "cancelled" then
      return nil
    end
    local is_last = self.finish ~= nil and position == #self.tokens
    return id, self.logprobs[position], detokenize(id, is_last and self.tokens or nil)
  end
end

--- Waits for the sequences to end, with no task switch for each token. Cancelling the task cancels them all.
---@param sequences rille.Sequence[]
---@return rille.Sample[]
function Sequence.await_all(sequences)
  local function give_up()
    for _, sequence in ipairs(sequences) do
      sequence:cancel()
    end
  end
  local samples = {}
  for i, sequence in ipairs(sequences) do
    wait_for(sequence, math.huge, give_up)
    samples[i] = {
      tokens = sequence.tokens,
      logprobs = sequence.logprobs,
      versions = sequence.versions,
      text = sequence.request.stopping:text(sequence.tokens),
      finish = sequence.finish,
      entropy = sequence.entropy / #sequence.tokens,
      starts_in_reasoning = sequence.request.opens_reasoning,
    }
  end
  return samples
end

return Sequence
