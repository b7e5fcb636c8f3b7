--- A language model's answer to a conversation, for `model:chat` and `rille chat`.
local check = require("rille.base.check")
local engines = require("rille.engine")
local errors = require("rille.base.errors")
local prompts = require("rille.tasks.text.data.prompts")
local tables = require("rille.base.tables")
local tokenizers = require("rille.formats.tokenizer")

local chat = { MAX_NEW_TOKENS = 2048 }

local SAMPLING = { "max_new_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop" }
local OPTIONS = { "system", "chat", "chat_kwargs", "tokenizer", unpack(SAMPLING) }

--- Whether prompts go through a chat template.
---@param tokenizer rille.Tokenizer
---@param options table<string, any>
---@return boolean
function chat.has_turns(tokenizer, options)
  return options.chat ~= "off" and tokenizer:has_chat_template()
end

--- What `generate` takes. As in transformers, a model is greedy unless its generation_config.json says to sample.
---@param model rille.Model
---@param options table<string, any>
---@param prompt_tokens integer
---@return rille.GenerateOptions
function chat.settings(model, options, prompt_tokens)
  local room, own = model.max_length - prompt_tokens, model._generation_config or {}
  if room < 1 then
    errors.raise("the prompt has %d tokens, which leaves no room in the model's %d", prompt_tokens, model.max_length)
  end
  local settings = { max_new_tokens = chat.MAX_NEW_TOKENS }
  if own.do_sample == true then
    for _, key in ipairs({ "temperature", "top_p", "top_k", "min_p" }) do
      settings[key] = tonumber(own[key])
    end
  elseif not (options.top_p or options.top_k or options.min_p) then
    settings.temperature = 0
  end
  for _, key in ipairs(SAMPLING) do
    settings[key] = options[key] or settings[key]
  end
  settings.max_new_tokens = math.min(room, check.integer(settings.max_new_tokens, "chat: max_new_tokens", 1))
  return settings
end

---@param model rille.Model
---@return rille.Tokenizer
local function tokenizer_of(model)
  local folder = (model._source.adapter or model._source).folder
  if not (model._tokenizer or folder) then
    errors.raise("chat: a new model comes with no tokenizer; give one as the option tokenizer")
  end
  model._chat.tokenizer = model._tokenizer or model._chat.tokenizer or tokenizers.load(folder --[[@as string]])
  return model._chat.tokenizer
end

--- `model:chat`. Its engine lasts for one call, since adapters may be added between two.
---@param model rille.Model
---@param prompt string|table[]
---@param given? rille.ChatOptions
---@return string
---@return string finish
function chat.answer(model, prompt, given)
  local options = tables.overlay({ seed = model._chat.answers }, model._chat.defaults)
  tables.overlay(options, check.options(given, OPTIONS, "chat"))
  check.one_of(options.chat or "auto", { "auto", "off", "on" }, "chat: the option chat")
  check.type(options.system or "", "string", "chat: system")
  local tokenizer = options.tokenizer or tokenizer_of(model)
  local engine = engines.new(model, tokenizer)
  if type(prompt) ~= "string" then
    check.list(prompt, "chat: the prompt, if no string,")
  elseif chat.has_turns(tokenizer, options) then
    prompt = { { role = "user", content = prompt } }
  end
  local ids = prompts.encode_one(prompt, engine.format, options)
  model._chat.answers = model._chat.answers + 1
  local sample = engine:generate({ ids }, chat.settings(model, options, #ids))[1]
  return sample.text or "", sample.finish
end

return chat
