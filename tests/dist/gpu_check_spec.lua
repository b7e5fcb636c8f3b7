-- What gpu-check makes of its stages' results. Shell scripts mock Rille on a GPU, and compute-sanitizer.
local async = require("rille.base.async")
local files = require("support.files")
local fs = require("rille.base.fs")
local uv = require("luv")

local FOUND = "echo '  cuda: available: a mock'"
local DOCTOR = FOUND .. " && printf '    %s: passed\\n' kernel product graph"
local TILED = { "attention", "matmul", "int8_matmul" }
local PASS = "echo 'ok 1 - first'"

local function program(name, text)
  local path = files.write(name, "#!/bin/sh\n" .. text .. "\n")
  assert(uv.fs_chmod(path, tonumber("755", 8)))
  return path
end

-- A copy of gpu-check with other values for these constants, since its own limits are minutes.
local function with_limits(limits)
  local text = fs.read("scripts/gpu-check")
  for name, value in pairs(limits) do
    local count
    text, count = text:gsub(" " .. name .. "=%d+", " " .. name .. "=" .. value)
    assert.equal(1, count, name)
  end
  local path = files.write("gpu-check", text)
  assert(uv.fs_chmod(path, tonumber("755", 8)))
  assert(uv.fs_symlink(fs.real_path("tests"), path:match("(.*)/") .. "/tests"))
  return path
end

-- Scripts: doctor, test, run, and sanitizer, which runs after the tests. `limits` is for `with_limits`.
local function check(scripts, arguments, variables)
  local text = 'case $1 in\ndoctor) %s ;;\ntest) %s ;;\nrun) %s ;;\n-e) echo "$0" ;;\nesac'
  text = text:format(scripts.doctor or DOCTOR, scripts.test or PASS, scripts.run or "echo done")
  local rille, out = program("rille", text), files.folder()
  local sanitizer = program("compute-sanitizer", PASS .. "\n" .. (scripts.sanitizer or ""))
  variables = variables or {}
  variables.PATH = sanitizer:match("(.*)/") .. ":" .. os.getenv("PATH")
  local script = scripts.limits and with_limits(scripts.limits) or "scripts/gpu-check"
  local command = { script, "--rille", rille, "--out=" .. out, unpack(arguments) }
  local result = async.exec(command, { env = variables })
  return result.status, fs.kind(out .. "/report.md") and fs.read(out .. "/report.md") or result.stderr
end

local function assert_outcome(expected_status, pattern, status, report)
  assert.matches(pattern, report)
  assert.equal(expected_status, status, report)
end

