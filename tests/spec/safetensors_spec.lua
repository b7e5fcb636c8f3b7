local ffi = require("ffi")
local files = require("support.files")
local fs = require("rille.base.fs")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local safetensors, close = rille.safetensors, numbers.close

local function bytes(c_type, values)
  local array = ffi.new(c_type .. "[?]", #values, values)
  return ffi.string(array, ffi.sizeof(array))
end

local function file_of(header, data)
  return files.write("w.safetensors", bytes("uint64_t", { #header }) .. header .. data)
end

local function one_tensor(dtype, shape, data, offsets)
  local entry = '{"x":{"dtype":"%s","shape":%s,"data_offsets":%s}}'
  return file_of(entry:format(dtype, shape, offsets or "[0," .. #data .. "]"), data)
end

describe("safetensors.save", function()
  it("writes the format's bytes: widest elements first, after a header padded to 8", function()
    local path = files.folder() .. "/w.safetensors"
    safetensors.save(path, { a = rille.tensor({ 1, -2 }, { dtype = "bf16" }), b = rille.tensor(3, { dtype = "i32" }) })
    local header = '{"__metadata__":{"format":"pt"},"a":{"data_offsets":[4,8],"dtype":"BF16","shape":[2]},'
      .. '"b":{"data_offsets":[0,4],"dtype":"I32","shape":[]}}'
    local expected = file_of(header .. (" "):rep(-#header % 8), "\3\0\0\0\x80\x3f\0\xc0")
    assert.equal(fs.read(expected), fs.read(path))
  end)

  it("and load keep every dtype, and views, scalars and empty tensors", function()
    local values = rille.arange(6):reshape({ 2, 3 })
    local tensors = { view = values:transpose(1, 2), row = values[2], ["é.0"] = rille.tensor(0 / 0) }
    tensors.empty = rille.zeros({ 0, 2 })
    for _, dtype in ipairs({ "f32", "bf16", "i32", "i64", "u8", "bool" }) do
      tensors[dtype] = values:to(dtype)
    end
    local path = files.folder() .. "/w.safetensors"
    safetensors.save(path, tensors)
    local loaded = safetensors.load(path)
    assert.same(rille.json.keys(tensors), rille.json.keys(loaded))
    for name, tensor in pairs(tensors) do
      assert.equal(tostring(tensor), tostring(loaded[name]))
    end
    safetensors.save(path, {})
    assert.same({}, safetensors.load(path))
  end)

  it("refuses what it cannot write, and leaves the old file", function()
    local path, x = files.write("w.safetensors", "old"), rille.ones({})
    refuses("needs a table from names to tensors", safetensors.save, path, x)
    refuses("a name must be a string, got 1", safetensors.save, path, { x })
    refuses("safetensors.save: y must be a tensor, got 1", safetensors.save, path, { x = x, y = 1 })
    refuses("reserves the name __metadata__", safetensors.save, path, { __metadata__ = x })
    refuses("cannot write", safetensors.save, path .. "/w.safetensors", { x = x })
    assert.equal("old", fs.read(path))
  end)
end)

describe("safetensors.load", function()
  it("turns every f16 into its f32", function()
    local halves, expected = {}, {}
    for half = 0, 0xffff do
      local exponent, fraction = math.floor(half / 1024) % 32, half % 1024 / 1024
      local size = exponent == 0 and fraction * 2 ^ -14 or (1 + fraction) * 2 ^ (exponent - 15)
      size = exponent < 31 and size or fraction == 0 and math.huge or 0 / 0
      halves[half + 1], expected[half + 1] = half, half < 0x8000 and size or -size
    end
    local x = safetensors.load(one_tensor("F16", "[65536]", bytes("uint16_t", halves))).x
    assert.equal("f32", x:dtype())
    close(expected, x)
  end)

  it("rounds f64 to f32", function()
    local x = safetensors.load(one_tensor("F64", "[1,3]", bytes("double", { 1 + 2 ^ -30, -2.5, 1e300 }))).x
    assert.same({ "f32", { { 1, -2.5, math.huge } } }, { x:dtype(), x:totable() })
  end)

  it("names the file and the fault", function()
    local word, whole_word = "\0\0\0\0", '{"dtype":"I32","shape":[],"data_offsets":[0,4]}'
    for _, case in ipairs({
      { "cannot read", files.folder() .. "/missing" },
      { "is not a safetensors file", files.folder() },
      { "is not a safetensors file", files.write("w", "") },
      { "is not a safetensors file", files.write("w", "<html><head>Not found") },
      { "is not a safetensors file", files.write("w", ("\xff"):rep(8) .. "{}") },
      { "is a Git LFS pointer", files.write("w", "version https://git-lfs.github.com/spec/v1\n") },
      { "ends inside its header", files.write("w", bytes("uint64_t", { 100 }) .. "{}") },
      { "header of 100000001 bytes; the limit is 100 MB", files.write("w", bytes("uint64_t", { 1e8 + 1 }) .. "{") },
      { "nested deeper than the limit of 1000", file_of('{"x":' .. ("["):rep(1e5), "") },
      { "the tensors a and b overlap", file_of(('{"a":%s,"b":%s}'):format(whole_word, whole_word), word) },
      { "(header):1:", file_of('{"x":', "") },
      { "tensor x: its entry must be a table, got 1", file_of('{"x":1}', "") },
      { "tensor x: ", file_of('{"x":null}', "") },
      { "tensor x: dtype must be a string", file_of('{"x":{}}', "") },
      { "tensor x: the file ends 4 bytes too soon", one_tensor("F32", "[2]", word, "[0,8]") },
      { "tensor x: F32[2] does not take the 4 bytes given", one_tensor("F32", "[2]", word) },
      { "does not take the 4 bytes given", one_tensor("F32", "[4294967296,4294967296]", word) },
      { "a size must be an integer of at least 0, got -1", one_tensor("F32", "[-1,-1]", word) },
      { "the shape must be a list", one_tensor("F32", "1", word) },
      { "the shape must be a list", one_tensor("F32", "null", word) },
      { "its first offset must be an integer of at least 0", one_tensor("F32", "[1]", word, "[-4,0]") },
      { "its last offset must be an integer of at least 4", one_tensor("F32", "[1]", word, "[4,0]") },
      { "tensor x: a tensor has at most 8 dimensions", one_tensor("F32", "[1,1,1,1,1,1,1,1,1]", word) },
      { "tensor x has the dtype F8_E4M3, which Rille does not read", one_tensor("F8_E4M3", "[4]", word) },
    }) do
      assert.matches(case[2], refuses(case[1], safetensors.load, case[2]), 1, true)
    end
  end)

  it("notices a file that was cut after it was opened", function()
    local path = one_tensor("F32", "[2]", ("\0"):rep(8))
    local file = safetensors.open(path)
    fs.truncate(path, fs.size(path) - 1)
    assert.is_nil(file:read("y"))
    refuses("the file ends too soon", file.read, file, "x")
  end)
end)
