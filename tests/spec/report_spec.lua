local base64 = require("rille.base.digest").base64
local command = require("support.command")
local files = require("support.files")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local merged = require("support.merged")
local recipes = require("support.recipes")

-- A run folder of `steps` steps, whose metrics are `line(step)`.
local function run_of(steps, line, samples, config)
  local folder, lines = files.folder(), {}
  fs.write(
    folder .. "/config.json",
    json.encode(merged({ format_version = 1, recipe = "grpo", steps = steps }, config))
  )
  for step = 1, steps do
    lines[step] = json.encode(merged({ step = step, grad_norm = 1 }, line(step))) .. "\n"
  end
  fs.write(folder .. "/metrics.jsonl", table.concat(lines))
  for _, sample in ipairs(samples or {}) do
    fs.append(folder .. "/samples.jsonl", json.encode(merged({ step = steps, prompt = "p" }, sample)) .. "\n")
  end
  return folder
end

local function rising(step)
  return { reward = step / 10 }
end

local function page_of(first, ...)
  local child = command.run({ "report", first, ... })
  assert(child.status == 0, child.stderr)
  return fs.read(first .. "/report.html"), child
end

local function chart_of(page, name)
  return assert(page:match("<figcaption>" .. name .. "</figcaption>(.-)</figure>"), name)
end

