--- Files and folders. Every failure raises a message with the path and the cause.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local uv = require("luv")

ffi.cdef("int close(int descriptor);")

local fs = {}

--- The path to give the system. A run in the background keeps to the working folder in which it started, since the
--- application may move on.
---@param path string
---@return string
function fs.locate(path)
  local folder = async._shared().folder
  return folder and path:find("^[^/]") and folder .. "/" .. path or path
end
local locate = fs.locate

--- The folder from which relative paths count.
---@return string
function fs.working_folder()
  return async._shared().folder or assert(uv.cwd())
end

--- The absolute path, through no link; nil where nothing is.
---@param path string
---@return string?
function fs.real_path(path)
  return (uv.fs_realpath(locate(path)))
end

--- Returns `result`, or raises libuv's or the C library's message in our form.
---@generic T
---@param action string
---@param path string
---@param result T?
---@param message? string
---@return T
local function need(action, path, result, message)
  if not result then
    local cause = tostring(message)
    errors.raise("cannot %s %s: %s", action, path, cause:match("^%u+: ([^:]+)") or cause:match("([^: ][^:]*)$"))
  end
  return result
end

--- "file", "directory", another of libuv's kinds, or nil where nothing is. Follows links.
---@param path string
---@return string?
function fs.kind(path)
  local status = uv.fs_stat(locate(path))
  return status and status.type
end

---@param path string
---@return string
function fs.read(path)
  local file = need("read", path, io.open(locate(path), "rb"))
  local text, message = file:read("*a")
  file:close()
  return need("read", path, text, message)
end

--- Calls `use` with the open file's descriptor, and closes it whatever happens.
---@param path string
---@param flags "r"|"r+"|"w"
---@param use fun(descriptor: integer)
function fs.with_descriptor(path, flags, use)
  local descriptor = need(flags == "r" and "read" or "write", path, uv.fs_open(locate(path), flags, tonumber("666", 8)))
  errors.finally(function()
    uv.fs_close(descriptor)
  end, use, descriptor)
end

--- A pointer to a descriptor for reading.
---@param path string
---@return any
function fs.open_until_collected(path)
  local descriptor = ffi.new("int[1]", need("read", path, uv.fs_open(locate(path), "r", 0)))
  return ffi.gc(descriptor, function(own)
    ffi.C.close(own[0])
  end)
end

--- Calls `use` with the descriptor of a file that has no name, and holds these bytes of another.
---@param path string
---@param offset integer
---@param bytes integer
---@param use fun(descriptor: integer)
function fs.with_private_copy(path, offset, bytes, use)
  local folder = os.getenv("TMPDIR") or "/var/tmp" -- /tmp is often in memory
  local what = ("%s to %s (TMPDIR)"):format(path, folder)
  local copy, name = uv.fs_mkstemp(folder .. "/rille-XXXXXX")
  need("copy", what, copy, name)
  uv.fs_unlink(name --[[@as string]])
  local function copy_and_use(source)
    local done = 0
    while done < bytes do
      local sent = need("copy", what, uv.fs_sendfile(copy --[[@as integer]], source, offset + done, bytes - done))
      done = done + need("copy", what, sent > 0 and sent or nil, "the file ends too soon")
    end
    use(copy --[[@as integer]])
  end
  errors.finally(function()
    uv.fs_close(copy --[[@as integer]])
  end, fs.with_descriptor, path, "r", copy_and_use)
end

--- Forces a file's bytes, or a folder's entries, to the disk.
---@param path string
function fs.sync(path)
  fs.with_descriptor(path, "r", function(descriptor)
    need("write", path, uv.fs_fsync(descriptor))
  end)
end

--- 0 where nothing is.
---@param path string
---@return integer
function fs.size(path)
  local status = uv.fs_stat(locate(path))
  return status and status.size or 0
end

--- Cuts a file down to `size` bytes, if it has more.
---@param path string
---@param size integer
function fs.truncate(path, size)
  if fs.size(path) > size then
    fs.with_descriptor(path, "r+", function(descriptor)
      need("write", path, uv.fs_ftruncate(descriptor, size))
    end)
  end
end

---@param path string
---@param mode "wb"|"ab"
---@param text string
local function put(path, mode, text)
  local file = need("write", path, io.open(locate(path), mode))
  local written, message = file:write(text)
  local closed, close_message = file:close()
  need("write", path, written and closed, message or close_message)
end

---@param path string
---@param text string
function fs.append(path, text)
  put(path, "ab", text)
end

---@param from string
---@param to string
function fs.rename(from, to)
  need("rename", from, uv.fs_rename(locate(from), locate(to)))
end

--- Has `make` write a file or a folder under another name, and then gives it this one: a reader sees the old or the
--- new, never a part. If `make` fails, the old one stays.
---@param path string
---@param make fun(partial: string)
function fs.replace(path, make)
  local folder, name = path:match("^(.-)([^/]*)$")
  local partial = ("%s.%s.partial"):format(folder, name)
  fs.remove(partial)
  local ok, err = xpcall(function()
    make(partial)
    fs.sync(partial)
    if fs.kind(partial) == "directory" then
      fs.discard(path) -- a folder cannot be renamed over another
    end
    fs.rename(partial, path)
  end, errors.trace)
  if not ok then
    pcall(fs.remove, partial)
    error(err, 0)
  end
  fs.sync(folder == "" and "." or folder)
end

--- Removes a folder so that, whenever the process dies, no part of it is left under its name.
---@param path string
function fs.discard(path)
  if fs.kind(path) then
    local doomed = path:gsub("[^/]+$", ".discarded")
    fs.remove(doomed)
    fs.rename(path, doomed)
    fs.remove(doomed)
  end
end

--- Replaces a file's text in one step.
---@param path string
---@param text string
function fs.write(path, text)
  fs.replace(path, function(partial)
    put(partial, "wb", text)
  end)
end

--- Makes the folder and any missing parents.
---@param path string
function fs.make_folder(path)
  if fs.kind(path) == "directory" then
    return
  end
  local parent = path:match("^(.*[^/])/+[^/]+/*$")
  if parent then
    fs.make_folder(parent)
  end
  local ok, message = uv.fs_mkdir(locate(path), tonumber("777", 8))
  need("make the folder", path, ok or fs.kind(path) == "directory", message)
end

--- The names in a folder, sorted.
---@param path string
---@return string[]
function fs.list(path)
  local names = {}
  for name in uv.fs_scandir_next, need("list", path, uv.fs_scandir(locate(path))) do
    names[#names + 1] = name
  end
  table.sort(names)
  return names
end

--- The same, or none where there is no such folder.
---@param path string
---@return string[]
function fs.list_if_there(path)
  return fs.kind(path) == "directory" and fs.list(path) or {}
end

--- Removes a file or a whole folder, if it is there. Does not follow links.
---@param path string
function fs.remove(path)
  local status = uv.fs_lstat(locate(path))
  if not status then
    return
  end
  if status.type == "directory" then
    for _, name in ipairs(fs.list(path)) do
      fs.remove(path .. "/" .. name)
    end
    need("remove", path, uv.fs_rmdir(locate(path)))
  else
    need("remove", path, uv.fs_unlink(locate(path)))
  end
end

--- Runs a file of Lua source, and gives what `pcall` does; a file that does not compile is a failure too.
---@param path string
---@param globals? table
---@return boolean ok
---@return any result
function fs.run_lua(path, globals)
  local chunk, message = load(fs.read(path), "@" .. path, "t", globals or _G)
  if not chunk then
    return false, message
  end
  return pcall(chunk)
end

return fs
