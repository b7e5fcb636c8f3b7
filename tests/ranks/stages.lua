-- Given the widths and perhaps a device, every rank checks what reaches its stage from both sides, and prints "ok".
package.path = "tests/?.lua;" .. package.path -- as under busted
local close = require("support.numbers").close
local rille = require("rille")

rille.device(not tonumber(arg[#arg]) and table.remove(arg) or nil)
local widths, stage_of, is_leader = {}, {}, {}
for stage, text in ipairs(arg) do
  widths[stage], is_leader[#stage_of] = tonumber(text), true
  for _ = 1, widths[stage] do
    stage_of[#stage_of + 1] = stage
  end
end
local rank, stages = rille.dist.world().rank, rille.dist.stages(widths)
assert(stages.index == stage_of[rank + 1] and stages.group.size == widths[stages.index])
local before, after = (stages.index - 2) % #widths + 1, stages.index % #widths + 1

-- What the other ranks offer must never arrive.
local function offer(value, dtype)
  return rille.full({ 2, 50000 }, is_leader[rank] and value or -1, { dtype = dtype })
end

-- The receives are in the other order, which with two stages are both from one rank.
local forward = stages:send_forward(offer(stages.index))
local backward = stages:send_backward(offer(10 * stages.index, "bf16"))
assert((forward ~= nil) == (is_leader[rank] == true) and (backward ~= nil) == (forward ~= nil))
local gradient = stages:recv_backward({ 2, 50000 }, { dtype = "bf16" })
assert(gradient:dtype() == "bf16")
close({ 10 * after, 10 * after }, { gradient:min(), gradient:max() })
close(before, stages:recv_forward({ 2, 50000 }):mean())
if forward then
  forward:await()
  backward:await()
end

-- Two receives that are posted ahead, and awaited twice.
local first, first_work = stages:recv_forward({ 2, 50000 }, { async = true })
local second, second_work = stages:recv_forward({ 2, 50000 }, { async = true })
stages:send_forward(offer(100 + stages.index))
stages:send_forward(offer(200 + stages.index))
assert(second_work:await() == second and first_work:await() == first and first_work:await() == first)
close({ 100 + before, 200 + before }, { first:min(), second:min() })

-- Receives from both sides that are posted before anything is sent, and sends that depend on a broadcast.
local from_after, after_work = stages:recv_backward({ 2, 50000 }, { async = true })
local from_before, before_work = stages:recv_forward({ 2, 50000 }, { async = true })
stages:send_forward(offer(stages.index))
before_work:await()
stages:send_backward(from_before + 1000)
after_work:await()
close({ before, 1000 + stages.index }, { from_before:max(), from_after:max() })
io.write("ok\n")
