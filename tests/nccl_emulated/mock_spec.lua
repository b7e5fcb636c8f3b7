-- That each of the mock's rules fires.
local probe = require("cuda_emulator.probe")

local function output(command, env)
  env = env or {}
  env.NCCL_LAUNCH_ORDER_IMPLICIT = env.NCCL_LAUNCH_ORDER_IMPLICIT or "1"
  return probe.output("nccl_" .. command, { env = env })
end

describe("the mock for NCCL", function()
  it("hangs on a send and a receive that need each other, unless they are in one group", function()
    assert.equal("2", output("exchange grouped=1"))
    assert.equal("hangs", output("exchange"))
  end)

  it("hangs on communicators that the ranks use in different orders", function()
    assert.equal("3", output("order"))
    assert.equal("hangs", output("order crossed=1"))
  end)

  it("runs two communicators at once only if NCCL is told to order them", function()
    local env = { NCCL_LAUNCH_ORDER_IMPLICIT = "0" }
    assert.matches("^invalid usage: two communicators at once", output("abort grouped=1", env))
  end)

  it("reads its input too early unless its stream waits for it", function()
    assert.equal("3", output("streams waits=1"))
    assert.equal("0", output("streams"))
  end)

  it("hangs on aborting one of two stuck communicators, unless both are in one group", function()
    assert.equal("aborted", output("abort grouped=1"))
    assert.equal("hangs", output("abort"))
  end)

  it("reports a planted error only when it is asked, and does not end the kernel", function()
    assert.equal("destroyed", output("misuse"))
    assert.equal(
      "system error: a planted failure of the network",
      output("misuse", { RILLE_EMULATOR_FAIL = "ncclKernel:1" })
    )
  end)

  for misuse, case in pairs({
    ["a host pointer"] = { "fault=1", "not within one allocation of device memory" },
    ["an overrun"] = { "fault=2", "not within one allocation of device memory" },
    ["a call while the last is in progress"] = { "fault=3", "still in progress" },
    ["a call after an abort"] = { "fault=4", "was aborted or destroyed" },
    ["counts that differ"] = { "fault=5", "operations differ" },
    ["destroying before finalizing"] = { "fault=6", "until the communicator is finalized" },
    ["a blocking communicator"] = { "blocking=1", "only a nonblocking communicator" },
    ["two ranks on one GPU"] = { "same_gpu=1", "the same GPU" },
  }) do
    it("refuses " .. misuse, function()
      assert.matches("^invalid %a+: .*" .. case[2], output("misuse " .. case[1]))
    end)
  end
end)
