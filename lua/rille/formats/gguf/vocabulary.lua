--- A tokenizer as GGUF's metadata. Where llama.cpp cannot treat both a chat prompt and plain text as Rille does, the
--- file is right for the one that the model is prompted with.
local ChatFormat = require("rille.formats.chat.format")
local chat_templates = require("rille.formats.gguf.chat_templates")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local pre_tokenizers = require("rille.formats.gguf.pre_tokenizers")
local tables = require("rille.base.tables")

local vocabulary = {}

local NORMAL, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 3, 4, 5, 6

--- A file has three keys for end tokens. llama.cpp also ends at these, by their names.
local END_KEYS = { "eos_token_id", "eot_token_id", "eom_token_id" }
local KNOWN_ENDS = tables.set("<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <end_of_turn>")

--- If a model's name holds "phi3", llama.cpp strips the white space after all added tokens but these, and needs these
--- and </s> to be there. It has no other way to say so.
local NEVER_STRIPPING = tables.set("<unk> <s> <|endoftext|>")

---@class rille.GgufVocabulary
---@field metadata rille.GgufMetadata
---@field notes string[] on texts that llama.cpp cuts otherwise
---@field implied string what llama.cpp and Ollama put before a prompt by themselves
---@field lead string what a template must write first, since they do not
---@field package format rille.ChatFormat
---@field package file table tokenizer.json
---@field package pre rille.PreTokenizer
---@field package names string[] by id + 1
---@field package ids table<string, integer>
---@field package merges_runs? boolean of tabs or line ends with other characters
---@field package opening? string of a chat prompt, if the model is given those

---@param self rille.GgufVocabulary
---@param key string
---@param type rille.GgufValueType
---@param value any
local function set(self, key, type, value)
  self.metadata["tokenizer.ggml." .. key] = value ~= nil and { type, value } or nil
end

---@param name string
---@return boolean
local function is_run(name)
  return name:find("^\n+$") ~= nil or name:find("^\t+$") ~= nil
end

--- Gemma adds its runs of spaces, tabs and line ends as tokens. They are left to merging, which gives the same unless
--- it joins them to more. As user-defined ones, llama.cpp would print U+2581, and Ollama would take the shortest.
---@param self rille.GgufVocabulary
---@param name string
---@return boolean
local function is_merged_space(self, name)
  if self.pre.name or not self.file.model.vocab[name] then
    return false
  end
  return name:gsub("▁", "") == "" or is_run(name) and not self.merges_runs
end

--- llama.cpp prints no control token, so the tags of reasoning and of tool calls are user-defined.
---@param self rille.GgufVocabulary
---@param id integer
---@param name string
---@return integer
local function type_of(self, id, name)
  local added = self.format.added[id]
  if not self.pre.name and name:match("^<0x%x%x>$") then
    return BYTE
  elseif not added or is_merged_space(self, name) then
    return NORMAL
  elseif self.format.is_stop[id] or added.special and not ChatFormat.TAGS[name] then
    return CONTROL
  end
  return USER_DEFINED
end

--- One token for each row of the embedding. Added tokens past its end, such as Gemma's for images, are left out.
---@param self rille.GgufVocabulary
---@param rows integer
local function add_tokens(self, rows)
  local by_id, types = {}, {}
  for name, id in pairs(self.file.model.vocab) do
    if id >= rows and not self.format.added[id] then
      errors.raise("it has more tokens than the model's vocab_size of %d", rows)
    end
    by_id[id] = name
    self.merges_runs = self.merges_runs or name:find("[\t\n]") ~= nil and not is_run(name)
  end
  for id = 0, rows - 1 do
    local name = self.format.added[id] and self.format.added[id].content or by_id[id]
    types[id + 1] = name and type_of(self, id, name) or UNUSED
    name = name or ("[PAD%d]"):format(id)
    if self.ids[name] or name:find("%z") then
      errors.raise("llama.cpp cannot tell the token %s from another", json.encode(name))
    end
    self.names[id + 1], self.ids[name] = name, id
  end
  set(self, "tokens", "string", self.names)
  set(self, "token_type", "i32", types)
