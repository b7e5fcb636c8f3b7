-- Specs that put one rank on each of several GPUs, real or emulated.
local gpu = require("rille.tensor.gpu")

assert(not gpu.obstacle(), gpu.obstacle())

local gpus = { count = select(2, gpu.place()) }

-- An `it` that also takes the number of GPUs that its spec needs, and leaves that out where there are fewer.
function gpus.specs(it)
  return function(count, name, body)
    if count <= gpus.count then
      it(("%s, on %d GPU%s"):format(name, count, count == 1 and "" or "s"), body)
    end
  end
end

return gpus
