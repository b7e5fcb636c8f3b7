--- A batch's trie for convolution and recurrent layers, where the row before a token need not be the token before it.
--- The trie is cut at its forks, and each fork's state has a slot. So a group's prompt is computed once here too.
local tables = require("rille.base.tables")

local branches = {}

--- As kernels/signatures.h has it: the first row, the rows, the source, the target, and whether it follows.
---@alias rille.Branch integer[]

branches.NO_SLOT = -1

--- The branches, tree by tree.
---@param batch rille.Batch
---@param targets table<integer, integer> by row, the slot for the state after it. This adds the forks
---@param new_slot fun(): integer
---@return rille.Branch[]
function branches.of(batch, targets, new_slot)
  for _, segment in ipairs(batch.segments) do
    if segment.parent then
      targets[segment.parent] = targets[segment.parent] or new_slot()
    end
  end
  local trees, tree_by_row = {}, {}
  for _, segment in ipairs(batch.segments) do
    if not segment.parent then
      table.insert(trees, {})
    end
    local tree = tree_by_row[segment.parent] or trees[#trees]
    local source = targets[segment.parent] or segment.source or branches.NO_SLOT
    local first, last = segment.first, segment.first + segment.count - 1
    for row = first, last do
      if targets[row] or row == last then
        local target = targets[row] or branches.NO_SLOT
        table.insert(tree, { first, row - first + 1, source, target, tree[1] and 1 or 0 })
        tree_by_row[row] = tree
        first, source = row + 1, target
      end
    end
  end
  local list = {}
  for _, tree in ipairs(trees) do
    tables.extend(list, tree)
  end
  return list
end

return branches
