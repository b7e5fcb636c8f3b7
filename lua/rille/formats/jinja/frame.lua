--- What the compiler knows about one scope: the template itself, one turn of a loop, a macro or a block.
local limits = require("rille.formats.jinja.limits")
local values = require("rille.formats.jinja.values")

local frame = {}

--- A scope while rendering: variables by name, and the enclosing scope at 1.
---@alias rille.template.Scope table

---@class rille.template.Frame
---@field parent rille.template.Frame?
---@field level integer how many frames enclose this one
---@field depth integer how many tags and expressions enclose the node being compiled
---@field branches integer how many of those are conditions
---@field outer_branches integer how many of the conditions enclose the whole frame
---@field in_loop boolean whether `break` has a loop to leave
---@field is_set_first table<string, boolean> for each name used here, whether it is surely set before it is read
---@field read_within table<string, true> the names that enclosed frames read
---@field hidden string[]?
local Frame = {}
Frame.__index = Frame

---@param parent? rille.template.Frame
---@param in_loop? boolean as in the parent if left out
---@return rille.template.Frame
function frame.new(parent, in_loop)
  local outer = parent or { level = -1, depth = 0, branches = 0, in_loop = false }
  if outer.level >= limits.SCOPES then
    limits.fail("loops, macros or blocks are nested more than %d levels deep", limits.SCOPES)
  end
  return setmetatable({
    parent = parent,
    level = outer.level + 1,
    depth = outer.depth,
    branches = outer.branches,
    outer_branches = outer.branches,
    in_loop = in_loop == nil and outer.in_loop or in_loop == true,
    is_set_first = {},
    read_within = {},
  }, Frame)
end

---@param name string
function Frame:note_read(name)
  self.is_set_first[name] = self.is_set_first[name] or false
  local outer = self.parent
  while outer do
    outer.read_within[name] = true
    outer = outer.parent
  end
end

---@param name string
function Frame:note_set(name)
  if self.is_set_first[name] == nil then
    self.is_set_first[name] = self.branches == self.outer_branches
  end
end

--- In Jinja, a scope that sets a name before reading it never asks the caller for it. The loops and macros within
--- find the name undefined until it is set, even if the caller gave a value.
---@return string[]
function Frame:hidden_names()
  local hidden = {}
  for name in pairs(self.read_within) do
    local outer = self.parent
    while outer and outer.is_set_first[name] == nil do
      outer = outer.parent
    end
    if self.is_set_first[name] and not outer then
      table.insert(hidden, name)
    end
  end
  return hidden
end

--- A new scope for this frame. Only for use once the whole template is compiled.
---@param outer rille.template.Scope
---@return rille.template.Scope
function Frame:open(outer)
  self.hidden = self.hidden or self:hidden_names()
  local scope = { outer }
  limits.items(1 + #self.hidden)
  for _, name in ipairs(self.hidden) do
    scope[name] = values.undefined(name)
  end
  return scope
end

--- Compiles a node with its entry in `compilers`, one level further in.
---@param compilers table<string, fun(node: rille.template.Node, frame: rille.template.Frame): function>
---@param node rille.template.Node
---@return function
function Frame:compile(compilers, node)
  limits.line = node.line
  self.depth = self.depth + 1
  if self.depth > limits.NESTING then
    limits.fail("tags or expressions are nested more than %d levels deep", limits.NESTING)
  end
  local compiled = compilers[node.type](node, self)
  self.depth = self.depth - 1
  return compiled
end

return frame
