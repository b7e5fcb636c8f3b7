-- The op table on the GPU. Inputs are made on the CPU, and go over with their strides, alignment and sharing.
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local op_results = require("support.op_results")
local op_table = require("support.op_table")
local rille = require("rille")

-- How much of its storage a view reaches.
local function extent(view)
  local last = view._offset
  for d, size in ipairs(view._shape) do
    last = last + (size - 1) * view._strides[d]
  end
  return view._count == 0 and 0 or last + 1
end

local function storage_of(view)
  return tostring(view._storage.data)
end

local function on_gpu(kernel)
  return function(...)
    local arguments, wholes, copies = { ... }, {}, {}
    for _, view in pairs(arguments) do
      local known = rille.is_tensor(view) and wholes[storage_of(view)]
      if rille.is_tensor(view) and not (known and known:numel() >= extent(view)) then
        wholes[storage_of(view)] = handle.view(view, { extent(view) }, nil, 0)
      end
    end
    for storage, whole in pairs(wholes) do
      copies[storage] = whole:to("cuda")
    end
    for i, view in pairs(arguments) do
      if rille.is_tensor(view) then
        arguments[i] = handle.view(copies[storage_of(view)], view._shape, view._strides, view._offset)
      end
    end
    local results = { kernel(unpack(arguments, 1, select("#", ...))) }
    -- Inputs come back too, so a write to one would show.
    for storage, whole in pairs(wholes) do
      whole:copy_(copies[storage])
    end
    rille.synchronize()
    return unpack(results)
  end
end

local function compare(name, dtype, case)
  local expected = op_results.on("reference", name, dtype, case)
  local first, second = op_results.of(name, on_gpu, dtype, case), op_results.of(name, on_gpu, dtype, case)
  op_results.compare("cuda", name, dtype, case, expected, first, second)
end

describe("on the GPU", function()
  for _, name in ipairs(json.keys(op_table)) do
    it(name .. " agrees with its reference, and repeats its bits #" .. name, function()
      local row = op_table[name]
      for _, dtype in ipairs(row.dtypes or { "f32", "bf16" }) do
        for _, cases in ipairs({ row.cases, row.gpu_cases }) do
          for _, case in ipairs(cases) do
            if (case.only or dtype) == dtype then
              rille.scope(compare, name, dtype, case)
            end
          end
        end
      end
    end)
  end
end)
