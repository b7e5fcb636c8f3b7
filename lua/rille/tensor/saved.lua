--- Reading what a `state` method gave, for the `load_state` methods.
local errors = require("rille.base.errors")
local shapes = require("rille.tensor.shapes")

local saved = {}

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
