--- A group of ranks and its collectives. They are outside autograd. A group of one needs no library; in a
--- larger one, MPI carries the CPU's tensors and NCCL the GPU's.
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local mpi = require("rille.comm.mpi")
local nccl = require("rille.comm.nccl")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")

--- Ranks that communicate. All of them must make the same collective calls in the same order. No gradient flows through
--- a call, and other tasks run while it waits. On the CPU, one rank's part has fewer than 2^31 elements.
---@class rille.ProcessGroup
---@field rank integer this process's place in the group, from 0
---@field size integer the number of ranks
---@field _number? integer among the MPI plug-in's groups; nil for a group of one
---@field _members integer[] their ranks in the job
---@field _identity integer the same on all members, and for no other group
local Group = { __name = "group" }
Group.__index = Group

--- With `async`, a call returns a `rille.Work` at once. Leave its tensor alone until that is awaited.
---@alias rille.CollectiveOptions { async: boolean? }

--- A collective under way.
---@class rille.Work
---@field package what string
---@field package request? any
---@field package wait? fun(request: any, what: string)
---@field package finish? fun(): rille.Tensor?
---@field package result? rille.Tensor
local Work = { __name = "handle of a collective" }
Work.__index = Work

--- Waits for the call, and gives what it would have without `async`. Awaiting twice is harmless.
---@return rille.Tensor?
function Work:await()
  check.self(self, Work, "await")
  if self.request then
    self.wait(self.request, self.what)
  end
  local finish = self.finish
  self.request, self.finish = nil, nil
  if finish then
    self.result = scope(finish)
  end
  return self.result
end

--- What a rank asks for. `from` and `to` are contiguous; `count` is the elements of one rank's part.
---@class rille.Collective
---@field name string
---@field what string all of it that the ranks must agree on
---@field is_on_gpu? boolean
---@field from? rille.Tensor
---@field to? rille.Tensor
---@field count? integer
---@field reduction? string
---@field peer? integer
---@field finish? fun(): rille.Tensor?

