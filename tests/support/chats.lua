-- Rows as SFT and rollouts read them, on the tiny Llama's tokenizer with any chat template.
local ChatFormat = require("rille.formats.chat.format")
local Dataset = require("rille.tasks.text.data.dataset")
local RowReader = require("rille.tasks.text.data.row_reader")
local Selection = require("rille.train.selection")
local examples = require("rille.tasks.text.data.examples")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local preview = require("rille.tasks.text.data.preview")
local prompts = require("rille.tasks.text.data.prompts")
local rille = require("rille")

local chats = {}

-- Knows four roles, takes only text, and writes calls and tools as JSON.
chats.STRICT = [[
{%- if tools %}{{ "<|im_start|>tools\n" ~ tools | tojson ~ "<|im_end|>\n" }}{% endif -%}
{%- for m in messages if m.role in ["system", "user", "assistant", "tool"] -%}
  {{ "<|im_start|>" ~ m.role ~ "\n" ~ (m.content if m.content is string else "") }}
  {%- for call in m.tool_calls or [] %}{{ "!" ~ call.function.name ~ call.function.arguments | tojson }}{% endfor -%}
  {{ "<|im_end|>\n" }}
{%- endfor -%}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif -%}]]

-- A copy of the tiny Llama with this template. `edits` are those of `fixtures.copy`.
function chats.model(template, edits)
  local folder = fixtures.copy("llama", edits)
  fs.write(folder .. "/chat_template.jinja", template)
  return folder
end

-- One whose files name only <|endoftext|>, id 0, as a base model's do.
function chats.base_model(template)
  local function end_with_zero(config)
    config.eos_token_id = 0
  end
  return chats.model(template, {
    ["config.json"] = end_with_zero,
    ["generation_config.json"] = end_with_zero,
    ["tokenizer_config.json"] = function(config)
      config.eos_token = "<|endoftext|>"
    end,
  })
end

-- A base model in which the output row of <|im_end|>, id 2, is nearly that of token 199.
function chats.with_untrained_end()
  local folder = chats.base_model(chats.STRICT)
  local weights = rille.safetensors.load(folder .. "/model.safetensors")
  local head = weights["lm_head.weight"] or weights["model.embed_tokens.weight"]
  head:narrow(1, 3, 1):copy_(head:narrow(1, 200, 1) * 1.01)
  rille.safetensors.save(folder .. "/model.safetensors", weights)
  return folder
end

function chats.tokenizer(template)
  return rille.tokenizer.load(chats.model(template))
end

-- A row is a table, or JSON.
local function rows_of(row)
  return rille.data.from_list({ type(row) == "string" and rille.json.decode(row) or row }, "rows")
end

function chats.prompts(rows, tokenizer, options, limit)
  local function encoder()
    return prompts.encoder(RowReader.new(rows, ChatFormat.new(tokenizer), options), rows, options)
  end
  local rule = { limit = limit or 999, noun = "prompt", advice = "" }
  return (Dataset.load(Selection.of(rows, nil, options.where or {}), nil, encoder, rule))
end

function chats.prompt(row, tokenizer, options)
  return chats.prompts(rows_of(row), tokenizer, options or {}):get(1)
end

function chats.example(row, tokenizer, options)
  local rows = rows_of(row)
  return examples.encoder(rows, ChatFormat.new(tokenizer), options or {})(rows:get(1))
end

-- On one line, with ^ and $ for the start and the end of a turn.
function chats.short(text)
  return (text:gsub("<|im_start|>", "^"):gsub("<|im_end|>", "$"):gsub("\n", " "))
end

-- Each sequence's text, with what is trained on in brackets.
function chats.trained(row, tokenizer, options)
  local texts = {}
  for i, group in ipairs(chats.example(row, tokenizer, options).groups) do
    texts[i] = chats.short(preview.sequence(ChatFormat.new(tokenizer), group)):gsub("%[%[", "["):gsub("%]%]", "]")
  end
  return table.concat(texts, " | ")
end

function chats.asked(row, tokenizer, options)
  return chats.short(tokenizer:decode(chats.prompt(row, tokenizer, options).ids))
end

-- How often an id occurs in a list.
function chats.count(ids, id)
  local count = 0
  for _, each in ipairs(ids) do
    count = count + (each == id and 1 or 0)
  end
  return count
end

return chats
