-- Runs the fenced blocks of README.md and the pages in docs/. Those of a page run in order, in one scratch folder.
--
--   ```sh      runs in bash, and no command may fail
--   ```lua     runs as a script. `print(x) --> 3` must print that line, in which ... stands for anything
--   ```json    must decode
--   ```text    is output, or notation
--
-- A first line `-- NAME.lua` or `// NAME.c` makes a block a file, which a later example that runs must name. After a
-- first line `-- rille run -n 4 NAME.lua`, that command runs it. Any other block needs a reason, right above it:
--
--   <!-- not run: needs a GPU -->                 the whole block; Lua and shell are still parsed
--   <!-- not run `--device cuda`: needs a GPU --> those of its commands that hold this text
--
-- The folder has tests/docs/given, which are the files that a reader would bring. Hub names lead to tiny models,
-- `rille` cuts every recipe short, a URL on this machine leads to a mock reward, and any other is refused.
local Workplace = require("docs.workplace")
local async = require("rille.base.async")
local http_server = require("support.http_server")
local json = require("rille.base.json")
local pages = require("docs.pages")

local function fail(text, ...)
  error(text:format(...), 0)
end

-- The part of the block that is to run, or nil.
local function runnable_part(block)
  local commands = pages.commands(block)
  for _, comment in ipairs(block.comments) do
    local text = comment:match("^not run `(.-)`: %S")
    if comment:match("^not run: %S") then
      return nil
    elseif not text or block.language ~= "sh" then
      fail("<!-- %s --> is no marker for this block", comment)
    end
    local kept = {}
    for _, command in ipairs(commands) do
      kept[#kept + 1] = not command:find(text, 1, true) and command or nil
    end
    if #kept == #commands then
      fail("no command holds `%s`", text)
    end
    commands = kept
  end
  return table.concat(commands, "\n") .. "\n"
end

local function check_syntax(block)
  if block.language == "lua" then
    assert(load(block.text, "=the block"))
  elseif block.language == "sh" then
    local result = async.exec({ "bash", "-n" }, { input = block.text })
    assert(result.status == 0, result.stderr)
  end
end

local function check_printed(code, output)
  for promised in code:gmatch("%-%-> ([^\n]*)") do
    local pattern = promised:gsub("%p", "%%%0"):gsub("%%%.%%%.%%%.", ".*"):gsub(" +", "%%s+")
    if not ("\n" .. output):find("\n" .. pattern .. "\n") then
      fail("it does not print %s, but:\n%s", promised, output)
    end
  end
end

-- `unused` holds the place of each file that no example has named yet.
local function run_block(block, workplace, unused)
  check_syntax(block)
  local code = runnable_part(block)
  if not code or block.language == "text" then
    return
  end
  for name in pairs(unused) do
    unused[name] = not code:find(name, 1, true) and unused[name] or nil
  end
  local heading = code:match("^%-%- ([^\n]*%.lua)\n") or code:match("^// (%S+%.c)\n")
  if heading and not heading:find(" ") then
    workplace:write(heading, code)
    unused[heading] = block.place
  elseif block.language == "lua" then
    local command = heading and heading:match("^%S*rille run .*") or "rille run example.lua"
    workplace:write(command:match("%S+$"), code)
    check_printed(code, workplace:run(command))
  elseif block.language == "sh" then
    workplace:run(code)
  elseif block.language == "json" then
    json.decode(code)
  else
    fail("a block of the language %q cannot be run: give the reason above it, or call it text", block.language)
  end
end

describe("the docs' examples", function()
  local server
  local start_server = http_server.per_spec(before_each, after_each)
  before_each(function()
    server = start_server(function(request)
      return { body = json.encode({ reward = #request.body % 7 / 7 }) }
    end)
  end)

  local function problems_of(page)
    local workplace, unused, problems = Workplace.new(server.url), {}, {}
    for _, block in ipairs(page.blocks) do
      local ok, problem = pcall(run_block, block, workplace, unused)
      problems[#problems + 1] = not ok and ("%s: %s"):format(block.place, problem) or nil
    end
    for name, place in pairs(unused) do
      problems[#problems + 1] = ("%s: no example uses %s"):format(place, name)
    end
    return table.concat(problems, "\n")
  end

  for _, page in ipairs(pages.all()) do
    if #page.blocks > 0 then
      it("work in " .. page.path, function()
        local problems = problems_of(page)
        assert(problems == "", problems)
      end)
    end
  end

  for _, case in ipairs({
    { "a command that fails before the last", "```sh\nrille run grpo --stepz 1\necho done\n```\n", "unknown option" },
    { "an error in Lua", "```lua\nrille.ones({ 2 }):no_such()\n```\n", "no_such" },
    { "other output than is promised", "```lua\nprint(12) --> 1\n```\n", "does not print 1" },
    { "a language that nothing runs", "```bash\nrille doctor\n```\n", "cannot be run" },
    { "a marker without a reason", "<!-- not run -->\n```sh\nrille doctor\n```\n", "no marker" },
    { "a marker that fits no command", "<!-- not run `make`: slow -->\n```sh\nrille doctor\n```\n", "no command" },
    { "bad syntax in what is not run", "<!-- not run: slow -->\n```lua\nif\n```\n", "the block:2" },
    { "a file that nothing uses", "```lua\n-- mine.lua\nreturn 1\n```\n", "no example uses mine.lua" },
    { "a program that could install something", "```sh\nmake --version\n```\n", "not found" },
    { "another host", "```sh\necho https://example.invalid/reward\n```\n", "may not contact" },
  }) do
    it("are held to account for " .. case[1], function()
      assert.matches(case[3], problems_of(pages.parse("planted.md", case[2])), 1, true)
    end)
  end
end)
