--- Prompts: the kind of data that a model samples from.
local RowReader = require("rille.tasks.text.data.row_reader")
local answers = require("rille.tasks.text.rewards.answers")
local data = require("rille.formats.data")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local json = require("rille.base.json")
local preview = require("rille.tasks.text.data.preview")
local tables = require("rille.base.tables")

--- A row of the data, as the model gets it.
---@class rille.Prompt
---@field ids integer[]
---@field text string before any chat template; for a list of messages, after it
---@field rendered rille.Escaped all that the model reads
---@field conversation? rille.ChatConversation if it went through the chat template
---@field is_formatted? boolean it had the chat template's markers already
---@field flaw? string why the row has nothing to teach
---@field row table
---@field row_number integer
---@field place string of the row, such as "train.csv:14"
---@field rows rille.Rows the data set that it is from

local prompts = {}

--- A function from a row to its prompt, without its row and place.
---@param reader rille.RowReader
---@param rows rille.Rows
---@param options table<string, any>
---@return fun(row: table): rille.Prompt
function prompts.encoder(reader, rows, options)
  local tokenizer, answer = reader.format.tokenizer, answers.column(rows, options.answer)
  reader:require_prompts()
  return function(row)
    local opening = reader:read(row, answer)
    local conversation = opening.conversation
    if not conversation then
      local ids = tokenizer:_encode_prompt(assert(opening.raw))
      return { text = opening.text, rendered = opening.raw, ids = ids, is_formatted = opening.is_formatted }
    end
    if not table.concat(tables.pluck(conversation.messages, "content")):find("%S") then
      errors.raise("the prompt is empty")
    end
    local rendered = conversation:prompt()
    local text = opening.text or escapes.remove(rendered)
    return { text = text, rendered = rendered, ids = tokenizer:_encode_part(rendered), conversation = conversation }
  end
end

--- The ids of a text or of messages that are in no data set, with a run's chat options.
---@param prompt string|table[]
---@param format rille.ChatFormat
---@param options table<string, any>
---@return integer[]
function prompts.encode_one(prompt, format, options)
  local rows = data.from_list({ { prompt = prompt } })
  local chat = { chat = options.chat, system = options.system, chat_kwargs = options.chat_kwargs }
  return prompts.encoder(RowReader.new(rows, format, chat), rows, chat)(rows:get(1)).ids
end

--- What two equal rows of episodes share. A game's rows may all have one prompt, so the other columns count too.
---@param row table
---@return string
local function identify_game(_, row)
  local copy = tables.overlay({}, row)
  for _, key in ipairs({ "id", "idx", "index", "split" }) do
    copy[key] = nil
  end
  return json.encode(copy)
end

---@param options table<string, any>
---@param rewards? rille.TextRewards which check each row too
---@param episodes? rille.Episodes
---@return rille.DataKind
function prompts.kind(options, rewards, episodes)
  local kind = { noun = "prompt", samples_per_row = options.group_size, identify = episodes and identify_game }

  function kind.encoder(rows, format)
    local reader = RowReader.new(rows, format, options, episodes and episodes.tools)
    reader.shares_rows = episodes ~= nil or rewards and rewards:may_read_any_column(rows)
    local encode = episodes and episodes.encoder and episodes.encoder(reader, rows, options)
      or prompts.encoder(reader, rows, options)
    local function encode_and_check(row)
      local prompt = encode(row)
      if rewards then
        rewards:check_row(rows, row, prompt)
      end
      return prompt
    end
    return encode_and_check, reader
  end

  function kind.length_rule(max_length)
    max_length = math.min(max_length, options.max_row_tokens or math.huge)
    local limit = math.min(max_length - options.max_new_tokens, options.max_prompt_tokens or math.huge)
    if limit < 1 then
      local text = "--max-new-tokens %d leaves no room for a prompt in the model's %d tokens"
      errors.usage(text, options.max_new_tokens, max_length)
    end
    local advice = "lower --max-new-tokens, raise --max-prompt-tokens if set, or add --skip-long-prompts"
    local skip = options.skip_long_prompts or options.skip_long_rows
    return { limit = limit, skip = skip, noun = kind.noun, advice = advice }
  end

  function kind.collate(list)
    return list
  end

  function kind.preview(prompt, format)
    return preview.text(format, prompt.ids) .. "[[the model's reply]]" .. (rewards and rewards:preview(prompt) or "")
  end

  function kind.ends_to_learn(format)
    local ends_otherwise = options.ignore_eos or options.stop[1]
    return ends_otherwise and {} or format.stop_ids
  end

  return kind
end

return prompts
