-- What can happen to a run overnight. Whatever does, --resume must end with the bits of an unbroken run.
local async = require("rille.base.async")
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local merged = require("support.merged")
local recipes = require("support.recipes")
local rille = require("rille")
local uv = require("luv")

local FLAGS = { steps = 8, ["save-every"] = 1, ["eval-every"] = 3, ["eval-data"] = recipes.DATA, threads = 1 }

local started = uv.hrtime()
local whole = recipes.complete("grpo", FLAGS)
local seconds = (uv.hrtime() - started) / 1e9

-- Old checkpoints go after a save. So if a kill fell there in the last step, they stay, from as many saves in a row as
-- were cut short.
local function assert_unbroken(out, was_killed_in_last_save)
  recipes.assert_same_run(whole.out, out, 8)
  local checkpoints = table.concat(fs.list(out .. "/checkpoints"), " ")
  if was_killed_in_last_save then
    checkpoints = checkpoints:gsub("step%-[1-6] ", "")
  end
  assert.equal("step-7 step-8", checkpoints)
end

describe("a run", function()
  -- grpo, killed just before its call number KILL_AT of those that change or flush a file.
  local TRAPPED = files.write("grpo.lua", [[
    local uv, left = require("luv"), tonumber(os.getenv("KILL_AT"))
    for _, name in ipairs({ "fs_fsync", "fs_ftruncate", "fs_mkdir", "fs_rename", "fs_rmdir", "fs_unlink" }) do
      local call = uv[name]
      uv[name] = function(...)
        left = left - 1
        return left == 0 and uv.kill(uv.os_getpid(), "sigkill") or call(...)
      end
    end
  ]] .. fs.read("recipes/grpo.lua"))

  local function is_half_saved(out)
    local names = fs.kind(out .. "/checkpoints") and table.concat(fs.list(out .. "/checkpoints"), " ") or ""
    return names:find("partial") ~= nil
  end

  it("comes through 100 kills, of which half fall on a random file operation and half at a random time", function()
    local kills, in_saves, tries, out = 0, 0, 0, files.folder() .. "/run"
    while kills < 100 or fs.kind(out) do
      tries = tries + 1
      local chance, is_timed = rille.rand({}, { seed = tries }):item(), kills % 2 == 0
      local kill_at = (is_timed or kills >= 100) and -1 or math.ceil(chance * 50)
      local child = recipes.start(TRAPPED, merged(FLAGS, { out = out, resume = true }), { env = { KILL_AT = kill_at } })
      if is_timed and kills < 100 then
        async.sleep(chance * seconds * 0.7)
        child.kill("sigkill")
      end
      if child.wait().signal == 9 then
        kills, in_saves = kills + 1, in_saves + (is_half_saved(out) and 1 or 0)
      else
        assert.equal(0, child.status, child.stderr)
        assert_unbroken(out, child.stderr:find("after step 8", 1, true))
        fs.remove(out)
      end
    end
    assert.is_true(in_saves >= 10, in_saves .. " kills fell in a save")
  end)

  for _, signal in ipairs({ "sigint", "sigterm", "sighup" }) do
    it("saves its step and exits at " .. signal:upper(), function()
      local trap =
        "if calls == 40 and os.getenv('TRAP') then local uv = require('luv') uv.kill(uv.os_getpid(), %q) end "
      local flags =
        merged(FLAGS, { reward = recipes.reward(trap:format(signal) .. recipes.LETTERS), ["save-every"] = 7 })
      local stopped = recipes.run("grpo", flags, { env = { TRAP = "1" } })
      assert.same({ 130, { "step-3" } }, { stopped.status, fs.list(stopped.out .. "/checkpoints") })
      assert_unbroken(recipes.complete("grpo", merged(flags, { out = stopped.out, resume = true })).out)
    end)
  end
end)

describe("a full disk", function()
  local UNSHARE = { "--map-root-user", "--mount", "sh", "-c" }
  -- Runs a command with a small disk at $1, and afterwards copies what is there to $2.
  local ON_SMALL_DISK = [[
    disk=$1 copy=$2 && mount -t tmpfs -o "size=$3" none "$disk" && shift 3 || exit 99
    "$@"; status=$?; cp -r "$disk/run" "$copy"; exit $status]]

  local function on_disk(bytes, ...)
    local disk, copy, words = files.folder(), files.folder() .. "/run", { unpack(UNSHARE) }
    for _, word in ipairs({ ON_SMALL_DISK, "sh", disk, copy, ("%d"):format(bytes), ... }) do
      words[#words + 1] = word:gsub("^DISK", disk)
    end
    return command.run(words, { program = "unshare" }), copy
  end

  if on_disk(4096, "true").status ~= 0 then
    return pending("needs mount namespaces")
  end

  local checkpoint = fs.size(whole.out .. "/checkpoints/step-8/optimizer.safetensors")
  for _, room in ipairs({ 0.1, 1.5, 2.5 }) do
    it(("with room for %g checkpoints stops the run, and leaves the last one whole"):format(room), function()
      local config = whole.out .. "/config.json"
      local child, out =
        on_disk(room * checkpoint, uv.exepath(), "run", "grpo", "--config", config, "--out", "DISK/run")
      assert.matches("rille: cannot write .*/run/.*: [Nn]o space left on device", child.stderr)
      assert.not_matches("traceback", child.stderr)
      assert.equal(1, child.status)
      local resumed = command.run({ "run", "grpo", "--resume", "--out", out })
      assert.equal(0, resumed.status, resumed.stderr)
      assert.equal(room > 1, resumed.stderr:find("Resuming") ~= nil)
      assert_unbroken(out)
    end)
  end
end)
