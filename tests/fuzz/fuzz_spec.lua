local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local host = require("rille.host")
local uv = require("luv")

local BUILD = uv.exepath():match("^.*/") .. "fuzz"
-- With this, each search takes that long, has a seed of its own, and goes on from the inputs that earlier ones kept.
local SECONDS = os.getenv("RILLE_FUZZ_SECONDS")

local SHORT_RUNS = { safetensors = 4000, tokenizer = 1200, template = 2000, csv = 2000 }

local function fuzz(name, target, corpus, findings, flags)
  return command.run({
    corpus,
    "tests/fuzz/seeds/" .. name,
    "-dict=tests/fuzz/dictionaries/" .. name,
    "-artifact_prefix=" .. findings,
    "-max_len=2048",
    "-timeout=30",
    "-print_final_stats=1",
    "-verbosity=0",
    -- Lua frees late, so every input would seem to leak. Leaks are looked for at the end.
    "-detect_leaks=0",
    -- That schedule takes a sixth of the time, with as many features as Lua gives.
    "-entropic=0",
    unpack(flags),
  }, { program = BUILD .. "/fuzzer", env = { RILLE_FUZZ_TARGET = target, ASAN_OPTIONS = false } })
end

local function add_template_cases(corpus)
  local count = 0
  for line in io.lines("tests/oracles/template_cases.txt") do
    count = count + 1
    fs.remove(corpus .. "/case-" .. count)
    fs.append(corpus .. "/case-" .. count, (line:gsub("⏎", "\n")))
  end
end

describe("a #search finds nothing in", function()
  for _, name in ipairs(fs.list("tests/fuzz/seeds")) do
    it(name, function()
      local corpus = SECONDS and BUILD .. "/corpus/" .. name or files.folder()
      fs.make_folder(corpus)
      if name == "template" then
        add_template_cases(corpus)
      end
      local flags = SECONDS and { "-max_total_time=" .. SECONDS, "-verbosity=1" }
        or { "-seed=1", "-runs=" .. SHORT_RUNS[name] }
      local child = fuzz(name, "tests/fuzz/targets/" .. name .. ".lua", corpus, BUILD .. "/" .. name .. "-", flags)
      assert(child.status == 0, child.stderr:sub(-6000))
      local runs = tonumber(child.stderr:match("executed_units: (%d+)"))
      assert.is_true(runs >= SHORT_RUNS[name])
      if SECONDS then
        local edges, features = child.stderr:match("DONE +cov: (%d+) ft: (%d+)")
        local lines, seconds = child.stderr:match("lua_lines: (%d+).*cpu_seconds: (%d+)")
        local figures = "%s: %d inputs in %d CPU seconds reached %d edges of C, %d lines of Lua and %d features"
        print(figures:format(name, runs, seconds, edges, lines, features))
      end
    end)
  end
end)

-- The leak shows on any input. No seed reaches the others, but a few hundred mutations do: the order of Lua's tables
-- varies, so one seed does not always give the same search.
local PLANTED = {
  {
    name = "safetensors",
    fault = "missing checks of types",
    file = "formats/safetensors",
    edit = {
      'require("rille.base.check")',
      'setmetatable({ type = assert, integer = assert }, { __index = require("rille.base.check") })',
    },
    report = "Lua fault: ",
  },
  {
    name = "tokenizer",
    fault = "a buffer that is too small for C",
    file = "formats/tokenizer/init",
    -- Only just too small: Lua's writes are not checked, and a long overrun may crash before C reads the buffer.
    edit = { "local array = id_array(#ids)", "local array = id_array(#ids > 100 and #ids - 2 or #ids)" },
    report = "heap-buffer-overflow",
  },
  {
    name = "template",
    fault = "a missing check for unknown filters",
    file = "formats/jinja/library",
    edit = { "self.calls[name] or limits.fail", "self.calls[name] or nil and limits.fail" },
    report = "attempt to call",
  },
  {
    name = "csv",
    fault = "a leak",
    file = "formats/data/file",
    edit = { "ffi.gc(result[0], C.rille_data_free)", "result[0]" },
    report = "detected memory leaks",
    runs = 10,
  },
}

describe("the fuzzer finds, planted in", function()
  for _, planted in ipairs(PLANTED) do
    it(planted.name .. ", " .. planted.fault, function()
      local source = host.files["lua/rille/" .. planted.file .. ".lua"]
      local first, last = assert(source:find(planted.edit[1], 1, true))
      local faulty = source:sub(1, first - 1) .. planted.edit[2] .. source:sub(last + 1)
      local module = "rille." .. planted.file:gsub("/init$", ""):gsub("/", ".")
      local loader = "package.preload[%q] = loadstring(%q, '=planted') return dofile('tests/fuzz/targets/%s.lua')"
      local target = files.write("planted.lua", loader:format(module, faulty, planted.name))
      local flags = { "-seed=1", "-runs=" .. (planted.runs or 10000) }
      local child = fuzz(planted.name, target, files.folder(), files.folder() .. "/", flags)
      assert.matches(planted.report, child.stderr, 1, true)
      assert.is_true(child.status ~= 0)
    end)
  end
end)
