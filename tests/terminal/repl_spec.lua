-- The REPL as people meet it: in tmux, with keys going in and the screen coming out.
local async = require("rille.base.async")
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local uv = require("luv")

local PATIENCE_SECONDS = 120

describe("the REPL in a terminal", function()
  local socket, history

  local function tmux(...)
    local result = async.exec({ "tmux", "-u", "-f", "/dev/null", "-S", socket, ... }, { env = { TMUX = false } })
    assert(result.status == 0, result.stderr)
    return result.stdout
  end

  -- A run in the background warns at any time, also between an entry's result and its prompt.
  local function screen()
    local text = tmux("capture-pane", "-p", "-J", "-S", "-"):gsub("\nwarning: step [^\n]*", "")
    return (text:gsub(" +\n", "\n"):gsub("%s+$", ""))
  end

  -- The kernel echoes a Ctrl-C after it has sent the signal, so the echo may land anywhere in what the program prints.
  local function without_echo()
    return (screen():gsub("%^C", ""):gsub("%s+$", ""))
  end

  local function see(pattern, look)
    look = look or screen
    local deadline, text = uv.hrtime() + PATIENCE_SECONDS * 1e9, look()
    while not text:find(pattern) do
      assert(uv.hrtime() < deadline, ("%q is not on the screen:\n%s"):format(pattern, text))
      async.sleep(0.02)
      text = look()
    end
    return text:match(pattern)
  end

  local function press(...)
    tmux("send-keys", ...)
  end

  local function write(text)
    tmux("send-keys", "-l", text)
  end

  local function interrupt(pattern)
    press("C-c")
    see(pattern, without_echo)
  end

  -- Enters a line, and gives what is printed before the next prompt.
  local function enter(line)
    local before = #screen()
    write(line .. "\r")
    see("^" .. ("."):rep(before) .. ".*\n>>?$")
    return (screen():sub(before):gsub("^[^\n]*\n", ""):gsub("\n?>>?$", ""))
  end

  local function start()
    write(("clear; RILLE_HISTORY=%s %s; echo status $?\r"):format(history, uv.exepath()))
    see("^Rille [^\n]*\n>$")
  end

  local function spawn_grpo(out, extra)
    local flags = "model = 'tests/fixtures/models/llama', data = %q, reward = 'letters', out = %q, lr = 0.01, %s"
    enter("function rille.app.letters(sample) " .. recipes.LETTERS .. " end")
    enter(
      ("run = rille.run.spawn('grpo', { max_new_tokens = 6, batch_size = 2, %s })"):format(
        flags:format(recipes.DATA, out, extra)
      )
    )
  end

  before_each(function()
    socket, history = files.folder() .. "/tmux", files.folder() .. "/new/history"
    tmux("new-session", "-d", "-x", "120", "-y", "50", "-c", uv.cwd(), "env PS1='shell$ ' sh -i")
    see("shell%$")
    start()
  end)

  after_each(function()
    tmux("kill-server")
  end)

  it("prints expressions, joins lines, keeps locals, waits, and leaves at Ctrl-D", function()
    assert.equal("3\t\195\169", enter("1 + 2, '\195\169'"):gsub(" +", "\t"))
    enter("local function twice(x)")
    see("\n>>$")
    enter("return x * 2 end")
    assert.equal("tensor f32[2, 2]\n[[ 2,  4],\n [ 6, 80]]", enter("twice(rille.tensor({ { 1, 2 }, { 3, 40 } }))"))
    assert.equal("7", enter("rille.async.spawn(function() rille.async.sleep(0.05) return 7 end):await()"))
    press("C-d")
    see("status 0")
  end)

  it("recalls and searches its history, also that of an earlier start", function()
    enter("'first' .. 1")
    enter("'second' .. 2")
    press("C-d")
    see("status 0")
    start()
    press("Up", "Up", "BSpace", "7", "Enter")
    see("\nfirst7\n>$")
    press("C-r", "c", "o", "n", "Enter")
    see("\nsecond2\n>$")
    assert.equal("600", ("%o"):format(uv.fs_stat(history).mode % 512))
  end)

  it("recalls a line with a secret, but does not save it", function()
    enter("#'http://localhost:8000'")
    enter("#{ authorization = 'Basic secret' }")
    enter("#'http://me:secret@localhost'")
    see("\n26\n>$")
    press("Up", "Left", "x", "Enter")
    see("\n27\n>$")
    press("C-d")
    see("status 0")
    assert.matches("localhost:8000", fs.read(history))
    assert.not_matches("secret", fs.read(history))
  end)

  it("completes globals, modules, methods and paths, and lists the choices", function()
    write("ril\t.zer\t({ 2 })\r")
    see("tensor f32%[2%] %[0, 0%]")
    enter("t = rille.ones({ 3 })")
    write("t:nume\t()\r")
    see("\n3\n>$")
    write("rille.tok\t.\t")
    see("rille%.tokenizer%.load")
    press("C-c")
    write("rille.ran\t\t")
    see("\nrand +randn[^\n]*\n> rille%.rand$")
    press("C-c")
    write("no.such.thi\t = 'tests/fixt\tmod\t")
    see("> no%.such%.thi = 'tests/fixtures/models/$")
  end)

  it("gives help from the annotations", function()
    assert.matches("rille.async.sleep%(seconds: number%).*Waits for that long", enter("help(rille.async.sleep)"))
    assert.matches("narrow", enter("help(rille.ones({ 1 }))"))
    assert.matches("that value is nil", enter("help(rille.rl.Trainer)"))
  end)

  it("returns to the prompt after an error, and after Ctrl-C anywhere", function()
    enter("kept = 5")
    assert.matches("^zeros: the shape must be a list[^\n]*$", enter("rille.zeros('big')"))
    assert.matches("unexpected symbol", enter("x = = 1"))
    for i, endless in ipairs({
      "rille.async.sleep(600)",
      "while true do rille.ones({ 4 }):sum() end",
      "while true do end",
      "while true do pcall(function() while true do end end) end",
      "while true do pcall(rille.async.sleep, 1) end",
      "rille.async.spawn(function() while true do rille.ones({ 4 }):sum() end end) rille.async.sleep(600)",
    }) do
      write(("print('in ' .. %d) %s\r"):format(i, endless))
      see("\nin " .. i .. "$")
      interrupt("\nin " .. i .. "\n\ninterrupted\n>$")
    end
    enter("function unfinished(")
    write("half a line")
    see("half a line$")
    press("C-c")
    see("half a line%^C\n>$")
    -- The presses come while no task gives way.
    write("print('busy') require('luv').sleep(500) rille.async.sleep(600)\r")
    see("\nbusy$")
    press("C-c", "C-c", "C-c")
    see("busy\n.*interrupted\n.*>$", without_echo)
    write("kept + 1\r")
    see("\n6\n>$")
  end)

  it("takes a pasted tab as text", function()
    tmux("set-buffer", "ri\t= 'a\tb'\nrille.version and ri:byte(2)\n")
    tmux("paste-buffer", "-p")
    see("\n9\n>$")
  end)

  it("works without the editor where its output is redirected", function()
    local output = files.folder() .. "/output"
    write("os.exit(3)\r")
    see("status 3\nshell%$$")
    write(("clear; %s > %s; echo status $?\r"):format(uv.exepath(), output))
    see("^Rille [^\n]*\n>$")
    write("a")
    see("\n> a$")
    interrupt("\n> a\n>$")
    press("4", "Enter", "C-d")
    see("status 0")
    assert.equal("4\n", fs.read(output))
  end)

  it("saves its runs when the terminal closes", function()
    local out = files.folder()
    spawn_grpo(out, "steps = 1e6, save_every = 1e6")
    local pid = tonumber(enter("run:await(1) return require('luv').os_getpid()"):match("%d+$"))
    tmux("new-window")
    tmux("kill-window", "-a")
    while uv.fs_readlink(("/proc/%d/exe"):format(pid)) do
      async.sleep(0.02)
    end
    assert.matches("^step%-%d+$", fs.list(out .. "/checkpoints")[1])
  end)

  it("runs tasks at the prompt, and shows what they print above the line being typed", function()
    local signal = files.folder() .. "/signal"
    enter(("function wait() repeat rille.async.sleep(0.01) until io.open(%q) end"):format(signal))
    enter("task = rille.async.spawn(function() wait() print('from a task') error('oops', 0) end)")
    write("'half")
    see("'half$")
    fs.write(signal, "")
    see("\nfrom a task\nin the background: oops.*\n> 'half$")
    write(" and half'\r")
    see("\nhalf and half\n>$")
  end)

  it("trains in the background, to be looked at, sampled from, tuned, and saved on leaving", function()
    local out = files.folder()
    spawn_grpo(out, "steps = 1e6, save_every = 1e6")
    repeat -- nothing is typed here
      async.sleep(0.05)
    until fs.kind(out .. "/metrics.jsonl") and #fs.read(out .. "/metrics.jsonl"):gsub("[^\n]", "") >= 30
    assert.matches("^grpo, running: step %d+/1000000  reward", enter("run"))
    assert.matches("\n  reward = 0?%.?%d+,", enter("run:latest()"))
    assert.matches("^%l%l%l", enter("(run:sample('hello', { temperature = 0 }):gsub('%s', ''))"))

    write("print('waiting') run:await()\r")
    see("\nwaiting$")
    interrupt("interrupted\n>$")
    assert.equal("0.00125", enter("run:set_lr(0.00125) run:await(run.step + 2) return run:latest().lr"))

    press("C-d")
    local step = see("grpo: interrupted after step (%d+); go on with %-%-resume.*status 0")
    assert.equal("directory", fs.kind(out .. "/checkpoints/step-" .. step))
  end)

  it("goes on after Ctrl-Z, and saves its runs at SIGTERM", function()
    local out = files.folder()
    spawn_grpo(out, "steps = 1e6")
    local pid = tonumber(enter("run:await(1) return require('luv').os_getpid()"):match("%d+$"))
    write("1 +")
    press("C-z")
    see("Stopped.*shell%$$")
    write("fg; echo ended with $?\r")
    see("> 1 %+$")
    write(" 1\r")
    see("\n2\n>$")
    uv.kill(pid, "sigterm")
    see("interrupted after step %d+; go on with %-%-resume.*ended with 130")
    assert.is_true(#fs.list(out .. "/checkpoints") > 0)
  end)

  describe("rille chat", function()
    before_each(function()
      press("C-d")
      see("status 0")
      local endless = fixtures.copy("llama", {
        ["config.json"] = function(config)
          config.max_position_embeddings = 1e6
        end,
      })
      local line = "clear; RILLE_HISTORY=%s %s chat %s --max-new-tokens 900000 --threads 1; echo status $?\r"
      write(line:format(history, uv.exepath(), endless))
      see("\n>>>$")
    end)

    it("stops an answer at Ctrl-C and goes on, and saves no history", function()
      for _, message in ipairs({ "hi", "again" }) do
        write(message .. "\r")
        see(">>> " .. message .. "\n.")
        interrupt(">>> " .. message .. "\n.*\n>>>$")
      end
      write("dropped")
      press("C-c")
      see("dropped^C\n>>>$")
      press("C-d")
      see("status 0")
      assert.is_nil(fs.kind(history))
    end)

    it("takes a paste of several lines as one message", function()
      write("\27[200~/help\r/exit\27[201~")
      see(">>> /help\n%.%.%. /exit$")
      press("Enter")
      see("/exit\n.")
      interrupt("\n>>>$")
    end)
  end)
end)
