--- Context (sequence) parallelism: a sequence's tokens are shared out among U × R ranks, which attend to them together.
--- Rank u R + r has place r in ring u, so ring ranks are adjacent and Ulysses ranks are strided.
local Plan = require("rille.parallel.context.plan")
local check = require("rille.base.check")
local errors = require("rille.base.errors")

--- The U × R ranks that share out the tokens of a sequence.
---@class rille.ContextParallel
---@field group rille.ProcessGroup all of them
---@field ring rille.ProcessGroup the R with which this rank passes keys round
---@field ulysses rille.ProcessGroup the U with which it trades rows for heads
local Context = { __name = "context" }
Context.__index = Context

--- Each width is 1 by default, and their product must divide the number of ranks.
---@alias rille.ContextOptions { ulysses: integer?, ring: integer? }

---@param options? rille.ContextOptions
---@return integer ulysses
---@return integer ring
local function widths(options)
  options = check.options(options, { "ulysses", "ring" }, "context_parallel")
  local function width(name)
    return options[name] == nil and 1 or check.integer(options[name], "context_parallel: " .. name, 1)
  end
  return width("ulysses"), width("ring")
end

--- Over a group of exactly U × R ranks, which must all call it.
---@param group rille.ProcessGroup
---@param options? rille.ContextOptions
---@return rille.ContextParallel
function Context.new(group, options)
  local ulysses, ring = widths(options)
  if ulysses * ring ~= group.size then
    local text = "context_parallel: ulysses %d x ring %d needs %d ranks, but the group has %d"
    errors.raise(text, ulysses, ring, ulysses * ring, group.size)
  end
  local self = setmetatable({ group = group }, Context)
  self.ring = group:split(math.floor(group.rank / ring))
  self.ulysses = group:split(group.rank % ring)
  return self
end

--- Cuts a group into independent copies of U × R consecutive ranks, and gives this rank's. All must call it.
---@param world rille.ProcessGroup
---@param options? rille.ContextOptions
---@return rille.ContextParallel
function Context.among(world, options)
  local ulysses, ring = widths(options)
  if world.size % (ulysses * ring) ~= 0 then
    local text = "context_parallel: ulysses %d x ring %d needs %d ranks or a multiple of that, but there are %d"
    errors.raise(text, ulysses, ring, ulysses * ring, world.size)
  end
  return Context.new(world:split(math.floor(world.rank / (ulysses * ring))), options)
end

--- Decides which rank holds which rows of a batch. It sends nothing, but every rank must give the same options.
---@param options rille.PlanOptions
---@return rille.ContextPlan
function Context:plan(options)
  check.self(self, Context, "plan")
  return Plan.new(self, options)
end

return Context
