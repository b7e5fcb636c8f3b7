--- A recipe's flags and config file, from one declaration. Written here rather than on argparse,
--- which ends the process, refuses values that start with a dash, and knows nothing of config files.
local address = require("rille.base.http.address")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local utf8 = require("rille.base.utf8")

local options = {}

--- One of a recipe's options, such as `{ "max-new-tokens", "integer", 64, "The longest completion", min = 1 }`.
---@class rille.Option
---@field [1] string the flag, without its dashes
---@field [2] string|string[] "integer", "number", "string", "flag", "list" (of strings), "numbers", "object" or choices
---@field [3] any the default
---@field [4] string what --help says
---@field min? number
---@field max? number
---@field escapes? boolean on the command line, \n, \t and \\ stand for those characters
---@field file? boolean|"data"|"tensors"|"model" it names files, whose change a resumed run refuses; if true, notes
---@field required? boolean a run without a value for it is refused
---@field fixed? boolean a resumed run cannot change it
---@field of_ranks? boolean a run that resumes on another number of ranks starts from its default
---@field of_layout? boolean it is one of `rille.dist.OPTIONS`, so its recipe can use several ranks
---@field without_model? any its default where no --model is given, and the recipe is a demonstration
---@field sized_on_gpu? boolean unless it is given, the memory plan may raise it on a GPU
---@field replaces? string the key of an option that says the same in another way
---@field displaces? string[] keys of the options that a resumed run drops when this one changes

--- The option's key in the result and in config files.
---@param flag string
---@return string
function options.key(flag)
  return (flag:gsub("%-", "_"))
end

--- The kinds whose value is a list, to which a repeated flag adds.
local IS_LIST = { list = true, numbers = true }

local ESCAPES = { n = "\n", t = "\t", ["\\"] = "\\" }
--- In a maths prompt, \times is not a tab followed by "imes".
local LATEX_COMMANDS = tables.set([[
  tag tan tanh tau tbinom text textbf textcolor textit textnormal textrm textsf textstyle texttt tfrac therefore theta
  tilde times tiny to top triangle triangleq nabla ne nearrow neg neq newcommand newline nexists ngeq ngtr ni nleq nless
  nmid nolimits nonumber not notag notin nparallel nsubseteq nu
]])

--- A list of numbers, from one number, a list, or text such as "1,0.5".
---@param option rille.Option
---@param value any
---@param what string
---@return number[]
local function checked_numbers(option, value, what)
  local items = type(value) == "table" and check.list(value, what) or { value }
  if type(value) == "string" then
    items = {}
    for item in (value .. ","):gmatch("([^,]*),") do
      table.insert(items, tonumber(item) or item)
    end
  end
  local numbers = json.array()
  for i, item in ipairs(items) do
    numbers[i] = check.number(item, ("%s: item %d"):format(what, i), option.min, option.max)
  end
  return numbers
end

---@param option rille.Option
---@param value any
---@param what string
---@return any
local function checked(option, value, what)
  local kind = option[2]
  if type(kind) == "table" then
    return check.one_of(value, kind, what)
  elseif kind == "integer" or kind == "number" then
    return check[kind](value, what, option.min, option.max)
  elseif kind == "flag" then
    return check.type(value, "boolean", what)
  elseif kind == "numbers" then
    return checked_numbers(option, value, what)
  elseif kind == "object" then
    -- The parser quotes the word at which it stops, which in a URL would be the user's name.
    local is_json = type(value) == "string" and (value:find("^%s*{") or address.hide_value(value) == value)
    local object = is_json and json.decode(value, what) or value
    if type(object) ~= "table" or json.is_array(object) then
      errors.raise('%s must be an object such as {"name": false}, got %s', what, check.describe(object))
    end
    return json.decode(json.encode(object))
  elseif kind == "list" then
    local list = json.array()
    for i, item in ipairs(type(value) == "table" and check.list(value, what) or { value }) do
      list[i] = checked({ option[1], "string", nil, option[4] }, item, what)
    end
    return list
  elseif check.type(value, "string", what) == "" or utf8.repair(value) ~= value then
    errors.raise("%s must be UTF-8 text and not empty", what)
  end
  return value
