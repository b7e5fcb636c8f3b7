--- The supervised loop by which the demonstration makes each of its models.
local device = require("rille.tensor.device")
local optim = require("rille.nn.optim")
local scope = require("rille.tensor.scope")
local shuffle = require("rille.tensor.shuffle")
local streams = require("rille.tasks.flow.streams")
local terminal = require("rille.base.terminal")
local uv = require("luv")

---@class rille.Fitting
---@field title string
---@field steps integer
---@field batch_size integer
---@field lr number at its peak
---@field seed integer
---@field purpose integer picks the streams of its shuffles

local REPORTS = 5

---@param network table
---@param data rille.LabelledPictures
---@param plan rille.Fitting
---@param loss_of fun(pictures: rille.Tensor, labels: rille.Tensor, step: integer): rille.Tensor
return function(network, data, plan, loss_of)
  local rate = optim.schedule("linear", { lr = plan.lr, steps = plan.steps, warmup = math.floor(plan.steps / 20) })
  local optimizer = optim.adamw(network, { lr = rate, betas = { 0.9, 0.98 }, max_grad_norm = 1 })
  local position_of = shuffle.passes(data.labels:size(1), plan.seed, streams.of_demo(plan.purpose, 0))
  local started, total, count = uv.hrtime(), 0, 0
  for step = 1, plan.steps do
    scope(function()
      local rows = {}
      for i = 1, plan.batch_size do
        rows[i] = position_of((step - 1) * plan.batch_size + i) - 1
      end
      local place = device.default()
      local loss =
        loss_of(data.pictures:index_select(1, rows):to(place), data.labels:index_select(1, rows):to(place), step)
      loss:backward()
      optimizer:step()
      total, count = total + loss:item(), count + 1
    end)
    local left = terminal.duration((uv.hrtime() - started) / 1e9 * (plan.steps - step) / step)
    local line = ("%s: step %d/%d  loss %.4f  %s left"):format(plan.title, step, plan.steps, total / count, left)
    if step % math.ceil(plan.steps / REPORTS) == 0 then
      total, count = 0, 0
      terminal.say("%s", line)
    else
      terminal.status("%s", line)
    end
  end
end
