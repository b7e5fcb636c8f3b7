-- Reads 8-bit PNG files by the standard's text, with zlib and without libpng.
local ffi = require("ffi")

pcall(ffi.cdef, "int uncompress(uint8_t *to, unsigned long *size, const char *from, unsigned long count);")

local png = {}

local function word(bytes, at)
  local a, b, c, d = bytes:byte(at, at + 3)
  return ((a * 256 + b) * 256 + c) * 256 + d
end

local function paeth(left, above, corner)
  local a, b, c = math.abs(above - corner), math.abs(left - corner), math.abs(left + above - 2 * corner)
  return a <= b and a <= c and left or b <= c and above or corner
end

-- Rows of pixels, each a list of its channels.
function png.decode(bytes)
  assert(bytes:sub(1, 8) == "\137PNG\r\n\26\n" and bytes:byte(25) == 8)
  local width, height, channels = word(bytes, 17), word(bytes, 21), ({ [0] = 1, [2] = 3 })[bytes:byte(26)]
  local packed, at = "", 9
  while at < #bytes do
    local size = word(bytes, at)
    packed, at =
      packed .. (bytes:sub(at + 4, at + 7) == "IDAT" and bytes:sub(at + 8, at + 7 + size) or ""), at + size + 12
  end
  local stride, rows = width * channels + 1, {}
  local data = ffi.new("uint8_t[?]", height * stride)
  assert(ffi.C.uncompress(data, ffi.new("unsigned long[1]", height * stride), packed, #packed) == 0)
  local function known(y, x, c)
    return y > 0 and x > 0 and rows[y][x][c] or 0
  end
  for y = 1, height do
    rows[y] = {}
    for x = 1, width do
      rows[y][x] = {}
      for c = 1, channels do
        local left, above, first = known(y, x - 1, c), known(y - 1, x, c), (y - 1) * stride
        local guesses =
          { [0] = 0, left, above, math.floor((left + above) / 2), paeth(left, above, known(y - 1, x - 1, c)) }
        rows[y][x][c] = (data[first + (x - 1) * channels + c] + guesses[data[first]]) % 256
      end
    end
  end
  return rows
end

return png
