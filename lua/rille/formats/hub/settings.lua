--- The environment variables that Hugging Face's own tools read. They are read at each use.
local address = require("rille.base.http.address")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local http = require("rille.base.http")
local uv = require("luv")

local settings = {}

local TRUE = { ["1"] = true, on = true, yes = true, ["true"] = true }
local STALL_SECONDS = 30

---@return string
local function user_home()
  return uv.os_homedir() or "."
end

--- The first of these variables that is set, with a leading ~ expanded.
---@param ... string
---@return string?
local function path_variable(...)
  local path = http.variable(...)
  return path and (path == "~" or path:sub(1, 2) == "~/") and user_home() .. path:sub(2) or path
end

---@return string
local function home()
  return path_variable("HF_HOME") or (path_variable("XDG_CACHE_HOME") or user_home() .. "/.cache") .. "/huggingface"
end

---@return string
function settings.cache()
  return path_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or home() .. "/hub"
end

--- Where `datasets` keeps what it has made of the hub's files.
---@return string
function settings.datasets_cache()
  return path_variable("HF_DATASETS_CACHE") or home() .. "/datasets"
end

---@return boolean
function settings.is_offline()
  return TRUE[(http.variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE") or ""):lower()] == true
end

--- Without a closing slash.
---@return string
---@return rille.http.Address
function settings.endpoint()
  local endpoint = (http.variable("HF_ENDPOINT") or "https://huggingface.co"):gsub("/+$", "")
  local parts = address.parse_unambiguous(endpoint)
  if not parts then
    errors.raise("HF_ENDPOINT must start with https:// or http://, and be well-formed; %s", address.ADVICE)
  end
  ---@cast parts -nil
  return endpoint, parts
end

---@return string? token
---@return string? place the variable or the file that it is from
function settings.token()
  local variable = http.variable("HF_TOKEN") and "HF_TOKEN" or "HUGGING_FACE_HUB_TOKEN"
  local path = path_variable("HF_TOKEN_PATH") or home() .. "/token"
  local given = http.variable(variable)
  local place = given and variable or path
  local text = given or fs.kind(path) == "file" and fs.read(path) or ""
  local token = text:match("^%s*([!-~]*)%s*$")
  if not token then
    errors.raise("%s must hold just the token, with no spaces or line breaks in it", place)
  elseif token ~= "" then
    return token, place
  end
end

--- How many seconds a request may go without a byte. A slow mirror may need more than the default.
---@return number
function settings.stall()
  local longest = STALL_SECONDS
  for _, name in ipairs({ "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT" }) do
    longest = math.max(longest, tonumber(os.getenv(name) or "") or 0)
  end
  return math.min(longest, 24 * 3600) -- people set these to huge values to mean "never"
end

return settings
