local files = require("support.files")
local help = require("rille.tools.help")
local models = require("support.models")
local rille = require("rille")

local function shows(x, ...)
  local text = help.text(x)
  for _, part in ipairs({ ... }) do
    assert.matches(part, text, 1, true)
  end
  return text
end

local function first_line(x)
  return help.text(x):match("[^\n]*")
end

local function set_of(list)
  local set = {}
  for _, item in ipairs(list) do
    set[item] = true
  end
  return set
end

describe("help", function()
  local tensor = rille.ones({ 2 }, { requires_grad = true })

  it("gives an overview of the modules and the recipes", function()
    shows(nil, "rille.ops", "rille.tokenizer", "ppo_control")
  end)

  it("describes a function, with the fields of its options and of what they inherit", function()
    assert.equal("rille.randn(shape: integer[], options?: RandomOptions) -> Tensor", first_line(rille.randn))
    shows(rille.randn, "stream?: integer", "dtype?: Dtype", "f32 by default")
    shows(rille.ops.token_logprobs, "-> logprobs: Tensor, entropy: Tensor", "weight   [V, D]")
  end)

  it("sees through wrappers", function()
    assert.equal("rille.ops.swiglu(gate: Tensor, up: Tensor) -> Tensor", first_line(rille.ops.swiglu))
    assert.equal("Tensor:exp() -> Tensor", first_line(tensor.exp))
    assert.equal("Tensor:ge(other: Operand) -> Tensor", first_line(tensor.ge))
    assert.equal("Tensor:mean(dim?: integer, options?: ReductionOptions) -> Tensor", first_line(tensor.mean))
    assert.matches("^Stages:send_backward%(", first_line(require("rille.comm.stages").send_backward))
  end)

  it("finds each of a tensor's methods from its value", function()
    for name, method in pairs(require("rille.tensor.handle").Tensor) do
      assert.equal("Tensor:" .. name, help.text(method):match("^[^(]*"))
    end
  end)

  it("lists what a module holds, and none of its internals", function()
    local text = shows(rille.async, "spawn(fn, ...)", "Starts `fn(...)` as a task.")
    assert.is_nil(text:find("breathe"))
    shows(rille.rl, "OPTIONS: Option[]")
    shows(rille.rl.OPTIONS, "What `rl.load` reads")
  end)

  it("tells the class of an object", function()
    local model = rille.models.load(models.path("llama"))
    local task = rille.async.spawn(function() end)
    for class, object in pairs({
      Tensor = tensor,
      Model = model,
      Engine = rille.rollout.new(model),
      Task = task,
      AdamW = rille.optim.adamw({ tensor }),
      Layer = rille.nn.Linear(1, 1),
      Rows = rille.data.from_list({ { a = 1 } }),
      ProcessGroup = rille.dist.world(),
    }) do
      assert.equal(class, first_line(object))
    end
    task:await()
    shows(model, "logprobs(sequences, options?)", "hold_weights(fn, ...)", "vocab_size: integer")
    assert.equal("Model:parameters() -> fun(): string?, Tensor?", first_line(model.parameters))
  end)

  it("describes a kernel, by its value or its name", function()
    shows(rille.kernels.get("rms_norm"), "kernel rms_norm(x: T[..., D]", "reference")
    shows("gelu_backward", "kernel gelu_backward(")
  end)

  it("takes a name, in full or as the docs shorten it", function()
    for _, name in ipairs({ "Tensor:narrow", "rille.Tensor:narrow", "Tensor.narrow", "t:narrow", "narrow" }) do
      assert.equal(help.text(tensor.narrow), help.text(name))
    end
    assert.equal(help.text(rille.tensor), help.text("rille.tensor"))
    assert.equal(help.text(rille.ops), help.text("ops"))
    assert.matches("^Model:logprobs%(", first_line("model:logprobs"))
    shows("Sample.finish", '"stop"|"length"')
    shows("save", "See also:", "Tokenizer:save")
  end)

  it("shows a recipe's heading, before a module of its name", function()
    shows("sft", "Supervised fine-tuning", "rille run sft --help", "See also: rille.sft")
    assert.equal("rille.sft", first_line("rille.sft"))
  end)

  it("suggests the nearest name", function()
    shows("narow", 'did you mean "Tensor:narrow"?')
    shows("rille.ops.atention", 'did you mean "rille.ops.attention"?')
    shows("grppo", 'did you mean "grpo"?')
    shows(("%[\27"):rep(1e5), "There is no help for")
  end)

  it("reads a user's own file, as it is now", function()
    local source = [[
      local rille, shapes = require("rille"), {}

      --- The area of a box.
      ---@param size { width: number, height: number } in metres
      function shapes.area(size, scale, unnamed) end

      shapes.cube = rille.autograd.op({
        name = "cube",
        -- Three times itself.
        forward = function(context, x) end,
        backward = function() end,
      })
      return shapes
    ]]
    local path = files.write("shapes.lua", source:gsub("\n", "\r\n") .. "")
    local shapes = dofile(path)
    assert.equal(
      table.concat({
        "function(size, scale, unnamed)",
        "",
        "--- The area of a box.",
        "---@param size { width: number, height: number } in metres",
        "",
        "Defined at " .. path .. ":5.",
      }, "\n"),
      help.text(shapes.area)
    )
    shows(shapes.cube, "The op cube", "function(context, x)", "-- Three times itself.", path .. ":10.")
    shows(shapes, "\n  area(size, scale, unnamed)\n")
    os.remove(path)
    assert.equal("function(size, scale, unnamed)\n\nDefined at " .. path .. ":5.", help.text(shapes.area))
  end)

  it("says that a function of Rille's is private", function()
    shows(rille.async.breathe, "Lets other tasks", "It is private")
  end)

  it("has an answer for any value", function()
    local looped = {}
    setmetatable(looped, { __index = looped })
    local strict = setmetatable({ a = 1 }, { __index = error })
    local freed = rille.ones({ 1 })
    freed:free()
    local locked = setmetatable({}, { __metatable = false })
    local pointer = require("ffi").new("void *")
    for _, x in ipairs({ print, false, 0 / 0, io.stdout, looped, strict, freed, locked, pointer, rille.json.null }) do
      assert.is_true(#help.text(x) > 0)
      assert.is_table((help.members(x)))
    end
  end)
end)

describe("help.members", function()
  it("gives a module's public names, sorted", function()
    assert.same({ "get", "list", "load" }, (help.members(rille.kernels)))
    local names = set_of(help.members(rille))
    assert.is_true(names.zeros and names.tokenizer and names.version)
    assert.is_nil(names._MODULES or names.base)
  end)

  it("gives an object's methods, and apart from them its fields", function()
    local methods, fields = help.members(rille.optim.adamw({ rille.ones({ 1 }, { requires_grad = true }) }))
    assert.same({ "load_state", "rate", "state", "step", "with_average", "zero_grad" }, methods)
    assert.same({ "lr", "steps" }, fields)
  end)

  it("gives the names in any other table, inherited ones too", function()
    local object = setmetatable({ 1, b = 1, _c = 1, ["no name"] = 1 }, { __index = { a = print } })
    assert.same({ "a", "b" }, (help.members(object)))
    assert.is_true(set_of(help.members("text")).upper)
  end)
end)
