local flux = require("support.flux")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")
local with = require("support.merged")

local flow, close = rille.flow, numbers.close

describe("the schedule", function()
  it("has the levels and timesteps of 16 steps at shift 3", function()
    local sigmas, timesteps = flow.sigmas(16, 3), {}
    -- stylua: ignore
    close({ 1, 0.9783, 0.9545, 0.9286, 0.9, 0.8684, 0.8333, 0.7941, 0.75, 0.7, 0.6429, 0.5769, 0.5,
      0.4091, 0.3, 0.1667, 0 }, sigmas, 5e-5)
    for i = 1, 16 do
      timesteps[i] = math.floor(flow.timestep(sigmas[i]) * 1000 + 0.5)
    end
    assert.same({ 1000, 978, 954, 928, 900, 868, 833, 794, 750, 700, 642, 576, 500, 409, 300, 166 }, timesteps)
  end)

  it("is even with no shift, and always runs from exactly 1 to exactly 0", function()
    assert.same({ 1, 0.75, 0.5, 0.25, 0 }, flow.sigmas(4))
    local sigmas = flow.sigmas(7, 0.1)
    assert.same({ 1, 0 }, { sigmas[1], sigmas[8] })
    refuses("sigmas: the steps must be an integer from 1", flow.sigmas, 0, 3)
    refuses("sigmas: the shift must be a number of at least", flow.sigmas, 4, 0)
  end)
end)

describe("a step", function()
  local function ones(more)
    local x = rille.ones({ 3, 4 })
    return with({ latents = x, velocity = x, sigma = 0.03, sigma_next = 0.02, eta = 0.3 }, more)
  end

  it("scores given latents", function()
    local following, clean, logprobs = flow.step(ones({ next_latents = rille.full({ 3, 4 }, 0.5) }))
    close(rille.full({ 3, 4 }, 0.5), following)
    close(rille.full({ 3, 4 }, 0.97), clean, 1e-7)
    close({ -117.7857, -117.7857, -117.7857 }, logprobs, 1e-4)
  end)

  it("moves by given noise", function()
    local noise =
      { { 0.3367, 0.1288, 0.2345, 0.2303 }, { -1.1229, -0.1863, 2.2082, -0.6380 }, { 0.4617, 0.2674, 0.5349, 0.8094 } }
    local following, _, logprobs = flow.step(ones({ noise = rille.tensor(noise) }))
    close({ 0.9706, 0.9643, 0.9675, 0.9674 }, following[1], 5e-5)
    close({ -0.0297, -0.8223, -0.1532 }, logprobs, 5e-5)
  end)

  it("draws the noise of its seed", function()
    local noise = rille.randn({ 3, 4 }, { seed = 5, stream = 2 })
    close(flow.step(ones({ noise = noise })), (flow.step(ones({ seed = 5, stream = 2 }))))
    assert.are_not.same(flow.step(ones({ seed = 5 })):totable(), flow.step(ones({ seed = 6 })):totable())
  end)

  local x, v, drawn =
    rille.randn({ 3, 5, 7 }, { seed = 1 }),
    rille.randn({ 3, 5, 7 }, { seed = 2 }),
    rille.randn({ 3, 5, 7 }, { seed = 3 })
  local levels = { sigma = { 1, 0.6, 0.2 }, sigma_next = { 0.9, 0.5, 0 } }

  -- The mean, the deviation and the clean estimate, written out as the method defines them.
  local function by_definition(latents, velocity, etas, has_drift)
    local function column(values)
      return rille.tensor(values):reshape({ 3, 1, 1 })
    end
    local sigma, eta = column(levels.sigma), column(etas)
    local change, clean = column(levels.sigma_next) - sigma, latents - sigma * velocity
    local score = -(latents - (-sigma + 1) * clean) / sigma:square()
    return latents + change * velocity - eta:square() * score * change * (has_drift and 0.5 or 0),
      eta * (-change):sqrt(),
      clean
  end

  local function per_sample(values)
    return values:reshape({ 3, -1 }):mean(2)
  end

  for name, case in pairs({
    ["with the SDE's drift"] = { { eta = 0.5 }, { 0.5, 0.5, 0.5 }, true },
    ["without it"] = { { sde = false }, { 0.3, 0.3, 0.3 }, false },
    ["in Flow-GRPO's variant"] = { { variant = "flow_grpo" }, { 0.7 * 10 ^ 0.5, 0.7 * 1.5 ^ 0.5, 0.35 }, true },
  }) do
    it("has the definition's values and gradients " .. name, function()
      local results = {}
      for way = 1, 2 do
        local latents, velocity = x:clone():requires_grad(true), v:clone():requires_grad(true)
        local mean, deviation, clean = by_definition(latents, velocity, case[2], case[3])
        local following = (mean + deviation * drawn):detach()
        local logprobs = per_sample(-((following - mean) / deviation):square() / 2)
        if way == 2 then
          following, clean, logprobs =
            flow.step(with(with(levels, case[1]), { latents = latents, velocity = velocity, noise = drawn }))
          assert.is_false(following:requires_grad())
        end
        local loss = (logprobs * rille.tensor({ 10, -20, 30 })):sum() + (clean * drawn):sum()
        loss:backward()
        results[way] = { following, clean, logprobs, latents:grad(), velocity:grad() }
      end
      close(results[1], results[2], 2e-5)
    end)

    it("has a KL term that compares the means " .. name, function()
      local mean, deviation = by_definition(x, v, case[2], case[3])
      local expected = per_sample(((mean - by_definition(x, drawn, case[2], case[3])) / deviation):square() / 2)
      close(expected, flow.kl(with(with(levels, case[1]), { velocity = v, reference = drawn })), 1e-5)
    end)
  end

  it("gives a drawn step's log-prob again to the bit, alone or in a batch, in either dtype", function()
    for _, dtype in ipairs({ "f32", "bf16" }) do
      local following, _, logprobs = flow.step(with(levels, { latents = x, velocity = v:to(dtype), seed = 1 }))
      for i = 1, 3 do
        local alone =
          { sigma = levels.sigma[i], sigma_next = levels.sigma_next[i], next_latents = following:narrow(1, i, 1) }
        alone.latents, alone.velocity = x:narrow(1, i, 1), v:to(dtype):narrow(1, i, 1)
        assert.equal(logprobs[i]:item(), select(3, flow.step(alone)):item())
      end
    end
  end)

  it("follows the ODE without noise", function()
    local following, clean = flow.ode_step(with(levels, { latents = x, velocity = v }))
    local mean, _, estimate = by_definition(x, v, { 0, 0, 0 })
    close({ mean, estimate }, { following, clean }, 1e-6)
  end)

  it("refuses what has no log-prob, or does not fit", function()
    refuses("with eta 0 there is no noise, and so no log-prob; use ode_step", flow.step, ones({ eta = 0 }))
    refuses("sigma_next must be below sigma, got 0.03 after 0.03", flow.step, ones({ sigma_next = 0.03 }))
    refuses("step: sigma must be a number from 0 to 1, got 30", flow.step, ones({ sigma = 30 }))
    refuses("a list with one for each of the 3 samples", flow.step, ones({ sigma = { 0.5, 0.4 } }))
    refuses("velocity is f32[4, 3], but latents is f32[3, 4]", flow.step, ones({ velocity = rille.ones({ 4, 3 }) }))
    refuses("only one of next_latents, noise and seed", flow.step, ones({ noise = rille.ones({ 3, 4 }), seed = 1 }))
    refuses('unknown option "sigma_nxt"; did you mean "sigma_next"?', flow.step, ones({ sigma_nxt = 0 }))
  end)
end)

