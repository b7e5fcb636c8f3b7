-- Usage: rille run load_rows.lua FILE
-- Prints the processor seconds that loading the file takes, and the bytes that it adds to the peak of resident memory.
-- `elapsed` also counts the process that reads Parquet.
local fs = require("rille.base.fs")
local rille = require("rille")
local uv = require("luv")

local function peak_bytes()
  return 1024 * tonumber(fs.read("/proc/self/status"):match("VmHWM:%s*(%d+)"))
end

local load = rille.data.load
local before, started, began = peak_bytes(), os.clock(), uv.hrtime()
local count = load(arg[1]):count()
local seconds, elapsed = os.clock() - started, (uv.hrtime() - began) / 1e9
print(rille.json.encode({ rows = count, seconds = seconds, elapsed = elapsed, bytes = peak_bytes() - before }))
