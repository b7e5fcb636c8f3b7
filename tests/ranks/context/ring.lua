-- Given a device, each of 6 ranks checks what a ring sends and when, and how much it holds, and prints "ok".
package.path = "tests/?.lua;" .. package.path -- as under busted
local Group = require("rille.comm.group")
local close = require("support.numbers").close
local handle = require("rille.tensor.handle")
local rille = require("rille")

rille.device(arg[1])
local ROWS, HEADS, KV_HEADS, WIDTH = 64, 4, 2, 32
local of_three, of_six = rille.dist.context_parallel({ ring = 3 }), rille.dist.context_parallel({ ring = 6 })

-- Each rank has ROWS rows, however long the ring.
local function forward_and_backward(context)
  local function random(heads)
    return rille.randn({ 1, ROWS, heads, WIDTH }, { dtype = "bf16", requires_grad = true })
  end
  local plan = context:plan({ length = ROWS * context.ring.size })
  plan:attention(random(HEADS), random(KV_HEADS), random(KV_HEADS), { causal = true }):sum():backward()
end

local function peak_bytes(context)
  local memory, empty, peak = handle.DEVICES[rille.device()].memory, handle.empty, 0
  collectgarbage()
  local before = memory.live
  -- Only what is freed on purpose counts as freed.
  collectgarbage("stop")
  function handle.empty(...)
    local tensor = empty(...)
    peak = math.max(peak, memory.live - before)
    return tensor
  end
  rille.scope(forward_and_backward, context)
  handle.empty = empty
  collectgarbage("restart")
  return peak
end

local world = rille.dist.world()

local function highest_peak(context)
  return world:all_reduce(rille.tensor(peak_bytes(context), { dtype = "i64", device = "cpu" }), "max"):item()
end

-- A ring of 4 is the shortest in which keys and their gradients travel at once. Ranks 4 and 5 make one of 2.
local part = world:split(math.floor(world.rank / 4))
local of_four = require("rille.parallel.context").new(part, { ring = part.size })
-- One more block of keys would add 2%.
local short, long = highest_peak(of_four), highest_peak(of_six)
assert(short > 0 and long < 1.01 * short, ("a ring of 4 holds %d bytes, and one of 6 holds %d"):format(short, long))

local function blocks_computed()
  return rille.kernels.get("attention").tally.calls + rille.kernels.get("attention_backward").tally.calls
end

-- Notes, for each transfer, the bytes of an element and how many blocks were done when it began and was awaited.
local function watch(method)
  local transfers, start, earlier = {}, Group[method], blocks_computed()
  Group[method] = function(group, tensor, rank, options)
    assert(options.async)
    close({ 1, ROWS, KV_HEADS, WIDTH }, tensor:shape())
    local work = start(group, tensor, rank, options)
    local transfer = { tensor:dtype() == "f32" and 4 or 2, blocks_computed() - earlier }
    table.insert(transfers, transfer)
    return {
      await = function()
        transfer[3] = blocks_computed() - earlier
        return work:await()
      end,
    }
  end
  return transfers
end

local sends, receives = watch("send"), watch("recv")
forward_and_backward(of_three)
-- stylua: ignore
local expected = {
  { 2, 0, 1 }, { 2, 0, 1 }, { 2, 1, 2 }, { 2, 1, 2 }, -- K and V, during forward's first two blocks
  { 2, 3, 4 }, { 2, 3, 4 }, { 2, 4, 5 }, { 2, 4, 5 }, -- and during backward's
  { 4, 5, 6 }, { 4, 5, 6 },                           -- dK and dV of its second block, during the third
  { 4, 6, 6 }, { 4, 6, 6 },                           -- their hop home, when nothing is left to compute
}
close(expected, sends, 0, "sends")
close(expected, receives, 0, "receives")
io.write("ok\n")
