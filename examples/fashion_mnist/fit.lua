-- The supervised loop by which the demonstration makes each of its models.
local rille = require("rille")

local fit = {}

local REPORTS = 5

-- The random stream for a purpose (from 1 to 1000) and a step. A run of flow_grpo draws from none of these.
function fit.stream(purpose, step)
  return 2 ^ 50 + purpose * 2 ^ 32 + step
end

-- Iterates without end over the rows, from 0, in a new order for each epoch.
local function shuffled_rows(count, seed, purpose)
  local order, epoch, position = {}, -1, count
  return function()
    if position == count then
      epoch = epoch + 1
      position = 0
      local uniforms = rille.rand({ count }, { seed = seed, stream = fit.stream(purpose, epoch), device = "cpu" })
      for i, uniform in ipairs(uniforms:totable()) do -- Fisher and Yates, inside out
        local j = math.floor(uniform * i) + 1
        order[i] = order[j]
        order[j] = i - 1
      end
    end
    position = position + 1
    return order[position]
  end
end

-- Minimises `loss_of(images, labels, step)`. The plan has a `title`, `steps`, a `batch_size`, the peak `lr`, a `seed`,
-- and the `purpose` that picks the streams of its shuffles.
function fit.train(network, data, plan, loss_of)
  local rate =
    rille.optim.schedule("linear", { lr = plan.lr, steps = plan.steps, warmup = math.floor(plan.steps / 20) })
  local optimizer = rille.optim.adamw(network, { lr = rate, betas = { 0.9, 0.98 }, max_grad_norm = 1 })
  local next_row = shuffled_rows(data.labels:size(1), plan.seed, plan.purpose)
  local started = os.time()
  local total, count = 0, 0
  for step = 1, plan.steps do
    rille.scope(function()
      local rows = {}
      for i = 1, plan.batch_size do
        rows[i] = next_row()
      end
      local images = data.images:index_select(1, rows):to(rille.device())
      local labels = data.labels:index_select(1, rows):to(rille.device())
      local loss = loss_of(images, labels, step)
      loss:backward()
      optimizer:step()
      total = total + loss:item()
      count = count + 1
    end)
    local left = math.ceil((os.time() - started) * (plan.steps - step) / step)
    local text = "%s: step %d/%d  loss %.4f  %d:%02d left"
    local line = text:format(plan.title, step, plan.steps, total / count, left / 60, left % 60)
    if step % math.ceil(plan.steps / REPORTS) == 0 then
      total, count = 0, 0
      rille.terminal.say("%s", line)
    else
      rille.terminal.status("%s", line)
    end
  end
end

return fit
