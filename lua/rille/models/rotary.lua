--- Rotary position embeddings (RoPE): a config's parameters in either spelling, and the cos and sin that they give.
local Config = require("rille.models.config")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local tensors = require("rille.tensor")

local rotary = {}

--- From positions [N] to the cos and sin that `ops.rope` takes.
---@alias rille.Rope fun(positions: rille.Tensor): rille.Tensor, rille.Tensor

--- What a rope computes, for those who must describe it to another program.
---@class rille.RopeFacts
---@field parameters rille.ModelConfig
---@field frequencies number[] of each pair
---@field amplitude? number of the cos and sin

---@type table<rille.Rope, rille.RopeFacts>
rotary.facts = setmetatable({}, { __mode = "k" })

local ORIGINAL = "original_max_position_embeddings"

---@class rille.RopeSizes
---@field width integer the elements of a head that turn
---@field positions integer the model's most
---@field is_long boolean sequences may pass the original context

--- By how much the context was extended.
---@param rope rille.ModelConfig
---@param sizes rille.RopeSizes
---@return number
local function extension(rope, sizes)
  return rope:number("factor", sizes.positions / rope:size(ORIGINAL))
end

--- A frequency of which this share is kept, and the rest slowed by the factor.
---@param frequency number
---@param kept number
---@param factor number
---@return number
local function blended(frequency, kept, factor)
  kept = math.max(0, math.min(1, kept))
  return frequency * (kept + (1 - kept) / factor)
end

--- Each type of rope gives how it changes the frequency of pair `i`, from 0, and perhaps a factor for the cos and sin.
---@type table<string, fun(rope: rille.ModelConfig, sizes: rille.RopeSizes): function, number?>
local TYPES = {}

function TYPES.default()
  return function(frequency)
    return frequency
  end
end

function TYPES.linear(rope)
  return function(frequency)
    return frequency / rope:number("factor")
  end
end

--- Pairs span the whole head, but only the fastest turn.
function TYPES.proportional(rope, sizes)
  local turning = math.floor(rope:number("partial_rotary_factor", 1) * sizes.width / 2)
  return function(frequency, i)
    return i < turning and frequency / rope:number("factor", 1) or 0
  end
end

--- Slow waves are stretched by the factor, fast ones stay, and those between are blended.
function TYPES.llama3(rope)
  local low, high = rope:number("low_freq_factor"), rope:number("high_freq_factor")
  return function(frequency)
    local turns = rope:size(ORIGINAL) * frequency / (2 * math.pi)
    return blended(frequency, (turns - low) / (high - low), rope:number("factor"))
  end
end

--- YaRN (Peng et al. 2023) blends by a pair's number, and sharpens attention.
function TYPES.yarn(rope, sizes)
  local factor = extension(rope, sizes)
  local function pair_with(key, default)
    local turns = rope:number(key, 0) > 0 and rope:number(key) or default
    return sizes.width
      * math.log(rope:size(ORIGINAL) / (turns * 2 * math.pi))
      / (2 * math.log(rope:number("rope_theta")))
  end
  local low, high = pair_with("beta_fast", 32), pair_with("beta_slow", 1)
  if rope:flag("truncate", true) then
    low, high = math.floor(low), math.ceil(high)
  end
  low, high = math.max(low, 0), math.min(high, sizes.width - 1)
  local function sharpening(weight)
    return 1 + 0.1 * weight * math.log(math.max(1, factor))
  end
  local own, common = rope:number("mscale", 0), rope:number("mscale_all_dim", 0)
  local amplitude = own * common > 0 and sharpening(own) / sharpening(common) or sharpening(1)
  return function(frequency, i)
    return blended(frequency, 1 - (i - low) / (high == low and 0.001 or high - low), factor)
  end,
    rope:number("attention_factor", amplitude)
end

--- transformers picks the factors by a batch's longest sequence. Here they are fixed, as batch invariance needs.
function TYPES.longrope(rope, sizes)
  local key = sizes.is_long and "long_factor" or "short_factor"
  local factors = rope:list(key, sizes.width / 2, check.number, 1e-9) or errors.raise("%s lacks %s", rope.place, key)
  ---@cast factors -nil
  local amplitude = math.sqrt(1 + math.log(math.max(1, extension(rope, sizes))) / math.log(rope:size(ORIGINAL)))
  return function(frequency, i)
    return frequency / factors[i + 1]
  end, rope:number("attention_factor", amplitude)
