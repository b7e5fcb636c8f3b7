--- Acrobot-v1: two links hang from a shoulder, and only the elbow has a motor, with torque -1, 0 or 1 for actions 0, 1
--- and 2. Each step gives -1 until the tip is one link above the shoulder. The dynamics are Sutton and Barto's.
local cos, sin, pi = math.cos, math.sin, math.pi

local GRAVITY, SECONDS, MAX_SHOULDER_SPIN, MAX_ELBOW_SPIN = 9.8, 0.2, 4 * pi, 9 * pi

local acrobot = { observation_size = 6, action_count = 3, max_steps = 500 }

--- Of both joints. A link's mass, length and moment of inertia are 1, and its mass is centred.
---@param torque number
---@param shoulder number
---@param elbow number
---@param shoulder_spin number
---@param elbow_spin number
---@return number, number
local function accelerations(torque, shoulder, elbow, shoulder_spin, elbow_spin)
  local cos_elbow, sin_elbow = cos(elbow), sin(elbow)
  local inertia, coupling = 3.5 + cos_elbow, 1.25 + 0.5 * cos_elbow
  local elbow_load = 0.5 * GRAVITY * sin(shoulder + elbow)
  local load = 1.5 * GRAVITY * sin(shoulder) + elbow_load - (0.5 * elbow_spin + shoulder_spin) * elbow_spin * sin_elbow
  local drive = torque + coupling / inertia * load - 0.5 * shoulder_spin * shoulder_spin * sin_elbow - elbow_load
  local at_elbow = drive / (1.25 - coupling * coupling / inertia)
  return -(coupling * at_elbow + load) / inertia, at_elbow
end

--- One classical Runge-Kutta step. q and r are the two angles, u and v their speeds, and a and b their accelerations.
---@param torque number
---@param q number
---@param r number
---@param u1 number
---@param v1 number
---@return number, number, number, number
local function integrate(torque, q, r, u1, v1)
  local half, sixth = SECONDS / 2, SECONDS / 6
  local a1, b1 = accelerations(torque, q, r, u1, v1)
  local u2, v2 = u1 + half * a1, v1 + half * b1
  local a2, b2 = accelerations(torque, q + half * u1, r + half * v1, u2, v2)
  local u3, v3 = u1 + half * a2, v1 + half * b2
  local a3, b3 = accelerations(torque, q + half * u2, r + half * v2, u3, v3)
  local u4, v4 = u1 + SECONDS * a3, v1 + SECONDS * b3
  local a4, b4 = accelerations(torque, q + SECONDS * u3, r + SECONDS * v3, u4, v4)
  return q + sixth * (u1 + 2 * u2 + 2 * u3 + u4),
    r + sixth * (v1 + 2 * v2 + 2 * v3 + v4),
    u1 + sixth * (a1 + 2 * a2 + 2 * a3 + a4),
    v1 + sixth * (b1 + 2 * b2 + 2 * b3 + b4)
end

---@param state table
---@return number[]
local function observe(state)
  local shoulder, elbow = state.shoulder, state.elbow
  return { cos(shoulder), sin(shoulder), cos(elbow), sin(elbow), state.shoulder_spin, state.elbow_spin }
end

---@param state table
---@param random rille.EnvRandom
---@return number[]
function acrobot.reset(state, random)
  state.shoulder, state.elbow = random:uniform(-0.1, 0.1), random:uniform(-0.1, 0.1)
  state.shoulder_spin, state.elbow_spin = random:uniform(-0.1, 0.1), random:uniform(-0.1, 0.1)
  return observe(state)
end

---@param state table
---@param action integer
---@return number[], number, boolean
function acrobot.step(state, action)
  local shoulder, elbow, shoulder_spin, elbow_spin =
    integrate(action - 1, state.shoulder, state.elbow, state.shoulder_spin, state.elbow_spin)
  state.shoulder, state.elbow = (shoulder + pi) % (2 * pi) - pi, (elbow + pi) % (2 * pi) - pi
  state.shoulder_spin = math.max(-MAX_SHOULDER_SPIN, math.min(MAX_SHOULDER_SPIN, shoulder_spin))
  state.elbow_spin = math.max(-MAX_ELBOW_SPIN, math.min(MAX_ELBOW_SPIN, elbow_spin))
  local is_up = -cos(state.shoulder) - cos(state.shoulder + state.elbow) > 1
  return observe(state), is_up and 0 or -1, is_up
end

return acrobot
