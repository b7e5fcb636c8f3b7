local async = require("rille.base.async")
local data = require("rille.formats.data")
local errors = require("rille.base.errors")
local files = require("support.files")
local json = require("rille.base.json")
local refuses = require("support.refuses")
local rille = require("rille")
local scoring = require("support.scoring")
local uv = require("luv")

local function file(body)
  return files.write("reward.lua", "return function(sample) " .. body .. " end")
end

describe("rewards", function()
  local function score(names, text, answer)
    return scoring.new(names):score({ { text = text, row = { answer = answer } } })[1].reward
  end

  it("add up, and leave a sample unscored only if all return nil", function()
    assert.equal(1.5, score({ "exact", file("return 0.5"), file("return nil") }, "a", "a"))
    assert.is_nil(score({ file("return nil") }, "a", "a"))
  end)

  it("are weighted in the sum, and keep their own values as they were", function()
    local given = { "exact", files.write("bonus.v2.lua", "return function() return 3 end"), file("return nil") }
    local sample = scoring.new(given, { reward_weights = { 2, -0.5, 7 } }):score({ { text = "a" } })[1]
    assert.equal(2 * 1 - 0.5 * 3, sample.reward)
    assert.same({ exact = 1, ["bonus.v2"] = 3, reward = false }, sample.rewards)
  end)

  it("need one weight each, or none", function()
    for _, weights in ipairs({ { 1 }, { 1, 2, 3 } }) do
      local _, message = pcall(scoring.new, { "exact", "episode" }, { reward_weights = weights })
      assert.matches("one number for each --reward, which makes 2, but has " .. #weights, message, 1, true)
      assert.equal(2, errors.status(message))
    end
  end)

  it("of one name are numbered, past the names that others have", function()
    local third = files.write("reward_2.lua", "return function() return 3 end")
    local sample = scoring.new({ file("return 1"), file("return 2"), third, file("return 4") }):score({ {} })[1]
    assert.same({ reward = 1, reward_3 = 2, reward_2 = 3, reward_4 = 4 }, sample.rewards)
  end)

  it("are told whether the completion starts inside its reasoning", function()
    local scorer = scoring.new({ file("return sample.starts_in_reasoning and 1 or 0") })
    local samples = scorer:score({ { starts_in_reasoning = true }, {} })
    assert.same({ 1, 0 }, { samples[1].reward, samples[2].reward })
  end)

  it("name the reward and the row when they fail", function()
    for body, cause in pairs({
      ["return 0 / 0"] = "reward.lua returned NaN",
      ["return math.huge"] = "reward.lua returned inf",
      ["return '1'"] = 'reward.lua returned "1"',
      ["return true"] = "reward.lua returned true",
      ["error('no luck')"] = "no luck",
    }) do
      assert.matches("train.csv:14: the reward ", refuses(cause, score, { file(body) }, "a", "a"), 1, true)
    end
    refuses("must end with `return function", score, { files.write("reward.lua", "return 1") }, "a", "a")
    refuses("does not load", score, { files.write("reward.lua", "return function(") }, "a", "a")
  end)

  it("ignore a second result", function()
    assert.equal(2, score({ file("return 2, 'two'") }, "a", "a"))
  end)

  it("episode gives an episode's result, and needs no answer column", function()
    local episode = scoring.new({ "episode" }, {}, { prompt = "no answer" })
    local samples = episode:score({ { result = 0.25 }, {} })
    assert.same({ 0.25 }, { samples[1].reward, samples[2].reward, samples[2].failure })
    refuses('the reward episode returned "won"', episode.score, episode, { { result = "won" } })
    refuses("the reward episode returned NaN", episode.score, episode, { { result = 0 / 0 } })
  end)

  it("get an episode's turns and result, and cannot change the turns or the tokens", function()
    local reward = file("table.remove(sample.tokens) return #table.remove(sample.turns).text + sample.result.bonus")
    local given = { tokens = { 7 }, turns = { { role = "tool", text = "abc" } }, result = { bonus = 10 } }
    local sample = scoring.new({ reward }):score({ given })[1]
    assert.same({ 13, { 7 }, { { role = "tool", text = "abc" } } }, { sample.reward, sample.tokens, sample.turns })
  end)
end)

describe("an episode that runs out of tokens", function()
  local function ended(result)
    return { turns = {}, result = result }
  end

  local function cut_off(result)
    return { turns = {}, finish = "length", has_run_out = true, result = result }
  end

  it("scores 0, or the lowest result of its own group if that is less", function()
    local won, lost, alone = { cut_off(), ended(1), ended(0.5) }, { ended(-1), cut_off(), ended(-3) }, { cut_off() }
    scoring.new({ "episode" }):score(won, lost, alone)
    assert.same({ 0, -3, 0 }, { won[1].reward, lost[2].reward, alone[1].reward })
  end)

  it("has that value weighted, and added to the other rewards", function()
    local scorer = scoring.new({ "episode", file("return 10") }, { reward_weights = { 2, 1 } })
    local sample = scorer:score({ cut_off(), ended(-3) })[1]
    assert.same({ 4, { episode = -3, reward = 10 } }, { sample.reward, sample.rewards })
  end)

  it("differs from one that has a result, one that chose nil, and a completion that is no episode", function()
    local samples = scoring.new({ "episode" }):score({ cut_off(0.5), ended(nil), { finish = "length" } })
    assert.same({ 0.5 }, { samples[1].reward, samples[2].reward, samples[3].reward })
  end)
end)

describe("what a Lua reward is given", function()
  local LINE = '{"z":1.0,"City":"Oslo","gone":null,"id":12345678901234567890,"in":{"b":null,"a":[1,null,{"c":null}]}}'

  local function read_row()
    return data.load(files.write("rows.jsonl", LINE .. "\n")):get(1)
  end

  it("is a row with nil for null in its objects, but with lists of their whole length", function()
    local row
    local function reward(sample)
      row = sample.row
    end
    scoring.new({ reward }):score({ { row = read_row() } })
    assert.same({}, { row.gone, row.GONE, row["in"].b, row["in"].a[3].c })
    assert.same({ "Oslo", 3, json.null }, { row.city, #row["in"].a, row["in"].a[2] })
    assert.equal('{"z":1.0,"City":"Oslo","id":12345678901234567890,"in":{"a":[1,null,{}]}}', json.encode(row))
  end)

  it("is a row of its own, at every depth", function()
    local reward = file([[
      local list = sample.row["in"].a
      table.insert(list, 0)
      sample.row.z = sample.row.z + 1
      return #list * 10 + sample.row.z]])
    local row = read_row()
    local samples = scoring.new({ reward, reward }):score({ { row = row }, { row = row } })
    assert.same({ 84, 84, LINE }, { samples[1].reward, samples[2].reward, json.encode(row) })
  end)

  it("is a result of its own, with its methods, cycles and tensors", function()
    local Game = {}
    Game.__index = Game
    function Game:take()
      return table.remove(self.itself.points) + self.board:item()
    end
    local game = setmetatable({ points = { 1, 20 }, board = rille.tensor(300) }, Game)
    game.itself = game
    local reward = file("return sample.result:take()")
    assert.equal(640, scoring.new({ reward, reward }):score({ { result = game } })[1].reward)
    assert.same({ 1, 20 }, game.points)
  end)
end)

describe("the scorer", function()
  local function forever()
    async.sleep(1000)
  end

  -- Lets every task run until it waits for something other than its turn.
  local function settle()
    for _ = 1, 20 do
      async.sleep(0)
    end
  end

  -- A reward that waits until `gate.open(text)`, and notes which samples have started and how many are inside.
  local function new_gate()
    local gate, waiting = { started = {}, inside = 0, most = 0 }, {}
    function gate.reward(sample)
      table.insert(gate.started, sample.text)
      gate.inside = gate.inside + 1
      gate.most = math.max(gate.most, gate.inside)
      pcall(async.wait, function(done)
        waiting[sample.text] = done
      end)
      gate.inside = gate.inside - 1
      return 1
    end
    function gate.open(text)
      waiting[text]()
    end
    return gate
  end

  local function start(scorer, ...)
    return async.spawn(scorer.score, scorer, scoring.samples(...))
  end

  it("shares its limit between callers, first come first served", function()
    local gate = new_gate()
    local scorer = scoring.new({ gate.reward }, { reward_concurrency = 2 })
    local callers = { start(scorer, "a1", "a2", "a3"), start(scorer, "b1", "b2") }
    settle()
    gate.open("a2")
    callers[3] = start(scorer, "c1")
    for _, text in ipairs({ "a3", "a1", "b2", "b1", "c1" }) do
      settle()
      gate.open(text)
    end
    for _, caller in ipairs(callers) do
      assert.equal(1, caller:await()[1].reward)
    end
    assert.same({ "a1", "a2", "a3", "b1", "b2", "c1" }, gate.started)
    assert.equal(2, gate.most)
  end)

  it("gets back the slots of a cancelled caller, whenever that happens", function()
    for turns = 0, 10 do
      local gate = new_gate()
      local scorer = scoring.new({ gate.reward }, { reward_concurrency = 2 })
      local cancelled, other = start(scorer, "a1", "a2", "a3", "a4"), start(scorer, "b1", "b2", "b3")
      settle()
      gate.open("a1")
      for _ = 1, turns do
        coroutine.yield()
      end
      cancelled:cancel()
      settle()
      assert.same({ 2, 2, "b1", "b2" }, { gate.inside, gate.most, unpack(gate.started, #gate.started - 1) })
      assert.has_error(function()
        cancelled:await()
      end, "task cancelled")
      other:cancel()
      settle()
      assert.equal(0, gate.inside)
    end
  end)

  it("cancels the rest when a reward raises, and can be used again", function()
    local gate = new_gate()
    local scorer = scoring.new({
      function(sample)
        return sample.text == "ok" and 3 or sample.text == "bad" and error("no luck") or gate.reward(sample)
      end,
    }, { reward_concurrency = 2 })
    refuses("no luck", scorer.score, scorer, scoring.samples("slow", "bad", "queued", "last"))
    settle()
    assert.equal(0, gate.inside)
    assert.equal(3, scorer:score(scoring.samples("ok"))[1].reward)
  end)

  it("adds rewards in their order, whichever is the slowest", function()
    for slowest = 1, 3 do
      local list = {}
      for i, value in ipairs({ 1e16, -1e16, 1 }) do
        list[i] = function()
          async.sleep(i == slowest and 0.005 or 0)
          return value
        end
      end
      assert.equal(1, scoring.new(list):score({ {} })[1].reward)
    end
  end)

  it("gives no partial sum when one of several rewards fails", function()
    local scorer = scoring.new({ file("return 1"), forever, "exact" }, { reward_timeout = 0.01 })
    local sample = scorer:score({ {} })[1]
    assert.is_nil(sample.reward)
    assert.same({ reward = 1, function2 = false, exact = 0 }, sample.rewards)
    assert.matches("gave no answer within 0.01 s", sample.failure)
  end)

  it("tries a Lua reward again after a timeout, even one that catches its cancellation", function()
    local gate = new_gate()
    local sample = scoring.new({ gate.reward }, { reward_timeout = 0.01, reward_retries = 1 }):score({ {} })[1]
    assert.same({ 2, 0 }, { #gate.started, gate.inside })
    assert.is_nil(sample.reward)
  end)

  it("does not count the time in the queue", function()
    local function reward(sample)
      return sample.text == "hangs" and forever() or async.sleep(0) or 1
    end
    local scorer = scoring.new({ reward }, { reward_timeout = 0.05, reward_concurrency = 1 })
    assert.equal(1, scorer:score(scoring.samples("hangs", "hangs", "queued"))[3].reward)
  end)

  it("does not time out because the process was too busy to listen", function()
    local function reward()
      async.sleep(0)
      uv.sleep(100)
      async.sleep(0)
      async.sleep(0)
      return 1
    end
    assert.equal(1, scoring.new({ reward }, { reward_timeout = 0.05 }):score({ {} })[1].reward)
  end)

  it("stops at the limit of failures in a row, counted in the samples' order and across calls", function()
    local function reward(sample)
      return sample.text == "x" and forever() or nil
    end
    local scorer = scoring.new({ reward }, { reward_timeout = 0.01, reward_failures = 3 })
    scorer:score(scoring.samples("x", "x", "nil", "x", "x", "nil", "x", "x"))
    refuses("3 samples in a row could not be scored", scorer.score, scorer, scoring.samples("x"))
    assert.equal(1, #scorer.warnings)
  end)
end)
