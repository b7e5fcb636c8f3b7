-- Rille's side of compare_gguf.py: rille run gguf_answers.lua REQUEST.json ANSWER.json
package.path = "tests/?.lua;" .. package.path
local files = require("support.files")
local gguf_models = require("support.gguf_models")
local json = require("rille.base.json")
local rille = require("rille")
local tables = require("rille.base.tables")

local request, tasks = json.read(arg[1]), {}

-- Writes the tiny models into a folder, and gives their names.
local function build(cases, make)
  for name in pairs(cases) do
    files.copy(make(name), request.folder .. "/" .. name)
  end
  return json.keys(cases)
end

function tasks.families()
  return build(gguf_models.CASES, gguf_models.model)
end

function tasks.tokenizers()
  return build(gguf_models.TOKENIZERS, gguf_models.tokenizer)
end

function tasks.blocks()
  return files.copy(gguf_models.blocks(), request.folder)
end

-- For each prompt, the log-prob of every token after it.
function tasks.logprobs()
  local model = rille.models.load(request.model, { dtype = request.dtype or "f32", max_length = request.max_length })
  local completions = {}
  for id = 0, model.vocab_size - 1 do
    completions[id + 1] = { id }
  end
  return tables.map(request.prompts, function(prompt)
    local groups = { { prompt = prompt, completions = completions } }
    return rille.no_grad(model.completion_logprobs, model, groups):totable()
  end)
end

-- The ids of texts and of conversations.
function tasks.encode()
  local tokenizer = rille.tokenizer.load(request.model)
  return tables.map(request.inputs, function(input)
    if type(input) == "string" then
      return json.array(tokenizer:encode(input))
    end
    return tokenizer:has_chat_template() and tokenizer:encode_chat(input, { add_generation_prompt = true })
  end)
end

function tasks.greedy()
  local model = rille.models.load(request.model)
  local engine = rille.rollout.new(model, rille.tokenizer.load(request.model))
  return tables.map(
    engine:generate(request.prompts, { temperature = 0, max_new_tokens = request.tokens }),
    function(sample)
      return { text = sample.text, tokens = sample.tokens }
    end
  )
end

json._write(arg[2], tasks[request.task]())
