local command = require("support.command")
local embedding = require("support.embedding")
local files = require("support.files")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local uv = require("luv")

describe("the example", function()
  it("of the manual builds as C and as C++, and trains", function()
    local source = files.write("main.c", fs.read("docs/embedding.md"):match("```c\n(.-)```"))
    local build, program = uv.exepath():match("^(.*)/"), files.folder() .. "/main"
    for compiler, language in pairs({ cc = "c", ["c++"] = "c++" }) do
      local flags = { "-Wall", "-pedantic", "-Werror", "-Ihost/include", "-x", language, source, "-o", program }
      table.move({ "-L" .. build, "-lrille", "-Wl,-rpath," .. build }, 1, 3, #flags + 1, flags)
      assert.equal("", command.run(flags, { program = compiler }).stderr)
      local child = command.run({}, { program = program, cwd = files.folder() })
      assert.is_true(tonumber(child.stdout:match("step 10: (%S+)\n$")) > 100, child.stdout)
    end
  end)

  it("game learns to catch while it plays", function()
    local child = embedding.run("game", { "--out", files.folder() })
    assert.same({ 0, "" }, { child.status, child.stderr })
    assert.matches("Played [1-9]%d* balls during 303104 frames of training", child.stdout)
    local before, after = child.stdout:match("Of 100 balls it caught (%d+) before, and (%d+) after")
    assert.is_true(tonumber(before) < 50 and tonumber(after) >= 90, child.stdout)
  end)

  it("c_reward raises a reward that is the edit distance", function()
    local out, data = files.folder(), files.write("train.csv", "prompt,answer\nhello,the the the\nworld,the the the\n")
    local flags = "--model tests/fixtures/models/llama --steps 40 --lr 0.01 --batch-size 2 --max-new-tokens 4"
    local arguments = { "--data", data, "--out", out }
    for word in flags:gmatch("%S+") do
      arguments[#arguments + 1] = word
    end
    local child = embedding.run("c_reward", arguments)
    assert.same({ 0, "" }, { child.status, child.stderr })
    local first, last = child.stdout:match("step 1: reward (%S+).*step 40: reward (%S+)")
    assert.is_true(tonumber(last) > tonumber(first) + 0.2, child.stdout)

    local function distance(a, b, known)
      local key = #a .. " " .. #b
      known[key] = known[key]
        or (a == "" or b == "") and #a + #b
        or math.min(
          distance(a:sub(2), b, known) + 1,
          distance(a, b:sub(2), known) + 1,
          distance(a:sub(2), b:sub(2), known) + (a:byte() == b:byte() and 0 or 1)
        )
      return known[key]
    end
    local samples = recipes.lines(out .. "/samples.jsonl")
    assert.is_true(#samples >= 40)
    for _, sample in ipairs(samples) do
      local text = sample.completion or sample.text
      assert.near(1 - distance(text, "the the the", {}) / math.max(#text, 11), sample.reward, 1e-12)
    end
  end)
end)
