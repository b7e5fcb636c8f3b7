-- Runs recipes on the tiny Llama, with a reward that it can learn: the share of lower-case letters.
local assert = require("luassert")
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local ranks = require("support.ranks")

local recipes = {}

recipes.DATA = files.write("train.csv", "prompt,answer\nhello,a\nwide world,b\nthree,c\nfour more,d\nfive,e\n")
recipes.LETTERS = 'return select(2, sample.text:gsub("%l", "")) / math.max(#sample.text, #sample.tokens)'

function recipes.reward(body)
  return files.write("reward.lua", "local calls = 0 return function(sample) calls = calls + 1 " .. body .. " end")
end

local REWARD = recipes.reward(recipes.LETTERS)

-- Starts a recipe. `flags` maps names to values; true is a bare flag, and false leaves a default out. The options
-- are those of `command.start`, or `ranks` and `env`.
function recipes.start(recipe, flags, options)
  local all = { model = "tests/fixtures/models/llama", data = recipes.DATA, reward = REWARD, steps = 2, lr = 0.01 }
  all["max-new-tokens"], all["batch-size"], all.out = 6, 2, files.folder() .. "/run"
  for name, value in pairs(flags or {}) do
    all[name] = value or nil
  end
  local arguments = { recipe }
  for name, value in pairs(all) do
    arguments[#arguments + 1] = "--" .. name
    arguments[#arguments + 1] = value ~= true and tostring(value) or nil
  end
  local child = options and options.ranks and ranks.start(options.ranks, arguments, options.env)
    or command.start({ "run", unpack(arguments) }, options)
  child.out = all.out
  return child
end

function recipes.run(recipe, flags, options)
  return recipes.start(recipe, flags, options).wait()
end

-- Runs a recipe that must succeed.
function recipes.complete(recipe, flags, options)
  local child = recipes.run(recipe, flags, options)
  assert(child.status == 0, child.stderr)
  return child
end

-- The flags for a recipe that samples nothing, on these rows or else on its default task.
function recipes.on_rows(rows, flags)
  local lines = {}
  for i, row in ipairs(rows or {}) do
    lines[i] = json.encode(row) .. "\n"
  end
  local all = { reward = false, ["max-new-tokens"] = false }
  all.data = rows ~= nil and files.write("rows.jsonl", table.concat(lines))
  for name, value in pairs(flags or {}) do
    all[name] = value
  end
  return all
end

-- The records of a log that have the key, or all of them; timings are dropped unless asked for.
function recipes.lines(path, key, with_timings)
  local records = {}
  for line in fs.read(path):gmatch("[^\n]+") do
    local record = json.decode(line)
    for name in pairs(with_timings and {} or record) do
      if name:match("^time_") or name == "tokens_per_second" then
        record[name] = nil
      end
    end
    records[#records + 1] = (not key or record[key] ~= nil) and record or nil
  end
  return records
end

-- Two run folders have the same metrics, and the same bytes of samples, final weights and that step's optimizer.
function recipes.assert_same_run(expected, got, step)
  assert.same(recipes.lines(expected .. "/metrics.jsonl"), recipes.lines(got .. "/metrics.jsonl"))
  local state = ("checkpoints/step-%d/optimizer.safetensors"):format(step)
  for _, name in ipairs({ "samples.jsonl", "final/model.safetensors", state }) do
    assert.is_true(fs.read(expected .. "/" .. name) == fs.read(got .. "/" .. name), name)
  end
end

return recipes
