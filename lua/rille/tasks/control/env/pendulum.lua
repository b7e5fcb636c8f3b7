--- Pendulum-v1: swing a pendulum up and hold it there, with too little torque to lift it. Angle 0 is upright.
local GRAVITY, SECONDS, MAX_SPIN, MAX_TORQUE = 10, 0.05, 8, 2

local pendulum = { observation_size = 3, action_low = { -MAX_TORQUE }, action_high = { MAX_TORQUE }, max_steps = 200 }

---@param state table
---@return number[]
local function observe(state)
  return { math.cos(state.angle), math.sin(state.angle), state.spin }
end

---@param state table
---@param random rille.EnvRandom
---@return number[]
function pendulum.reset(state, random)
  state.angle, state.spin = random:uniform(-math.pi, math.pi), random:uniform(-1, 1)
  return observe(state)
end

---@param state table
---@param action number[]
---@return number[], number, boolean
function pendulum.step(state, action)
  local torque, lean = action[1], (state.angle + math.pi) % (2 * math.pi) - math.pi
  local cost = lean * lean + 0.1 * (state.spin * state.spin) + 0.001 * (torque * torque)
  -- The rod's mass and length are 1.
  local spin = state.spin + (1.5 * GRAVITY * math.sin(state.angle) + 3 * torque) * SECONDS
  state.spin = math.max(-MAX_SPIN, math.min(MAX_SPIN, spin))
  state.angle = state.angle + state.spin * SECONDS
  return observe(state), -cost, false
end

return pendulum
