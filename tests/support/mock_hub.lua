-- A hub on 127.0.0.1 with one model, "org/model", which is also the data set "org/data". A second server is its store
-- for large files.
local digest = require("rille.base.digest")
local http_server = require("support.http_server")
local json = require("rille.base.json")

local mock_hub = { FIRST = ("a"):rep(40), SECOND = ("b"):rep(40) }

local PAGE_SIZE = 3

local function is_large(name)
  return name:match("%.safetensors$") or name:match("%.parquet$")
end

local function unescaped(text)
  return (text:gsub("%%(%x%x)", function(code)
    return string.char(tonumber(code, 16))
  end))
end

-- As git names a small file, or as Git LFS names a large one.
function mock_hub.etag(text, name)
  if name and is_large(name) then
    return digest.of("sha256", text)
  end
  return digest.of("sha1", "blob " .. #text .. "\0" .. text)
end

local function content(request, text, headers)
  local first = tonumber((request.headers.range or ""):match("^bytes=(%d+)%-$"))
  if not first then
    return { headers = headers, body = text }
  end
  headers["Content-Range"] = ("bytes %d-%d/%d"):format(first, #text - 1, #text)
  return { status = 206, headers = headers, body = text:sub(first + 1) }
end

-- What the API says of the files and folders in `folder`, which is empty or has its closing slash.
local function entries(files, folder, is_recursive)
  local list, seen = json.array(), {}
  for _, name in ipairs(json.keys(files)) do
    for stop in (name .. "/"):gmatch("()/") do
      local path, text = name:sub(1, stop - 1), files[name]
      local is_within = path:sub(1, #folder) == folder and (is_recursive or not path:find("/", #folder + 1))
      if is_within and not seen[path] then
        seen[path] = true
        local entry = { type = "directory", path = path, oid = mock_hub.etag(path), size = 0 }
        if path == name then
          entry.type, entry.oid, entry.size = "file", mock_hub.etag(text), #text
          entry.lfs = is_large(name) and { oid = mock_hub.etag(text, name), size = #text, pointerSize = 130 } or nil
        end
        table.insert(list, entry)
      end
    end
  end
  return list
end

-- The calls that datasets makes: a revision's commit, listings in pages, and single paths.
local function api(hub, request, call, commit, folder)
  local files = hub.commits[commit]
  if call == "tree" then
    local list = entries(files, folder, request.path:lower():find("recursive=true"))
    local first, headers = tonumber(request.path:match("cursor=(%d+)") or 1), {}
    if list[first + PAGE_SIZE] then
      local path = request.path:gsub("&cursor=%d+", "")
      headers.Link = ('<%s%s&cursor=%d>; rel="next"'):format(hub.server.url, path, first + PAGE_SIZE)
    elseif not list[1] then
      return { status = 404, headers = { ["X-Error-Code"] = "EntryNotFound" } }
    end
    return { headers = headers, body = json.encode({ unpack(list, first, math.min(#list, first + PAGE_SIZE - 1)) }) }
  elseif call == "paths-info" then
    local found = json.array()
    for _, entry in ipairs(entries(files, "", true)) do
      if ("&" .. unescaped(request.body:gsub("+", " ")) .. "&"):find("&paths=" .. entry.path .. "&", 1, true) then
        table.insert(found, entry)
      end
    end
    return { body = json.encode(found) }
  end
  return { body = json.encode({ id = "org/data", sha = commit }) }
end

-- As on the real hub, large files redirect to the store and *.txt to a relative address; the rest come directly.
-- Fields to change: commits (commit -> name -> text), main, refs (other revisions -> commit), and
-- alter(request, reply), which returns the reply to send.
function mock_hub.start(files)
  local hub = { commits = { [mock_hub.FIRST] = files }, main = mock_hub.FIRST, refs = {} }
  local function serve(answer)
    return http_server.start(function(request, later)
      local reply = answer(request)
      if hub.alter then
        return hub.alter(request, reply, later)
      end
      return reply
    end)
  end
  local function stored(request)
    local commit, name = request.path:match("^/stored/(%x+)/(.*)$")
    return commit and content(request, hub.commits[commit][unescaped(name)], { ETag = '"store/own+name"' })
  end

  hub.store = serve(stored)
  hub.server = serve(function(request)
    local path = request.path:gsub("^/datasets/org/data/", "/org/model/")
    local revision, name = path:match("^/org/model/resolve/([^/]+)/(.*)$")
    local call, asked, folder = path:match("^/api/datasets/org/data%f[/?%z]/?([%w-]*)/?([^/?]*)/?([^?]*)")
    revision = revision or asked == "" and "main" or asked
    local commit = revision == "main" and hub.main or revision and hub.refs[revision:gsub("%%2F", "/")] or revision
    if not hub.commits[commit] then
      local code = revision and "RevisionNotFound" or "RepoNotFound"
      return stored(request) or { status = revision and 404 or 401, headers = { ["X-Error-Code"] = code } }
    elseif call then
      return api(hub, request, call, commit, folder == "" and "" or unescaped(folder) .. "/")
    end
    local text, headers = hub.commits[commit][unescaped(name)], { ["X-Repo-Commit"] = commit }
    if not text then
      headers["X-Error-Code"] = "EntryNotFound"
      return { status = 404, headers = headers }
    end
    local etag, location = '"' .. mock_hub.etag(text, name) .. '"', ("/stored/%s/%s"):format(commit, name)
    if is_large(name) then
      headers["X-Linked-Etag"], headers["X-Linked-Size"], headers.Location = etag, #text, hub.store.url .. location
      return { status = 302, headers = headers, body = "Found" }
    elseif name:match("%.txt$") then
      headers["X-Linked-Etag"], headers.Location = etag, location
      return { status = 307, headers = headers, body = "Moved" }
    end
    headers.ETag = "W/" .. etag
    return content(request, text, headers)
  end)

  function hub.close()
    hub.server.close()
    hub.store.close()
  end
  return hub
end

return mock_hub
