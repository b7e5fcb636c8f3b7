--- Patterns of paths, as in a shell: `*`, `?` and `[a-z]` within a name, and `**` for any number of folders.
local ffi = require("ffi")
local fs = require("rille.base.fs")

ffi.cdef("int fnmatch(const char *pattern, const char *name, int flags);")

local glob = {}

--- A wildcard does not match a dot that starts a name.
local FNM_PERIOD = 4

---@param text string
---@return boolean
function glob.is_pattern(text)
  return text:find("[*?[]") ~= nil
end

---@param path string
---@return string[]
local function split(path)
  local names = {}
  for name in path:gmatch("[^/]+") do
    if name ~= "." then
      table.insert(names, name)
    end
  end
  return names
end

---@param steps string[]
---@param names string[]
---@return boolean
local function matches(steps, names)
  local reached = { [0] = true } -- the numbers of names that the steps so far can stand for
  for i, step in ipairs(steps) do
    local following = {}
    for count = 0, #names do
      local goes_on = reached[count - 1] or step == "**" and following[count - 1]
      following[count] = goes_on and ffi.C.fnmatch(step, names[count], FNM_PERIOD) == 0
        or step == "**" and i < #steps and reached[count]
    end
    reached = following
  end
  return reached[#names] == true
end

--- Those of the paths that match, in their order.
---@param pattern string
---@param paths string[]
---@return string[]
function glob.filter(pattern, paths)
  local steps, found = split(pattern), {}
  for _, path in ipairs(paths) do
    if matches(steps, split(path)) then
      table.insert(found, path)
    end
  end
  return found
end

--- The paths within a folder, sorted, of all that is not a folder or in a hidden one. Broken links are among them.
---@param folder string with its closing slash; empty for the working folder
---@param steps? string[] of a pattern; folders that it cannot match are not entered
---@return string[]
function glob.walk(folder, steps)
  steps = steps or { "**" }
  local paths, open = {}, {}
  local function visit(within, at)
    local is_deep = steps[at] == "**"
    local place = folder .. within == "" and "." or folder .. within
    local real = fs.real_path(place)
    if not real or open[real] then -- a link may lead back to where it is
      return
    end
    open[real] = true
    for _, name in ipairs(fs.list(place)) do
      if fs.kind(folder .. within .. name) ~= "directory" then
        table.insert(paths, within .. name)
      elseif (is_deep or at < #steps) and ffi.C.fnmatch(steps[at], name, FNM_PERIOD) == 0 then
        visit(within .. name .. "/", is_deep and at or at + 1)
      end
    end
    open[real] = nil
  end
  visit("", 1)
  table.sort(paths)
  return paths
end

--- The files that match, sorted. The folders with which the pattern starts are taken as they are, if they exist.
---@param pattern string
---@return string[]
function glob.find(pattern)
  local folder, rest = pattern:match("^(/*)(.*)$")
  for step in rest:gmatch("[^/]+/+") do
    if fs.kind(folder .. step) ~= "directory" then
      break
    end
    folder, rest = folder .. step, rest:sub(#step + 1)
  end
  local paths = glob.filter(rest, glob.walk(folder, split(rest)))
  for i, path in ipairs(paths) do
    paths[i] = folder .. path
  end
  return paths
end

return glob
