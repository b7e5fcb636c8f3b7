-- A model hub on 127.0.0.1 with one model, "org/model", and a second server as its store for large files.
local digest = require("rille.base.digest")
local http_server = require("support.http_server")

local mock_hub = { FIRST = ("a"):rep(40), SECOND = ("b"):rep(40) }

-- As git names a small file, or as Git LFS names a large one.
function mock_hub.etag(text, name)
  if name and name:match("%.safetensors$") then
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

-- As on the real hub, *.safetensors redirect to the store and *.txt to a relative address; the rest come directly.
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
    return commit and content(request, hub.commits[commit][name], { ETag = '"store/own+name"' })
  end

  hub.store = serve(stored)
  hub.server = serve(function(request)
    local revision, name = request.path:match("^/org/model/resolve/([^/]+)/(.*)$")
    local commit = revision == "main" and hub.main or revision and hub.refs[revision:gsub("%%2F", "/")] or revision
    if not hub.commits[commit] then
      local code = revision and "RevisionNotFound" or "RepoNotFound"
      return stored(request) or { status = revision and 404 or 401, headers = { ["X-Error-Code"] = code } }
    end
    local text, headers = hub.commits[commit][name:gsub("%%20", " ")], { ["X-Repo-Commit"] = commit }
    if not text then
      headers["X-Error-Code"] = "EntryNotFound"
      return { status = 404, headers = headers }
    end
    local etag, location = '"' .. mock_hub.etag(text, name) .. '"', ("/stored/%s/%s"):format(commit, name)
    if name:match("%.safetensors$") then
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