-- Each curve's values, read off the chart's own axis.
local function values_in(chart)
  local levels, curves = {}, {}
  for y, label in chart:gmatch('text%-anchor="end" x="%d+" y="([%d.]+)">(.-)<') do
    levels[#levels + 1] = { y = tonumber(y), value = tonumber(label) }
  end
  local low, high = levels[1], levels[#levels]
  for points in chart:gmatch('points="(.-)"') do
    curves[#curves + 1] = {}
    for y in points:gmatch(",([%d.]+)") do
      table.insert(curves[#curves], low.value + (y - low.y) / (high.y - low.y) * (high.value - low.value))
    end
  end
  return curves
end

describe("rille report", function()
  it("draws a real run's metrics where its axis says", function()
    local out = recipes.complete("grpo", { steps = 4, ["eval-data"] = recipes.DATA }).out
    local page, child = page_of(out)
    assert.equal(("Wrote %s/report.html\n"):format(out), child.stdout)
    for _, name in ipairs({ "reward", "eval_reward", "entropy", "logprob_mismatch" }) do
      local drawn, lines = values_in(chart_of(page, name))[1], recipes.lines(out .. "/metrics.jsonl", name)
      assert.equal(#lines, #drawn)
      for i, line in ipairs(lines) do
        assert.near(line[name], drawn[i], 2e-3)
      end
    end
  end)

  it("overlays runs, and shows the options in which they differ", function()
    local first = run_of(3, rising, nil, { lr = 0.125, seed = 7 })
    local second = run_of(5, function()
      return { reward = -2e6, kl = 1 }
    end, nil, { lr = 0.5, seed = 7 })
    local page = page_of(first, second .. "/")
    local curves, different = values_in(chart_of(page, "reward")), page:match("<h2>Options</h2>(.-)<details>")
    assert.same({ 3, 5 }, { #curves[1], #curves[2] })
    assert.near(-2e6, curves[2][1], 2e3)
    assert.matches('class="run1"><title>' .. second, chart_of(page, "kl"), 1, true)
    assert.matches("lr.*0%.125.*0%.5", different)
    assert.not_matches("seed", different)
    assert.is_nil(fs.kind(second .. "/report.html"))
  end)

  it("draws a long run as the means of its stretches, without what is not finite", function()
    local page = page_of(run_of(3000, function(step)
      return { reward = step % 100 > 1 and step % 2 or json.null, kl = json.null }
    end))
    local drawn = values_in(chart_of(page, "reward"))[1]
    assert.equal(150, #drawn)
    assert.near(0.5, drawn[3], 0.001)
    assert.not_matches("[^%a]nan[^%a]", page)
  end)

  it("shows the best and the worst of the latest samples, each once", function()
    local samples = { { step = 1, completion = "early", reward = 99 }, { completion = "unscored", reward = json.null } }
    for i = 1, 20 do
      samples[#samples + 1] = { completion = "answer " .. i % 10, reward = i % 10 }
    end
    local shown = {}
    for number in page_of(run_of(10, rising, samples)):gmatch('class="text">answer (%d)') do
      shown[#shown + 1] = number
    end
    assert.equal("98760123", table.concat(shown))
  end)

  it("gives the count of unscored samples beside each mean, and each reward's own curve and values", function()
    local folder = run_of(3, function(step)
      local line = { reward = step, unscored = step, ["reward/<a>"] = step / 2, ["unscored/<a>"] = 10 }
      line["reward/b"], line["unscored/b"] = json.null, 16
      line.eval_reward, line.eval_unscored = step < 3 and 0.25 or json.null, step + 2
      return line
    end, { { completion = "c", reward = 3, rewards = { ["<a>"] = 1.5, b = json.null } } })
    local page, child = page_of(folder)
    assert.matches("eval_reward 0.25 (3 unscored) → none (5 unscored)", page, 1, true)
    assert.matches("step 2: 2 %(2 unscored%).*>6 unscored<", chart_of(page, "reward"))
    local own = chart_of(page:match("(.-)The other metrics"), "reward/&lt;a&gt;")
    assert.matches(">30 unscored<", own)
    assert.near(1.5, values_in(own)[1][3], 2e-3)
    assert.matches("&lt;a&gt; 1%.5<.->b none<", page)
    assert.matches("^warning: [^\n]*The reward b scored no sample in any step.\n$", child.stderr)
    assert.not_matches("[^%a]nan[^%a]", page)
  end)

  it("reads only the end of a long log, and leaves a line that is being written", function()
    local folder =
      run_of(10, rising, { { completion = ("long"):rep(2 ^ 21), reward = 5 }, { completion = "last", reward = 1 } })
    fs.append(folder .. "/samples.jsonl", '{"step": 11, "comp')
    fs.append(folder .. "/metrics.jsonl", '{"step": 11, "rew')
    local page = page_of(folder)
    assert.matches('class="text">last<', page)
    assert.not_matches("longlong", page)
  end)

  local function pairs_in(page, title)
    local texts = {}
    for text in page:match("<h3>" .. title .. "[^<]*</h3>(.-)</table>"):gmatch('class="text">(.-)<') do
      table.insert(texts, text)
    end
    return table.concat(texts, " ")
  end

  it("names the best step and pairs held-out answers, from the logs alone and however far back they lie", function()
    local rewards = { [0] = { 0, 1, 0.5, 0 }, [2] = { 1, 1, 1, 0 }, [4] = { 0.5, 0, 0.5, 1 } }
    local samples = {}
    for step = 0, 5 do
      table.insert(samples, { step = step, completion = ("long"):rep(2 ^ 19), reward = 0 })
      for row, reward in ipairs(rewards[step] or {}) do
        local sample = { step = step, evaluation = true, place = "f:" .. row, prompt = "p" .. row, reward = reward }
        table.insert(samples, merged(sample, { completion = ("a%d@%d"):format(row, step) }))
      end
    end
    local folder = run_of(5, rising, samples)
    local lines = '{"step":0,"eval_reward":0.375}\n{"step":2,"eval_reward":0.75}\n{"step":4,"eval_reward":0.5}\n'
    fs.append(folder .. "/metrics.jsonl", lines)
    fs.append(folder .. "/samples.jsonl", '{"step": 6, "comp')
    local page = page_of(folder)
    assert.matches("<td>2: eval_reward 0.75</td>", page, 1, true)
    assert.matches("the best step, 2:", chart_of(page, "eval_reward"), 1, true)
    assert.matches("2 got better, 1 got worse and 1 stayed", page, 1, true)
    assert.equal("p4 a4@0 a4@2 a4@4 p1 a1@0 a1@2 a1@4", pairs_in(page, "Better"))
    assert.equal("p2 a2@0 a2@2 a2@4", pairs_in(page, "Worse"))
  end)

  it("takes the lowest loss for the best, and no mean that leaves out many more samples", function()
    assert.matches(
      "<td>2: eval_loss 1</td>",
      page_of(run_of(3, function(step)
        return { eval_loss = 1 + math.abs(step - 2) }
      end)),
      1,
      true
    )
    assert.matches(
      "<td>2: eval_reward 0.2</td>",
      page_of(run_of(3, function(step)
        return { eval_reward = step / 10, eval_unscored = step == 3 and 1 or 0 }
      end, { { step = 1, evaluation = true }, { step = 1, evaluation = true } })),
      1,
      true
    )
  end)

  it("names the step of a real run's best/, and compares only answers that were scored alike", function()
    local out = recipes.complete("grpo", { steps = 2, ["eval-data"] = recipes.DATA, ["eval-every"] = 1 }).out
    local other = recipes.reward("return -calls")
    recipes.complete("grpo", { steps = 4, out = out, resume = true, reward = other })
    local page, step = page_of(out), json.read(out .. "/best/written.json").step
    assert.matches(("<td>%d: eval_reward %%-"):format(step), page)
    assert.matches(("From step %d to step 4, of 5 held%%-out rows 0 got better, 5 got worse"):format(step), page)
  end)

  it("holds an image run's grids, and needs no other file", function()
    local out = flux.complete({ ["eval-every"] = 2 }).out
    local page = page_of(out)
    for _, step in ipairs({ 0, 2 }) do
      assert.truthy(
        page:find("data:image/png;base64," .. base64(fs.read(("%s/grids/step-%d.png"):format(out, step))), 1, true)
      )
    end
    assert.same({}, { page:match('src="[^d]'), page:match("href="), page:match("<script"), (page:match("url%(")) })
  end)

  it("keeps text as text wherever it comes from, and keeps a URL's secrets out", function()
    local text = '</div><script>alert("x")</script><img src=x onerror=alert(1)>&amp;\27[2J'
    local folder = run_of(2, function()
      return { [text] = 1 }
    end, { { prompt = text, completion = text, reward = 1 } }, {
      recipe = text,
      [text] = { source = text },
      reward = { "https://me:secret@example.org/secret?key=secret" },
    })
    fs.rename(folder, folder .. "<b>")
    local page = page_of(folder .. "<b>")
    for _, markup in ipairs({ "<script", "<img", "<b>", "\27", "secret" }) do
      assert.not_matches(markup, page, 1, true)
    end
    assert.matches(
      "&lt;script&gt;alert(&quot;x&quot;)&lt;/script&gt;&lt;img src=x onerror=alert(1)&gt;&amp;amp;␛[2J",
      page,
      1,
      true
    )
  end)

  for warning, metrics in pairs({
    ["100% of the latest completions were cut off"] = { "cut_off", 0, 1 },
    ["Rewards do not vary: in 100% of the latest groups"] = { "equal_groups", 0.2, 1 },
    ["Entropy is collapsing: it fell from 2 to 0.1"] = { "entropy", 2, 0.1 },
    ["their diversity fell from 0.3 to 0.1"] = { "eval_diversity", 0.3, 0.1 },
    ["In 10 of the steps a gradient was not finite"] = { "grad_norm", 1, json.null },
    ["In 10 of the steps a reward failed"] = { "reward_failures", 0, 3 },
  }) do
    it("warns, and only where it is so: " .. warning, function()
      local name, healthy, ill = unpack(metrics)
      local page, child = page_of(run_of(20, function(step)
        return { [name] = step <= 10 and healthy or ill }
      end))
      assert.matches(warning, page, 1, true)
      assert.matches(warning, child.stderr, 1, true)
      assert.equal(
        "",
        select(
          2,
          page_of(run_of(20, function()
            return { [name] = healthy }
          end))
        ).stderr
      )
    end)
  end

  it("passes over the empty folder of a run that failed at once", function()
    local good = run_of(2, rising)
    local child = command.run({ "report", files.folder(), good })
    assert.matches("^note: .* is empty", child.stderr)
    assert.same({ 0, "file" }, { child.status, fs.kind(good .. "/report.html") })
  end)

  it("says what is wrong with its arguments, and then writes nothing", function()
    local good, damaged = run_of(2, rising), run_of(2, rising)
    fs.append(damaged .. "/metrics.jsonl", "oops\n")
    for message, case in pairs({
      ["report needs a run folder"] = { 2 },
      ['report has no option "--open"'] = { 2, good, "--open" },
      ["there is no folder nowhere"] = { 1, good, "nowhere" },
      ["tests is no run folder"] = { 1, good, "tests" },
      ["metrics.jsonl:3 is not a JSON object with a step"] = { 1, good, damaged },
      ["has format 2, but this Rille reads format 1"] = { 1, good, run_of(1, rising, nil, { format_version = 2 }) },
    }) do
      local child = command.run({ "report", unpack(case, 2) })
      assert.matches(message, child.stderr, 1, true)
      assert.equal(case[1], child.status)
    end
    assert.is_nil(fs.kind(good .. "/report.html"))
  end)
end)