end

--- The options of several lists by key; of two with one name, the later counts.
---@class rille.OptionSet
---@field all rille.Option[] as they were declared
---@field order string[] the keys
---@field by_key table<string, rille.Option>
local Set = {}
Set.__index = Set

---@param ... rille.Option[]
---@return rille.OptionSet
function options.declare(...)
  local set = setmetatable({ all = {}, order = {}, by_key = {} }, Set)
  for _, list in ipairs({ ... }) do
    tables.extend(set.all, list)
  end
  for _, option in ipairs(set.all) do
    local key = options.key(option[1])
    if not set.by_key[key] then
      table.insert(set.order, key)
    end
    set.by_key[key] = option
  end
  return set
end

--- TRL's names for our options. They are suggested, not accepted.
local KNOWN_ELSEWHERE = {
  learning_rate = "lr",
  lr_scheduler_type = "lr_schedule",
  num_generations = "group_size",
  max_completion_length = "max_new_tokens",
  max_prompt_length = "max_prompt_tokens",
  per_device_train_batch_size = "batch_size",
  gradient_checkpointing = "recompute",
  max_steps = "steps",
  save_steps = "save_every",
  eval_steps = "eval_every",
  output_dir = "out",
  loss_type = "loss",
  model_name_or_path = "model",
  dataset_name = "data",
  num_iterations = "updates",
  num_ppo_epochs = "epochs",
  num_train_epochs = "train_epochs",
  gradient_accumulation_steps = "micro_tokens",
  kl_coef = "beta",
  load_in_4bit = "quantize",
  load_in_8bit = "quantize",
}

---@param name string
---@return string flag
function Set:nearest(name)
  local key = options.key(name)
  local known = KNOWN_ELSEWHERE[key]
  if known == "train_epochs" and not self.by_key[known] then
    known = "steps"
  end
  return (self.by_key[known] or self.by_key[check.nearest(key, self.order)])[1]
end

local BOOLEANS = { [""] = true, ["true"] = true, ["false"] = false }

---@param option rille.Option
---@param text string
---@return any
local function flag_value(option, text)
  local kind = option[2]
  local what = "--" .. option[1]
  if kind == "flag" and BOOLEANS[text] ~= nil then
    return BOOLEANS[text]
  elseif kind == "integer" or kind == "number" then
    return checked(option, tonumber(text) or text, what)
  elseif option.escapes then
    text = text:gsub("\\(.)(%l*)", function(first, rest)
      return not LATEX_COMMANDS[first .. rest] and ESCAPES[first] and ESCAPES[first] .. rest
    end)
  end
  return checked(option, text, what)
end

---@param set rille.OptionSet
---@param arguments string[]
---@return table
local function read_flags(set, arguments)
  local values = {}
  local index = 1
  while arguments[index] do
    local name, equals, text = arguments[index]:match("^%-%-([^=]+)(=?)(.*)$")
    local key = options.key(name or "")
    local option = set.by_key[key]
    if not option and arguments[index]:sub(1, 1) ~= "-" and fs.kind(arguments[index]) then
      if arguments[index - 2] == "--data" or arguments[index - 2] == "--eval-data" then
        errors.raise(
          "%s takes one name; put a pattern of files in quotes, as in 'data/*.parquet'",
          arguments[index - 2]
        )
      end
      local flag = fs.kind(arguments[index]) == "directory" and "--out" or set.by_key.data and "--data" or "--config"
      errors.raise('"%s" follows no option; did you mean %s %s?', arguments[index], flag, arguments[index])
    elseif not option then
      -- What follows a "=" or a space is a value, such as a token.
      local given = address.hide_value(arguments[index]):match("^.[^= ]*") or ""
      local nearest = set:nearest(given:match("^%-*(.*)"))
      errors.raise('unknown option "%s"; did you mean --%s? (--help lists all)', given, nearest)
    elseif equals == "" and option[2] ~= "flag" then
      index = index + 1
      text = arguments[index]
      if not text or set.by_key[options.key(text:match("^%-%-([^=]+)") or "")] then
        errors.raise("--%s needs a value", name)
      end
    end
    if IS_LIST[option[2]] and values[key] then
      tables.extend(values[key], flag_value(option, text))
    else
      values[key] = flag_value(option, text)
    end
    index = index + 1
  end
  return values
