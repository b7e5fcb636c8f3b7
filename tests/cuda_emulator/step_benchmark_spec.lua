-- tests/bench/gpu_step.lua: tiny on the emulator, and at its real sizes with a mock in place of the runs.
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")

local SCRIPT = "tests/bench/gpu_step.lua"

-- Each run of grpo prints its flags, and logs three steps with `mismatch` in the first.
local MOCK = [[local bytes, mismatch, stderr = %s, %q, %q
  function rille.async.exec(words, options)
    local line, fs = table.concat(words, " "), require("rille.base.fs")
    local out = line:match("%%-%%-out=(%%S+)")
    if out then
      table.sort(words)
      print(options.env.RILLE_CUDA_GEMM .. " " .. table.concat(words, " "))
      local step = '{"trained_tokens":32768,"updated":true,"logprob_mismatch":%%s,"time_step":%%d,"time_rollout":1,'
        .. '"time_forward":2,"time_backward":3,"time_optimizer":4}\n'
      fs.make_folder(out)
      fs.write(out .. "/metrics.jsonl", step:format(mismatch, 9) .. step:format(0, 11) .. step:format(0, 10))
    end
    return { status = 0, stdout = line:find("bytes()", 1, true) and bytes .. "\n" or "", stderr = out and stderr or "" }
  end
  dofile(%q)]]

local function mocked(gpu_bytes, mismatch, stderr)
  local report = files.folder() .. "/report.md"
  local child = command.run({ "-e", MOCK:format(gpu_bytes, mismatch, stderr or "", SCRIPT), report })
  return child, fs.read(report)
end

describe("the step benchmark", function()
  it("trains both models with each GEMM", function()
    local report = files.folder() .. "/report.md"
    local child = command.run({ "run", SCRIPT, report, "tiny" })
    assert.equal(0, child.status, child.stderr)
    assert.equal(4, select(2, fs.read(report):gsub("\n| Qwen2%.5[^\n]* | %d+%.%d+ | 0 |", "")))
    assert.matches("LoRA of rank 16%) on emulated GPU %(own GEMM%)", child.stdout)
  end)

  it("has 8 prompts with 8 samples of 512 tokens, and reports the fastest step after the first", function()
    local child, report = mocked(80e9, "0")
    assert.equal(0, child.status, child.stderr)
    local flags = "\nown %-%-batch%-size=8 [^\n]*%-%-group%-size=8 [^\n]*%-%-lora=16 %-%-max%-new%-tokens=512 "
    assert.matches(flags, child.stdout)
    assert.matches("8 prompts of 128 tokens", report)
    assert.matches("| Qwen2.5-7B, LoRA 16 | own | 10.000 | 1.000 | 2.000 | 3.000 | 4.000 | 0 |", report, 1, true)
  end)

  it("fails on any mismatch, with either GEMM", function()
    for _, mismatch in ipairs({ "1e-9", "null" }) do
      local child, report = mocked(80e9, mismatch)
      assert.equal(1, child.status)
      assert.matches("4 rows failed", child.stderr)
      assert.matches("| cublaslt | %*%*Failed:%*%* logprob_mismatch is %S+, and must be 0", report)
    end
  end)

  it("shows a run's notes", function()
    local _, report = mocked(80e9, "0", "Memory: 1 GB\nnote: cuBLASLt declined 3 products\n")
    assert.matches("\nQwen2.5-0.5B, cublaslt: note: cuBLASLt declined 3 products\n", report, 1, true)
    assert.not_matches("Memory", report)
  end)

  it("leaves out a model that the GPU is too small for", function()
    local child, report = mocked(16e9, "0")
    assert.equal(0, child.status, child.stderr)
    assert.matches("| Qwen2.5%-0.5B | own .*\nQwen2.5%-7B, LoRA 16 was left out: ", report)
    assert.not_matches("lora=", child.stdout)
  end)
end)
