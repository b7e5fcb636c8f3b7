local digest = require("rille.base.digest")
local fs = require("rille.base.fs")
local refuses = require("tests.support.refuses")

-- The expected values are the examples of FIPS 180.
describe("digests", function()
  it("hash a text", function()
    assert.equal("ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", digest.of("sha256", "abc"))
    assert.equal("a9993e364706816aba3e25717850c26c9cd0d89d", digest.of("sha1", "abc"))
  end)

  it("hash a file of many blocks, alone or after a text", function()
    local path, million = os.tmpname(), "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"
    fs.write(path, ("a"):rep(1e6))
    assert.equal(million, digest.file(path))
    fs.write(path, ("a"):rep(1e6 - 3))
    assert.equal(million, digest.of("sha256", "aaa", path))
    fs.remove(path)
    refuses("cannot read " .. path, digest.file, path)
  end)
end)
