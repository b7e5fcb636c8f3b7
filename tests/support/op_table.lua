-- One row per kernel, from the files of op_table/. `run(k, T, case)` calls one ISA's bodies, `k.NAME`, with T as
-- the floating dtype, and returns the tensors to compare with the reference's. Random inputs repeat from set to set.
--
-- `units` is the error allowed, in f32 roundings (2^-24) of a result's largest element, or with `pointwise`, of each
-- element. No `units` means the same values. `bf16_units` replaces it, by result, on an ISA that multiplies in bf16.
-- Sizes lie just past the vector widths (4, 8, 16), the size at which threads start (2^14), and each body's blocks.
--
-- `gpu_cases` add what only the GPU's bodies treat apart, some `only` in one dtype. `gpu_units` replaces `units` by op.
local merged = require("support.merged")

return merged(
  require("support.op_table.attention"),
  require("support.op_table.branches"),
  require("support.op_table.dimensions"),
  require("support.op_table.elementwise"),
  require("support.op_table.experts"),
  require("support.op_table.int8"),
  require("support.op_table.layers"),
  require("support.op_table.matmul"),
  require("support.op_table.policies")
)
