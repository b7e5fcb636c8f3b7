--- A reward that a server gives. Nothing that the server sends is trusted, and no message shows more of the URL than
--- its host and port.
local Throttle = require("rille.train.rewards.throttle")
local address = require("rille.base.http.address")
local async = require("rille.base.async")
local base64 = require("rille.base.digest").base64
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local http = require("rille.base.http")
local json = require("rille.base.json")
local utf8 = require("rille.base.utf8")

local url = {}

local REPLY_LIMIT, BYTES_QUOTED = 2 ^ 20, 100
local HEADERS = { ["content-type"] = "application/json", accept = "application/json" }
local BUSY = { [408] = true, [429] = true }
local WRONG_DOOR = { [401] = true, [403] = true, [404] = true, [405] = true, [501] = true }

--- The start of a reply, as printable ASCII on one line. Servers echo requests in more encodings than can be searched
--- for, so nothing is quoted where the request may carry a secret. The path is left out even where it is plain.
---@param body string
---@param words? string[] from `address.plain_words`
---@return string
local function quoted(body, words)
  if body == "" or not words then
    return ""
  end
  local start = body:sub(1, 2 * BYTES_QUOTED):gsub("[%w_]+", function(word)
    for _, hidden in ipairs(words) do
      if word:lower():gsub("^2f", "") == hidden then -- as in %2Fscore
        return "..."
      end
    end
  end)
  start = start:sub(1, BYTES_QUOTED):gsub("%s+", " "):gsub("[^ -~]", "?")
  return (" (%s%s)"):format(start, #body > BYTES_QUOTED and "..." or "")
end

---@param reply rille.http.Reply
---@param words? string[]
---@return rille.RewardFailure
local function bad_status(reply, words)
  local status = reply.status
  local is_redirect = status >= 300 and status < 400
  local detail = is_redirect and ", a redirect, which is not followed" or quoted(reply.body, words)
  return {
    kind = "status " .. status,
    cause = ("answered with status %d%s"):format(status, detail),
    is_final = status < 500 and not BUSY[status],
    suggests_wrong_url = is_redirect or WRONG_DOOR[status],
    retry_after = (status == 429 or status == 503) and http.retry_after(reply) or nil,
  }
end

---@param failure rille.http.Failure
---@return rille.RewardFailure
local function no_reply(failure)
  local is_unreachable = failure.kind == "unreachable"
  local message = failure.message:gsub("[^ -~]", "?")
  return {
    kind = failure.kind,
    cause = ("%s (%s)"):format(is_unreachable and "cannot be reached" or "gave no usable reply", message),
    is_final = failure.kind == "refused",
    suggests_wrong_url = is_unreachable,
  }
end

---@param body string
---@param words? string[]
---@return number?
---@return rille.RewardFailure?
local function reward_in(body, words)
  local is_json, answer = pcall(json.decode, body)
  local cause
  if not is_json then
    cause = "sent a reply that is not JSON"
  elseif type(answer) ~= "table" or answer.reward == nil then
    cause = 'sent JSON with no "reward" key'
  elseif type(answer.reward) == "number" and check.is_finite(answer.reward) then
    return answer.reward
  elseif answer.reward == json.null then
    return nil
  else
    cause = 'sent a "reward" that is not a finite number or null'
  end
  return nil, { kind = cause, cause = cause .. quoted(body, words) }
end

---@param sample rille.RewardInput
---@return string
local function encode(sample)
  if sample.picture then
    return json.encode({
      png = base64(require("rille.formats.image").png(sample.picture)),
      prompt = sample.prompt,
      row = sample.row,
    })
  end
  json.array(sample.tokens)
  for _, turn in ipairs(sample.turns and json.array(sample.turns) or {}) do
    turn.text = turn.text and utf8.repair(turn.text) -- a tool may give any bytes
  end
  return json.encode(sample)
end

---@param text string the URL
---@param number? integer its place among several rewards, which tells two on one server apart
---@return rille.Reward
function url.reward(text, number)
  local parts = address.parse_unambiguous(text)
  if not parts then
    local message = "--reward is not a file that exists, FILE.py:NAME, or a well-formed HTTP or HTTPS URL; in one, %s"
    errors.usage(message, address.ADVICE)
  end
  ---@cast parts rille.http.Address
  local direct = address.is_loopback(parts.host)
  local has_proxy_password = not direct and (http.proxy(parts.scheme) or ""):find("@")
  local words = not has_proxy_password and address.plain_words(parts) or nil

  local function score(sample)
    -- An episode's result may be a NaN that the model's output led to, so this is a failure and not an error.
    local encodes, body = pcall(encode, sample)
    if not encodes then
      return nil, { kind = "unsendable", cause = ("cannot be sent the sample (%s)"):format(body), is_final = true }
    end
    local request = { body = body, headers = HEADERS, limit = REPLY_LIMIT, stall = 0, direct = direct }
    local reply, failure = async.request(text, request)
    if not reply then
      return nil, no_reply(assert(failure))
    elseif reply.status < 200 or reply.status >= 300 then
      return nil, bad_status(reply, words)
    end
    return reward_in(reply.body, words)
  end
  local name = number and ("%s (number %d)"):format(parts.shown, number) or parts.shown
  -- Metrics are passed around, and a curve should go on when its server moves, so the label has no part of the URL.
  return { name = name, label = "url", score = score, throttle = Throttle.new(name) }
end

return url
