-- The API reference: what it lists exists, and what the recipes, the examples and the docs use is listed.
local files = require("support.files")
local fs = require("rille.base.fs")
local help = require("rille.tools.help")
local json = require("rille.base.json")
local models = require("support.models")
local public = require("api.public")
local recipes = require("support.recipes")
local reference = require("api.reference")
local rille = require("rille")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

local function assert_none(problems, advice)
  assert(not problems[1], ("%s:\n  %s"):format(advice, table.concat(problems, "\n  ")))
end

-- The text of the files in a folder, at any depth, by path.
local function texts_in(folder, pattern, texts)
  texts = texts or {}
  for _, name in ipairs(fs.list(folder)) do
    local path = folder .. "/" .. name
    if fs.kind(path) == "directory" then
      texts_in(path, pattern, texts)
    elseif name:find(pattern) then
      texts[path] = fs.read(path)
    end
  end
  return texts
end

-- The members of each module and type that the reference lists, and the methods of all classes.
local listed, methods = {}, {}
for _, topic in ipairs(public.topics) do
  listed[topic.name] = {}
  for _, field in ipairs(topic.fields) do
    listed[topic.name][field.name] = field
  end
  for _, fn in ipairs(topic.functions) do
    listed[topic.name][fn.key], methods[fn.key] = fn, methods[fn.key] or fn.is_method
  end
end

-- An object of each class that one process can make, and of the tables that they give.
local function objects()
  local rl, folder, flux = rille.rl, files.folder(), "tests/fixtures/flux"
  local function options_of(resolve, flags, ...)
    local arguments = { "--out", files.folder() }
    for word in flags:gmatch("%S+") do
      table.insert(arguments, word)
    end
    return resolve(arguments, "", ...)
  end
  local text_flags = ("--steps 1 --model %s --data %s"):format(models.path("llama"), recipes.DATA)
  local common = { { "steps", "integer", 1, "" }, { "micro-tokens", "integer", 4096, "" } }
  local options = options_of(rille.run.options, text_flags .. " --max-new-tokens 2", rl.OPTIONS, common)
  local job, run = rl.load(options), rille.run.start(options)
  local groups, all = job:roll_out(job:batch(1), {}), {}
  local flow_flags = "--model %s --data %s/prompts.jsonl --embeddings %s/embeddings.safetensors --height 12 --width 20"
  flow_flags = flow_flags:format(flux, flux, flux) .. " --group-size 2 --sampling-steps 3"
  local flow_job = rille.flow.load(options_of(rille.run.options, flow_flags, rille.flow.OPTIONS))
  local task = rille.control.task(options_of(rille.control.options, "--threads " .. rille.threads()))
  local context = rille.dist.context_parallel()
  rille.safetensors.save(folder .. "/empty", {})
  run:finish()
  job.engine:episodes({ "a" }, function(episode)
    all.Episode, all.Sample = episode, episode:generate()
  end, { max_new_tokens = 1 })
  all.Job, all.Run, all.Model, all.Tokenizer, all.Engine = job, run, job.model, job.tokenizer, job.engine
  all.Layout, all.Prompts, all.Prompt, all.Group = job.layout, job.prompts, job:batch(1)[1], groups[1]
  all.ScoredSample, all.MicroBatch = groups[1].samples[1], job:micro_batches(groups)[1]
  all.Rollouts, all.Report, all.Critic = rl.rollouts(job), rl.report(run, job), rl.critic(job.model)
  all.Moments, all.Tally, all.PackedSamples = rl.moments(), rl.tally(), rl.pack(groups[1].samples)
  all.SftJob = rille.sft.load(options_of(rille.run.options, text_flags, rille.sft.OPTIONS, common))
  all.FlowJob, all.FlowModel, all.FlowReport = flow_job, flow_job.model, rille.flow.report(run, flow_job)
  all.FlowRollout, all.Decoder = flow_job:roll_out(1), rille.models.load(flux, { kind = "decoder" })
  all.ControlTask, all.Policy, all.ControlRollouts = task, task.policy, task.rollouts
  all.Env, all.AdamW = rille.env.open("CartPole-v1"), rille.optim.adamw(job.model)
  all.ProcessGroup, all.ContextParallel, all.ContextPlan = rille.dist.world(), context, context:plan({ length = 2 })
  all.Work, all.Channel = all.ProcessGroup:barrier({ async = true }), rille.async.channel(1)
  all.Rows, all.Template = rille.data.load(recipes.DATA), rille.template.compile("")
  all.TensorFile, all.Kernel = rille.safetensors.open(folder .. "/empty"), rille.kernels.get("copy")
  all.Tensor, all.Task, all.Layer = rille.ones({ 1 }), rille.async.spawn(function() end), rille.nn.Linear(1, 1)
  return all
end

describe("the annotation parser", function()
  it("reads types with spaces in them, and texts that go on over several lines", function()
    local source = [[
      --- The area of a box.
      --- It is never negative.
      ---@param size { width: number, height: number } in metres
      --- @param scale? number | string how much larger,
      --- if at all
      ---@return number # in square metres
      function shapes.area(size, scale, unnamed) end
    ]]
    local comment = require("api.comments").parse("shapes.lua", source).named["shapes.area"]
    assert.equal(
      table.concat({
        "shapes.area(size: { width: number, height: number }, scale?: number | string, unnamed) -> number",
        "",
        "The area of a box. It is never negative.",
        "",
        "  size    in metres",
        "  scale   how much larger, if at all",
        "  result  in square metres",
      }, "\n"),
      require("api.pages").of_function(require("api.sources").describe("shapes.area", comment))
    )
  end)
end)

