local files = require("support.files")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")
local shuffle = require("rille.tensor.shuffle")

local batches = rille.data.batches
local LETTERS = { "a", "b", "c", "d", "e", "f", "g" }

describe("data.batches", function()
  it("has every row once in each pass, and a new order in the next", function()
    local batch_of, drawn, orders = batches(LETTERS, { batch_size = 3 }), "", {}
    for step = 1, 7 do
      drawn = drawn .. table.concat((batch_of(step)))
    end
    for pass in drawn:gmatch(("."):rep(7)) do
      assert.is_nil(orders[pass])
      orders[pass] = true
      for _, letter in ipairs(LETTERS) do
        assert.matches(letter, pass)
      end
    end
    assert.equal(drawn, table.concat((batches(LETTERS, { batch_size = 21, seed = 0 })(1))))
    assert.are_not.equal(drawn, table.concat((batches(LETTERS, { batch_size = 21, seed = 1 })(1))))
  end)

  it("gives a step the same rows whatever came before", function()
    local list = { unpack(LETTERS) }
    local batch_of = batches(list, { batch_size = 2, seed = 5 })
    table.remove(list, 1)
    for _, step in ipairs({ 9, 1, 1000, 4, 4 }) do
      rille.seed(step)
      assert.same({ batches(LETTERS, { batch_size = 2, seed = 5 })(step) }, { batch_of(step) })
    end
    rille.seed(0)
  end)

  it("has the order of a built-in recipe, for a file's rows and for a list", function()
    local path = files.write("letters.csv", "prompt\n" .. table.concat(LETTERS, "\n") .. "\n")
    local flags = { data = path, seed = 3, steps = 5, ["batch-size"] = 3, ["group-size"] = 2 }
    local samples = recipes.lines(recipes.complete("grpo", flags).out .. "/samples.jsonl")
    local of_file = batches(rille.data.load(path), { batch_size = 3, seed = 3 })
    local of_list = batches(LETTERS, { batch_size = 3, seed = 3 })
    assert.equal(30, #samples)
    for number, sample in ipairs(samples) do
      local i = math.floor((number - 1) / 2) % 3 + 1
      local rows, numbers = of_file(sample.step)
      assert.equal(sample.prompt, rows[i].prompt)
      assert.equal(sample.prompt, LETTERS[numbers[i]])
      assert.equal(sample.prompt, of_list(sample.step)[i])
    end
  end)

  it("shuffles once in a pass", function()
    local by = spy.on(shuffle, "by")
    finally(function()
      by:revert()
    end)
    local batch_of = batches(LETTERS, { batch_size = 2 })
    for step = 1, 7 do
      batch_of(step)
    end
    assert.spy(by).was.called(2)
  end)

  it("checks its arguments", function()
    for _, rows in ipairs({ "train.csv", { a = 1 }, rille.ones({ 3 }) }) do
      refuses("the rows, unless they are from data.load, must be a list", batches, rows, { batch_size = 1 })
    end
    refuses("the list has no rows", batches, {}, { batch_size = 1 })
    refuses("batch_size must be an integer from 1", batches, LETTERS)
    refuses("batch_size must be an integer from 1", batches, LETTERS, { batch_size = 0 })
    refuses("seed must be an integer", batches, LETTERS, { batch_size = 1, seed = 0.5 })
    refuses('did you mean "batch_size"?', batches, LETTERS, { size = 1 })
    for _, step in ipairs({ 0, 1.5, "1", 2 ^ 53 }) do
      refuses("the step must be an integer from 1", batches(LETTERS, { batch_size = 2 }), step)
    end
  end)
end)
