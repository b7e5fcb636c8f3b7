-- An input is a whole file, or a header, a form feed and the data; the header's length is then put in front.
local ffi = require("ffi")
local safetensors = require("rille.formats.safetensors")
local target = require("fuzz.target")

local function run(input)
  local header, data = input:match("^({[^\f]*)\f(.*)$")
  local bytes = header and ffi.string(ffi.new("uint64_t[1]", #header), 8) .. header .. data or input
  for _, tensor in pairs(target.try(safetensors.load, target.file("w.safetensors", bytes)) or {}) do
    tensor:free()
  end
end

return { run = run, mutate = target.mutate_json }
