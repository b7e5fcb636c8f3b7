--- Prompts' stored embeddings: one safetensors file or a folder of them, with two tensors named after each prompt's
--- text. They are read as they are needed, since a prompt takes 4 MB at full size.
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local safetensors = require("rille.formats.safetensors")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local tensors = require("rille.tensor")
local terminal = require("rille.base.terminal")

---@class rille.Embeddings
---@field text_tokens? integer of every prompt, once one has been checked
---@field paths string[] of its files
---@field package path string
---@field package files table<string, rille.TensorFile> by a tensor's name
local Embeddings = {}
Embeddings.__index = Embeddings

local TEXT, POOLED = "prompt_embeds/", "pooled_prompt_embeds/"
local ADVICE = "examples/flux/export_prompts.py writes them"

---@param path string
---@return rille.Embeddings
function Embeddings.open(path)
  local paths, files = { path }, {}
  if fs.kind(path) == "directory" then
    paths = {}
    for _, name in ipairs(fs.list(path)) do
      if name:match("^[^.].*%.safetensors$") then
        table.insert(paths, path .. "/" .. name)
      end
    end
  end
  for _, each in ipairs(paths) do
    local file = safetensors.open(each)
    for name in pairs(file.entries) do
      if files[name] then
        errors.raise("%s and %s both hold %s; remove one", files[name].path, each, terminal.quoted(name, 100))
      end
      files[name] = file
    end
  end
  return setmetatable({ path = path, paths = paths, files = files }, Embeddings)
end

--- Raises unless the prompt has both tensors.
---@param prompt string
function Embeddings:check_present(prompt)
  for _, prefix in ipairs({ TEXT, POOLED }) do
    if not self.files[prefix .. prompt] then
      local text = "%s has no embedding of the prompt %s (a tensor named %sPROMPT); %s"
      errors.raise(text, self.path, terminal.quoted(prompt, 80), prefix, ADVICE)
    end
  end
end

--- Raises unless the prompt's tensors fit the model, and have as many tokens as those checked before.
---@param prompt string
---@param sizes { text: integer, pooled: integer }
function Embeddings:check_shapes(prompt, sizes)
  local function check(prefix, wanted, reason)
    local file = self.files[prefix .. prompt]
    local entry = file.entries[prefix .. prompt]
    if not shapes.equal(entry.shape, wanted) or not entry.dtype:match("^B?F%d+$") then
      local text, name = "%s: %s is %s%s, but %s floats %s", terminal.quoted(prefix .. prompt, 100)
      errors.raise(text, file.path, name, entry.dtype, shapes.text(entry.shape), reason, shapes.text(wanted))
    end
  end
  local stored = self.files[TEXT .. prompt].entries[TEXT .. prompt].shape
  local tokens = math.max(1, stored[#stored - 1] or 1)
  check(TEXT, { tokens, sizes.text }, "the model takes")
  check(TEXT, { self.text_tokens or tokens, sizes.text }, "prompts must be equally long, and the first is")
  check(POOLED, { sizes.pooled }, "the model takes")
  self.text_tokens = tokens
end

--- The embeddings of these prompts, stacked.
---@param prompts string[] at least one
---@param model rille.FlowModel whose dtype and device they get
---@return rille.Tensor text [prompts, tokens, features]
---@return rille.Tensor pooled [prompts, features]
function Embeddings:read(prompts, model)
  local function stacked(prefix)
    local list = {}
    for i, prompt in ipairs(prompts) do
      local file = self.files[prefix .. prompt]
      list[i] = assert(file:read(prefix .. prompt, model.device)):to(model.dtype)
      if list[i]:isfinite():all():item() == 0 then
        errors.raise("%s: %s holds NaN or an infinity", file.path, terminal.quoted(prefix .. prompt, 100))
      end
    end
    return tensors.stack(list)
  end
  return stacked(TEXT), stacked(POOLED)
end

---@class rille.EmbeddedPrompts
---@field text rille.Tensor
---@field pooled rille.Tensor
---@field rows table<string, integer> of each prompt in those two, from 0

--- Reads those of the samples' prompts, each once.
---@param samples rille.FlowSample[] at least one
---@param model rille.FlowModel
---@return rille.EmbeddedPrompts
function Embeddings:of_samples(samples, model)
  local prompts, rows = {}, {}
  for _, sample in ipairs(samples) do
    if not rows[sample.prompt] then
      rows[sample.prompt] = #prompts
      table.insert(prompts, sample.prompt)
    end
  end
  local text, pooled = scope(self.read, self, prompts, model)
  return { text = text, pooled = pooled, rows = rows }
end

return Embeddings
