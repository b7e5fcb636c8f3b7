local Matrix = require("rille.nn.ops.matrix")
local head = require("rille.nn.ops.head")
local numbers = require("support.numbers")
local on_heads = require("support.heads")
local refuses = require("support.refuses")
local rille = require("rille")

local ops, tensor, close = rille.ops, rille.tensor, numbers.close
local INF = math.huge

describe("linear", function()
  local function weight()
    return tensor({ { 1, 2, 3 }, { 4, 5, 6 } })
  end

  it("multiplies by the weight either way round, and adds the bias", function()
    local w = weight()
    assert.same({ { { 8, 18 } } }, ops.linear(tensor({ { { 1, 0, -1 } } }), w, tensor({ 10, 20 })):totable())
    assert.same({ -3, -3, -3 }, ops.linear(tensor({ 1, -1 }), w, nil, { in_out = true }):totable())
  end)

  it("adds a residual, with or without a bias", function()
    local x, options = tensor({ { 1, 0, -1 }, { 0, 1, 0 } }), { residual = tensor({ { 1, 2 }, { 3, 4 } }) }
    assert.same({ { -1, 0 }, { 5, 9 } }, ops.linear(x, weight(), nil, options):totable())
    assert.same({ { 9, 20 }, { 15, 29 } }, ops.linear(x, weight(), tensor({ 10, 20 }), options):totable())
    refuses("linear: the residual must be f32[2], got f32[2, 2]", ops.linear, x[1], weight(), nil, options)
  end)

  it("keeps terms that are each below the last bit of a large residual", function()
    local x, options = rille.ones({ 1, 1024 }) * 2 ^ -20, { residual = tensor({ { 512 } }) }
    assert.equal(512 + 2 ^ -10, ops.linear(x, rille.ones({ 1, 1024 }), nil, options):item())
  end)

  it("is what nn.add fuses, and a layer's stray second argument is no residual", function()
    local x, residual = rille.randn({ 2, 3 }, { seed = 1 }), rille.randn({ 2, 3 }, { seed = 2 })
    for _, layer in ipairs({ rille.nn.Linear(3, 3), rille.nn.GatedMLP(3, 5), rille.nn.RMSNorm(3) }) do
      close(residual + layer(x, residual), rille.nn.add(residual, layer, x), 1e-6)
    end
  end)

  it("sees every write to the weight", function()
    local w, x = weight(), tensor({ 1, 1, 1 })
    close({ 6, 15 }, ops.linear(x, w))
    w:transpose(1, 2)[1]:fill_(0)
    close({ 5, 11 }, ops.linear(x, w))
  end)

  it("refuses what does not fit", function()
    local w, x = weight(), rille.ones({ 3 })
    refuses("linear: the input f32[2] does not fit the weight f32[2, 3]", ops.linear, rille.ones({ 2 }), w)
    refuses("linear: the input bf16[3] does not fit the weight f32[2, 3]", ops.linear, x:to("bf16"), w)
    refuses("linear: needs f32 or bf16, got i32[3]", ops.linear, x:to("i32"), w:to("i32"))
    refuses("linear: the bias must be [2], got f32[1]", ops.linear, x, w, rille.ones({ 1 }))
    refuses("linear: bias must be a tensor, got a table", ops.linear, x, w, { in_out = true })
    refuses("pass weight:contiguous()", ops.linear, x, rille.ones({ 2, 3, 2 }):select(3, 1))
  end)
end)

describe("the layer ops", function()
  it("give values worked by hand", function()
    local x, weight = tensor({ { 1, 7 } }), tensor({ 1, 2 })
    close({ 0.2, 2.8 }, ops.rms_norm(x, weight, 0), 3e-7)
    close({ 1 / 6, 14 / 6 }, ops.rms_norm(x, weight, 11), 3e-7)
    close({ 9.4, 21.2 }, ops.layer_norm(x, weight, tensor({ 10, 20 }), 16), 2e-6)
    close({ -3, 2, 1, 4 }, ops.rope(tensor({ { { 1, 2, 3, 4 } } }), tensor({ { 0, 1 } }), tensor({ { 1, 0 } })))
    close({ 0, 1.5 * math.log(3) }, ops.swiglu(tensor({ 0, math.log(3) }), tensor({ 5, 2 })), 3e-7)
  end)
end)