---@param group rille.ProcessGroup
---@param call rille.Collective
---@return any request
local function start_on_cpu(group, call)
  local tensor = call.from or call.to
  local held = {}
  local fields = { kind = "RILLE_MPI_" .. call.name:upper(), group = group._number, peer = call.peer }
  fields.count = check.integer(call.count or 0, call.name .. ": the elements of one rank's part", 0, 2 ^ 31 - 1)
  fields.dtype = tensor and dtypes.INFO[tensor._dtype].code
  fields.reduction = "RILLE_MPI_" .. (call.reduction or "sum"):upper()
  for _, side in ipairs({ "from", "to" }) do
    if call[side] then
      fields[side] = handle.pointer(call[side])
      held[#held + 1] = handle.view(call[side]):keep()
    end
  end
  return mpi.start(fields, held)
end

--- Makes an MPI group of these ranks of a group. All of them must call it.
---@param group rille.ProcessGroup
---@param ranks integer[]
---@return integer number
local function add_mpi_group(group, ranks)
  local list = create.tensor(ranks, { dtype = "i32", device = "cpu" })
  local request = start_on_cpu(group, { name = "subgroup", what = "split", from = list, count = #ranks })
  list:free()
  mpi.wait(request, "split")
  return request.group
end

--- The group of all ranks, which each of them must make; or a group of one.
---@param rank integer
---@param size integer
---@param number? integer
---@return rille.ProcessGroup
function Group.new(rank, size, number)
  local group = setmetatable({ rank = rank, size = size, _members = {}, _identity = 0 }, Group)
  for i = 1, size do
    group._members[i] = i - 1
  end
  if size > 1 and number then
    group._number = number
    -- Now, since later only some ranks may come to use NCCL.
    nccl.mpi_group = add_mpi_group(group, group._members)
  end
  return group
end

local DESCRIPTION_BYTES = 256

--- Raises on every rank unless all are making the same call.
---@param group rille.ProcessGroup
---@param what string
local function check_agreement(group, what)
  local own, text = handle.to_fill({ DESCRIPTION_BYTES }, "u8")
  local all, texts = handle.to_fill({ group.size, DESCRIPTION_BYTES }, "u8")
  ffi.copy(text, what:sub(1, DESCRIPTION_BYTES - 1))
  local gather = { name = "all_gather", what = what, from = own, to = all, count = DESCRIPTION_BYTES }
  mpi.wait(start_on_cpu(group, gather), what)
  for rank = 1, group.size - 1 do
    local first, other = ffi.string(texts), ffi.string(texts + rank * DESCRIPTION_BYTES)
    if other ~= first then
      errors.raise("the ranks' collectives differ: rank 0 calls %s, and rank %d %s", first, rank, other)
    end
  end
end

---@param group rille.ProcessGroup
---@param call rille.Collective
---@param options? rille.CollectiveOptions
---@return any
local function perform(group, call, options)
  local is_async = check.options(options, { "async" }, call.name).async
  local work = setmetatable({ what = call.what, finish = call.finish }, Work)
  if group._number then
    if (os.getenv("RILLE_DIST_CHECK") or ""):find("[^0]") and call.name ~= "send" and call.name ~= "recv" then
      scope(check_agreement, group, call.what)
    end
    if call.is_on_gpu then
      work.request, work.wait = nccl.start(group, call), nccl.wait
    else
      work.request, work.wait = start_on_cpu(group, call), mpi.wait
    end
  elseif call.from and call.to then
    kernels.get("copy")(call.to, raw.reshaped(call.from, call.to._shape))
  end
  if call.from then
    call.from:free() -- it may be a copy, which then goes as soon as the request lets go of it
  end
  return is_async and work or work:await()
end

---@param group any
---@param name string
---@param tensor any
---@param detail? string|integer
---@return rille.Collective
local function collective(group, name, tensor, detail)
  check.self(group, Group, name)
  local described = handle.describe(handle.checked(tensor, name .. ": the tensor"))
  local is_on_gpu = tensor._device ~= "cpu"
  local what = ("%s(%s%s%s)"):format(name, described, is_on_gpu and " on cuda" or "", detail and ", " .. detail or "")
  return { name = name, what = what, is_on_gpu = is_on_gpu }
end

--- Has the call fill the tensor: itself if it can, or else a copy, which is then written back.
---@param call rille.Collective
---@param tensor rille.Tensor
---@param dtype? rille.Dtype to work in
---@return rille.Collective
local function in_place(call, tensor, dtype)
  if handle.is_broadcast(tensor) then
    errors.raise("%s writes to its tensor, so that cannot be a broadcast view", call.name)
  end
  local target = handle.view(tensor):keep()
  local buffer = raw.contiguous(tensor, dtype):keep()
  call.to, call.count = buffer, buffer._count
  function call.finish()
    if buffer._storage ~= target._storage then
      kernels.get("copy")(target, buffer)
    end
    target._storage.version = target._storage.version + 1
    buffer:free()
    target:free()
    return tensor
  end
  return call
end

--- Has the call make a new tensor from this one.
---@param call rille.Collective
---@param tensor rille.Tensor
---@param shape integer[]
---@param dtype? rille.Dtype to work in
---@return rille.Collective
local function into_new(call, tensor, shape, dtype)
  local buffer = handle.empty(shape, dtype or tensor._dtype, tensor._device):keep()
  call.from, call.to = raw.contiguous(tensor, dtype), buffer
  function call.finish()
    local result = raw.contiguous(buffer, tensor._dtype)
    buffer:free()
    return result
  end
  return call
end

--- bf16 is reduced in f32: rounding at each hop would change a third of the elements.
---@param call rille.Collective
---@param tensor rille.Tensor
---@return rille.Dtype
local function reducing_dtype(call, tensor)
  if tensor._dtype == "bool" and call.reduction == "sum" then
    errors.raise('%s: bool cannot hold a sum; use "max" or "min", or another dtype', call.name)
  end
  return tensor._dtype == "bf16" and "f32" or tensor._dtype
end

---@param group rille.ProcessGroup
---@param name string
---@param tensor rille.Tensor
---@return integer rows of one rank's part
local function part_of(group, name, tensor)
  if (tensor._shape[1] or 0.5) % group.size ~= 0 then
    errors.raise("%s: dimension 1 of %s does not divide among %d ranks", name, handle.describe(tensor), group.size)
  end
  return tensor._shape[1] / group.size
end

---@param group rille.ProcessGroup
---@param name string
---@param rank any
---@return integer
local function other_rank(group, name, rank)
  if check.integer(rank, name .. ": the rank", 0, group.size - 1) == group.rank then
    errors.raise("%s: rank %d is this one", name, rank)
  end
  return rank
end

--- Waits until every rank has called it, but not for their GPUs' work.
---@param options? rille.CollectiveOptions
---@return rille.Work? work with `async`
function Group:barrier(options)
  check.self(self, Group, "barrier")
  return perform(self, { name = "barrier", what = "barrier()" }, options)
end

--- Replaces the tensor, on every rank, with the sum, maximum or minimum of all ranks' tensors. bf16 is summed in f32.
---@param tensor rille.Tensor
---@param reduction? "sum"|"max"|"min"|rille.CollectiveOptions "sum" by default; the options may stand in its place
---@param options? rille.CollectiveOptions
---@return any result the same tensor, or with `async` a `rille.Work`
function Group:all_reduce(tensor, reduction, options)
  if type(reduction) == "table" then
    return self:all_reduce(tensor, "sum", reduction)
  end
  reduction = check.one_of(reduction or "sum", { "sum", "max", "min" }, "all_reduce: the reduction")
  local call = collective(self, "all_reduce", tensor, reduction)
  call.reduction = reduction
  return perform(self, in_place(call, tensor, reducing_dtype(call, tensor)), options)
end

--- Fills every rank's tensor with the root's.
---@param tensor rille.Tensor
---@param root integer a rank of the group
---@param options? rille.CollectiveOptions
---@return any result the same tensor, or with `async` a `rille.Work`
function Group:broadcast(tensor, root, options)
  check.self(self, Group, "broadcast")
  local call = collective(self, "broadcast", tensor, check.integer(root, "broadcast: the root", 0, self.size - 1))
  call.peer = root
  return perform(self, in_place(call, tensor), options)
end

--- The ranks' tensors joined along dimension 1. Tensors with no dimensions become a vector.
---@param tensor rille.Tensor of the same shape on every rank
---@param options? rille.CollectiveOptions
---@return any gathered a new tensor, or with `async` a `rille.Work`
function Group:all_gather(tensor, options)
  local call = collective(self, "all_gather", tensor)
  local shape = shapes.copy(tensor._shape)
  call.count = tensor._count
  shape[1] = (shape[1] or 1) * self.size
  return perform(self, into_new(call, tensor, shape), options)
end

--- This rank's part, along dimension 1, of the sum of all ranks' tensors.
---@param tensor rille.Tensor whose dimension 1 divides among the ranks
---@param options? rille.CollectiveOptions
---@return any part a new tensor, or with `async` a `rille.Work`
function Group:reduce_scatter(tensor, options)
  local call = collective(self, "reduce_scatter", tensor)
  local shape = shapes.with(tensor._shape, 1, part_of(self, call.name, tensor))
  call.count, call.reduction = tensor._count / self.size, "sum"
  return perform(self, into_new(call, tensor, shape, reducing_dtype(call, tensor)), options)
end

--- Cuts each rank's tensor along dimension 1 into a part for every rank. Part r of the result comes from rank r.
---@param tensor rille.Tensor whose dimension 1 divides among the ranks
---@param options? rille.CollectiveOptions
---@return any received a new tensor, or with `async` a `rille.Work`
function Group:all_to_all(tensor, options)
  local call = collective(self, "all_to_all", tensor)
  part_of(self, call.name, tensor)
  call.count = tensor._count / self.size
  return perform(self, into_new(call, tensor, tensor._shape), options)
end

--- Sends the tensor to another rank, which must call `recv`.
---@param tensor rille.Tensor
---@param rank integer
---@param options? rille.CollectiveOptions
---@return rille.Work? work with `async`
function Group:send(tensor, rank, options)
  local call = collective(self, "send", tensor, "to rank " .. tostring(rank))
  call.peer = other_rank(self, "send", rank)
  call.from = raw.contiguous(tensor)
  call.count = tensor._count
  return perform(self, call, options)
end

--- Fills the tensor with the next message from another rank. Messages arrive in the order in which they were sent.
---@param tensor rille.Tensor of the message's size and dtype
---@param rank integer
---@param options? rille.CollectiveOptions
---@return any result the same tensor, or with `async` a `rille.Work`
function Group:recv(tensor, rank, options)
  local call = collective(self, "recv", tensor, "from rank " .. tostring(rank))
  call.peer = other_rank(self, "recv", rank)
  return perform(self, in_place(call, tensor), options)
end

local split_count = 0

--- The group of the ranks that give the same colour, in their present order. Every rank must call it.
---@param colour integer
---@return rille.ProcessGroup
function Group:split(colour)
  check.self(self, Group, "split")
  check.integer(colour, "split: the colour")
  -- Each rank offers an identity that nobody has offered before, and a group takes its first rank's.
  split_count = split_count + 1
  local offer = split_count * (mpi.size or 1) + (mpi.rank or 0)
  local own = create.tensor({ { colour, offer } }, { dtype = "i64", device = "cpu" })
  local group = setmetatable({ _members = {} }, Group)
  local ranks = {}
  for i, other in ipairs(self:all_gather(own):totable()) do
    if other[1] == colour then
      if i - 1 == self.rank then
        group.rank = #ranks
      end
      group._identity = group._identity or other[2]
      table.insert(ranks, i - 1)
      table.insert(group._members, self._members[i])
    end
  end
  group.size = #ranks
  if #ranks > 1 then
    group._number = add_mpi_group(self, ranks)
  end
  return group
end

return Group
