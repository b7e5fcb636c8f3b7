--- What `state` methods give, and how `load_state` methods read it.
local errors = require("rille.base.errors")
local shapes = require("rille.tensor.shapes")

local saved = {}

--- Stands for a tensor that `safetensors.save` makes when its turn comes, and frees after writing it.
---@class rille.DeferredTensor
---@field _shape integer[]
---@field _dtype rille.Dtype
---@field _count integer
---@field make fun(): rille.Tensor
local Deferred = {}

---@param shape integer[]
---@param dtype rille.Dtype
---@param make fun(): rille.Tensor
---@return rille.DeferredTensor
function saved.deferred(shape, dtype, make)
  return setmetatable({ _shape = shape, _dtype = dtype, _count = shapes.count(shape), make = make }, Deferred)
end

---@param entry any
---@return boolean
function saved.is_deferred(entry)
  return getmetatable(entry) == Deferred
end

---@param entry rille.Tensor|rille.DeferredTensor
---@return rille.Tensor
function saved.made(entry)
  return saved.is_deferred(entry) and entry.make() or entry --[[@as rille.Tensor]]
end

--- What `state` gave, or a function from a name to a new tensor, which lets a file be read one tensor at a time.
---@alias rille.Saved table<string, rille.Tensor>|fun(name: string): rille.Tensor?

---@param source rille.Saved
---@param name string
---@return rille.Tensor?
function saved.find(source, name)
  return type(source) == "function" and source(name) or type(source) == "table" and source[name] or nil
end

--- A function that gives the tensor of a name and a shape.
---@param source rille.Saved
---@param complaint string with a %s for what is missing
---@return fun(name: string, shape: integer[]): rille.Tensor
function saved.fetcher(source, complaint)
  return function(name, shape)
    local tensor = saved.find(source, name)
    if not tensor or not shapes.equal(tensor._shape, shape) then
      errors.raise(complaint, name .. shapes.text(shape))
    end
    return tensor --[[@as rille.Tensor]]
  end
end

return saved
