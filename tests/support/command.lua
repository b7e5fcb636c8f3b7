-- Runs the `rille` command under test as a child process.
local async = require("rille.base.async")
local merged = require("support.merged")
local uv = require("luv")

local command = {}

local function environment(overrides)
  local list = {}
  for name, value in pairs(merged(uv.os_environ(), overrides)) do
    list[#list + 1] = value and name .. "=" .. value or nil
  end
  return list
end

-- Options: env (false removes a variable), cwd, input, program (in place of rille), detached (in a
-- process group of its own).
-- The child has pid, stdout and stderr so far, kill(signal), and wait(), after which it has status and signal.
function command.start(arguments, options)
  options = options or {}
  local child = { stdout = "", stderr = "" }
  local stdin, stdout, stderr = uv.new_pipe(), uv.new_pipe(), uv.new_pipe()
  local open, on_end = 3, nil
  local function close(handle)
    handle:close()
    open = open - 1
    if open == 0 and on_end then
      on_end()
    end
  end
  local process
  process, child.pid = assert(uv.spawn(options.program or uv.exepath(), {
    args = arguments,
    env = environment(options.env),
    cwd = options.cwd,
    detached = options.detached,
    stdio = { stdin, stdout, stderr },
  }, function(status, signal)
    child.status, child.signal = signal == 0 and status or 128 + signal, signal
    close(process)
  end))
  for name, pipe in pairs({ stdout = stdout, stderr = stderr }) do
    pipe:read_start(function(_, text)
      if text then
        child[name] = child[name] .. text
      else
        close(pipe)
      end
    end)
  end
  stdin:write(options.input or "", function()
    stdin:close()
  end)

  function child.kill(signal)
    if not child.status then
      process:kill(signal)
    end
  end
  function child.wait()
    if open > 0 then
      async.wait(function(done)
        on_end = done
      end)
    end
    return child
  end
  return child
end

function command.run(arguments, options)
  return command.start(arguments, options).wait()
end

return command
