--- Examples: the kind of data that a model imitates. A row gives a conversation, the answer to a prompt, or plain text.
local Conversation = require("rille.formats.chat.conversation")
local RowReader = require("rille.tasks.text.data.row_reader")
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local messages = require("rille.formats.chat.messages")
local preview = require("rille.tasks.text.data.preview")
local sequences = require("rille.tasks.text.data.example_tokens")
local tables = require("rille.base.tables")

local examples = {}

local ANSWERS =
  { "completion", "answer", "output", "response", "solution", "reward_model.ground_truth", "ground_truth", "chosen" }
--- Beside one of these, a "text" column is more likely a prompt than all there is to learn.
local LABELS = { "label", "labels", "label_text", "category", "class", "intent", "sentiment", "target", "summary" }

--- A list is messages only if it looks like them; any other is an answer in JSON.
---@param row table
---@param field rille.Field
---@return rille.Message[]
local function turns_in(row, field)
  local value = columns.value(row, field)
  if messages.are_in(value) then
    return messages.read(value, json.encode(field.name))
  end
  return { { role = "assistant", content = columns.words(row, field) } }
end

--- The turns that follow the prompt, where they repeat it first, as preference data often does.
---@param turns rille.Message[]
---@param asked rille.Message[]
---@return rille.Message[]
local function after_prompt(turns, asked)
  local last = asked[#asked]
  for i = 1, #turns - 1 do
    if turns[1].role ~= "assistant" and turns[i].role == last.role and turns[i].content == last.content then
      return table.move(turns, i + 1, #turns, 1, {})
    end
  end
  return turns
end

--- Raises if the row is an example of what not to answer, as half of KTO's are.
---@param row table
---@param label? rille.Field
local function refuse_bad_example(row, label)
  local value = tostring(columns.value(row, label))
  if label and value:lower() == "false" then
    local good = ({ False = "True", FALSE = "TRUE" })[value] or "true"
    local text = '"%s" marks this answer as a bad one; keep the good ones with --where %s=%s, or all with --answer'
    errors.raise(text, label.name, label.name, good)
  end
end

--- Trains what a row's answer column adds to its prompt.
---@param reader rille.RowReader
---@param row table
---@param field rille.Field
---@return rille.Example
local function of_answer(reader, row, field)
  local format = reader.format
  local opening = reader:read(row, field)
  local turns = turns_in(row, field)
  local conversation = opening.conversation
  local asked = conversation and conversation.messages
  turns = asked and after_prompt(turns, asked) or turns
  local answer = turns[1]
  local is_text = #turns == 1 and answer.role == "assistant" and not (answer.tool_calls or answer.reasoning_content)
  if is_text and not format:split_end(answer.content):find("%S") then
    errors.raise("the answer is empty")
  end
  if conversation and asked and asked[#asked].role ~= "assistant" then
    -- The turns that come with a text prompt are Alpaca's history, which is trained too.
    local first = opening.text and 1 or #asked + 1
    return sequences.of_turns(Conversation.new(format, tables.extend(asked, turns), conversation.variables), first)
  elseif answer.weight == 0 then
    errors.raise("the answer has the weight 0, so there is nothing to learn")
  elseif not is_text then
    local continued = conversation and "the assistant's turn" or "a prompt that goes through no chat template"
    errors.raise("the answer must be text, since it continues %s", continued)
  elseif conversation then
    return sequences.of_rest(conversation, answer.content)
  end
  return sequences.of_raw_answer(format, opening, answer.content)
end

--- The column of a data set that is plain text, with no prompts.
---@param rows rille.Rows
---@param options table<string, any>
---@return rille.Field?
local function text_field(rows, options)
  local text = columns.get(rows, "text")
  if not text or options.template or RowReader.has_prompts(rows) then
    return nil
  elseif options.answer and rows:column(options.answer) == text.column then
    return text
  end
  local other = options.answer and columns.find(rows, options.answer, "--answer")
    or columns.present(rows, ANSWERS)[1]
    or columns.present(rows, LABELS)[1]
  if other then
    local advice = [[to learn "%s" from "%s", add --template '{%s}' --answer %s; to learn the text alone, --answer %s]]
    advice = advice:format(other.name, text.name, text.name, other.name, text.name)
    errors.raise("%s: there is no column of prompts; %s", rows:place(1), advice)
  end
  return text
end

--- The messages in a row's column of whole conversations.
---@param row table
---@param dialogue? rille.Field
---@return rille.Message[]?
local function dialogue_in(row, dialogue)
  local value = columns.value(row, dialogue)
  if dialogue and (json.is_array(value) or messages.are_in(value)) then
    return messages.read(value, json.encode(dialogue.name))
  end
end

--- A function from a row to its example, and its reader.
---@param rows rille.Rows
---@param format rille.ChatFormat
---@param options table<string, any> answer, and what a `RowReader` takes
---@return fun(row: table): rille.Example
---@return rille.RowReader
function examples.encoder(rows, format, options)
  local reader, text = RowReader.new(rows, format, options), text_field(rows, options)
  if text then
    return function(row)
      local list = dialogue_in(row, text)
      if list then
        return sequences.of_turns(reader:conversation(row, list), 1)
      end
      return sequences.of_text(format, reader:read_text(row, text))
    end,
      reader
  end
  local answer, dialogue = columns.present(rows, ANSWERS)[1], reader.dialogue
  if options.answer then
    answer, dialogue = columns.find(rows, options.answer, "--answer"), nil
  elseif not (answer or dialogue) then
    columns.missing(rows, '"completion" or "answer"', '--answer, or a "messages" column and no --template')
  end
  reader:require_prompts()
  local label = not (options.answer or options.template) and columns.present(rows, { "label", "kto_tag" })[1] or nil
  if answer and answer.name:lower() == "answer" then
    label = nil -- it is then more likely a class
  end
  return function(row)
    refuse_bad_example(row, label)
    local list = dialogue_in(row, dialogue)
    local is_finished = list and list[1] and list[#list].role == "assistant"
    if answer and not is_finished then
      return of_answer(reader, row, answer)
    elseif not list then
      errors.raise('"%s" must be a list such as [{"role": "user", "content": "text"}, ...]', assert(dialogue).name)
    end
    return sequences.of_turns(reader:conversation(row, assert(list), dialogue), 1)
  end,
    reader
end

--- Examples, or with the other arguments, another kind of rows that bring their own `groups`.
---@param options table<string, any>
---@param noun? string
---@param encoder? fun(rows: rille.Rows, format: rille.ChatFormat, options: table): function, rille.RowReader
---@return rille.DataKind
function examples.kind(options, noun, encoder)
  local kind = { noun = noun or "example", samples_per_row = 0 }

  function kind.encoder(rows, format)
    if not format.turn_end then
      errors.raise("%s names no end token, so it could not learn where an answer stops", options.model)
    end
    return (encoder or examples.encoder)(rows, format, options)
  end

  function kind.length_rule(max_length)
    local limit = math.min(max_length, options.max_row_tokens or math.huge)
    local advice = "raise --max-row-tokens if set, or add --skip-long-rows"
    local rule = { limit = limit, skip = options.skip_long_rows, noun = kind.noun, advice = advice }
    rule.skip_flawed = options.skip_bad_rows
    return rule
  end

  function kind.collate(list)
    local groups, tokens = {}, 0
    for _, example in ipairs(list) do
      for _, group in ipairs(example.groups) do
        table.insert(groups, group)
        for _, sample in ipairs(group.samples) do
          tokens = tokens + #sample.tokens
        end
      end
    end
    return groups, tokens
  end

  function kind.preview(example, format)
    local texts = {}
    for i, group in ipairs(example.groups) do
      texts[i] = preview.sequence(format, group)
    end
    return table.concat(texts, preview.NEW_SEQUENCE)
  end

  function kind.ends_to_learn(_, end_id)
    return { end_id }
  end

  return kind
end

return examples