describe("gpu-check", function()
  it("passes when every chosen stage does", function()
    assert_outcome(0, "\n7 passed, 0 failed, 0 incomplete, 0 skipped", check({}, { "kernels", "library" }))
  end)

  it("reports each GEMM apart, and goes on after a failure", function()
    local test = "if [ \"$RILLE_CUDA_GEMM\" = cublaslt ]; then echo 'not ok 1 - rows'; exit 1; fi; " .. PASS
    local status, report = check({ test = test }, { "runtime", "invariance" })
    assert_outcome(1, "invariance:cublaslt | FAILED | %d+ | 0 passed, 1 failed: rows", status, report)
    assert.matches("invariance:own | passed", report)
  end)

  for name, case in pairs({
    ["runs no specs"] = { 1, "FAILED", "true" },
    ["crashes after its specs"] = { 1, "FAILED", PASS .. "; exit 139" },
    ["leaves a spec pending"] = { 3, "INCOMPLETE", PASS .. "; echo 'ok 2 - # SKIP second'" },
    ["is interrupted"] = { 3, "INCOMPLETE", "kill -TERM $PPID; sleep 60" },
  }) do
    it("does not pass a suite that " .. name, function()
      assert_outcome(case[1], "library | " .. case[2], check({ test = case[3] }, { "library" }))
    end)
  end

  for said, case in pairs({
    ["ERROR SUMMARY: 0 errors"] = { 0, "passed" },
    ["RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"] = { 0, "passed" },
    ["RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"] = { 1, "FAILED" },
    ["ERROR SUMMARY: 10 errors"] = { 1, "FAILED" },
    ["COMPUTE-SANITIZER"] = { 1, "FAILED" },
    ["Error: Device not supported"] = { 3, "INCOMPLETE" },
  }) do
    it(("takes compute-sanitizer's %q as %s"):format(said, case[2]), function()
      local scripts = { sanitizer = ("echo '========= %s'"):format(said) }
      assert_outcome(case[1], "synccheck:folds | " .. case[2], check(scripts, { "synccheck" }))
    end)
  end

  it("skips the benchmarks without PyTorch, which is no pass", function()
    local python = program("python", "echo 'No module named torch'; exit 1")
    assert_outcome(3, "bench | SKIPPED .*No module named torch", check({}, { "bench", "--python", python }))
  end)

  it("finds cuBLASLt for Rille, and keeps it from Python", function()
    local toolkit = files.folder()
    fs.make_folder(toolkit .. "/lib64")
    fs.write(toolkit .. "/lib64/libcublasLt.so.99", "")
    local doctor = '[ -f "$LD_LIBRARY_PATH/libcublasLt.so.99" ] && %s || echo "cuda: libcublasLt.so.99: cannot open"'
    local python = program("python", 'echo "path: ${LD_LIBRARY_PATH-none}"')
    local variables = { CUDA_HOME = toolkit, LD_LIBRARY_PATH = false }
    local scripts, arguments = { doctor = doctor:format(DOCTOR) }, { "bench", "--python", python }
    assert_outcome(0, "bench | passed | %d+ | path: none", check(scripts, arguments, variables))
  end)

  local function with_gpus(count, more)
    return { doctor = ("%s; echo '  GPUs: %d, of which'; %s"):format(DOCTOR, count, more or "") }
  end

  it("runs the suites of ranks on several GPUs one after the other", function()
    local scripts, busy = with_gpus(4), files.folder() .. "/busy"
    scripts.test = ("mkdir %s && sleep 0.5 && rmdir %s && %s"):format(busy, busy, PASS)
    local status, report = check(scripts, { "ranks", "layouts" })
    assert_outcome(0, "ranks | passed | %d+ | on up to 4 GPUs: 1 passed.*layouts | passed", status, report)
    assert.not_matches("Only one GPU", report)
  end)

  it("says so when it finds only one GPU, which needs no MPI", function()
    local status, report = check(with_gpus(1, "echo 'mpirun: missing'"), { "ranks" })
    assert_outcome(0, "ranks | passed | %d+ | on ONE GPU only.*\nOnly one GPU was found", status, report)
  end)

  it("skips the suites of ranks without NCCL or MPI, which is no pass", function()
    for _, line in ipairs({ "nccl: missing: too old", "mpirun: missing: not on PATH" }) do
      assert_outcome(3, "layouts | SKIPPED |  | " .. line, check(with_gpus(2, "echo " .. line), { "layouts" }))
    end
  end)

  it("finds NCCL for Rille", function()
    local toolkit = files.folder()
    fs.make_folder(toolkit .. "/lib")
    fs.write(toolkit .. "/lib/libnccl.so.99", "")
    local line = '[ -f "$LD_LIBRARY_PATH/libnccl.so.99" ] || echo "nccl: missing: libnccl.so.99: cannot open"'
    local variables = { CUDA_HOME = toolkit, LD_LIBRARY_PATH = false }
    assert_outcome(0, "ranks | passed", check(with_gpus(2, line), { "ranks" }, variables))
  end)

  it("leaves its results so far if it is killed", function()
    local _, report = check({ test = "kill -KILL $PPID" }, { "step", "library" }, { TMPDIR = files.folder() })
    assert.matches("| step | passed |.*The check had not ended", report)
  end)

  describe("with its doctor", function()
    local BRIEF = { COLD_START_LIMIT = 1, DOCTOR_LIMIT = 2 }
    local BROKEN = FOUND
      .. "; echo '  kernel: failed: no code'; echo '  product: passed'; echo '  graph: failed: no code'"

    it("skips everything after a failed smoke test, and says which", function()
      local status, report = check({ doctor = BROKEN }, { "step", "library" })
      assert_outcome(1, "doctor | FAILED | %d+ | available: a mock; kernel: failed: no code; product", status, report)
      assert.matches("step | SKIPPED |  | the GPU failed the doctor's smoke tests: kernel, graph |", report)
      assert.matches("\n0 passed, 1 failed, 0 incomplete, 2 skipped", report)
    end)

    it("does not pass one that ran no smoke tests", function()
      assert_outcome(1, "doctor | FAILED.*library | SKIPPED", check({ doctor = FOUND }, { "library" }))
    end)

    it("passes one that is slow only the first time", function()
      local doctor = ("mkdir %s/started && sleep 60; %s"):format(files.folder(), DOCTOR)
      assert_outcome(0, "doctor | passed.*library | passed", check({ doctor = doctor, limits = BRIEF }, { "library" }))
    end)

    it("goes on after one that is always slow", function()
      local status, report = check({ doctor = "sleep 60", limits = BRIEF }, { "step", "library" })
      assert_outcome(3, "doctor | INCOMPLETE.*step | passed.*library | passed", status, report)
    end)

    it("does not go on after one that fails and then hangs", function()
      local scripts = { doctor = BROKEN .. "; sleep 60", limits = BRIEF }
      assert_outcome(1, "doctor | FAILED.*library | SKIPPED", check(scripts, { "library" }))
    end)
  end)

  describe("in its order", function()
    -- A script that logs the start and the end of `words`, which the shell expands.
    local function logged(log, words)
      return ('echo "+%s" >>%s; sleep 0.3; echo "-%s" >>%s; %s'):format(words, log, words, log, PASS)
    end

    it("times the step and then decoding first, with nothing else running, and the other benchmarks last", function()
      local log = files.folder() .. "/log"
      local scripts = { run = logged(log, "${2##*/}"), test = logged(log, "${2##*/}") }
      local python = program("python", '[ "$1" = -c ] && set -- import\nfor last; do :; done\n' .. logged(log, "$last"))
      local status, report = check(scripts, { "bench", "runtime", "products", "decode", "step", "--python", python })
      assert.equal(0, status, report)
      local expected = "gpu_step.lua import decode products_spec.lua products_spec.lua runtime_spec.lua small-ops"
      assert.equal(expected:gsub("(%S+) ?", "+%1\n-%1\n"), fs.read(log))
    end)

    it("neither cuts those two at the total limit, nor counts them in it", function()
      local scripts = { run = "sleep 4; echo done", limits = { TOTAL_LIMIT = 3 } }
      local python = program("python", '[ "$1" = -c ] || sleep 4; echo done')
      local status, report = check(scripts, { "step", "decode", "runtime", "--python", python })
      assert_outcome(0, "step | passed.*decode | passed.*runtime | passed", status, report)
    end)

    it("stops the others at the total limit, also those that wait for their turn", function()
      local scripts = { test = "sleep 60", limits = { TOTAL_LIMIT = 2, MOST_JOBS = 1 } }
      local status, report = check(scripts, { "library", "runtime" })
      assert_outcome(3, "library | INCOMPLETE.*runtime | SKIPPED |  | no time was left", status, report)
    end)
  end)

  it("does not pass a step benchmark that fails, or that leaves a model out", function()
    assert_outcome(1, "step | FAILED | %d+ | 1 rows failed", check({ run = "echo 1 rows failed; exit 1" }, { "step" }))
    assert_outcome(3, "step | INCOMPLETE", check({ run = "echo '7B was left out: it needs more'" }, { "step" }))
  end)

  it("runs the products with each GEMM, at their real sizes unless it is told otherwise", function()
    local scripts = { test = 'echo "not ok 1 - $RILLE_CUDA_GEMM, tiny: $RILLE_TEST_TINY."' }
    local pattern = "products:cublaslt [^\n]*: cublaslt, tiny: %s%%..*products:own [^\n]*: own, tiny: %s%%."
    assert_outcome(1, pattern:format("", ""), check(scripts, { "products" }, { RILLE_TEST_TINY = "1" }))
    assert_outcome(1, pattern:format("1", "1"), check(scripts, { "products", "--tiny" }))
  end)

  it("forces each size of tile on the kernels' specs and under every sanitizer", function()
    local log = files.folder() .. "/log"
    local line = 'echo "%s $RILLE_CUDA_TILES $RILLE_CUDA_GEMM $*" >>%s; '
    local scripts = { test = line:format("plain", log) .. PASS }
    scripts.sanitizer = line:format("$2", log) .. "echo 'ERROR SUMMARY: 0 errors'"
    local status, report = check(scripts, { "kernels", "memcheck", "initcheck", "synccheck", "racecheck" })
    assert.equal(0, status, report)
    local runs = fs.read(log)
    for tiles, rows in pairs({ small = TILED, large = TILED, decode = { "attention" } }) do
      assert.matches("plain " .. tiles .. " own test tests/cuda/kernels_spec.lua %-%-output=TAP\n", runs)
      for _, tool in ipairs({ "memcheck", "initcheck", "synccheck", "racecheck" }) do
        for _, row in ipairs(rows) do
          assert.matches(("%s %s own [^\n]* %%-%%-tags=[^\n]*%%f[%%w_]%s%%$"):format(tool, tiles, row), runs)
        end
      end
    end
  end)

  it("refuses what it does not know", function()
    assert_outcome(2, "no stage named kernel; there are doctor", check({}, { "kernel" }))
    assert_outcome(2, "unknown option %-%-fast", check({}, { "--fast" }))
    assert_outcome(2, "default%-task needs %-%-model", check({}, { "default-task" }))
  end)
end)
