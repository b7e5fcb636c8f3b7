--- Each program has a process group of its own, which the terminal does not signal and which would outlive a killed
--- Rille. Two idle shells make up for that, with no signal handler in this process. The relay, in Rille's own group,
--- passes on Ctrl-C and Ctrl-Z. The watchdog, out of reach of whatever kills that group, ends the programs after Rille.
local ffi = require("ffi")
local native = require("rille.base.native")
local uv = require("luv")

local C = native.declare("watchdog")

local watchdog = {}

--- Each order is a command. A variable such as `foreground_123` stands for each process group.
local WATCHDOG = [[# Rille's watchdog
trap '' HUP INT QUIT TERM USR1
send() {
  set | while IFS=_= read -r kind group rest; do
    case $kind in $2) kill -s "$1" -- "-$group" ;; esac
  done
}
while read -r order; do $order; done
send KILL '*ground']]

--- A group without a terminal ignores SIGTSTP, hence SIGSTOP. A signal ends `read` just as the input's end does.
local RELAY = [[# Rille's relay
trap '' HUP QUIT TERM USR1
trap 'signalled=1; echo send INT foreground' INT
trap 'signalled=1; echo send STOP foreground' TSTP
trap 'signalled=1; echo send CONT foreground' CONT
echo >&0
while signalled=; read -r nothing; [ "$signalled" ]; do :; done]]

---@type any
local shells

--- Starts the shells, unless they run.
function watchdog.start()
  if not shells then
    local started = ffi.new("rille_watchdog")
    native.check(C.rille_watchdog_start(native.host, started, WATCHDOG, RELAY))
    shells = ffi.gc(started, C.rille_watchdog_stop)
  end
end

---@param group integer
---@param is_foreground boolean whether the terminal's keys are meant for it
---@return fun() forget to call once the group has ended, since its id may be used again
function watchdog.watch(group, is_foreground)
  local variable = ("%s_%d"):format(is_foreground and "foreground" or "background", group)
  uv.fs_write(shells.orders, ("export %s=\n"):format(variable))
  return function()
    uv.fs_write(shells.orders, ("unset %s\n"):format(variable))
  end
end

return watchdog
