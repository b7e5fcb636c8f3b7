-- Runs the kernels that have several sizes of tile, with inputs that are the same in every process.
local command = require("support.command")
local digest = require("rille.base.digest")
local json = require("rille.base.json")
local merged = require("support.merged")
local raw = require("rille.tensor.raw")
local rille = require("rille")

local tile_results = {}

-- Seven steps of 64 keys, which is more than the kernel for decoding has in flight.
local KEYS, STORED_KEYS = 397, 450

-- With 140 rows or more, the queries fill a tall tile and start another.
local ATTENTION = {
  causal = { queries = 140, heads = 1, kv_heads = 1, causal = true },
  ["not causal"] = { queries = 12, heads = 12, kv_heads = 1, causal = false },
  ["GQA, paged"] = { queries = 20, heads = 14, kv_heads = 2, causal = true, is_paged = true },
  window = { queries = 35, heads = 4, kv_heads = 1, causal = true, is_paged = true, window = 100, batch = 2 },
}

local function random(shape)
  return rille.randn(shape):to("bf16"):to("cuda")
end

local function i32(values)
  return rille.tensor(values, { dtype = "i32", device = "cuda" })
end

-- A result is sound if it is finite and not all zeros.
local function result_of(...)
  local bytes, squares = {}, 0
  for i, tensor in ipairs({ ... }) do
    bytes[i] = raw.bytes_of(tensor)
    squares = squares + tensor:to("cpu"):to("f32"):square():sum():item()
  end
  return { hash = digest.of("sha256", table.concat(bytes)), is_sound = squares > 0 and squares < math.huge }
end

-- The same queries as one segment, and as decoding meets them, with a segment for each.
local function attend(case, width)
  local batch = case.batch or 1
  local q = random({ batch, case.queries, case.heads, width })
  local k = random({ batch, STORED_KEYS, case.kv_heads, width })
  local v = random({ batch, STORED_KEYS, case.kv_heads, width })
  local key_rows = case.is_paged and (rille.rand({ STORED_KEYS }) * STORED_KEYS):to("i32"):to("cuda") or nil
  local function with(segments)
    local attention = rille.kernels.get("attention")
    return result_of(attention(q, k, v, i32(segments), key_rows, 1.5 / math.sqrt(width), case.causal, case.window))
  end
  local tokens = {}
  for query = 1, case.queries do
    tokens[query] = { query - 1, 1, 5, case.causal and KEYS - case.queries + query or KEYS }
  end
  return with({ { 0, case.queries, 5, KEYS } }), with(tokens)
end

function tile_results.attention()
  local results = {}
  for name, case in pairs(ATTENTION) do
    for _, width in ipairs({ 64, 96, 128, 256 }) do
      rille.seed(1)
      local prefill, decode = rille.scope(attend, case, width)
      results[("prefill %d %s"):format(width, name)] = prefill
      results[("decode %d %s"):format(width, name)] = decode
    end
  end
  return results
end

local function matrix(rows, columns, is_transposed)
  return is_transposed and random({ 2, columns, rows }):transpose(2, 3) or random({ 2, rows, columns })
end

-- These are batched, which keeps even a transposed `a` from cuBLASLt. Their sums stay in f32, where any change shows.
function tile_results.matmul()
  local results = {}
  for _, rows in ipairs({ 3, 136 }) do
    for _, layouts in ipairs({ "NN", "NT", "TN", "TT" }) do
      rille.seed(1)
      local a, b = matrix(rows, 200, layouts:sub(1, 1) == "T"), matrix(200, 136, layouts:sub(2, 2) == "T")
      local out = rille.zeros({ 2, rows, 136 }, { device = "cuda" })
      rille.kernels.get("matmul")(out, a, b)
      results[("%d rows %s"):format(rows, layouts)] = result_of(out)
    end
  end
  return results
end

-- The results for "attention" or "matmul" in a child process. `tiles` is its RILLE_CUDA_TILES, or false for none.
function tile_results.in_child(kernel, tiles, env)
  local code = [[package.path = "tests/?.lua;" .. package.path
    io.write(require("rille.base.json").encode(require("cuda.tile_results").%s()))]]
  env = merged({ RILLE_CUDA_TILES = tiles, RILLE_CUDA_GEMM = "own" }, env or {})
  local child = command.run({ "-e", code:format(kernel) }, { env = env })
  assert(child.status == 0, child.stderr)
  return json.decode(child.stdout)
end

return tile_results