end

--- SentencePiece has no merges: it joins any neighbours that make a token, those with the best score first.
---@param self rille.GgufVocabulary
---@param merges string[]
local function add_scores(self, merges)
  local scores, is_merge = {}, tables.set(merges)
  for rank = #merges, 1, -1 do
    local id = self.ids[merges[rank]:gsub(" ", "")]
    scores[id and id + 1 or 0] = -rank
  end
  for i, name in ipairs(self.names) do
    scores[i] = scores[i] or (-#merges - 1)
    for cut = 1, self.format.added[i - 1] and 0 or #name - 1 do
      local left, right = name:sub(1, cut), name:sub(cut + 1)
      if self.ids[left] and self.ids[right] and not is_merge[left .. " " .. right] then
        local text = "llama.cpp would join %s and %s, for which it has no merge; SentencePiece would have made one"
        errors.raise(text, json.encode(left), json.encode(right))
      end
    end
  end
  set(self, "scores", "f32", scores)
end

---@param self rille.GgufVocabulary
---@param is_gemma4 boolean
local function add_model(self, is_gemma4)
  local merges = tables.map(self.file.model.merges, function(merge)
    return type(merge) == "table" and table.concat(merge, " ") or merge
  end)
  for byte = 0, self.pre.name and -1 or 255 do
    if not (self.ids[("<0x%02X>"):format(byte)] or self.ids[string.char(byte)]) then
      errors.raise("it has no token <0x%02X>, and llama.cpp needs one for each byte", byte)
    end
  end
  if self.pre.name or is_gemma4 and not self.pre.prepends and self.implied ~= "" then -- Gemma 4's always adds BOS
    set(self, "model", "string", self.pre.name and "gpt2" or "gemma4")
    set(self, "merges", "string", merges)
  else
    set(self, "model", "string", "llama")
    add_scores(self, merges)
  end
  set(self, "pre", "string", self.pre.name)
  set(self, "clean_spaces", "bool", false)
  if self.pre.is_nfc then
    table.insert(self.notes, "llama.cpp does not normalize text to NFC, as this tokenizer does; send it such text")
  end
end

--- Both programs add BOS to a chat prompt too, while Rille has it there only if the template writes it.
---@param self rille.GgufVocabulary
local function add_start(self)
  local tokenizer = self.format.tokenizer
  local before, after = tokenizer:_ids_around()
  local bos = before[1] or tokenizer.bos_id
  local name = bos and self.names[bos + 1]
  if (before[2] or after[1]) and not self.opening then
    errors.raise("its post_processor adds more than a BOS to a text")
  elseif before[1] and name and (not self.opening or self.opening:sub(1, #name) == name) then
    self.implied = name
  end
  set(self, "bos_token_id", "u32", name and bos or self.metadata["tokenizer.ggml.eos_token_id"][2])
  set(self, "add_bos_token", "bool", self.implied ~= "")
  set(self, "add_eos_token", "bool", false)
end

--- llama.cpp prepends a space always or never. For "first", a chat template can write that one itself.
---@param self rille.GgufVocabulary
local function add_space(self)
  local by_template = self.pre.prepends == "first" and self.opening
  set(self, "add_space_prefix", "bool", self.pre.prepends ~= nil and not by_template)
  if by_template then
    local first = self.format.tokenizer:encode(by_template, { add_special_tokens = false })[1]
    self.lead = (self.format.added[first] or by_template:find("^ ")) and "" or " "
    table.insert(self.notes, "the file is set up for chat; start a plain prompt with a space, which Rille would add")
  elseif self.pre.prepends == "first" then
    table.insert(self.notes, "llama.cpp also prepends a space where a prompt starts with one, and after added tokens")
  end
end

---@param self rille.GgufVocabulary
local function add_ends(self)
  local ends, unknown = {}, {}
  for _, id in ipairs(self.format.stop_ids) do
    if self.names[id + 1] then
      table.insert(ends, id)
    end
    if self.names[id + 1] and (#ends == 1 or not KNOWN_ENDS[self.names[id + 1]]) then
      table.insert(unknown, id)
    end
  end
  if not ends[1] then
    errors.raise("it has no end token, and llama.cpp would pick one; set eos_token in tokenizer_config.json")
  elseif #unknown > #END_KEYS then
    local text = "llama.cpp cannot end at all of the tokens %s; shorten eos_token_id in generation_config.json"
    errors.raise(text, table.concat(ends, ", "))
  end
  for i, key in ipairs(END_KEYS) do
    set(self, key, "u32", unknown[i])
  end
  set(self, "eos_token_ids", "i32", ends) -- Ollama's own key
end

--- Whether the chat template writes white space that this token takes, or that llama.cpp would have it take.
---@param self rille.GgufVocabulary
---@param token rille.tokenizer.AddedToken
---@param is_left boolean
---@return boolean
local function is_beside_space(self, token, is_left)
  local name = token.content:gsub("%p", "%%%0")
  for _, frame in pairs(self.opening and self.format.frames or {}) do
    if type(frame) == "string" and frame:find(is_left and "%s" .. name or name .. "%s") then
      return true
    end
  end
  return false
end

--- llama.cpp has no flags on added tokens. That is refused if it changes all prompts, and else noted.
---@param self rille.GgufVocabulary
---@return boolean strips white space after added tokens
local function check_added(self)
  local added, differing = self.format.tokenizer._added, {}
  local strips = tables.any(added, function(token)
    return token.rstrip
  end)
  for name in pairs(NEVER_STRIPPING) do
    strips = strips and self.ids[name] ~= nil and self.ids["</s>"] ~= nil
  end
  for _, token in ipairs(added) do
    local right_differs = token.rstrip ~= (strips and not NEVER_STRIPPING[token.content])
    if right_differs and is_beside_space(self, token, false) or token.lstrip and is_beside_space(self, token, true) then
      local text = "llama.cpp has no lstrip and rstrip, which decide the white space that the template puts beside %s"
      errors.raise(text, json.encode(token.content))
    elseif token.single_word then
      errors.raise("llama.cpp has no single_word, which the added token %s has", json.encode(token.content))
    elseif right_differs or token.lstrip or token.normalized and self.pre.prepends == "always" then
      table.insert(differing, token.content)
    end
  end
  if differing[1] then
    local some = table.concat(differing, " ", 1, math.min(#differing, 8)) .. (differing[9] and " ..." or "")
    table.insert(self.notes, "llama.cpp treats white space beside these tokens otherwise: " .. some)
  end
  return strips
end

---@param format rille.ChatFormat
---@param options { name: string, rows: integer, uses_chat: boolean, is_gemma4: boolean }
---@return rille.GgufVocabulary
function vocabulary.of(format, options)
  local file = format.tokenizer:_decoded_file()
  local self =
    { metadata = {}, notes = {}, implied = "", lead = "", format = format, file = file, names = {}, ids = {} }
  self.pre = pre_tokenizers.find(file)
  self.opening = options.uses_chat and format.frames.before_user or nil
  add_tokens(self, options.rows)
  add_ends(self)
  add_start(self)
  add_model(self, options.is_gemma4)
  add_space(self)
  -- llama.cpp looks for other words in the name too.
  local name = options.name:gsub("([Pp][Hh][Ii])%-?3", "%1 3"):gsub("%-([Bb][Ee][Rr][Tt])", " %1")
  self.metadata["general.name"] = { "string", check_added(self) and name .. " (phi3)" or name }
  local given = {}
  for _, key in ipairs({ "bos_token", "eos_token" }) do
    given[key] = self.names[self.metadata["tokenizer.ggml." .. key .. "_id"][2] + 1]
  end
  tables.overlay(self.metadata, chat_templates(format.tokenizer, given, self.lead))
  return self
end

return vocabulary
