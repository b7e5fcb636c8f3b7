-- A row's bits do not depend on the rest of its batch, on threads, or on whether it is sampled or trained.
-- Each case is drawn from a seed: RILLE_TEST_SEED is the first, and RILLE_TEST_CASES says how many there are.
local command = require("support.command")
local device = require("rille.tensor.device")
local files = require("support.files")
local fixtures = require("support.models")
local rille = require("rille")

local json = rille.json

local FIRST_SEED, CASES = tonumber(os.getenv("RILLE_TEST_SEED")) or 1, tonumber(os.getenv("RILLE_TEST_CASES")) or 12
assert(CASES >= 1, "RILLE_TEST_CASES must be at least 1")

local ISAS, FORCED = {}, (os.getenv("RILLE_ISA") or "") ~= ""
for _, set in ipairs(device.isas) do
  local is_wanted = FORCED and set.name == rille.isa() or not FORCED and set.name ~= "reference"
  ISAS[#ISAS + 1] = set.supported and is_wanted and set.name or nil
end
ISAS = rille.device() == "cuda" and { "cuda" } or ISAS

local function one_of(choices)
  return choices[math.random(#choices)]
end

-- Consecutive seeds take each choice in turn, so that a few cases miss none.
local function in_turn(choices, seed)
  return choices[(seed - 1) % #choices + 1]
end

local function coin()
  return math.random(2) == 1
end

-- From 1 to `limit`, and mostly within 1 of the edge of a matmul tile, a vector, a cache page or an attention tile.
local function size_up_to(limit)
  local size = one_of({ 1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256 }) + math.random(-1, 1)
  return size >= 1 and size <= limit and math.random(4) > 1 and size or math.random(limit)
end

local function failure(isa, case, what)
  local text = "%s, on %s\nRILLE_TEST_SEED=%d RILLE_TEST_CASES=1 repeats this case: %s"
  return text:format(what, isa, case.seed, json.encode(case))
end

describe("a token has the same log-prob when sampled and in any training batch, and sharing keeps gradients", function()
  local MODELS = { "llama", "wide", "gpt2", "qwen3", "qwen2", "llama3", unpack(fixtures.FAMILIES) }
  local LONGEST = { gpt2 = 256 }

  local function engine_options()
    return {
      max_sequences = one_of({ 1, 3, 7, 256 }),
      prefill_tokens = one_of({ 1, 40, 150, 2048 }),
      cache_tokens = one_of({ 64, 400, 100000 }),
      use_graph_capture = coin(),
    }
  end

  -- `common` is how many tokens a prompt takes from a text that all share; a top-k of 2 makes completions start alike.
  local function group_of(prompt, max_new_tokens, n)
    local common = coin() and size_up_to(prompt) or 0
    return { prompt = prompt, common = common, max_new_tokens = max_new_tokens, n = n, top_k = one_of({ 0, 2 }) }
  end

  local function scoring(options)
    options.threads, options.micro_tokens = math.random(3), coin() and math.random(20, 300) or 100000
    return options
  end

  local function model_case(seed)
    math.randomseed(seed)
    local model = in_turn(MODELS, seed)
    -- The first group crosses the edge of an attention tile while it decodes.
    local edge, before = LONGEST[model] and 128 or one_of({ 128, 128, 256 }), math.random(0, 17)
    local groups = { group_of(edge - before, before + math.random(2, 18), math.random(2, 4)) }
    for g = 2, math.random(2, 4) do
      groups[g] = group_of(size_up_to(140), size_up_to(35), math.random(5))
    end
    return {
      seed = seed,
      model = model,
      dtype = in_turn({ "f32", "bf16" }, seed + math.floor((seed - 1) / #MODELS)),
      temperature = one_of({ 0.7, 1, 1.3 }),
      stop_ids = one_of({ 0, 0, 8 }),
      groups = groups,
      engine = engine_options(),
      sampling_threads = math.random(3),
      scorings = {
        scoring({ gradients = false }),
        scoring({ gradients = false, one_per_group = true }),
        scoring({ gradients = true }),
        scoring({ gradients = true, recompute = true }),
      },
    }
  end

  local job = { cases = {}, folders = {}, device = rille.device() }
  for _, name in ipairs(MODELS) do
    job.folders[name] = name == "wide" and fixtures.wide() or fixtures.path(name)
  end
  for i = 1, os.getenv("RILLE_TEST_CASES") and CASES or #MODELS do
    job.cases[i] = model_case(FIRST_SEED + i - 1)
  end
  local path = files.write("job.json", json.encode(job))

  for _, isa in ipairs(ISAS) do
    it("on " .. isa, function()
      local env = { RILLE_ISA = isa ~= "cuda" and isa }
      local child = command.run({ "run", "tests/support/on_policy.lua", path }, { env = env })
      local next_line = child.stdout:gmatch("[^\n]+")
      for _, case in ipairs(job.cases) do
        local verdict = next_line() or ("the process ended with status %d: %s"):format(child.status, child.stderr)
        assert(verdict == "ok", failure(isa, case, verdict))
      end
      assert.same({ 0, "" }, { child.status, child.stderr })
    end)
  end
end)

describe("a row has the same bits in any batch and on any number of threads", function()
  local threads = rille.threads()
  teardown(function()
    rille.threads(threads)
  end)

  -- Inputs are cut from one draw, because drawing costs more than most kernels do.
  local NOISE = (rille.rand({ 2 ^ 20 }, { seed = 1 }) - 0.5) * 4

  local function noise(shape, dtype)
    local count = 1
    for _, size in ipairs(shape) do
      count = count * size
    end
    return NOISE:narrow(1, math.random(NOISE:numel() - count), count):reshape(shape):to(dtype):clone()
  end

  local function drawn(count, dtype, draw, ...)
    local values = {}
    for i = 1, count do
      values[i] = draw(...)
    end
    return rille.tensor(values, { dtype = dtype })
  end

  local function i32(values)
    return rille.tensor(values, { dtype = "i32" })
  end

  -- Each property draws a case's inputs with `prepare`, and notes its choices in the case. That returns a function
  -- which computes `count` rows from row `first` on, and may make choices of its own that must not matter.
  local PROPERTIES = {}

  -- For a kernel that takes some arguments by row, and the rest whole.
  local function by_rows(kernel, rows, ...)
    local whole = { ... }
    return function(first, count)
      local arguments = {}
      for i, tensor in ipairs(rows) do
        arguments[i] = tensor:narrow(1, first, count)
      end
      return kernel(unpack(table.move(whole, 1, #whole, #rows + 1, arguments)))
    end
  end

  -- Sizes are the most rows, the depth and the columns.
  PROPERTIES.matmul = {
    sizes = {
      { 260, 576, 192 },
      { 131, 2051, 19 },
      { 131, 37, 67 },
      { 70, 1536, 576 },
      { 40, 4864, 65 },
      { 260, 1, 1 },
    },
    prepare = function(k, T, case)
      local _, depth, columns = unpack(case.size)
      case.transposed, case.bias = coin(), coin()
      local a, bias = noise({ 1, case.rows, depth }, T), case.bias and noise({ columns }, T)
      local b = case.transposed and noise({ 1, columns, depth }, T):transpose(2, 3) or noise({ 1, depth, columns }, T)
      case.rank = coin() and 3
      local low, up = noise({ 1, case.rows, 3 }, T), case.rank and noise({ 1, 3, columns }, T) or nil
      local function product(first, count, dtype)
        local out = rille.full({ 1, count, columns }, 0 / 0, { dtype = dtype })
        local addend = bias and bias:expand(out:shape()) or nil
        k("matmul")(out, a:narrow(2, first, count), b, addend, up and low:narrow(2, first, count), up)
        return out[1]
      end
      -- Layers give T, and the head gives f32, which also shows what rounding to bf16 would hide.
      return function(first, count)
        return product(first, count, "f32"), T ~= "f32" and product(first, count, T) or nil
      end
    end,
  }

  -- Sizes are the most rows, the picks for each, the experts, the depth and the columns.
  PROPERTIES.grouped_matmul = {
    sizes = { { 260, 2, 2, 72, 24 }, { 40, 3, 9, 37, 67 }, { 40, 1, 3, 259, 264 } },
    prepare = function(k, T, case)
      local _, picks, count, depth, columns = unpack(case.size)
      case.transposed = coin()
      local x, experts = noise({ case.rows, depth }, T), drawn(case.rows * picks, "i32", math.random, 0, count - 1)
      local weights = case.transposed and noise({ count, columns, depth }, T):transpose(2, 3)
        or noise({ count, depth, columns }, T)
      return function(first, rows)
        local own = experts:narrow(1, (first - 1) * picks + 1, rows * picks)
        return k("grouped_matmul")(x:narrow(1, first, rows), own, weights):reshape({ rows, picks * columns })
      end
    end,
  }

  -- Sizes are the most rows, the depth, the columns, and LoRA's rank.
  PROPERTIES.int8_matmul = {
    sizes = { { 160, 72, 24, 3 }, { 40, 1100, 67, 16 } },
    prepare = function(k, T, case)
      local _, depth, columns, rank = unpack(case.size)
      local shape = { 1, math.ceil(columns / 64) * 64, math.ceil(depth / 64) * 64 }
      local codes = rille.zeros(shape, { dtype = "u8" })
      local scales, up = rille.zeros({ 1, shape[2] }), noise({ rank, columns }, T)
      k("int8_quantize")(codes[1], scales[1], noise({ columns, depth }, T))
      return by_rows(function(x, low)
        local out = rille.zeros({ x:size(1), columns }, { dtype = T })
        k("int8_matmul")(out, x, codes, scales, false, nil, nil, low, up)
        return out
      end, { noise({ case.rows, depth }, T), noise({ case.rows, rank }, T) })
    end,
  }

  -- Sizes are the most rows, the experts and the picks.
  PROPERTIES.route = {
    sizes = { { 200, 128, 8 }, { 70, 5, 2 }, { 70, 67, 4 } },
    prepare = function(k, T, case)
      case.normalize = coin()
      return by_rows(function(logits)
        local experts = rille.zeros({ logits:size(1), case.size[3] }, { dtype = "i32" })
        return k("route")(experts, logits, case.normalize), experts
      end, { noise({ case.rows, case.size[2] }, T) })
    end,
  }

  -- As the outputs of a token's experts are added up. Sizes are those of [N, K, D].
  PROPERTIES["a sum over the middle dimension"] = {
    sizes = { { 131, 8, 64 }, { 70, 16, 67 }, { 131, 3, 1 }, { 40, 2, 2048 } },
    prepare = function(k, T, case)
      return by_rows(function(x)
        local out = rille.zeros({ x:size(1), x:size(3) })
        k("reduce")(out, x, "sum")
        return out
      end, { noise({ case.rows, case.size[2], case.size[3] }, T) })
    end,
  }

  -- The rows are one sequence, whose state waits in one of three slots from part to part. Each part is cut into
  -- branches, which update their slot in place or move on to another. `rows` and the branches go to `kernel`.
  local function by_branches(kernel, rows)
    local slot
    return function(first, count)
      if first == 1 then
        slot = -1
      end
      local branches, piece = {}, one_of({ count, 1, size_up_to(count) })
      for done = 0, count - 1, piece do
        local target = math.random(0, 2)
        table.insert(branches, { done, math.min(piece, count - done), slot, target, math.min(done, 1) })
        slot = target
      end
      return by_rows(kernel, rows, i32(branches))(first, count)
    end
  end

  -- Sizes are the most rows, the channels and the taps.
  PROPERTIES.short_conv = {
    sizes = { { 70, 520, 4 }, { 70, 19, 3 }, { 40, 64, 2 } },
    prepare = function(k, T, case)
      local _, channels, taps = unpack(case.size)
      local tails, weight = noise({ 3, taps - 1, channels }, T), noise({ channels, taps }, T)
      local bias = coin() and noise({ channels }, T) or nil
      return by_branches(function(x, branches)
        return k("short_conv")(tails, x, weight, branches, bias)
      end, { noise({ case.rows, channels }, T) })
    end,
  }

  -- Sizes are the most rows, the heads of values and of keys, and the widths of keys and of values.
  PROPERTIES.delta_rule = {
    sizes = { { 24, 2, 1, 128, 128 }, { 70, 4, 2, 19, 9 }, { 40, 3, 3, 8, 35 } },
    prepare = function(k, T, case)
      local _, heads, key_heads, key_dim, value_dim = unpack(case.size)
      local states, key_shape = noise({ 3, heads, key_dim, value_dim }, "f32"), { case.rows, key_heads, key_dim }
      return by_branches(function(...)
        return k("delta_rule")(states, ...)
      end, {
        noise(key_shape, T),
        noise(key_shape, T) * (0.8 / math.sqrt(key_dim)),
        noise({ case.rows, heads, value_dim }, T),
        noise({ case.rows, heads }, "f32"):abs() * -0.1,
        noise({ case.rows, heads }, "f32"):sigmoid(),
      })
    end,
  }

  -- Sizes are the most rows, query heads, key heads and their width, and perhaps a window. The rows are one sequence,
  -- and a part of it is computed as in training, or as in prefill and decode: from scattered cache rows. Another
  -- sequence may come first. Keys that the window has passed may be dropped, 128 at a time.
  PROPERTIES.attention = {
    sizes = { { 270, 3, 1, 64 }, { 270, 4, 2, 9 }, { 160, 2, 2, 128 }, { 160, 9, 3, 64 }, { 400, 7, 1, 67 } },
    prepare = function(k, T, case)
      local _, heads, kv_heads, width, window = unpack(case.size)
      local q, kv_shape = noise({ 1, case.rows, heads, width }, T), { 1, case.rows, kv_heads, width }
      local keys, values, slots, owners = noise(kv_shape, T), noise(kv_shape, T), {}, {}
      for row = 1, case.rows do
        table.insert(owners, math.random(row), row - 1)
      end
      for slot, row in ipairs(owners) do
        slots[row + 1] = slot - 1
      end
      local plain = { keys, values }
      local cached = { keys:index_select(2, i32(owners)), values:index_select(2, i32(owners)), i32(slots) }
      return function(first, count)
        local others, segments, source = coin() and size_up_to(40) or 0, {}, coin() and cached or plain
        if others > 0 then
          local first_key = math.random(0, case.rows - others)
          segments[1] = { 0, others, first_key, math.random(others, case.rows - first_key) }
        end
        local done, piece = 0, one_of({ count, count, 1, size_up_to(count) })
        while done < count do
          local some = math.min(piece, count - done)
          local dropped = window and math.random(0, math.floor(math.max(0, first + done - window) / 128)) * 128 or 0
          segments[#segments + 1] = { others + done, some, dropped, first - 1 + done + some - dropped }
          done = done + some
        end
        local queries = rille.cat({ noise({ 1, others, heads, width }, T), q:narrow(2, first, count) }, 2)
        local out, lse =
          k("attention")(queries, source[1], source[2], i32(segments), source[3], width ^ -0.5, true, window)
        return out[1]:narrow(1, others + 1, count), lse[1]:narrow(1, others + 1, count)
      end
    end,
  }

  PROPERTIES["attention under a window"] = {
    sizes = { { 300, 1, 1, 256, 21 }, { 400, 2, 1, 96, 67 }, { 500, 2, 1, 9, 131 }, { 400, 3, 1, 64, 128 } },
    prepare = PROPERTIES.attention.prepare,
  }

  -- Sizes are the most rows, and their width.
  local WIDTHS = { { 131, 576 }, { 260, 131 }, { 400, 64 }, { 131, 19 }, { 260, 128 }, { 40, 2051 } }
  local VOCABULARIES = { { 70, 531 }, { 9, 49152 }, { 131, 19 }, { 40, 4099 } }

  PROPERTIES.rms_norm = {
    sizes = WIDTHS,
    prepare = function(k, T, case)
      case.offset = math.random(0, 1)
      local x, weight = noise({ case.rows, case.size[2] }, T), noise({ case.size[2] }, T)
      return by_rows(k("rms_norm"), { x }, weight, 1e-6, case.offset)
    end,
  }

  PROPERTIES.layer_norm = {
    sizes = WIDTHS,
    prepare = function(k, T, case)
      local row = { case.size[2] }
      return by_rows(k("layer_norm"), { noise({ case.rows, row[1] }, T) }, noise(row, T), noise(row, T), 1e-5)
    end,
  }

  PROPERTIES.rope = {
    sizes = { { 131, 64 }, { 131, 10 }, { 131, 128 } },
    prepare = function(k, T, case)
      case.pairs = math.ceil(case.size[2] / one_of({ 2, 8 }))
      local x, angles = noise({ case.rows, 3, case.size[2] }, T), noise({ case.rows, case.pairs }, "f32")
      return by_rows(k("rope"), { x, angles:cos(), angles:sin() }, false)
    end,
  }

  for _, name in ipairs({ "swiglu", "geglu" }) do
    PROPERTIES[name] = {
      sizes = WIDTHS,
      prepare = function(k, T, case)
        local shape = { case.rows, case.size[2] }
        return by_rows(k(name), { noise(shape, T), noise(shape, T) })
      end,
    }
  end

  PROPERTIES.gelu = {
    sizes = WIDTHS,
    prepare = function(k, T, case)
      return by_rows(k("unary"), { noise({ case.rows, case.size[2] }, T) }, "gelu")
    end,
  }

  -- Logits are always f32; those that went through bf16 have many ties.
  local function logits(T, case)
    return noise({ case.rows, case.size[2] }, T):to("f32") * 3
  end

  PROPERTIES.token_logprobs = {
    sizes = VOCABULARIES,
    prepare = function(k, T, case)
      local targets = drawn(case.rows, "i32", math.random, 0, case.size[2] - 1)
      return by_rows(k("token_logprobs"), { logits(T, case), targets, drawn(case.rows, "f32", one_of, { 0.7, 1, 2 }) })
    end,
  }

  PROPERTIES.divergence = {
    sizes = VOCABULARIES,
    prepare = function(k, T, case)
      return by_rows(k("divergence"), { logits(T, case), logits(T, case) }, one_of({ 0, 0.3, 1 }), 0.7)
    end,
  }

  PROPERTIES.sample = {
    sizes = VOCABULARIES,
    prepare = function(k, T, case)
      return by_rows(k("sample"), {
        logits(T, case),
        drawn(case.rows, "f32", one_of, { 0, 0.7, 1, 2 }),
        drawn(case.rows, "f32", one_of, { 1, 0.9, 0.3 }),
        drawn(case.rows, "i32", one_of, { 0, 0, 4, 50 }),
        drawn(case.rows, "f32", one_of, { 0, 0, 0.05, 1 }),
        drawn(case.rows * 5, "i64", math.random, 2 ^ 30):reshape({ case.rows, 5 }),
      })
    end,
  }

  -- All rows at once, against the same rows cut into parts.
  local function check(property, isa, case)
    local compute = property.prepare(function(name)
      return rille.kernels.get(name).bodies[isa]
    end, case.dtype, case)
    rille.threads(case.threads)
    local whole, first = { compute(1, case.rows) }, 1
    assert(whole[1]:size(1) == case.rows, "the kernel gave no rows")
    while first <= case.rows do
      local left = case.rows - first + 1
      local count, part_threads = one_of({ 1, size_up_to(math.min(left, 33)), size_up_to(left) }), math.random(3)
      rille.threads(part_threads)
      for i, part in ipairs({ compute(first, count) }) do
        local differing = part:ne(whole[i]:narrow(1, first, count)):sum():item()
        if differing ~= 0 then
          local text = "%d elements of result %d differ when rows %d to %d are computed apart, on %d threads"
          error(text:format(differing, i, first, first + count - 1, part_threads), 0)
        end
      end
      first = first + count
    end
  end

  for _, name in ipairs(json.keys(PROPERTIES)) do
    it("in " .. name, function()
      for seed = FIRST_SEED, FIRST_SEED + CASES - 1 do
        for _, isa in ipairs(ISAS) do
          for _, dtype in ipairs({ "f32", "bf16" }) do
            math.randomseed(seed)
            local size = in_turn(PROPERTIES[name].sizes, seed)
            local rows = math.random(math.ceil(size[1] * 0.6), size[1])
            local case = { seed = seed, dtype = dtype, size = size, rows = rows, threads = math.random(3) }
            local ok, what = pcall(rille.scope, check, PROPERTIES[name], isa, case)
            assert(ok, not ok and failure(isa, case, what))
          end
        end
      end
    end)
  end
end)
