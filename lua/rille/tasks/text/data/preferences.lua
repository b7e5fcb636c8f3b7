--- Preferences: the kind of data whose answers are judged. A row gives a chosen and a rejected answer to one prompt, or
--- one answer with a label.
local RowReader = require("rille.tasks.text.data.row_reader")
local check = require("rille.base.check")
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local examples = require("rille.tasks.text.data.examples")
local json = require("rille.base.json")
local preview = require("rille.tasks.text.data.preview")
local scoring = require("rille.models.scoring")
local side_tokens = require("rille.tasks.text.data.side_tokens")
local sides = require("rille.tasks.text.data.sides")
local tables = require("rille.base.tables")
local utf8 = require("rille.base.utf8")

local preferences = {}

--- A judged answer.
---@class rille.ScoredSample
---@field is_chosen? boolean it is the better of a pair, or has a good label
---@field margin? number a pair's column of that name, for a reward model; 0 without one

--- In tokenizer_config.json: that a reward model was trained on plain text and an end token, with no chat template.
preferences.READS_PLAIN_TEXT = "reward_reads_plain_text"

local ANSWERS = { "completion", "response", "output", "answer" }
local LABELS = { ["true"] = true, ["1"] = true, ["1.0"] = true, ["false"] = false, ["0"] = false, ["0.0"] = false }

---@class rille.PreferenceSettings
---@field unpaired? boolean rows may also have one answer and a label, as for KTO
---@field reward_model? boolean the model is one, and a language model gets a new score head
---@field reference? boolean the recipe calls `job:reference_logprobs`, so the memory plan counts that model

--- The columns of the answers, and of the label if a row has just one.
---@param reader rille.RowReader
---@param rows rille.Rows
---@param options table<string, any>
---@param may_be_unpaired? boolean
---@return rille.Field[]
---@return rille.Field?
local function find_columns(reader, rows, options, may_be_unpaired)
  local label = columns.present(rows, { "label", "kto_tag" })[1]
  local answer = columns.present(rows, ANSWERS)[1] or reader.dialogue
  local is_paired = options.chosen or options.rejected or columns.present(rows, { "chosen", "rejected" })[1]
  if is_paired or not (label and answer) then
    if not is_paired then
      local wanted = may_be_unpaired and '"chosen" and "rejected", nor "completion" and "label"' or '"chosen"'
      columns.missing(rows, wanted, "--chosen and --rejected")
    end
    local chosen = columns.find(rows, options.chosen or "chosen", "--chosen")
    return { chosen, columns.find(rows, options.rejected or "rejected", "--rejected") }
  elseif not may_be_unpaired then
    local text = '%s: the rows have an answer and a "%s", and no pair; train on those with `dpo --loss kto`'
    errors.raise(text, rows:place(1), label.name)
  elseif answer ~= reader.dialogue then
    reader:require_prompts()
  end
  return { answer }, label
end

---@param row table
---@param field rille.Field
---@return boolean
local function read_label(row, field)
  local text = columns.text(row, field)
  local label = LABELS[utf8.trimmed(text):lower()]
  if label == nil then
    errors.raise('"%s" must be true or false, or 1 or 0, got %s', field.name, json.encode(text))
  end
  return label == true
end

---@param row table
---@param field? rille.Field
---@return number
local function read_margin(row, field)
  local text = field and columns.filled(row, field) ~= nil and columns.text(row, field) or "0"
  local margin = tonumber(text)
  if not (margin and check.is_finite(margin)) then
    errors.raise('"margin" must be a number, got %s', json.encode(text))
  end
  return assert(margin)
end

--- Raises if two texts have no word in common at their start, since the prompt is then likely in a column that was not
--- found. A reward model may judge whole texts, so it needs only that no other column holds one.
---@param rows rille.Rows
---@param row table
---@param fields rille.Field[]
---@param pair rille.Side[]
---@param is_reward_model? boolean
local function check_implied_prompt(rows, row, fields, pair, is_reward_model)
  if not pair[1].is_implied or (pair[1].opening.text .. pair[1].text:sub(1, 1)):find("%S%s") then
    return
  end
  for _, name in ipairs(rows:columns()) do
    local is_side = name == fields[1].column or name == fields[2].column
    if not is_side and type(row[name]) == "string" and row[name]:find("%S%s+%S") then
      errors.raise([[the answers have no prompt; if "%s" is it, add --template '{%s}', or else remove it]], name, name)
    end
  end
  if not is_reward_model then
    errors.raise('the answers have no prompt; add a column "prompt" or a --template, or start both answers with it')
  end
