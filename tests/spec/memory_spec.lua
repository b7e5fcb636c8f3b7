local command = require("support.command")
local memory = require("support.memory")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local close = numbers.close
local MB = 2 ^ 20

local function is_freed(tensor)
  return tostring(tensor):match("%(freed%)$") ~= nil
end

-- The peak is the process's, so the code runs in one of its own.
local function peak_of(code)
  local child = command.run({ "-e", 'local rille = require("rille") ' .. code .. " io.write(rille.memory().peak)" })
  assert.equal("", child.stderr)
  return tonumber(child.stdout)
end

describe("free", function()
  it("gives the bytes back at once, is harmless twice, and makes any use an error", function()
    local before, t = memory.live(), rille.ones({ MB })
    assert.equal(before + 4 * MB, memory.live())
    t:free()
    t:free()
    assert.equal(before, rille.memory().live)
    -- stylua: ignore
    for _, name in ipairs({
      "shape", "totable", "item", "sum", "mean", "exp", "neg", "clone", "contiguous", "detach", "grad", "backward",
    }) do
      refuses("was freed", t[name], t)
    end
    refuses("was freed", t.add, rille.ones({}), t)
    refuses("was freed", t.copy_, rille.ones({}), t)
    refuses("was freed", t.reshape, t, { -1 })
    refuses("was freed", t.select, t, 1, 1)
    refuses("was freed", rille.kernels.get("unary"), t, "exp")
  end)

  it("leaves a view valid when its base is freed or collected", function()
    local base = rille.arange(4)
    local of_freed, of_dropped = base:narrow(1, 3, 2), rille.arange(4):narrow(1, 2, 2)
    base:free()
    collectgarbage()
    for _ = 1, 8 do
      rille.zeros({ 4 })
    end
    close({ 2, 3, 1, 2 }, { of_freed, of_dropped })
  end)
end)

describe("a scope", function()
  it("frees what it made, except what is returned or kept", function()
    local outside, dropped, kept = rille.ones({ 2 }), nil, nil
    local first, none, nested = rille.scope(function(factor)
      dropped, kept = outside * factor, (outside * 3):keep()
      return dropped:narrow(1, 1, 1), nil, { list = { dropped + 2 } }
    end, 2)
    assert.is_true(is_freed(dropped))
    assert.is_nil(none)
    close({ 1, 1, 3, 3, 2, 4, 4 }, { outside, kept, first, nested.list[1] })
    refuses("at the end of a scope (return it, or mark it with keep())", dropped.sum, dropped)
  end)

  it("hands what it returns to the scope around it, and frees on an error too", function()
    local inner
    assert.has_error(function()
      rille.scope(function()
        inner = rille.scope(rille.ones, { 2 })
        assert.is_false(is_freed(inner))
        error("stop", 0)
      end)
    end, "stop")
    assert.is_true(is_freed(inner))
  end)

  it("spares what the tape saved, which backward then frees", function()
    local x = rille.zeros({ MB }, { requires_grad = true })
    local left = memory.added_by(function()
      local loss = rille.scope(function()
        return (x + 2):square():sum()
      end)
      rille.scope(loss.backward, loss)
      return loss
    end)
    assert.is_true(left < 4.1 * MB, "only the gradient is left")
    close({ 4, 4 }, { x:grad():min(), x:grad():max() })
  end)

  it("belongs to its task", function()
    local task = rille.async.spawn(rille.scope, function()
      local own = rille.ones({})
      rille.async.sleep(0.002)
      return own:item()
    end)
    rille.scope(rille.async.sleep, 0)
    local meanwhile = rille.ones({})
    assert.equal(1, task:await())
    assert.is_false(is_freed(meanwhile))
  end)
end)

describe("memory", function()
  -- Nothing is written to these tensors, which would only take time.
  local CHURN = 'for _ = 1, 10000 do require("rille.tensor.handle").empty({ 2 ^ 20 }, "f32", "cpu") end'

  it("stays flat while 10,000 tensors of 4 MB are made and dropped", function()
    assert.is_true(peak_of(CHURN) < 64 * MB)
  end)

  it("stays flat when that happens inside a scope", function()
    assert.is_true(peak_of("rille.scope(function() " .. CHURN .. " end)") < 64 * MB)
  end)

  it("serves large tensors from the pages that small ones had", function()
    local child = command.run({
      "-e",
      [[local function resident_after(count, size)
          local tensors = {}
          for i = 1, count do
            tensors[i] = rille.ones({ size })
          end
          local resident = require("luv").resident_set_memory()
          for _, tensor in ipairs(tensors) do
            tensor:free()
          end
          return resident
        end
        io.write(-resident_after(128, 2 ^ 18) + resident_after(3, 10 * 2 ^ 20))]],
    })
    assert.is_true(tonumber(child.stdout) < 32 * MB, child.stdout .. child.stderr)
  end)

  it("keeps tensors of mixed sizes apart while others come and go", function()
    local held, draws = {}, rille.rand({ 600, 2 }, { seed = 1 }):totable()
    for i, draw in ipairs(draws) do
      local place = math.ceil(draw[1] * 24)
      if held[place] then
        close({ held[place].value, held[place].value }, { held[place].tensor:min(), held[place].tensor:max() })
        held[place].tensor:free()
      end
      held[place] = { value = i, tensor = rille.full({ math.ceil(2 ^ (18 * draw[2])) }, i) }
    end
  end)

  it("never holds all the logits, in forward or backward", function()
    -- Five chunks of 64 MB. One is held at a time.
    local peak = peak_of([[
      local hidden = rille.randn({ 550, 2 }, { requires_grad = true })
      local weight = rille.randn({ 151936, 2 }, { requires_grad = true })
      local logprobs, entropy = rille.ops.token_logprobs(hidden, weight, rille.arange(550, { dtype = "i32" }))
      local loss = (logprobs + entropy):sum()
      loss:backward()
      assert(weight:grad():isfinite():all():item() == 1)]])
    assert.is_true(peak < 0.6 * 550 * 151936 * 4, peak / MB .. " MB")
  end)

  it("never holds all the logits of a student or its teacher", function()
    -- Five chunks of 64 MB for each. One of each is held at a time.
    local peak = peak_of([[
      local hidden = rille.randn({ 550, 2 }, { requires_grad = true })
      local weight = rille.randn({ 151936, 2 }, { requires_grad = true })
      local teacher = { hidden = rille.randn({ 550, 2 }), weight = rille.randn({ 151936, 2 }) }
      rille.ops.divergence(hidden, weight, teacher):sum():backward()
      assert(weight:grad():isfinite():all():item() == 1)]])
    assert.is_true(peak < 0.6 * 550 * 151936 * 4, peak / MB .. " MB")
  end)
end)
