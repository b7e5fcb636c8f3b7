--- How a flow model's tokens become images of a given size: through a decoder, or as patches of pixels.
local errors = require("rille.base.errors")
local image = require("rille.formats.image")
local patches = require("rille.models.image.patches")
local scope = require("rille.tensor.scope")

---@class rille.Canvas
---@field tokens integer of an image
---@field features integer of a token
---@field ids rille.Tensor the tokens' positions
---@field package decoder? rille.Decoder
---@field package patch integer
---@field package height integer of the latents, as is `width`
---@field package width integer
local Canvas = {}
Canvas.__index = Canvas

--- The side of the square patches that have this many features.
---@param model rille.FlowModel
---@param decoder? rille.Decoder
---@return integer
local function patch_of(model, decoder)
  local sizes = model._network.sizes
  if sizes.velocity ~= sizes.latents then
    local text = "%s takes %d features and gives %d, so it needs an input image; only text-to-image models train"
    errors.raise(text, model._name, sizes.latents, sizes.velocity)
  end
  for _, channels in ipairs(decoder and { decoder._network.channels } or { 1, 3 }) do
    if math.sqrt(sizes.latents / channels) % 1 == 0 then
      return math.sqrt(sizes.latents / channels)
    end
  end
  local what = decoder and ("the %d channels of %s"):format(decoder._network.channels, decoder._name)
  errors.raise("the %d features of %s are no square patch of %s", sizes.latents, model._name, what or "1 or 3 colours")
  return 0
end

---@param model rille.FlowModel
---@param decoder? rille.Decoder
---@param height integer in pixels, as is `width`
---@param width integer
---@return rille.Canvas
function Canvas.new(model, decoder, height, width)
  local patch = patch_of(model, decoder)
  local enlargement = decoder and decoder._network.enlargement or 1
  local colours = decoder and decoder._network.colours or 1
  local side = patch * enlargement
  if height % side ~= 0 or width % side ~= 0 then
    local text = "--height %d and --width %d must be multiples of %d, the pixels that a token spans"
    errors.usage(text, height, width, side)
  elseif colours ~= 1 and colours ~= 3 then
    errors.raise("the decoder gives %d channels, where an image has 1 or 3", colours)
  end
  local fields = { decoder = decoder, patch = patch, height = height / enlargement, width = width / enlargement }
  fields.tokens = height * width / side ^ 2
  fields.features = model._network.sizes.latents
  fields.ids = patches.ids(height / side, width / side):keep()
  return setmetatable(fields, Canvas)
end

--- On the CPU.
---@param tokens rille.Tensor [B, tokens, features]
---@return rille.Tensor images u8 [B, H, W, colours]
function Canvas:images(tokens)
  return scope(function()
    local latents = patches.unpack(tokens, self.height, self.width, self.patch)
    return (self.decoder and self.decoder:pictures(latents) or image.from_values(latents)):to("cpu")
  end)
end

return Canvas
