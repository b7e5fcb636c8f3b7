--- The half of an image autoencoder that turns latents into pictures.
local Weights = require("rille.models.weights")
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local deferred = require("rille.tensor.deferred")
local diffusers = require("rille.models.image.diffusers")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local image = require("rille.formats.image")
local lora = require("rille.models.lora")
local new_class = require("rille.models.base")
local scope = require("rille.tensor.scope")

--- The half of an image autoencoder that turns latents into pictures.
---@class rille.Decoder: rille.BaseModel
---@field _network rille.DecoderNetwork
local Decoder = new_class("decoder")

--- As diffusers' `decode`: values [B, colours, H, W], from -1 to 1.
---@param z rille.Tensor [B, channels, h, w]
---@return rille.Tensor
function Decoder:decode(z)
  check.self(self, Decoder, "decode")
  if #handle.checked(z, "decode: the latents")._shape ~= 4 or z._shape[2] ~= self._network.channels then
    errors.raise("decode: the latents must be [B, %d, h, w], got %s", self._network.channels, handle.describe(z))
  end
  return self._lock:read(scope, function()
    return self._network.decode(z:permute({ 1, 3, 4, 2 }):to(self.dtype)):permute({ 1, 4, 2, 3 })
  end)
end

--- The pictures [B, H, W, colours] of latents as a flow model has them, which are scaled and shifted.
---@param latents rille.Tensor [B, channels, h, w]
---@return rille.Tensor
function Decoder:pictures(latents)
  check.self(self, Decoder, "pictures")
  handle.checked(latents, "pictures: the latents")
  return autograd.no_grad(scope, function()
    return image.from_values(self:decode(latents / self._network.scaling + self._network.shift))
  end)
end

--- Writes a folder that Rille and diffusers load. The encoder is copied from the files that the model came from.
---@param folder string
---@param options? { shard_bytes: number? }
function Decoder:save(folder, options)
  check.self(self, Decoder, "save")
  local weights = lora.merged(self)
  local stored = self._source.folder and Weights.open(self._source, diffusers.STEM, self.dtype, "cpu").unread or {}
  for name, file in pairs(stored) do
    local tensor = not weights[name] and file:read(name, "cpu") -- now, since the file may be among those replaced
    if tensor then
      weights[name] = deferred.new(tensor._shape, self.dtype, function()
        return tensor:to(self.dtype)
      end)
    end
  end
  diffusers.save(self.config, weights, folder, options)
end

return Decoder
