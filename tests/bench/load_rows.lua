-- Usage: rille run load_rows.lua FILE
-- Prints the processor seconds that loading the file takes, and the bytes that it adds to the peak of resident memory.
local fs = require("rille.base.fs")
local rille = require("rille")

local function peak_bytes()
  return 1024 * tonumber(fs.read("/proc/self/status"):match("VmHWM:%s*(%d+)"))
end

local load = rille.data.load
local before, started = peak_bytes(), os.clock()
local count = load(arg[1]):count()
print(rille.json.encode({ rows = count, seconds = os.clock() - started, bytes = peak_bytes() - before }))
