-- What gpu-check makes of its stages' results. Shell scripts mock Rille on a GPU, and compute-sanitizer.
local async = require("rille.base.async")
local files = require("support.files")
local fs = require("rille.base.fs")
local uv = require("luv")

local DOCTOR = "echo '  cuda: available: a mock'"
local PASS = "echo 'ok 1 - first'"

local function program(name, text)
  local path = files.write(name, "#!/bin/sh\n" .. text .. "\n")
  assert(uv.fs_chmod(path, tonumber("755", 8)))
  return path
end

-- Scripts: doctor, test, and sanitizer, which runs after the tests.
local function check(scripts, arguments, variables)
  local text = 'case $1 in\ndoctor) %s ;;\ntest) %s ;;\n-e) echo "$0" ;;\nesac'
  local rille, out = program("rille", text:format(scripts.doctor or DOCTOR, scripts.test or PASS)), files.folder()
  local sanitizer = program("compute-sanitizer", PASS .. "\n" .. (scripts.sanitizer or ""))
  variables = variables or {}
  variables.PATH = sanitizer:match("(.*)/") .. ":" .. os.getenv("PATH")
  local command = { "scripts/gpu-check", "--rille", rille, "--out=" .. out, unpack(arguments) }
  local result = async.exec(command, { env = variables })
  return result.status, fs.kind(out .. "/report.md") and fs.read(out .. "/report.md") or result.stderr
end

local function assert_outcome(expected_status, pattern, status, report)
  assert.matches(pattern, report)
  assert.equal(expected_status, status, report)
end

describe("gpu-check", function()
  it("passes when every chosen stage does", function()
    assert_outcome(0, "\n4 passed, 0 failed, 0 incomplete, 0 skipped", check({}, { "kernels", "library" }))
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
      assert_outcome(case[1], "synccheck | " .. case[2], check(scripts, { "synccheck" }))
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

  it("refuses what it does not know", function()
    assert_outcome(2, "no stage named kernel; there are doctor", check({}, { "kernel" }))
    assert_outcome(2, "unknown option %-%-fast", check({}, { "--fast" }))
    assert_outcome(2, "default%-task needs %-%-model", check({}, { "default-task" }))
  end)
end)
