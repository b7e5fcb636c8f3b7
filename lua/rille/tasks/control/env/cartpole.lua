--- CartPole-v1: push a cart left (0) or right (1) to keep its pole up. Each step gives 1.
local GRAVITY, FORCE, SECONDS = 9.8, 10, 0.02
local POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
local MAX_POSITION, MAX_ANGLE = 2.4, 12 * 2 * math.pi / 360

local cartpole = { observation_size = 4, action_count = 2, max_steps = 500 }

---@param state table
---@return number[]
local function observe(state)
  return { state.position, state.velocity, state.angle, state.spin }
end

---@param state table
---@param random rille.EnvRandom
---@return number[]
function cartpole.reset(state, random)
  state.position, state.velocity = random:uniform(-0.05, 0.05), random:uniform(-0.05, 0.05)
  state.angle, state.spin = random:uniform(-0.05, 0.05), random:uniform(-0.05, 0.05)
  return observe(state)
end

---@param state table
---@param action integer
---@return number[], number, boolean
function cartpole.step(state, action)
  local cos, sin, moment = math.cos(state.angle), math.sin(state.angle), POLE_MASS * HALF_LENGTH
  local push = ((action == 1 and FORCE or -FORCE) + moment * (state.spin * state.spin) * sin) / TOTAL_MASS
  local turning = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * (cos * cos) / TOTAL_MASS))
  local acceleration = push - moment * turning * cos / TOTAL_MASS
  state.position, state.velocity = state.position + SECONDS * state.velocity, state.velocity + SECONDS * acceleration
  state.angle, state.spin = state.angle + SECONDS * state.spin, state.spin + SECONDS * turning
  return observe(state), 1, math.abs(state.position) > MAX_POSITION or math.abs(state.angle) > MAX_ANGLE
end

return cartpole
