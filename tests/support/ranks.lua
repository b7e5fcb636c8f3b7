-- Runs `rille run` as several ranks on this machine, over shared memory only.
local assert = require("luassert")
local command = require("support.command")
local files = require("support.files")
local merged = require("support.merged")
local uv = require("luv")

local ranks = {}

local function variables_with(env)
  -- Naming the messaging layer spares each start a third of a second of looking for network cards.
  local variables = { OMPI_MCA_pml = "ob1", OMPI_MCA_btl = "self,vader", RILLE_DIST_TIMEOUT = "60" }
  variables.EVENT_NOEPOLL = "1" -- as `rille run -n` sets it
  return merged(variables, env)
end

-- Open MPI 5's launcher always says that a job was aborted, and no setting stops it.
local ABORT_NOTICE = '%-+\nprterun has exited due to process [^"]* calling%s"abort"%.[^-]*%-+\n%z?'

local function without_abort_notice(child)
  local wait = child.wait
  function child.wait()
    wait()
    child.stderr = child.stderr:gsub(ABORT_NOTICE, "")
    return child
  end
  return child
end

-- The arguments are those after `-n COUNT`. Returns the child of support.command. With `detached` it leads a process
-- group, as a shell's job does.
function ranks.start(count, arguments, env, detached)
  local options = { env = variables_with(env), detached = detached }
  return without_abort_notice(command.start({ "run", "-n", tostring(count), unpack(arguments) }, options))
end

-- The same by plain mpirun.
function ranks.start_by_mpirun(count, arguments, env)
  local words = { "--allow-run-as-root", "--oversubscribe", "-n", tostring(count), uv.exepath(), "run" }
  for _, word in ipairs(arguments) do
    words[#words + 1] = word
  end
  return without_abort_notice(command.start(words, { program = "mpirun", env = variables_with(env) }))
end

-- Gives run(count, code, env), which runs the prelude and then the code on that many ranks, to their end.
function ranks.runner(prelude)
  return function(count, code, env)
    return ranks.start(count, { files.write("script.lua", prelude .. code) }, env).wait()
  end
end

-- The job succeeded, and printed exactly this.
function ranks.assert_prints(text, child)
  assert.same({ 0, text, "" }, { child.status, child.stdout, child.stderr })
end

-- The job failed with a message that holds this text.
function ranks.assert_fails(text, child)
  assert.equal(1, child.status, child.stderr)
  assert.matches(text, child.stderr, 1, true)
end

-- Runs a script of tests/ranks, which must print "ok" on each rank. Numbers among its arguments are written out.
function ranks.assert_passes(count, script, arguments, env)
  local words = { "tests/ranks/" .. script .. ".lua" }
  for i, argument in ipairs(arguments) do
    words[i + 1] = tostring(argument)
  end
  ranks.assert_prints(("ok\n"):rep(count), ranks.start(count, words, env).wait())
end

return ranks
