--- Sees to it that a trained model can end its turns, here and wherever it is loaded next.
local autograd = require("rille.tensor.autograd")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local scope = require("rille.tensor.scope")
local tables = require("rille.base.tables")

local end_token = {}

--- Makes the files that the model and its tokenizer save name the token that training ends samples with. A base
--- model's name only the end of a text.
---@param model rille.Model
---@param format rille.ChatFormat
---@param id? integer
function end_token.record(model, format, id)
  if not id or tables.contains(model.eos_ids, id) then
    return
  end
  model.eos_ids = json.array({ id })
  for _, other in ipairs(format.stop_ids) do
    if other ~= id then
      table.insert(model.eos_ids, other)
    end
  end
  model._generation_config = model._generation_config or json.object({ bos_token_id = model.config.bos_token_id })
  model._generation_config.eos_token_id = model.eos_ids
  model.config.eos_token_id = id
  -- A template that writes `eos_token` would change with it.
  if id ~= format.tokenizer.eos_id and not format.tokenizer:_template_mentions("eos_token") then
    format.tokenizer:_set_eos(id)
  end
end

--- The distance from an output row to its nearest, over the mean distance, under which it counts as untrained. That of
--- <|im_end|> is 0.016 in SmolLM2-135M, and 0.15 in the instruction-tuned model.
local UNTRAINED_DISTANCE = 0.05
--- The gap in log-prob at which the model tells two tokens apart all the same.
local CLEAR_GAP = 5
local ROWS_AT_ONCE = 4096

--- The token whose output row is nearly that of `id`, if there is one that ends no sample.
---@param head rille.Tensor
---@param id integer
---@param is_stop table<integer, boolean>
---@return integer?
local function twin_of(head, id, is_stop)
  local count, distances = head:size(1), {}
  for first = 1, count, ROWS_AT_ONCE do
    scope(function()
      local rows = head:narrow(1, first, math.min(ROWS_AT_ONCE, count - first + 1)):to("f32")
      tables.extend(distances, (rows - head:narrow(1, id + 1, 1):to("f32")):square():sum(2):sqrt():totable())
    end)
  end
  local total, nearest = 0, nil
  for row, distance in ipairs(distances) do
    total = total + distance
    if not is_stop[row - 1] and distance < (distances[nearest] or math.huge) then
      nearest = row
    end
  end
  return nearest and distances[nearest] < UNTRAINED_DISTANCE * total / count and nearest - 1 or nil
end

--- How much likelier one token is than another at the end of a turn, in nats. Every rank must call it.
---@param job rille.Job
---@param format rille.ChatFormat
---@param id integer
---@param other integer
---@return number
local function log_odds(job, format, id, other)
  local text = format.frames.before_user .. "Say yes." .. format.frames.before_reply .. "Yes."
  local samples = { { tokens = { id }, sign = 1 }, { tokens = { other }, sign = -1 } }
  local group = { prompt = format.tokenizer:_encode_part(text), samples = samples }
  local sums = { odds = 0 }
  job.layout:each(job:micro_batches({ group }), function(batch)
    local logprobs = autograd.no_grad(job.model.completion_logprobs, job.model, batch.groups)
    local part = (logprobs * batch:per_token("sign")):sum():item()
    sums.odds = sums.odds + part
  end)
  return job.layout:sum(sums).odds
end

--- The token that the model cannot tell from `id`, if there is one. Every rank must call it.
---@param job rille.Job
---@param format rille.ChatFormat
---@param id integer
---@return integer?
local function lookalike_of(job, format, id)
  local model = job.model
  local twin = job.layout:on_first_rank(function()
    for name, weight in model:parameters() do
      if weight == model._network.head.weight and id < model.vocab_size then
        return scope(function()
          return twin_of(model._pass:full_weight(name), id, format.is_stop)
        end)
      end
    end
  end)
  return twin and log_odds(job, format, id, twin) < CLEAR_GAP and twin or nil
end

--- Raises unless LoRA can teach the model to write one of these tokens. It leaves the output rows as they are, and
--- tokens that pre-training never used have nearly the same row, so none can be made likelier than the others.
---@param job rille.Job
---@param format rille.ChatFormat
---@param ids integer[]
function end_token.check_learnable(job, format, ids)
  local twin
  for _, id in ipairs(ids) do
    twin = lookalike_of(job, format, id)
    if not twin then
      return
    end
  end
  if twin then
    local text = "the end token %s is untrained in %s: its output row is nearly that of token %d, and LoRA leaves "
      .. "those rows alone, so the model could not learn to stop. %s, start from an instruction-tuned "
      .. "model, or give a --chat-template that ends turns with the model's own end token"
    local way = job.model._source.adapter and "Train every weight of the merged model" or "Train without --lora"
    errors.raise(text, format.tokenizer:decode({ ids[1] }), job.model._name, twin, way)
  end
end

return end_token
