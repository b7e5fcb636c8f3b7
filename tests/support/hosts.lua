-- Two hosts on this machine: namespaces with a name, a network card and a disk each, joined by a veth pair and by
-- nothing else. A process holds each open, and is tethered to this one, so they go however the specs end.
local async = require("rille.base.async")
local busted = require("busted")
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local uv = require("luv")

local hosts = {}

local Pair = {}
Pair.__index = Pair

local function shell(script, ...)
  return command.run({ "-ec", 'PATH="$PATH:/usr/sbin:/sbin"; ' .. script, "sh", ... }, { program = "sh" })
end

local function start_host(number, mount_point)
  local host = { name = "rille-host" .. number, address = "10.0.0." .. number, disk = files.folder() }
  local script = 'echo "$1" >/proc/sys/kernel/hostname; mount --bind "$2" "$3"; echo up; exec sleep infinity'
  -- stylua: ignore
  host.holder = command.start({
    "--tethered", "unshare", "--net", "--uts", "--mount", "sh", "-ec", script, "sh", host.name, host.disk, mount_point,
  })
  while host.holder.stdout == "" and not host.holder.status do
    async.sleep(0.01)
  end
  host.id = tostring(host.holder.pid)
  return host
end

-- Returns why not, if it fails.
local function connect(pair)
  for _, host in ipairs(pair) do
    if host.holder.status then
      return "unshare failed: " .. host.holder.wait().stderr
    end
  end
  local script = [[
    nsenter -t "$1" -n ip link add eth0 type veth peer name eth0 netns "$3"
    while [ $# -gt 0 ]; do
      nsenter -t "$1" -n sh -ec "ip address add $2/24 dev eth0; ip link set eth0 up; ip link set lo up"
      shift 2
    done]]
  local child = shell(script, pair[1].id, pair[1].address, pair[2].id, pair[2].address)
  return child.status ~= 0 and child.stderr or nil
end

-- What mpirun calls in place of ssh. Like ssh, it passes on next to none of the environment.
local function write_remote_shell(pair)
  local script = [[
#!/bin/sh
case $1 in %s) id=%s ;; %s) id=%s ;; *) exit 255 ;; esac
shift
exec nsenter -t $id -n -u -m env -i PATH="$PATH" HOME="$HOME" sh -c "$*"
]]
  local path = files.write("remote-shell", script:format(pair[1].address, pair[1].id, pair[2].address, pair[2].id))
  assert(uv.fs_chmod(path, tonumber("755", 8)))
  return path
end

-- The pair, or nil and a reason. Each host has `name` and `disk`: the folder that it sees as the pair's `mount_point`.
function hosts.open()
  local pair = setmetatable({ mount_point = files.folder() }, Pair)
  pair[1], pair[2] = start_host(1, pair.mount_point), start_host(2, pair.mount_point)
  local failure = connect(pair)
  if failure then
    pair:close()
    return nil, "two hosts need iproute2, and the right to make namespaces: " .. failure
  end
  pair.remote_shell = write_remote_shell(pair)
  return pair
end

function Pair:close()
  for _, host in ipairs(self) do
    host.holder.kill("sighup")
    host.holder.wait()
  end
end

-- A `describe` whose body gets a pair, and which is pending where there can be none.
function hosts.describe(name, body)
  busted.describe(name, function()
    local pair, reason = hosts.open()
    if not pair then
      return busted.pending(reason)
    end
    busted.teardown(function()
      pair:close()
    end)
    body(pair)
  end)
end

-- Runs mpirun on the first host, for `rille run ARGUMENTS` as that many ranks on each. Returns support.command's child.
function Pair:start(ranks_on_each, arguments, env)
  local slots = ("%s:%d,%s:%d"):format(self[1].address, ranks_on_each, self[2].address, ranks_on_each)
  -- Both hosts have the same cores, so a rank that mpirun bound would share its core with the other host's.
  -- stylua: ignore
  local words = {
    "-t", self[1].id, "-n", "-u", "-m", "env", "-C", assert(uv.cwd()),
    "mpirun", "--allow-run-as-root", "--host", slots, "--bind-to", "none", "--mca", "plm_rsh_agent", self.remote_shell,
    "--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "-x", "OMP_NUM_THREADS=1", "-x", "RILLE_DIST_TIMEOUT=60",
  }
  for name, value in pairs(env or {}) do
    table.move({ "-x", name .. "=" .. value }, 1, 2, #words + 1, words)
  end
  table.move({ uv.exepath(), "run", unpack(arguments) }, 1, #arguments + 2, #words + 1, words)
  return command.start(words, { program = "nsenter" })
end

-- The bytes that each host has sent to the other so far.
function Pair:bytes_sent()
  local sent = {}
  for i, host in ipairs(self) do
    local counters = fs.read(("/proc/%s/net/dev"):format(host.id))
    sent[i] = tonumber(counters:match("eth0:" .. ("%s*%d+%s"):rep(8) .. "%s*(%d+)"))
  end
  return sent
end

return hosts