end

--- A config's own section for rope, which may have the old name.
---@param config rille.ModelConfig
---@return rille.ModelConfig
function rotary.section(config)
  local given = config:section("rope_scaling")
  if given and next(given.values) then
    return given
  end
  return config:section("rope_parameters") or Config.new(json.object(), config.place)
end

--- The `rope_parameters` that transformers makes of a section and of the keys beside it.
---@param given rille.ModelConfig
---@param config rille.ModelConfig
---@param may_be_partial? boolean the architecture can leave the end of a head unturned
---@return rille.ModelConfig
function rotary.parameters(given, config, may_be_partial)
  local key = given:get("rope_type") and "rope_type" or "type"
  given:expect(key, unpack(json.keys(TYPES)))
  given:expect("full_attention") -- parameters for each type of layer
  local values = json.decode(json.encode(given.values))
  values.rope_type = given:get(key, "default")
  values.rope_theta = given:number("rope_theta", config:number("rope_theta", 10000))
  local partial = given:number("partial_rotary_factor", config:number("partial_rotary_factor", 1))
  if partial ~= 1 then
    values.partial_rotary_factor = partial
  end
  local original = config:size(ORIGINAL, given:size(ORIGINAL, config:size("max_position_embeddings")))
  if values.rope_type == "llama3" or values.rope_type == "yarn" or values.rope_type == "longrope" then
    values[ORIGINAL] = original
  end
  local rope = Config.new(values, given.place)
  if partial > 1 or not (may_be_partial or values.rope_type == "proportional") then
    rope:expect("partial_rotary_factor", 1)
  end
  return rope
end

--- The keys for a saved config. transformers 4 and Ollama read only the old ones, and would take a theta of 10000.
---@param rope rille.ModelConfig
---@param config rille.ModelConfig
---@return table
function rotary.in_both_spellings(rope, config)
  local values = rope.values
  local keys = { rope_theta = values.rope_theta, partial_rotary_factor = values.partial_rotary_factor }
  if config:get("rope_parameters") then
    keys.rope_parameters = values
  end
  if values.rope_type == "default" then
    keys.rope_scaling = json.null
  elseif values.rope_type == "longrope" then -- whose old spelling allows no other keys
    keys.rope_scaling = config:get("rope_scaling")
  else
    keys.rope_scaling = json.decode(json.encode(values))
    keys.rope_scaling.type = values.rope_type
    keys.rope_scaling.rope_theta = nil
  end
  return keys
end

---@param rope rille.ModelConfig its parameters
---@param head_dim integer
---@param positions integer the model's most
---@param longest? integer sequence that it will get
---@param device rille.Device
---@return rille.Rope
---@return integer positions up to which it holds
function rotary.new(rope, head_dim, positions, longest, device)
  local kind, theta = rope:get("rope_type"), rope:number("rope_theta")
  local share = kind == "proportional" and 1 or rope:number("partial_rotary_factor", 1)
  local sizes = { width = math.floor(head_dim * share), positions = positions }
  sizes.is_long = kind ~= "longrope" or (longest or 0) > rope:size(ORIGINAL)
  rope:require_multiple("head_dim", sizes.width, "a pair", 2)
  local adjust, amplitude = TYPES[kind](rope, sizes)
  local values = {}
  for i = 0, sizes.width / 2 - 1 do
    values[i + 1] = adjust(theta ^ (-2 * i / sizes.width), i)
  end
  local frequencies = tensors.tensor(values, { device = device }):keep()
  local function cos_and_sin(places)
    local angles = places:unsqueeze(2) * frequencies
    if amplitude then
      return angles:cos() * amplitude, angles:sin() * amplitude
    end
    return angles:cos(), angles:sin()
  end
  rotary.facts[cos_and_sin] = { parameters = rope, frequencies = values, amplitude = amplitude }
  return cos_and_sin, sizes.is_long and positions or math.min(positions, rope:size(ORIGINAL))
end

return rotary
