--- Fashion-MNIST (Xiao, Rasul and Vollgraf 2017; Zalando Research, MIT licence): grey pictures of ten kinds of garment.
local errors = require("rille.base.errors")
local ffi = require("ffi")
local fs = require("rille.base.fs")
local handle = require("rille.tensor.handle")
local native = require("rille.base.native")
local raw = require("rille.tensor.raw")
local shapes = require("rille.tensor.shapes")

local C = native.declare("image")

local fashion_mnist = {
  SIDE = 28,
  CLASSES = { "t-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot" },
}

local DEBIAN_FOLDER, UNSIGNED_BYTES, MOST_ITEMS = "/usr/share/datasets/fashion-mnist", 8, 2 ^ 20

---@class rille.LabelledPictures
---@field pictures rille.Tensor u8 [count, 28, 28, 1]
---@field labels rille.Tensor i32 [count]

--- An IDX file: two zeros, the type, the number of dimensions, their sizes as big-endian words, and the elements.
---@param path string
---@param item integer[] the sizes after the first
---@return rille.Tensor
local function read_idx(path, item)
  local start = 4 * (2 + #item)
  local header, shape = ffi.new("uint8_t[?]", start), {} ---@type any, integer[]
  native.check(C.rille_gzip_read(native.host, path, header, start))
  for at = 4, start - 1 do
    shape[math.floor(at / 4)] = (shape[math.floor(at / 4)] or 0) * 256 + header[at]
  end
  local is_idx = ffi.string(header, 4) == string.char(0, 0, UNSIGNED_BYTES, #shape)
  if not (is_idx and shapes.equal(shape, { shape[1], unpack(item) }) and shape[1] > 1 and shape[1] <= MOST_ITEMS) then
    errors.raise("%s is not an IDX file of bytes %s", path, shapes.text({ "count", unpack(item) }))
  end
  local file, bytes = handle.to_fill({ start + shapes.count(shape) }, "u8")
  if native.check(C.rille_gzip_read(native.host, path, bytes, file._count)) < file._count then
    errors.raise("%s ends too soon; was its download or copy cut short?", path)
  end
  return raw.narrowed(file, 1, start + 1, shapes.count(shape)):reshape(shape)
end

---@param split "train"|"t10k"
---@return rille.LabelledPictures
function fashion_mnist.load(split)
  local folder, side = os.getenv("RILLE_FASHION_MNIST") or DEBIAN_FOLDER, fashion_mnist.SIDE
  local stem = folder .. "/" .. split
  if not fs.kind(stem .. "-images-idx3-ubyte.gz") then
    local text = "the demonstration needs Fashion-MNIST, and %s lacks it. `make run-flow` installs it, as does "
      .. "`apt-get install dataset-fashion-mnist`; or set RILLE_FASHION_MNIST to a folder with its four .gz files"
    errors.raise(text, folder)
  end
  local pictures = read_idx(stem .. "-images-idx3-ubyte.gz", { side, side })
  local labels = read_idx(stem .. "-labels-idx1-ubyte.gz", {})
  if labels:size(1) ~= pictures:size(1) or labels:max():item() >= #fashion_mnist.CLASSES then
    errors.raise("%s-labels-idx1-ubyte.gz does not give each picture one of ten classes", stem)
  end
  return { pictures = pictures:unsqueeze(4), labels = labels:to("i32") }
end

return fashion_mnist
