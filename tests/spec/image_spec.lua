local base64 = require("rille.base.digest").base64
local flux = require("support.flux")
local numbers = require("support.numbers")
local png = require("support.png")
local refuses = require("support.refuses")
local rille = require("rille")

local image, expected = rille.image, flux.expected()
local picture = expected.pictures[1]

describe("a picture", function()
  it("comes back whole from its PNG, in colour or in grey", function()
    for _, each in ipairs({ picture, picture:narrow(3, 2, 1), picture:transpose(1, 2) }) do
      assert.same(each:totable(), png.decode(image.png(each)))
    end
  end)

  it("takes as many bytes as a JPEG as it does in Pillow", function()
    local sizes = { #image.jpeg(picture), #image.jpeg(expected.pictures[2], 95) }
    numbers.close(expected.jpeg_rewards * -1000, sizes, 1e-3)
    assert.is_true(#image.jpeg(picture, 20) < sizes[1])
  end)

  it("is resized as by Pillow, but for its fixed-point rounding", function()
    for name, size in pairs({ shrunk = { 5, 7 }, enlarged = { 17, 31 } }) do
      local gap = (image.resize(picture, unpack(size)):to("f32") - expected[name]):abs()
      assert.is_true(gap:max():item() <= 1 and gap:mean():item() < 0.05, name)
    end
  end)

  it("is made from values between -1 and 1, and those beyond saturate", function()
    local values = rille.tensor({ { { { -3, -1, 0.004, 1, 3 } } } })
    assert.same({ { { { 0 }, { 0 }, { 128 }, { 255 }, { 255 } } } }, image.from_values(values):totable())
  end)

  it("has its place in a grid", function()
    local grid = image.grid({ { picture, picture }, { expected.pictures[2] } })
    assert.same({ 30, 46, 3 }, grid:shape())
    assert.same(picture:totable(), grid:narrow(1, 3, 12):narrow(2, 25, 20):totable())
    assert.same(expected.pictures[2]:totable(), grid:narrow(1, 17, 12):narrow(2, 3, 20):totable())
    refuses("the first picture is u8[12, 20, 3], and another u8[5, 7, 3]", image.grid, { { picture, expected.shrunk } })
  end)

  it("must be bytes, with its channels last", function()
    refuses("png: a picture must be u8[height, width, 1 or 3], got f32[12, 20, 3]", image.png, picture:to("f32"))
    refuses("got u8[3, 12, 20]", image.jpeg, picture:permute({ 3, 1, 2 }))
    refuses("may have 65500 pixels a side", image.jpeg, rille.zeros({ 1, 70000, 1 }, { dtype = "u8" }))
  end)
end)

describe("base64", function()
  it("gives the values of RFC 4648", function()
    for length, text in ipairs({ "Zg==", "Zm8=", "Zm9v", "Zm9vYg==", "Zm9vYmE=", "Zm9vYmFy" }) do
      assert.equal(text, base64(("foobar"):sub(1, length)))
    end
    assert.same({ "", "//4A" }, { base64(""), base64("\255\254\0") })
  end)
end)