end

--- The ids of the longest sequence that a group is scored in.
---@param group rille.Group
---@return integer[]
local function longest_of(group)
  local longest = {}
  for _, sample in ipairs(group.samples) do
    for _, sequence in ipairs(scoring.join(group.prompt, sample.tokens, sample.inserts or {}, "")) do
      longest = #sequence.ids > #longest and sequence.ids or longest
    end
  end
  return longest
end

---@param format rille.ChatFormat
---@param list rille.Side[]
---@param is_reward_model? boolean
---@return rille.Group
local function group_of(format, list, is_reward_model)
  if not is_reward_model then
    return side_tokens.for_policy(format, list)
  end
  local wholes = { side_tokens.whole(format, list[1]), side_tokens.whole(format, list[2]) }
  return side_tokens.cut(wholes, math.min(tables.common_length(wholes[1], wholes[2]), #wholes[1] - 1, #wholes[2] - 1))
end

---@param group rille.Group
---@return boolean
local function has_equal_sides(group)
  local a, b = unpack(group.samples)
  return b ~= nil and #a.tokens == #b.tokens and tables.common_length(a.tokens, b.tokens) == #a.tokens
end

--- A function from a row to its item, and its reader. An item with a `flaw` has nothing to teach.
---@param rows rille.Rows
---@param format rille.ChatFormat
---@param options table<string, any>
---@param settings rille.PreferenceSettings
---@return fun(row: table): rille.Example|{ ids: integer[], flaw: string }
---@return rille.RowReader
local function encoder(rows, format, options, settings)
  local reader = RowReader.new(rows, format, options)
  local fields, label = find_columns(reader, rows, options, settings.unpaired)
  local has_prompt = options.template ~= nil or RowReader.has_prompts(rows)
  local margin = settings.reward_model and columns.get(rows, "margin") or nil
  local function encode(row)
    for _, field in ipairs(fields) do
      if sides.is_missing(row, field) then
        return { ids = {}, flaw = ('"%s" has no answer'):format(field.name) }
      end
    end
    if label and columns.filled(row, label) == nil then
      return { ids = {}, flaw = ('"%s" has no value'):format(label.name) }
    end
    local is_same = fields[2] and columns.text(row, fields[1]) == columns.text(row, fields[2])
    local list = label and { sides.read_one(reader, row, fields[1]) }
      or sides.read_pair(reader, row, fields, has_prompt)
    check_implied_prompt(rows, row, fields, list, settings.reward_model or is_same)
    for i, side in ipairs(list) do
      if side.is_implied and not (is_same or side.text:find("%S")) then
        return { ids = {}, flaw = ('"%s" has no answer after the prompt'):format(fields[i].name) }
      end
    end
    local group = not is_same and group_of(format, list, settings.reward_model)
    if not group or has_equal_sides(group) then
      return { ids = {}, flaw = ('"%s" and "%s" are the same to the model'):format(fields[1].name, fields[2].name) }
    end
    group.indivisible = true
    for i, sample in ipairs(group.samples) do
      sample.is_chosen = i == 1 and (not label or read_label(row, label))
      sample.margin = read_margin(row, margin)
    end
    return { ids = longest_of(group), groups = { group } }
  end
  return encode, reader
end

---@param options table<string, any>
---@param settings rille.PreferenceSettings
---@return rille.DataKind
function preferences.kind(options, settings)
  local kind = examples.kind(options, settings.unpaired and "row" or "pair", function(rows, format)
    return encoder(rows, format, options, settings)
  end)
  kind.is_for_reward_model = settings.reward_model

  function kind.identify(item)
    local group = item.groups[1]
    return table.concat(group.prompt[1] and group.prompt or item.ids, " ")
  end

  function kind.preview(item, format)
    local group, texts = item.groups[1], {}
    for i, sample in ipairs(group.samples) do
      local text = preview.sequence(format, { prompt = group.prompt, samples = { sample } })
      texts[i] = ("%s:\n%s"):format(sample.is_chosen and "chosen" or "rejected", text)
    end
    return table.concat(texts, "\n")
  end

  return kind
end

return preferences
