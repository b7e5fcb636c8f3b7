--- Square patches of a picture or a latent as a transformer's tokens.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local scope = require("rille.tensor.scope")
local tensors = require("rille.tensor")

local patches = {}

--- Cuts latents into square patches, which are a transformer's tokens. With p the patch's side, element [c, p·i + a,
--- p·j + b] becomes feature p²·c + p·a + b of token i·(W/p) + j.
---@param latents rille.Tensor [B, C, H, W]
---@param patch? integer 2 by default, as in FLUX
---@return rille.Tensor tokens [B, H·W/p², C·p²]
function patches.pack(latents, patch)
  local batch, channels, height, width, more = unpack(handle.checked(latents, "pack: the latents")._shape)
  patch = check.integer(patch or 2, "pack: the patch's side", 1)
  if not width or more or height % patch ~= 0 or width % patch ~= 0 then
    local text = "pack: the latents must be [B, C, H, W] with H and W multiples of %d, got %s"
    errors.raise(text, patch, handle.describe(latents))
  end
  return scope(function()
    local rows, columns = height / patch, width / patch
    local cut = latents:reshape({ batch, channels, rows, patch, columns, patch })
    return cut:permute({ 1, 3, 5, 2, 4, 6 }):reshape({ batch, rows * columns, channels * patch ^ 2 })
  end)
end

--- The inverse of `pack`, for latents of this height and width.
---@param tokens rille.Tensor
---@param height integer
---@param width integer
---@param patch? integer 2 by default
---@return rille.Tensor latents [B, C, H, W]
function patches.unpack(tokens, height, width, patch)
  local batch, count, features, more = unpack(handle.checked(tokens, "unpack: the tokens")._shape)
  patch = check.integer(patch or 2, "unpack: the patch's side", 1)
  local rows = check.integer(height, "unpack: height", 1) / patch
  local columns = check.integer(width, "unpack: width", 1) / patch
  local has_whole_patches = rows % 1 == 0 and columns % 1 == 0 and count == rows * columns
  if not features or more or not has_whole_patches or features % patch ^ 2 ~= 0 then
    local text = "unpack: %s is not [B, tokens, features] for latents of %d × %d in patches of %d"
    errors.raise(text, handle.describe(tokens), height, width, patch)
  end
  return scope(function()
    local channels = features / patch ^ 2
    local cut = tokens:reshape({ batch, rows, columns, channels, patch, patch })
    return cut:permute({ 1, 4, 2, 5, 3, 6 }):reshape({ batch, channels, height, width })
  end)
end

--- The position (0, i, j) of each token in a grid of patches.
---@param rows integer
---@param columns integer
---@return rille.Tensor ids f32 [rows · columns, 3]
function patches.ids(rows, columns)
  local ids = {}
  check.integer(rows, "image_ids: rows", 1, 2 ^ 13)
  check.integer(columns, "image_ids: columns", 1, 2 ^ 13)
  for token = 0, rows * columns - 1 do
    ids[token + 1] = { 0, math.floor(token / columns), token % columns }
  end
  return tensors.tensor(ids)
end

return patches
