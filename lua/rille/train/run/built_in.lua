--- The options of all built-in recipes, so that one config file can serve several. Each recipe runs as far as its call
--- of `run.options`, as it does for --help; so there is no second list to keep, and only a foreign key costs any time.
local host = require("rille.host")
local tables = require("rille.base.tables")

local built_in = {}

--- The `arg` of a recipe that is only asked for its options.
local PROBE = {}

---@type rille.Option[]?
local all

--- Ends a recipe that `built_in.options` runs, and hands over what it declares.
---@param arguments string[]
---@param declared rille.Option[]
function built_in.stop_if_probed(arguments, declared)
  if arguments == PROBE then
    error(declared)
  end
end

---@return string[] sorted
function built_in.names()
  local names = {}
  for path in pairs(host.files) do
    if path:find("^recipes/[%w_]+%.lua$") then
      table.insert(names, path:match("/(.*)%.lua$"))
    end
  end
  table.sort(names)
  return names
end

---@return rille.Option[]
function built_in.options()
  if not all then
    local found = {}
    for _, name in ipairs(built_in.names()) do
      local path = "recipes/" .. name .. ".lua"
      local globals = setmetatable({ arg = PROBE }, { __index = _G })
      local _, declared = pcall(assert(load(host.files[path], "=[rille] " .. path, "t", globals)))
      assert(type(declared) == "table", declared)
      tables.extend(found, declared)
    end
    all = found
  end
  return all
end

return built_in