describe("the API reference", function()
  it("is what the annotations give", function()
    local stored, stale = texts_in("docs/api", "."), {}
    for name, text in pairs(reference.files()) do
      local path = "docs/api/" .. name
      if stored[path] ~= text then
        table.insert(stale, path)
      end
      stored[path] = nil
    end
    assert_none(tables.extend(stale, json.keys(stored)), "these pages are stale; run `make api`")
  end)

  it("lists only what modules and objects really have", function()
    local say, show = stub(terminal, "say"), stub(terminal, "print")
    local missing, ok, holders = {}, pcall(objects)
    say:revert()
    show:revert()
    assert(ok, holders)
    for _, topic in ipairs(public.topics) do
      local holder = topic.value or holders[topic.title]
      for name, member in pairs(holder and listed[topic.name] or {}) do
        local may_lack = member.is_optional or name:find("^%[") or (member.type or ""):find("%?$")
        local is_there = member.key and type(holder[name]) == "function" or not member.key and holder[name] ~= nil
        missing[#missing + 1] = not (is_there or may_lack) and topic.title .. " " .. name or nil
      end
    end
    assert_none(missing, "these are listed, but do not exist")
    for class, object in pairs(holders) do
      if public.types["rille." .. class].functions[1] then
        assert.equal(class, help.text(object):match("[^\n]*"))
      end
    end
  end)

  it("describes every function and every class, and types every parameter", function()
    local lacking = {}
    for _, topic in ipairs(public.topics) do
      lacking[#lacking + 1] = topic.text == "" and topic.functions[1] and topic.title or nil
      for _, fn in ipairs(topic.functions) do
        lacking[#lacking + 1] = fn.text == "" and fn.name or nil
        for _, param in ipairs(fn.params) do
          lacking[#lacking + 1] = not param.type and ("%s: %s"):format(fn.name, param.name) or nil
        end
      end
    end
    assert_none(lacking, "these are public, so give each a description or a type in lua/rille")
  end)

  it("has lost none of the names in scripts/api/public.lua", function()
    local missing = {}
    for owner, names in pairs(public.ONLY) do
      for name in names:gmatch("%S+") do
        missing[#missing + 1] = not (listed[owner] or {})[name] and owner .. " " .. name or nil
      end
    end
    assert_none(missing, "these are public, and must keep working")
  end)

  it("has links that lead somewhere", function()
    local pages, missing = reference.files(), {}
    for _, text in pairs(pages) do
      for page, anchor in text:gmatch("%]%(([%w_/]+%.md)#?([%w-]*)%)") do
        local target = pages[page] or ""
        local heading = anchor == "" and "\n# " or "\n## " .. anchor:gsub("%-", " ") .. "\n"
        missing[#missing + 1] = not target:lower():gsub("%.", ""):find(heading, 1, true) and page .. "#" .. anchor
          or nil
      end
    end
    assert_none(missing, "these lead nowhere")
  end)

  it("lists every name of a module that the recipes, the examples and the docs use", function()
    local texts, missing = texts_in("docs", "%.md$", texts_in("examples", "%.lua$", texts_in("recipes", "%.lua$"))), {}
    texts["README.md"] = fs.read("README.md")
    for path, text in pairs(texts) do
      -- Recipes give their modules short names, as in `local rl = rille.rl`.
      for module in (path:find("^recipes") and text or ""):gmatch('rille%.(%l+)[,\n"]') do
        text = text:gsub("%f[%w_.]" .. module .. "%.([%w_]+)", "rille." .. module .. ".%1")
      end
      for first, second in text:gmatch("%f[%w_/.]rille%.(%l[%w_]*)%.?([%w_]*)") do
        local module = listed["rille." .. first]
        local is_listed = listed.rille[first] or module and (second == "" or module[second] or first == "app")
        local is_file = (" h md pc so tar "):find(" " .. first .. " ")
        missing[#missing + 1] = not (is_listed or is_file) and ("%s: rille.%s.%s"):format(path, first, second) or nil
      end
    end
    assert_none(missing, "these are used, but not public")
  end)

  it("lists every method that the recipes call", function()
    local missing = {}
    for path, text in pairs(texts_in("recipes", "%.lua$")) do
      for name in text:gmatch(":([%w_]+)%(") do
        missing[#missing + 1] = not methods[name] and path .. ": " .. name or nil
      end
    end
    assert_none(missing, "these are used, but not public")
  end)

  it("lists every method of a tensor", function()
    assert.same(json.keys(require("rille.tensor.handle").Tensor), json.keys(listed["rille.Tensor"]))
  end)

  it("leaves internals out", function()
    local text = ""
    for _, page in pairs(reference.files()) do
      text = text .. page
    end
    for _, name in ipairs({
      "rille.async.breathe",
      "Layout:of",
      "Run:_",
      "AdamWSlot",
      "_storage",
      "Mirror",
      "Scheduler",
    }) do
      assert.is_nil(text:find(name, 1, true))
    end
  end)
end)
