--- Drawing tokens from logits.
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")

local sampling = {}

local GREEDY_BELOW, UNIFORM_FROM = 1e-6, 1e30

local sample = kernels.get("sample")

---@class rille.SamplingOptions
---@field temperature? number 1 by default; below 1e-6 is greedy
---@field top_p? number after top-k, a token stays if the mass before it is below this; 1 by default
---@field top_k? integer draw from this many likeliest tokens; 0, the default, is no limit
---@field min_p? number after top-p, a token stays if it has this share of the largest probability; 0 by default
---@field seed? integer

---@class rille.SampleOptions: rille.SamplingOptions
---@field stream? integer another sequence of the same seed

---@class rille.Sampling
---@field temperature number 0 when greedy
---@field scoring_temperature number what log-probs are computed at: 1 when greedy
---@field top_p number
---@field top_k integer
---@field min_p number

--- The checked settings, with their defaults.
---@param options rille.SamplingOptions
---@param what string
---@return rille.Sampling
function sampling.settings(options, what)
  local temperature = check.number(options.temperature or 1, what .. ": temperature", 0)
  temperature = math.min(temperature, UNIFORM_FROM)
  local top_p = check.number(options.top_p or 1, what .. ": top_p", 0, 1)
  if top_p == 0 then
    errors.raise("%s: top_p must be above 0 (1 keeps every token)", what)
  end
  return {
    temperature = temperature < GREEDY_BELOW and 0 or temperature,
    scoring_temperature = temperature < GREEDY_BELOW and 1 or temperature,
    top_p = top_p,
    top_k = check.integer(options.top_k or 0, what .. ": top_k", 0, 2 ^ 31 - 1),
    min_p = check.number(options.min_p or 0, what .. ": min_p", 0, 1),
  }
end

--- Draws an id from each row of logits: [B, V] gives i32 [B, 1]. Each row has a random stream of its own.
---@param logits rille.Tensor
---@param options? rille.SampleOptions
---@return rille.Tensor
function sampling.sample(logits, options)
  options = check.options(options, { "temperature", "top_p", "top_k", "min_p", "seed", "stream" }, "sample")
  local settings = sampling.settings(options, "sample")
  if #handle.checked(logits, "sample: logits")._shape ~= 2 then
    errors.raise("sample: logits must be [B, V], got %s", handle.describe(logits))
  end
  local seed, stream = create.random_stream(options, "sample")
  return scope(function()
    local rows = { logits._shape[1] }
    local streams = {}
    local place = logits._device
    for row = 1, rows[1] do
      streams[row] = { seed, 0, 0, row, stream }
    end
    local ids = sample(
      raw.contiguous(logits, "f32"),
      raw.full(settings.temperature, rows, "f32", place),
      raw.full(settings.top_p, rows, "f32", place),
      raw.full(settings.top_k, rows, "i32", place),
      raw.full(settings.min_p, rows, "f32", place),
      create.tensor(streams, { dtype = "i64", device = place }):reshape({ rows[1], 5 })
    )
    return handle.view(ids, { rows[1], 1 })
  end)
end

return sampling
