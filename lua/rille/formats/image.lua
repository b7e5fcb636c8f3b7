--- `rille.image`: images, which are u8 tensors [height, width, channels] in grey, or in red, green and blue.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local fs = require("rille.base.fs")
local handle = require("rille.tensor.handle")
local native = require("rille.base.native")
local scope = require("rille.tensor.scope")
local tensors = require("rille.tensor")

local C = native.declare("image")

local image = {}

--- What JPEG can hold.
local LONGEST_SIDE = 65500

---@param picture any
---@param what string
---@return integer height
---@return integer width
---@return integer channels
local function sizes_of(picture, what)
  local height, width, channels, more = unpack(handle.checked(picture, what .. ": the picture")._shape)
  if picture._dtype ~= "u8" or more or channels ~= 1 and channels ~= 3 or picture._count == 0 then
    errors.raise("%s: a picture must be u8[height, width, 1 or 3], got %s", what, handle.describe(picture))
  elseif math.max(height, width) > LONGEST_SIDE then
    errors.raise("%s: a picture may have %d pixels a side, got %s", what, LONGEST_SIDE, handle.describe(picture))
  end
  return height, width, channels
end

---@param picture rille.Tensor
---@param what string
---@param write fun(picture: any, bytes: any): integer
---@return string
local function encoded(picture, what, write)
  local height, width, channels = sizes_of(picture, what)
  return scope(function()
    local near, bytes = picture:to("cpu"):contiguous(), ffi.new("void *[1]")
    local size = write(ffi.new("rille_pixels", handle.pointer(near), height, width, channels), bytes)
    local file = size >= 0 and ffi.string(bytes[0], size)
    C.rille_image_free(bytes[0])
    near:free()
    errors.at(what, native.check, size)
    return file
  end)
end

--- The bytes of a PNG file.
---@param picture rille.Tensor
---@return string
function image.png(picture)
  return encoded(picture, "png", function(pixels, bytes)
    return C.rille_image_png(native.host, pixels, bytes)
  end)
end

--- The bytes of a JPEG file.
---@param picture rille.Tensor
---@param quality? integer from 1 to 100; 95 by default
---@return string
function image.jpeg(picture, quality)
  quality = check.integer(quality or 95, "jpeg: quality", 1, 100)
  return encoded(picture, "jpeg", function(pixels, bytes)
    return C.rille_image_jpeg(native.host, pixels, quality, bytes)
  end)
end

--- Writes a JPEG file if the name ends in .jpg or .jpeg, and else a PNG.
---@param path string
---@param picture rille.Tensor
function image.save(path, picture)
  local is_jpeg = check.type(path, "string", "image.save: the path"):lower():match("%.jpe?g$")
  fs.write(path, (is_jpeg and image.jpeg or image.png)(picture))
end

--- Images [B, H, W, C] from values [B, C, H, W] that run from -1 to 1, as image models give them.
---@param values rille.Tensor
---@return rille.Tensor
function image.from_values(values)
  if #handle.checked(values, "from_values: the values")._shape ~= 4 then
    errors.raise("from_values: the values must be [B, C, H, W], got %s", handle.describe(values))
  end
  return scope(function()
    return ((values:detach():to("f32"):permute({ 1, 3, 4, 2 }) + 1) * 127.5):round():to("u8")
  end)
end

--- The matrix [to, from] of a triangle filter, which widens as it shrinks an image, so that every pixel counts.
---@param from integer
---@param to integer
---@param device rille.Device
---@return rille.Tensor
local function triangle_filter(from, to, device)
  local centres = (tensors.arange(to, { device = device }):unsqueeze(2) + 0.5) * (from / to)
  local distances = (tensors.arange(from, { device = device }) + 0.5 - centres):abs()
  local weights = (distances / -math.max(1, from / to) + 1):relu()
  return weights / weights:sum(2, { keepdim = true })
end

--- A copy in another size. It is bilinear, as Pillow's.
---@param picture rille.Tensor
---@param height integer
---@param width integer
---@return rille.Tensor
function image.resize(picture, height, width)
  local from_height, from_width = sizes_of(picture, "resize")
  check.integer(height, "resize: height", 1, LONGEST_SIDE)
  check.integer(width, "resize: width", 1, LONGEST_SIDE)
  return scope(function()
    local planes, device = picture:permute({ 3, 1, 2 }):to("f32"):contiguous(), picture._device
    planes = planes:matmul(triangle_filter(from_width, width, device):transpose(1, 2)):round()
    return triangle_filter(from_height, height, device):matmul(planes):round():permute({ 2, 3, 1 }):to("u8")
  end)
end

local GAP, GAP_SHADE = 2, 128

--- One image from rows of images of one size, with grey lines between them.
---@param rows rille.Tensor[][]
---@return rille.Tensor
function image.grid(rows)
  local first, across = check.list(check.list(rows, "grid: the rows")[1], "grid: row 1")[1], 0
  local height, width, channels = sizes_of(first, "grid")
  for i, row in ipairs(rows) do
    across = math.max(across, #check.list(row, "grid: row " .. i))
  end
  return scope(function()
    local shape = { #rows * (height + GAP) + GAP, across * (width + GAP) + GAP, channels }
    local grid = tensors.full(shape, GAP_SHADE, { dtype = "u8", device = first._device })
    for i, row in ipairs(rows) do
      local band = grid:narrow(1, (i - 1) * (height + GAP) + GAP + 1, height)
      for j, picture in ipairs(row) do
        if handle.describe(handle.checked(picture, "grid: a picture")) ~= handle.describe(first) then
          errors.raise(
            "grid: the first picture is %s, and another %s",
            handle.describe(first),
            handle.describe(picture)
          )
        end
        band:narrow(2, (j - 1) * (width + GAP) + GAP + 1, width):copy_(picture)
      end
    end
    return grid
  end)
end

return image