describe("packing", function()
  local expected = flux.expected()

  it("puts latent[c, 2i + a, 2j + b] into feature 4c + 2a + b of token i·(W/2) + j", function()
    local latents = rille.arange(48):reshape({ 1, 2, 4, 6 })
    local c, i, j, a, b = 1, 1, 2, 0, 1
    assert.equal(
      latents[1][c + 1][2 * i + a + 1][2 * j + b + 1]:item(),
      flow.pack(latents)[1][i * 3 + j + 1][4 * c + 2 * a + b + 1]:item()
    )
  end)

  it("is that of diffusers, with its positions, and unpacking undoes it", function()
    assert.same(expected.packed:totable(), flow.pack(expected.latents):totable())
    assert.same(expected.latents:totable(), flow.unpack(expected.packed, 4, 6):totable())
    assert.same(expected.ids:totable(), flow.image_ids(2, 3):totable())
    refuses("H and W multiples of 2, got f32[1, 1, 3, 4]", flow.pack, rille.ones({ 1, 1, 3, 4 }))
    refuses("f32[2, 6, 12] is not [B, tokens, features] for latents of 4 × 4", flow.unpack, expected.packed, 4, 4)
  end)
end)

describe("advantages for pictures", function()
  it("divide by the deviation plus 1e-8, and stop at 5", function()
    local samples = { { reward = 1e-6 }, { reward = 0 } }
    rille.rl.advantages(samples, { eps = 1e-8, limit = 5 })
    assert.near(0.5e-6 / (0.5 ^ 0.5 * 1e-6 + 1e-8), samples[1].advantage, 1e-12)
    for i = 3, 100 do
      samples[i] = { reward = 0 }
    end
    rille.rl.advantages(samples, { eps = 1e-8, limit = 5 })
    assert.equal(5, samples[1].advantage)
  end)
end)
