--- What language models and reward models have in common: token ids, and the files that transformers loads.
local Batch = require("rille.models.batch")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local lora = require("rille.models.lora")
local new_class = require("rille.models.base")
local origin = require("rille.formats.hub.origin")
local peft = require("rille.models.peft")
local scope = require("rille.tensor.scope")
local transformers = require("rille.models.transformers")

---@class rille.TextModel: rille.BaseModel
---@field vocab_size integer
---@field max_length integer the most tokens that a sequence may have
---@field eos_ids integer[] the tokens that end a sample
---@field _generation_config? table
---@field _processor_configs table<string, rille.ModelConfig> by file
---@field _tokenizer? rille.Tokenizer that a job trains it with
---@field _chat { answers: integer, defaults: table?, tokenizer: rille.Tokenizer? } what `chat` keeps
---@field _network rille.Network
local TextModel = new_class("language")

--- What a wrapper's other towers need in order to be used.
local PROCESSOR_FILES = { "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json" }

---@param config rille.ModelConfig
function TextModel:_finish_loading(config)
  local generation = self._source:generation_config(config)
  local eos_ids = generation and generation:ids("eos_token_id") or {}
  self.vocab_size = check.integer(self._network.embedding:size(1), config.place .. ": vocab_size", 1, Batch.ID_LIMIT)
  self.max_length = self._network.max_length
  local text_config = config:section("text_config")
  self.eos_ids = eos_ids[1] and eos_ids or config:ids("eos_token_id")
  if text_config and not self.eos_ids[1] then
    self.eos_ids = text_config:ids("eos_token_id")
  end
  self._processor_configs = {}
  for _, file in ipairs(text_config and PROCESSOR_FILES or {}) do
    self._processor_configs[file] = self._source:config(file)
  end
  self._generation_config = generation and generation.values
  self._chat = { answers = 0 }
end

--- Raises unless `ids` is a list of this model's token ids.
---@param ids any
---@param what string
function TextModel:_check_ids(ids, what)
  for i = 1, #check.list(ids, what) do
    local id = ids[i]
    if type(id) ~= "number" or not (id >= 0 and id < self.vocab_size and id % 1 == 0) then
      check.integer(id, ("%s: token %d"):format(what, i), 0, self.vocab_size - 1)
    end
  end
end

--- Writes the adapters alone, as PEFT loads them.
---@param folder string
function TextModel:save_adapter(folder)
  self:_check_adapter_save(folder)
  if fs.kind(folder .. "/config.json") and origin.absolute(folder) ~= self._source.base then
    errors.raise("save_adapter: %s holds a model, which would become the adapter's base; choose another folder", folder)
  end
  scope(peft.write, self, folder)
end

--- Writes the end tokens, a wrapper's processor and, unless the folder has one, the tokenizer.
---@param folder string
function TextModel:_save_text_files(folder)
  for file, config in pairs(self._processor_configs) do
    json._write(folder .. "/" .. file, config.values)
  end
  if self._generation_config then
    json._write(folder .. "/generation_config.json", self._generation_config)
  else
    fs.remove(folder .. "/generation_config.json") -- another model's end tokens would win over config.json's
  end
  if fs.kind(folder .. "/tokenizer.json") then
    return
  elseif self._tokenizer then
    self._tokenizer:save(folder)
  else
    self._source:copy_tokenizer(folder)
  end
end

--- Writes a folder that Rille and transformers load, with any adapters merged in. The tokenizer that came with the
--- model goes along, unless the folder has one. Shards that were in the folder are removed.
---@param folder string
function TextModel:save(folder)
  TextModel._check_self(self, "save")
  fs.make_folder(check.type(folder, "string", "save: the folder"))
  if fs.kind(folder .. "/" .. origin.ADAPTER_CONFIG) then
    errors.raise("save: %s holds an adapter, which would be added to the saved model; choose another folder", folder)
  end
  transformers.save_weights(folder, lora.merged(self), self._stored)
  local dtype = self.dtype == "f32" and "float32" or "bfloat16"
  for _, config in ipairs({ self.config, self.config.text_config ~= json.null and self.config.text_config or nil }) do
    config.dtype = dtype
    config.torch_dtype = config.torch_dtype and dtype
  end
  transformers.save_config(folder, self.config, self._network.config_keys)
  self:_save_text_files(folder)
end

return TextModel