end

--- Raises if one source gives both an option and the one that it replaces.
---@param values table
---@return table values
function Set:refuse_rivals(values)
  for key, option in pairs(self.by_key) do
    if option.replaces and values[key] ~= nil and values[option.replaces] ~= nil then
      errors.usage("give --%s or --%s, not both", option[1], self.by_key[option.replaces][1])
    end
  end
  return values
end

--- The values that the command line gives, by key. Of a repeated option the last counts; lists add up.
---@param arguments string[]
---@return table
function Set:from_flags(arguments)
  return self:refuse_rivals(errors.as_usage(read_flags, self, arguments))
end

--- Lays a stronger source over a weaker one. Of an option and the one that it replaces, the stronger source's counts.
---@param weaker table
---@param stronger table
---@return table weaker
function Set:overlay(weaker, stronger)
  for key, option in pairs(self.by_key) do
    if option.replaces and stronger[option.replaces] ~= nil then
      weaker[key] = nil
    end
  end
  return tables.overlay(weaker, stronger)
end

--- The values in a table whose keys are written with dashes or with underscores. null leaves an option alone.
---@param given table
---@param place string
---@param find_others? fun(): rille.Option[] the options of other recipes, whose keys are left out with a note
---@return table
function Set:from_table(given, place, find_others)
  if type(given) ~= "table" or given == json.null or given[1] ~= nil then
    errors.usage("%s must give a table of options, such as { steps = 10 }", place)
  end
  local values, left = {}, {}
  for _, name in ipairs(json.keys(given)) do
    local key = options.key(tostring(name))
    local option = self.by_key[key]
    if not option then
      local known = options.declare(self.all, find_others and find_others())
      if not known.by_key[key] then
        local nearest = options.key(known:nearest(key))
        errors.usage('%s: unknown key %s; did you mean "%s"?', place, check.describe(name), nearest)
      elseif given[name] ~= json.null then
        table.insert(left, name)
      end
    elseif given[name] ~= json.null then
      values[key] = errors.as_usage(checked, option, given[name], place .. ": " .. name)
    end
  end
  if left[1] then
    terminal.say("note: %s: left to other recipes, and not used here: %s", place, table.concat(left, ", "))
  end
  return values
end

--- What a JSON file holds, or what a Lua file returns or assigns to globals.
---@param path string
---@return any
function options.read_file(path)
  if not path:match("%.lua$") then
    return json.read(path)
  end
  local assigned = setmetatable({}, { __index = _G })
  local ok, result = fs.run_lua(path, assigned)
  if not ok then
    errors.raise("%s", tostring(result))
  end
  return result or next(assigned) and setmetatable(assigned, nil)
end

---@param lacks_model? boolean
---@return table
function Set:defaults(lacks_model)
  local values = {}
  for key, option in pairs(self.by_key) do
    local default = lacks_model and option.without_model or option[3]
    values[key] = IS_LIST[option[2]] and checked(option, default or {}, key) or default
  end
  return values
end

local PLACEHOLDERS =
  { integer = " N", number = " X", string = " TEXT", list = " TEXT", numbers = " X,X", object = " JSON", flag = "" }

---@param value any
---@return any
local function shown(value)
  return type(value) == "table" and table.concat(value, ", ") or value
end

--- A line for each option.
---@return string
function Set:help()
  local lines = {}
  for i, key in ipairs(self.order) do
    local flag, kind, default, help = unpack(self.by_key[key], 1, 4)
    local usage = "  --" .. flag .. (PLACEHOLDERS[kind] or (" " .. table.concat(kind, "|")))
    local other = self.by_key[key].without_model
    default = other and ("%s; without --model %s"):format(shown(default) or "none", shown(other)) or shown(default)
    local gap = #usage < 28 and (" "):rep(28 - #usage) or "\n" .. (" "):rep(28)
    lines[i] = usage .. gap .. help .. (default and (" [%s]"):format(default) or "")
  end
  return table.concat(lines, "\n")
end

return options
