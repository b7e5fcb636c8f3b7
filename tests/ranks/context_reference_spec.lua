-- The full-size case of context parallelism. It takes minutes, so it is left to `make test-all`.
local files = require("support.files")
local ranks = require("support.ranks")
local rille = require("rille")

local SHAPE = { 1, 4096, 32, 128 }
local FORMS = {
  { "dense and causal", { causal = true } },
  { "dense and full", { causal = false } },
  { "packed and causal", { causal = true, cu_seqlens = { 0, 1024, 2048, 4096 } } },
  { "packed and full", { causal = false, cu_seqlens = { 0, 1024, 2048, 4096 } } },
}

local function save_one_rank(path, options)
  local tensors = {}
  for stream, name in ipairs({ "q", "k", "v", "dout" }) do
    tensors[name] = rille.randn(SHAPE, { dtype = "bf16", seed = 1, stream = stream })
  end
  local q, k, v = tensors.q:requires_grad(true), tensors.k:requires_grad(true), tensors.v:requires_grad(true)
  tensors.out = rille.ops.attention(q, k, v, options)
  tensors.out:backward(tensors.dout)
  -- A leaf's gradient is f32, but attention gave it in bf16, so this loses nothing.
  tensors.dq, tensors.dk, tensors.dv = q:grad():to("bf16"), k:grad():to("bf16"), v:grad():to("bf16")
  rille.safetensors.save(path, tensors)
end

for _, form in ipairs(FORMS) do
  describe(("#slow bf16 attention of 1 x 4096 x 32 x 128, %s,"):format(form[1]), function()
    local path, options = nil, form[2]
    lazy_setup(function()
      path = files.folder() .. "/one_rank.safetensors"
      rille.scope(save_one_rank, path, options)
    end)
    lazy_teardown(function()
      os.remove(path)
    end)

    for _, widths in ipairs({ { 2, 1 }, { 1, 2 }, { 2, 2 } }) do
      local ulysses, ring = unpack(widths)
      it(("is within rtol 1e-2 and atol 1e-3 of one rank's on Ulysses %d x ring %d"):format(ulysses, ring), function()
        local script, json = "tests/ranks/context/reference.lua", rille.json.encode(options)
        local arguments = { script, tostring(ulysses), tostring(ring), rille.device(), path, json }
        local child = ranks.start(ulysses * ring, arguments, { RILLE_DIST_TIMEOUT = "600" }).wait()
        assert.same({ 0, "" }, { child.status, child.stderr })
        io.write(("\n%s, %d x %d, errors as shares of the tolerance: %s"):format(form[1], ulysses, ring, child.stdout))
        local report = rille.json.decode(child.stdout)
        for _, layout in ipairs(options.cu_seqlens and { "1TND", "1NTD" } or { "BSND", "BNSD" }) do
          for _, name in ipairs({ "out", "dq", "dk", "dv" }) do
            assert.is_true(report[layout][name] <= 1, name .. " in " .. layout)
          end
        end
      end)
    end
  end)
end