describe("attention", function()
  -- Plain loops over [B, S, N, D] lists; `sees(i, j)` says whether query i attends to key j.
  local function by_loops(q, k, v, scale, sees)
    local out = {}
    local function one(query, i, keys, values, head_number)
      local sums, total = {}, 0
      for j = 1, #keys do
        local score = 0
        for d, element in ipairs(query) do
          score = score + element * keys[j][head_number][d]
        end
        local weight = sees(i, j) and math.exp(score * scale) or 0
        total = total + weight
        for d, element in ipairs(values[j][head_number]) do
          sums[d] = (sums[d] or 0) + weight * element
        end
      end
      for _, sum in ipairs(sums) do
        out[#out + 1] = sum / total
      end
    end
    for b, queries in ipairs(q:totable()) do
      for i, heads in ipairs(queries) do
        for n, query in ipairs(heads) do
          one(query, i, k[b]:totable(), v[b]:totable(), math.ceil(n * k:size(3) / #heads))
        end
      end
    end
    return out
  end

  local function inputs(batch, queries, keys)
    local kv_shape = { batch, keys, 2, 5 }
    local q = rille.randn({ batch, queries, 4, 5 }, { seed = 1 })
    return q, rille.randn(kv_shape, { seed = 2 }), rille.randn(kv_shape, { seed = 3 })
  end

  for layout, bounds in pairs({ BSND = false, BNSD = false, ["1TND"] = { 0, 3, 3, 9 }, ["1NTD"] = { 0, 3, 6, 9 } }) do
    it("equals plain loops in the layout " .. layout .. ", with grouped heads", function()
      local q, k, v = inputs(bounds and 1 or 2, 9, 9)
      local function arranged(t)
        return layout:sub(2, 2) == "N" and t:transpose(2, 3):contiguous() or t
      end
      for _, causal in ipairs({ true, false }) do
        local options = { layout = layout, causal = causal, scale = causal and 0.3 or nil, cu_seqlens = bounds or nil }
        local out = ops.attention(arranged(q), arranged(k), arranged(v), options)
        local expected = by_loops(q, k, v, options.scale or 1 / math.sqrt(5), function(i, j)
          for _, bound in ipairs(bounds or {}) do
            if (i > bound) ~= (j > bound) then
              return false
            end
          end
          return j <= i or not causal
        end)
        assert.same(q:shape(), out:shape())
        close(expected, out, 1e-6)
      end
    end)
  end

  it("takes causal queries as the last positions of longer keys", function()
    local q, k, v = inputs(1, 2, 6)
    local expected = by_loops(q, k, v, 1, function(i, j)
      return j <= i + 4
    end)
    close(expected, ops.attention(q, k, v, { causal = true, scale = 1 }), 1e-6)
  end)

  it("slides a window, with the values and the gradients of a masked softmax", function()
    local q, k, v = inputs(1, 7, 9)
    local dout, WINDOW = rille.randn(q:shape(), { seed = 4 }), 3
    local function with_gradients(attend)
      local leaves = { q:clone():requires_grad(true), k:clone():requires_grad(true), v:clone():requires_grad(true) }
      local out = attend(unpack(leaves))
      out:backward(dout)
      return { out:detach(), leaves[1]:grad(), leaves[2]:grad(), leaves[3]:grad() }
    end
    local expected = with_gradients(function(queries, keys, values)
      local distance, heads = rille.arange(7):unsqueeze(2) + 2 - rille.arange(9), { 0, 0, 1, 1 }
      local mask = (distance:ge(0):to("f32") * distance:lt(WINDOW):to("f32")):log()
      local scores = queries:transpose(2, 3):matmul(keys:index_select(3, heads):transpose(2, 3):transpose(3, 4))
      return (scores * 0.5 + mask):softmax():matmul(values:index_select(3, heads):transpose(2, 3)):transpose(2, 3)
    end)
    local actual = with_gradients(function(queries, keys, values)
      return ops.attention(queries, keys, values, { causal = true, window = WINDOW, scale = 0.5 })
    end)
    close(expected, actual, 2e-6)
  end)

  local function packed(cu_seqlens)
    local q, k, v = inputs(1, 9, 9)
    return ops.attention(q, k, v, { layout = "1TND", cu_seqlens = cu_seqlens })
  end

  it("takes cu_seqlens as a tensor too", function()
    for _, dtype in ipairs({ "i32", "i64", "f32" }) do
      close(packed({ 0, 3, 9 }), packed(tensor({ 0, 3, 9 }, { dtype = dtype })))
    end
  end)

  it("refuses what does not fit", function()
    refuses("the packed layout 1TND needs cu_seqlens", packed, nil)
    refuses("cu_seqlens must run from 0 to the 9 tokens, got 0 to 8", packed, { 0, 3, 8 })
    refuses("cu_seqlens must not decrease, but 2 follows 3", packed, { 0, 3, 2, 9 })
    refuses("cu_seqlens: tensor: i32 cannot hold 2.5", packed, tensor({ 0, 2.5, 9 }))
    local q, k, v = inputs(2, 3, 3)
    refuses("attention: q must be BSND, got f32[3, 4, 5]", ops.attention, q[1], k, v)
    refuses("attention: q must be 1TND", ops.attention, q, k, v, { layout = "1TND" })
    refuses("must be a multiple of the number of key heads", ops.attention, q:narrow(3, 1, 3), k, v)
    refuses("attention: v must be f32[B=2, K=3, G=2, D=5], got bf16", ops.attention, q, k, v:to("bf16"))
    for _, options in ipairs({ { window = 2 }, { causal = true, window = -1 } }) do
      refuses("attention: a window must be positive, and needs causal attention", ops.attention, q, k, v, options)
    end
    refuses('did you mean "causal"?', ops.attention, q, k, v, { is_causal = true })
  end)
end)

describe("token_logprobs", function()
  local function of_logits(logits, target, temperature)
    local weight = tensor(logits):unsqueeze(2)
    return ops.token_logprobs(rille.ones({ 1, 1 }), weight, { target }, { temperature = temperature })
  end

  it("applies the temperature, which is 1 when greedy, and no filter", function()
    close(-0.01815, of_logits({ 2, 0 }, 0, 0.5), 5e-6)
    for _, temperature in ipairs({ 1, 0, 1e-10 }) do
      close(-0.40761, of_logits({ 2, 1, 0 }, 0, temperature), 5e-6)
    end
  end)

  it("gives the entropy, also beside huge and impossible logits", function()
    close({ -math.log(2), math.log(2) }, { of_logits({ 1e4, -1e4, 1e4, -INF }, 2) }, 1e-7)
  end)

  it("has the same log-probs across chunks, and the gradients of the plain formula", function()
    local gpu_limits = head.LIMITS.cuda -- too large for the emulator
    head.LIMITS.cuda = { chunk = 2 ^ 19, slice = 2 ^ 18, ids = 2 ^ 15 }
    finally(function()
      head.LIMITS.cuda = gpu_limits
    end)
    local vocabulary = 2 ^ 17 - 5 -- both sizes are odd, so that packing pads them
    local weight = rille.randn({ vocabulary, 3 }, { seed = 1, requires_grad = true })
    local count = head.chunk_rows(weight) + 1
    local hidden = rille.randn({ count, 3 }, { seed = 2, requires_grad = true })
    local targets = rille.arange(count, { dtype = "i32" }) * 1000
    local logprobs, entropy = ops.token_logprobs(hidden, weight, targets, { temperature = 0.7 })
    local ends = { 0, count - 1 }
    local loss = (logprobs + entropy * 2):index_select(1, ends):sum()
    loss:backward()
    local dhidden, dweight = hidden:grad(), weight:grad()
    hidden:zero_grad()
    weight:zero_grad()

    local two, their_targets = hidden:index_select(1, ends), targets:index_select(1, ends)
    close(logprobs:index_select(1, ends), ops.token_logprobs(two, weight, their_targets, { temperature = 0.7 }))
    local all = (two:matmul(weight:transpose(1, 2)) / 0.7):log_softmax()
    local plain = all:gather(2, their_targets:unsqueeze(2)):sum() - (all:exp() * all):sum() * 2
    plain:backward()
    -- The gradient of `hidden` is one f32 sum over the vocabulary.
    close({ plain, hidden:grad() }, { loss, dhidden }, 1e-4)
    close(0, (weight:grad() - dweight):abs():max(), 1e-6)
  end)

  it("refuses targets that do not fit", function()
    refuses("targets holds 2, which is not from 0 to 1", of_logits, { 2, 0 }, 2)
    refuses("temperature must be a number of at least 0, got -1", of_logits, { 2, 0 }, 0, -1)
    local square = rille.ones({ 2, 2 })
    refuses("needs hidden [N, D] and targets [N], got f32[2, 2] and i32[1]", ops.token_logprobs, square, square, { 0 })
  end)
end)

describe("the head", function()
  it("marks the targets that have the largest logit, also in chunks and from known results", function()
    local hidden = tensor({ { 1 }, { 1 }, { 1 }, { -1 }, { -1 } }):requires_grad(true)
    local weight = rille.zeros({ 400, 1 })
    weight:narrow(1, 1, 4):copy_(tensor({ { 2 }, { 1.9999 }, { 2 }, { -1 } }))
    local targets, expected = tensor({ 0, 1, 2, 3, 0 }, { dtype = "i32" }), { 1, 0, 1, 1, 0 }
    local _, _, correct = head.logprobs(hidden, weight, targets, 0.7)
    assert.same({ "f32", false, expected }, { correct:dtype(), correct:requires_grad(), correct:totable() })
    close(expected, (select(3, on_heads.in_pieces(head.logprobs, hidden, weight, targets, 0.7, 5))))

    local known, logits = {}, head.all_logits(hidden, weight):detach()
    known.logprobs, known.entropy, known.scale = rille.kernels.get("token_logprobs")(logits, targets, rille.ones({ 5 }))
    close(expected, (select(3, head.logprobs(hidden, weight, targets, 1, nil, known))))
    assert.equal(2, select("#", ops.token_logprobs(hidden, weight, targets)))
  end)

  it("gives all the logits with the sampler's bits, and the gradients of the plain formula", function()
    local hidden = rille.randn({ 3, 5 }, { seed = 1, requires_grad = true })
    local floats = rille.randn({ 203, 5 }, { seed = 2, requires_grad = true })
    local grad = rille.randn({ 3, 203 }, { seed = 3 })
    local function gradients(logits)
      hidden:zero_grad()
      floats:zero_grad()
      logits:backward(grad)
      return { hidden:grad(), floats:grad() }
    end
    for _, weight in ipairs({ floats, on_heads.quantized(floats) }) do
      for _, case in ipairs({ {}, { cap = 2 } }) do
        local logits, plain = head.all_logits(hidden, weight, case.cap), ops.linear(hidden, weight)
        close(rille.no_grad(head.logits, hidden, Matrix.of(weight), case.cap), logits)
        plain = case.cap and (plain / case.cap):tanh() * case.cap or plain
        close(plain, logits, 1e-6)
        close(gradients(plain), on_heads.in_pieces(gradients, logits), 2e-5)
      end
    end
    assert.equal("f32", head.all_logits(hidden:to("bf16"), floats:to("bf16")):dtype())
    refuses("logits: needs hidden [N, D], got f32[5]", head.all_logits, hidden[1], floats)
  end)
end)

describe("sample", function()
  local DRAWS = 4000

  -- Each token's share of many draws must be within four standard errors of its probability; so exactly, for 0 and 1.
  local function draws(expected, logits, options)
    options.seed = 1
    local ids = ops.sample(logits:expand({ DRAWS, #expected }), options)
    assert.same({ "i32", { DRAWS, 1 } }, { ids:dtype(), ids:shape() })
    local shares = ids:eq(rille.arange(#expected)):mean(1)
    close(expected, shares, function(p)
      return 4 * math.sqrt(p * (1 - p) / DRAWS)
    end)
  end
  local skewed = tensor({ 0.5, 0.3, 0.2 }):log()

  it("draws from softmax(logits / temperature)", function()
    draws({ 0.5, 0.3, 0.2 }, skewed, {})
    draws({ 25 / 38, 9 / 38, 4 / 38 }, skewed, { temperature = 0.5 })
    draws({ 0.5, 0, 0.5 }, tensor({ 3, -INF, 3 }, { dtype = "bf16" }), {})
  end)

  it("is uniform over the possible tokens at a temperature that f32 cannot hold", function()
    draws({ 0, 0.5, 0, 0.5 }, tensor({ -INF, 1, -INF, 5 }), { temperature = 1e39, top_k = 3 })
  end)

  it("is greedy at temperature 0 and at 1e-10, where the lower id wins a tie", function()
    for _, temperature in ipairs({ 0, 1e-10 }) do
      draws({ 0, 1, 0 }, tensor({ 1, 10, 2 }), { temperature = temperature })
      draws({ 0, 1, 0 }, tensor({ 1, 2, 2 }), { temperature = temperature })
    end
  end)

  it("keeps a token exactly when the mass before it is below top_p", function()
    draws({ 0, 0, 1 }, tensor({ 0, 0, 100 }), { top_p = 0.5 })
    draws({ 5 / 8, 3 / 8, 0 }, skewed, { top_p = 0.6 })
    draws({ 0.5, 0.5, 0, 0 }, rille.zeros({ 4 }), { top_p = 0.5 })
    draws({ 1, 0, 0 }, skewed, { top_p = 1e-50 })
  end)

  it("is exact with ties across blocks of the vocabulary, and when most first draws are refused", function()
    local logits, expected = rille.zeros({ 1100 }), rille.zeros({ 1100 })
    for _, id in ipairs({ 3, 600, 601, 1099 }) do
      logits:narrow(1, id + 1, 1):fill_(math.log(20))
      expected:narrow(1, id + 1, 1):fill_(id < 1099 and 1 / 3 or 0)
    end
    draws(expected:totable(), logits, { top_p = 50 / (1096 + 80) })
    draws(expected:totable(), logits, { top_k = 3 })
  end)

  it("applies top_k before top_p", function()
    draws({ 0, 0.2689, 0.7311 }, tensor({ 0, 1, 2 }), { top_k = 2 })
    draws({ 1, 0, 0 }, skewed, { top_k = 2, top_p = 0.6 })
    draws({ 0.5, 0.3, 0.2 }, skewed, { top_k = 50 })
  end)

  it("keeps a token that is at least min_p times as likely as the likeliest, after the temperature", function()
    draws({ 0.5, 0.3, 0.2 }, skewed, { min_p = 0.39 })
    draws({ 5 / 8, 3 / 8, 0 }, skewed, { min_p = 0.41 })
    draws({ 25 / 34, 9 / 34, 0 }, skewed, { min_p = 0.35, temperature = 0.5 })
    draws({ 1, 0, 0 }, skewed, { min_p = 0.37, temperature = 0.5 })
    draws({ 0.5, 0, 0.5, 0 }, tensor({ 3, 2.999, 3, -INF }), { min_p = 1 })
  end)

  it("applies min_p after top_k and top_p", function()
    -- Were min-p first, the first token would have 5/8 of the mass, and top-p would keep it alone.
    draws({ 5 / 8, 3 / 8, 0 }, skewed, { top_p = 0.6, min_p = 0.5 })
    draws({ 1, 0, 0 }, skewed, { top_p = 0.4, min_p = 0.5 })
    draws({ 1, 0, 0 }, skewed, { top_p = 0.9, min_p = 0.7 })
    draws({ 5 / 8, 3 / 8, 0 }, skewed, { top_k = 2, min_p = 0.1 })
    draws({ 0.5, 0.5, 0, 0 }, tensor({ 1, 1, 1, 0 }), { top_k = 2, min_p = 1 })
  end)

  it("repeats with a seed, and not without", function()
    local function draw(seed)
      return ops.sample(rille.zeros({ 4, 1000 }), { seed = seed }):totable()
    end
    assert.same(draw(1), draw(1))
    assert.are_not.same(draw(1), draw(2))
    assert.are_not.same(draw(), draw())
    assert.same({ 0, 1 }, ops.sample(rille.zeros({ 0, 3 })):shape())
  end)

  it("refuses bad logits and settings", function()
    for _, row in ipairs({ { 0, 0 / 0 }, { 0, INF }, { -INF, -INF } }) do
      refuses("sample: a row of logits holds NaN or +inf, or nothing but -inf", ops.sample, tensor({ row }))
    end
    refuses("sample: logits must be [B, V], got f32[3]", ops.sample, skewed)
    refuses("sample: top_p must be above 0", ops.sample, skewed, { top_p = 0 })
    refuses("sample: top_k must be an integer", ops.sample, skewed, { top_k = -1 })
    refuses("sample: min_p must be a number from 0 to 1, got 2", ops.sample, skewed, { min_p = 2 })
  end)
end)
