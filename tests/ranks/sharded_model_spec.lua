-- What ranks read, hold and send while a recipe runs, and in which order.
local buffer = require("string.buffer")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local layouts = require("support.layouts")
local recipes = require("support.recipes")

local HIDDEN = json.decode(fs.read(layouts.model("llama") .. "/config.json")).hidden_size

describe("the middle stage of a split model", function()
  -- Notes every tensor that the edge hands to MPI, through which all that leaves a rank on the CPU goes.
  local RECORD = [[
    local ffi, handle, mpi = require("ffi"), require("rille.tensor.handle"), require("rille.comm.mpi")
    local start = mpi.start
    function mpi.start(fields, held, ...)
      local is_sent = fields.from or fields.kind == "RILLE_MPI_BROADCAST" or fields.kind == "RILLE_MPI_ALL_REDUCE"
      if rank == 0 and is_sent and held[1] then
        local tensor = held[1]
        local values = tensor:reshape({ tensor:numel() }):totable()
        note({ kind = fields.kind, dtype = tensor._dtype, shape = tensor:shape(), values = values })
      end
      return start(fields, held, ...)
    end
  ]]

  local function decoded(call)
    local bytes = buffer.new()
    for _, byte in ipairs(call.values) do
      bytes:put(string.char(byte))
    end
    local value = bytes:decode()[1]
    assert.matches("^%z*$", bytes:get())
    -- The edge's term of the gradient's norm is the one figure that depends on the data.
    return call.kind == "RILLE_MPI_ALL_GATHER" and type(value) == "number" and "a number" or value
  end

  -- The rows and the first element of each activation or gradient, and all else that was sent.
  local function traffic(recipe, rows, reward)
    local path = layouts.watched(recipe, RECORD)
    local flags = { stages = "1,2", data = files.write("rows.csv", "prompt,answer\n" .. rows), ["ignore-eos"] = true }
    flags.reward, flags.beta, flags["eval-data"] = recipes.reward(reward), 0.1, flags.data
    -- Samples that start alike would share rows, which shows in the lengths.
    flags["group-size"], flags.advantage = 1, recipe == "grpo" and "reinforce++" or nil
    local samples = recipes.lines(layouts.complete(3, path, flags, {}).out .. "/samples.jsonl")
    local sent, calls = { rows = {}, elements = {}, control = {}, tokens = samples[1].tokens }, layouts.notes(path, 0)
    for i, call in ipairs(calls) do
      if call.dtype == "f32" then
        assert.same({ "RILLE_MPI_SEND", 2, HIDDEN }, { call.kind, #call.shape, call.shape[2] })
        table.insert(sent.rows, call.shape[1])
        table.insert(sent.elements, call.values[1])
      elseif call.dtype == "u8" then
        table.insert(sent.control, decoded(call) or false)
      elseif #call.shape == 0 and calls[i + 1].dtype == "u8" then
        assert.is_true(call.values[1] <= #calls[i + 1].values) -- the length of the message that follows
      else
        table.insert(sent.control, call)
      end
    end
    return sent
  end

  for _, recipe in ipairs({ "grpo", "ppo" }) do
    it("gets from " .. recipe .. " the same control data and lengths, whatever the tokens and rewards", function()
      local one = traffic(recipe, "A1,yes\nB2,no\nC3,no\n", "return calls % 3")
      local other = traffic(recipe, "X7,up\nY8,down\nZ9,left\n", "return -(calls % 5) / 7")
      assert.are_not.same(one.tokens, other.tokens)
      assert.are_not.same(one.elements, other.elements)
      assert.same(one.rows, other.rows)
      assert.is_true(#one.control > #one.rows and #one.rows > 30)
      assert.same(one.control, other.control)
    end)
  end

  it("works on one micro-batch while the edge works on another, with its receives posted ahead", function()
    local path = layouts.watched(
      "sft",
      [[
        local Link = require("rille.parallel.pipeline")
        for _, name in ipairs({ "forward", "backward" }) do
          local work = Link[name]
          Link[name] = function(self, task)
            note(("%s %d %s"):format(name, task.pass, task.receipt and "posted" or "late"))
            return work(self, task)
          end
        end
      ]]
    )
    layouts.complete(2, path, { stages = "1,1", steps = 1, ["batch-size"] = 4, ["micro-tokens"] = 1 })
    local expected = { "forward 1", "forward 2", "backward 1", "backward 2", "forward 3", "forward 4" }
    table.move({ "backward 3", "backward 4" }, 1, 2, 7, expected)
    assert.equal(table.concat(expected, " posted, ") .. " posted", table.concat(layouts.notes(path, 1), ", "))
  end)
end)

describe("under --shard full", function()
  it("each of 4 ranks reads a quarter of the weights, and holds a quarter of the state between steps", function()
    local path = layouts.watched(
      "sft",
      [[
        local Weights, rille, read = require("rille.models.weights"), require("rille"), 0
        local read_finite, start = Weights.read_finite, rille.run.start
        function Weights.read_finite(...)
          local tensor = read_finite(...)
          read = read + tensor:numel()
          return tensor
        end
        function rille.run.start(...)
          local run = start(...)
          function run.finish()
            collectgarbage()
            note({ read = read, live = rille.memory().live })
          end
          return run
        end
      ]]
    )
    layouts.complete(1, path, {})
    local alone = layouts.notes(path, 0)[1]
    layouts.complete(4, path, { shard = "full" })
    local read = 0
    for rank = 0, 3 do
      local own = layouts.notes(path, rank)[1]
      assert.is_true(own.read <= 0.26 * alone.read, own.read / alone.read)
      assert.is_true(own.live <= 0.3 * alone.live, own.live / alone.live)
      read = read + own.read
    end
    assert.equal(alone.read, read)
  end)
end)

describe("in a training pass", function()
  -- Notes each block as it runs, forward (f) or again for recomputation (r), and as its backward ends (b); and each
  -- run of collectives of one kind on f32.
  local EVENTS = [[
    local Group, blocks, rille = require("rille.comm.group"), require("rille.models.blocks"), require("rille")
    local last, runner = nil, blocks.runner
    for _, name in ipairs({ "all_reduce", "reduce_scatter", "all_gather" }) do
      local call = Group[name]
      Group[name] = function(self, tensor, ...)
        if tensor._dtype == "f32" and self.size > 1 and last ~= name then
          last = name
          note(name)
        end
        return call(self, tensor, ...)
      end
    end
    local function event(name)
      last = name
      note(name)
    end
    local watch = rille.autograd.op({
      name = "watch",
      forward = function(context, x, layer) context.layer = layer return x:clone() end,
      backward = function(context, grad) event("b" .. context.layer) return grad end,
    })
    function blocks.runner(network, ...)
      local watched = setmetatable({ blocks = {} }, { __index = network })
      for layer, block in ipairs(network.blocks) do
        local runs = 0
        watched.blocks[layer] = function(x, ...)
          runs = runs + 1
          event((runs == 1 and "f" or "r") .. layer)
          return block(watch(x, layer), ...)
        end
      end
      return runner(watched, ...)
    end
  ]]

  local function events(flags)
    local path = layouts.watched("sft", EVENTS)
    layouts.complete(2, path, layouts.merged({ steps = 1, ["micro-tokens"] = 1000, ["save-every"] = 0 }, flags))
    return table.concat(layouts.notes(path, 1), " ")
  end

  it("a block's gradients are on their way before the next block's backward", function()
    assert.equal("f1 f2 f3 f4 b4 all_reduce b3 all_reduce b2 all_reduce b1 all_reduce", events({}))
  end)

  it("full sharding gathers weights a block ahead, forward and backward", function()
    local forward = "all_gather f1 all_gather f2 all_gather f3 f4 all_gather "
    local backward = "b4 reduce_scatter all_gather b3 reduce_scatter all_gather b2 reduce_scatter b1 reduce_scatter"
    assert.equal(forward .. backward .. " all_gather", events({ shard = "full" })) -- the last is for saving
  end)

  it("hybrid_zero2 keeps them until backward", function()
    assert.matches("f4 b4 reduce_scatter b3 reduce_scatter b2 reduce_scatter b1", events({ shard = "hybrid_zero2" }))
  end)

  it("half of the blocks are recomputed, evenly spaced", function()
    local order = events({ ["recompute-fraction"] = 0.5 }):gsub(" all_reduce", "")
    assert.equal("f1 f2 f3 f4 b4 r3 b3 b2 r1 b1", order)
  end)
end)
