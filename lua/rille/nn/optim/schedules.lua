--- Learning-rate schedules, with the values of transformers' schedulers of the same names.
local check = require("rille.base.check")

local schedules = {}

--- The names that `schedule` takes.
---@type string[]
schedules.NAMES = { "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial" }

local POLYNOMIAL_END = 1e-7

---@class rille.ScheduleOptions
---@field lr number the peak
---@field steps? integer all of them, warm-up included; the constant schedules need none
---@field warmup? integer steps over which the rate rises from 0
---@field cycles? number of cosine_with_restarts, 1 by default
---@field power? number of polynomial, 1 by default

--- The rate after warm-up, by the share of the remaining steps that is done.
---@type table<string, fun(done: number, options: rille.ScheduleOptions): number>
local DECAYS = {
  linear = function(done, options)
    return options.lr * (1 - done)
  end,
  cosine = function(done, options)
    return options.lr * (1 + math.cos(math.pi * done)) / 2
  end,
  cosine_with_restarts = function(done, options)
    return done < 1 and options.lr * (1 + math.cos(math.pi * ((options.cycles or 1) * done % 1))) / 2 or 0
  end,
  polynomial = function(done, options)
    return (options.lr - POLYNOMIAL_END) * (1 - done) ^ (options.power or 1) + POLYNOMIAL_END
  end,
}

--- A function from the optimizer step, counted from 0, to its learning rate.
---@param name string one of `SCHEDULES`, which are as in transformers
---@param options rille.ScheduleOptions
---@return fun(step: integer): number
function schedules.new(name, options)
  local decay = DECAYS[check.one_of(name, schedules.NAMES, "schedule: the name")]
  options = check.options(options, { "lr", "steps", "warmup", "cycles", "power" }, "schedule")
  check.number(options.lr, "schedule: lr", 0)
  check.number(options.cycles or 1, "schedule: cycles", 0)
  check.number(options.power or 1, "schedule: power", 0)
  local warmup = check.integer(options.warmup or 0, "schedule: warmup", 0)
  local steps = decay and check.integer(options.steps, "schedule: steps", 0)
  return function(step)
    if step < warmup and name ~= "constant" then
      return options.lr * step / warmup
    end
    return decay and decay(math.min(1, (step - warmup) / math.max(1, steps - warmup)), options) or options.lr
  end
end

return schedules
