local async = require("rille.base.async")
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local rille = require("rille")

describe("the rille command", function()
  it("runs a chunk with rille loaded", function()
    local child = command.run({ "-e", "print(rille.ones({ 3 }):sum():item())" })
    assert.same({ 0, "3\n" }, { child.status, child.stdout })
  end)

  it("runs a file, from any folder, with its options in arg", function()
    local script = files.write("s.lua", 'require("rille").async.sleep(0) print(arg[1], arg[2], ...)')
    assert.equal("--a\t1\t--a\t1\n", command.run({ "run", script, "--a", "1" }, { cwd = "/" }).stdout)
  end)

  it("gives a traceback for a fault in code, and only the line for misuse", function()
    local fault = command.run({ "run", files.write("s.lua", "local t\nreturn t.x") })
    assert.equal(1, fault.status)
    assert.matches("s.lua:2: .*stack traceback", fault.stderr)
    local misuse = command.run({ "run", files.write("s.lua", '\nlocal t = require("rille").zeros("big")') })
    assert.equal(1, misuse.status)
    assert.matches("^rille: [^\n]*s.lua:2: zeros: the shape must be a list[^\n]*\n$", misuse.stderr)
  end)

  it("exits with 2 for wrong usage, and suggests the nearest name", function()
    for expected, arguments in pairs({
      ['did you mean "doctor"'] = { "docter" },
      ['did you mean "grpo"'] = { "run", "gpro" },
      ["did you mean --steps"] = { "run", "grpo", "--step", "1" },
      ['did you mean "rille run grpo"'] = { "grpo" },
      ["did you mean --out tests?"] = { "run", "grpo", "--resume", "tests" },
      ["did you mean --data README.md?"] = { "run", "grpo", "README.md" },
      ["did you mean --beta"] = { "run", "grpo", "--kl_coef", "1" },
      ["-e needs a chunk"] = { "-e" },
      ["run needs a Lua file"] = { "run" },
    }) do
      local child = command.run(arguments)
      assert.equal(2, child.status)
      assert.matches(expected, child.stderr, 1, true)
    end
  end)

  it("reads nothing from a standard input that is closed", function()
    local script = [[exec "$0" -e 'io.write(#io.read("*a"))' <&-]]
    local child = command.run({ "-c", script, require("luv").exepath() }, { program = "sh" })
    assert.same({ 0, "0" }, { child.status, child.stdout })
  end)

  it("shows a recipe's options", function()
    local child = command.run({ "run", "grpo", "--help" })
    assert.equal(0, child.status)
    assert.matches("%-%-group%-size N +Samples per prompt %[8%]", child.stdout)
  end)

  it("says why a device is missing", function()
    local without = { env = { RILLE_CUDA_PLUGIN = "/nowhere/cuda.so" } }
    for _, arguments in ipairs({
      { "run", "grpo", "--device", "cuda" },
      { "-e", 'rille.tensor(1, { device = "cuda" })' },
      { "-e", 'rille.tensor(1):to("cuda")' },
    }) do
      local child = command.run(arguments, without)
      assert.equal(1, child.status)
      assert.matches(
        '"cuda" is not available: there is no /nowhere/cuda.so; make builds it where',
        child.stderr,
        1,
        true
      )
    end
    local hidden = command.run({ "doctor" }, { env = { CUDA_VISIBLE_DEVICES = "" } })
    assert.matches("ISA +" .. rille.isa() .. ".*threads +%d.*cuda: missing: %a", hidden.stdout)
    local wrong = command.run({ "doctor" }, { env = { RILLE_CUDA_PLUGIN = "README.md" } })
    assert.matches("cuda: missing: its plug-in does not load", wrong.stdout, 1, true)
  end)

  it("copies a recipe, but not over a file", function()
    local path = files.folder() .. "/mine.lua"
    assert.equal(0, command.run({ "new", "grpo", path }).status)
    assert.equal(fs.read("recipes/grpo.lua"), fs.read(path))
    assert.matches("exists already", command.run({ "new", "rollout", path }).stderr)
  end)

  it("exits with busted's verdict", function()
    local failing = files.write("a_spec.lua", 'it("fails", function() assert.equal(1, 2) end)')
    assert.equal(1, command.run({ "test", failing }).status)
    assert.equal(
      0,
      command.run({ "test", files.write("b_spec.lua", 'it("holds", function() assert.equal(1, 1) end)') }).status
    )
  end)

  for name, case in pairs({
    ["a wait"] = { "rille.async.sleep(60)", 1 },
    ["a loop of ops"] = { "while true do rille.ones({ 4 }):sum() end", 1 },
    ["a plain loop, at the second press"] = { "while true do end", math.huge },
  }) do
    it("exits with 130 on Ctrl-C in " .. name, function()
      local child, presses = command.start({ "-e", "io.stderr:write('ready') " .. case[1] }), 0
      while not child.status do
        if child.stderr:find("ready") and presses < case[2] then
          child.kill("sigint")
          presses = presses + 1
        end
        async.sleep(0.02)
      end
      assert.same({ 130, 0 }, { child.wait().status, child.signal })
    end)
  end
end)

describe("the REPL", function()
  it("prints expressions, joins unfinished lines, waits, and goes on after an error", function()
    local input = "x = 2\nx + 1\nfunction f()\nreturn { x, a = 'b' }\nend\nf()\nerror('oops')\n"
      .. "rille.async.sleep(0)\nrille.tensor({ 1,\n2 })\n"
    local child = command.run({}, { input = input })
    assert.equal('3\n{ 2, a = "b" }\ntensor f32[2] [1, 2]\n', child.stdout)
    assert.matches("oops", child.stderr)
  end)

  it("breaks a long table into lines, and cuts cycles, long lists and objects' insides short", function()
    local input = "t = { name = ('x'):rep(90), inner = { 1, 2 }, ['a b'] = rille.ones({ 3, 3 }), f = print }\n"
      .. "t.self = t\nt\nrille.zeros({ 60 }):totable()\n{ rille.async.channel(1) }\n"
    local lines = {
      "{",
      '  ["a b"] = tensor f32[3, 3],',
      "  f = function,",
      "  inner = { 1, 2 },",
      '  name = "' .. ("x"):rep(90) .. '",',
      "  self = { ... },",
      "}\n{",
      " " .. (" 0,"):rep(33),
      " " .. (" 0,"):rep(17) .. " ... 10 more,",
      "}",
      "{ <channel> }\n",
    }
    assert.equal(table.concat(lines, "\n"), command.run({}, { input = input }).stdout)
  end)

  it("fails for piped input with an error, an unfinished entry, or a task that fails", function()
    for _, input in ipairs({ "error('x')\n1\n", "f(\n", "rille.async.spawn(error)\n" }) do
      assert.equal(1, command.run({}, { input = input }).status, input)
    end
    assert.equal(0, command.run({}, { input = "local x = 1\n\nassert(x == 1)" }).status)
  end)

  it("shows control characters as text", function()
    assert.equal("\\x1b[2J\n", command.run({}, { input = '"\\27[2J"\n' }).stdout)
  end)
end)
