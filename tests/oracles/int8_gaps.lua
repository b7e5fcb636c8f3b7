-- rille run tests/oracles/int8_gaps.lua MODEL GSM8K.jsonl [PROBLEMS]
-- How far int8 is from f32 on the answers of GSM8K problems: the mean KL of the next token's distribution, and the
-- cosine between the gradients of the same adapter. Exits with 1 above 0.005, or below 0.98.
local Matrix = require("rille.nn.ops.matrix")
local head = require("rille.nn.ops.head")
local rille = require("rille")

local name, rows, count = arg[1], rille.data.load(arg[2]), tonumber(arg[3] or 100)
local tokenizer = rille.tokenizer.load(name)
local exact = rille.models.load(name, { dtype = "f32" })
local rounded = rille.models.load(name, { quantize = "int8" })

-- B starts at zero, where A would have no gradient.
for _, model in ipairs({ exact, rounded }) do
  model:add_lora({ rank = 16 })
  for key, weight in model:parameters() do
    if key:find("lora_B") then
      rille.no_grad(weight.copy_, weight, (rille.randn(weight:shape(), { seed = #key }) * 1e-3):to("bf16"))
    end
  end
end

local function distributions(model, group)
  local logprobs, _, states = model:completion_logprobs({ group }, { states = true })
  logprobs:sum():backward()
  return rille.no_grad(function()
    local before = states:narrow(1, 1, logprobs:numel())
    return head.logits(before, Matrix.of(model._network.head.weight)):log_softmax(2)
  end)
end

local total, tokens = 0, 0
for i = 1, count do
  rille.scope(function()
    local row = rows:get(i)
    local prompt = tokenizer:encode_chat(
      { { role = "user", content = row.question } },
      { add_generation_prompt = true }
    )
    local group = { prompt = prompt, completions = { tokenizer:encode(row.answer, { add_special_tokens = false }) } }
    local p, q = distributions(exact, group), distributions(rounded, group)
    total = total + (p:exp() * (p - q)):sum():item()
    tokens = tokens + p:size(1)
  end)
end

local function gradient(model)
  local parts = {}
  for _, weight in model:parameters() do
    table.insert(parts, weight:grad() and weight:grad():reshape({ -1 }))
  end
  local all = rille.cat(parts)
  return all / all:square():sum():sqrt()
end

local kl, cosine = total / tokens, (gradient(exact) * gradient(rounded)):sum():item()
print(("%s: on %d tokens the mean KL is %.5f, and the cosine %.4f"):format(name, tokens, kl, cosine))
os.exit(kl < 0.005 and cosine >= 0.98 and 0 or 1)
