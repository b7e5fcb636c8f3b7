-- Fashion-MNIST (Xiao, Rasul and Vollgraf 2017; Zalando Research, MIT licence): grey images of ten kinds of garment.
local rille = require("rille")

local fashion_mnist = {
  SIDE = 28,
  CLASSES = { "t-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot" },
}

local DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
local UNSIGNED_BYTES = 8
-- `string.byte` can return no more than about 8,000 values.
local BYTES_AT_ONCE = 4096

local function tensor_of(bytes)
  local tensor = rille.zeros({ #bytes }, { dtype = "u8", device = "cpu" })
  for first = 1, #bytes, BYTES_AT_ONCE do
    rille.scope(function()
      local values = { bytes:byte(first, first + BYTES_AT_ONCE - 1) }
      tensor:narrow(1, first, #values):copy_(rille.tensor(values, { dtype = "u8", device = "cpu" }))
    end)
  end
  return tensor
end

-- An IDX file: two zeros, the type, the number of dimensions, their sizes as big-endian words, and the elements.
-- `item` has the sizes after the first.
local function read_idx(path, item)
  local unpacked = rille.async.exec({ "gzip", "--decompress", "--force", "--stdout", "--", path }, { limit = 2 ^ 30 })
  if unpacked.status ~= 0 then
    error(("cannot read %s: %s"):format(path, unpacked.stderr:match("^%s*(.-)%s*$")), 0)
  end
  local bytes, start = unpacked.stdout, 4 * (2 + #item)
  local function size(dim)
    local a, b, c, d = bytes:byte(4 * dim + 1, 4 * dim + 4)
    return d and ((a * 256 + b) * 256 + c) * 256 + d or 0
  end
  local is_idx = bytes:sub(1, 4) == string.char(0, 0, UNSIGNED_BYTES, 1 + #item) and size(1) > 1
  local count = size(1)
  for i, wanted in ipairs(item) do
    is_idx = is_idx and size(1 + i) == wanted
    count = count * wanted
  end
  if not is_idx then
    error(("%s is not an IDX file of bytes [%s]"):format(path, table.concat({ "count", unpack(item) }, ", ")), 0)
  elseif #bytes < start + count then
    error(path .. " ends too soon; was its download or copy cut short?", 0)
  end
  return tensor_of(bytes:sub(start + 1, start + count)):reshape({ size(1), unpack(item) })
end

-- `images` is u8 [count, 28, 28, 1], and `labels` i32 [count].
local function read_split(folder, split)
  local stem = folder .. "/" .. split
  local file = io.open(stem .. "-images-idx3-ubyte.gz")
  if not file then
    local text = "the demonstration needs Fashion-MNIST, and %s lacks it. `make run-flow` installs it, as does "
      .. "`apt-get install dataset-fashion-mnist`; or set RILLE_FASHION_MNIST to a folder with its four .gz files"
    error(text:format(folder), 0)
  end
  file:close()
  local images = read_idx(stem .. "-images-idx3-ubyte.gz", { fashion_mnist.SIDE, fashion_mnist.SIDE })
  local labels = read_idx(stem .. "-labels-idx1-ubyte.gz", {})
  if labels:size(1) ~= images:size(1) or labels:max():item() >= #fashion_mnist.CLASSES then
    error(stem .. "-labels-idx1-ubyte.gz does not give each image one of ten classes", 0)
  end
  return { images = images:unsqueeze(4), labels = labels:to("i32") }
end

-- The splits `train` and `test`.
function fashion_mnist.load()
  local folder = os.getenv("RILLE_FASHION_MNIST") or DEBIAN_FOLDER
  return { train = read_split(folder, "train"), test = read_split(folder, "t10k") }
end

return fashion_mnist
