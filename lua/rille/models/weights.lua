--- Hands an architecture its weights by name, from single or sharded safetensors, and remembers what it took. They are
--- meta tensors until they are read, so that a rank can read its shard alone.
local check = require("rille.base.check")
local checkpoint = require("rille.models.checkpoint")
local errors = require("rille.base.errors")
local meta = require("rille.tensor.meta")
local json = require("rille.base.json")
local model_files = require("rille.formats.hub.files")
local nn = require("rille.nn")
local rounding = require("rille.tensor.rounding")
local safetensors = require("rille.formats.safetensors")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local tables = require("rille.base.tables")

---@class rille.Weights
---@field taken table<string, rille.Tensor>
---@field linears table<string, rille.Layer> the linear layers that it made, by name
---@field device rille.Device
---@field paths string[] of its files
---@field package model string
---@field dtype rille.Dtype
---@field unread table<string, rille.TensorFile> by the name in the file
---@field aliases table<string, string> the name in the files, for a weight that is stored under another's
---@field package sources table<string, { file: rille.TensorFile, stored: string }> of those taken
local Weights = {}
Weights.__index = Weights

---@param path string of the index
---@return string[]
local function shard_names(path)
  local index = json.read(path)
  local listed = {}
  if type(index) ~= "table" or type(index.weight_map) ~= "table" then
    errors.raise("%s has no weight_map", path)
  end
  for _, file in pairs(index.weight_map) do
    if not model_files.is_name(file) or file:find("/") then
      errors.raise("%s names the shard %s, which is not a file in its folder", path, json.encode(file))
    end
    listed[file] = true
  end
  return json.keys(listed)
end

---@param source rille.ModelSource
---@param named any the config's transformers_weights
---@return string[]
local function named_files(source, named)
  local is_index = type(named) == "string" and named:match("%.safetensors%.index%.json$")
  if not (model_files.is_name(named) and (is_index or named:match("%.safetensors$"))) then
    local text = "%s: transformers_weights must name a safetensors file or index in the folder, got %s"
    errors.raise(text, source.name, json.encode(named))
  end
  local path = source:find(named)
  if not path then
    errors.raise("%s has no %s, which config.json names as transformers_weights", source.name, named)
  end
  return is_index and shard_names(path --[[@as string]]) or { named }
end

---@param model string its name
---@param files rille.TensorFile[]
---@param dtype rille.Dtype
---@param device rille.Device
---@return rille.Weights
local function of_files(model, files, dtype, device)
  local unread, paths = {}, tables.pluck(files, "path")
  for _, file in ipairs(files) do
    for tensor in pairs(file.entries) do
      unread[tensor] = file
    end
  end
  local fields = { model = model, dtype = dtype, device = device, unread = unread, paths = paths }
  fields.taken, fields.linears, fields.sources, fields.aliases = {}, {}, {}, {}
  return setmetatable(fields, Weights)
end

---@param source rille.ModelSource
---@param stem string of the files' names
---@param dtype rille.Dtype
---@param device rille.Device
---@param named? any the file or index that the config names in their place
---@return rille.Weights
function Weights.open(source, stem, dtype, device, named)
  local model = source.name
  local files = { stem .. ".safetensors" }
  if source.checkpoint then
    return of_files(model, { checkpoint.weights(source.checkpoint) }, dtype, device)
  elseif named then
    files = named_files(source, named)
  elseif not source:find(files[1]) then
    local index = source:find(files[1] .. ".index.json")
    if not index then
      local library = stem == "model" and "transformers" or "diffusers"
      local advice = ("to convert other formats, load the model in %s and call save_pretrained"):format(library)
      errors.raise("%s has neither %s nor %s.index.json; %s", model, files[1], files[1], advice)
    end
    files = shard_names(index --[[@as string]])
  end
  local folder = source:fetch(files)
  local opened = tables.map(files, function(name)
    return safetensors.open(folder .. "/" .. name)
  end)
  return of_files(model, opened, dtype, device)
end

--- Checkpoints of a bare backbone, such as GPT-2's own, leave out the first part of each name.
---@param self rille.Weights
---@param name string
---@return string
local function stored_name(self, name)
  if self.unread[name] then
    return name
  end
  return self.aliases[name] or name:match("^[^.]+%.(.+%..+)$") or name
end

--- Whether the files hold a weight that has not been taken.
---@param name string
---@return boolean
function Weights:has(name)
  return self.unread[stored_name(self, name)] ~= nil
end

local ELEMENTS_AT_ONCE = 2 ^ 20

--- Whether two such weights have the same shape and values. Only a small piece of each is in memory at a time.
---@param first string
---@param second string
---@return boolean
function Weights:are_equal(first, second)
  first, second = stored_name(self, first), stored_name(self, second)
  local shape = self.unread[first].entries[first].shape
  if not shapes.equal(shape, self.unread[second].entries[second].shape) then
    return false
  end
  local function piece(name, range)
    return Weights.read_finite(self.unread[name], name, "cpu", range):to("f32")
  end
  local function gap(range)
    return (piece(first, range) - piece(second, range)):abs():max():item()
  end
  local count = shapes.count(shape)
  for skipped = 0, count - 1, ELEMENTS_AT_ONCE do
    if scope(gap, { skipped = skipped, count = math.min(ELEMENTS_AT_ONCE, count - skipped) }) ~= 0 then
      return false
    end
  end
  return true
end

---@param name string
---@param shape integer[]
---@return rille.Tensor
function Weights:take(name, shape)
  local stored = stored_name(self, name)
  local file = self.unread[stored]
  if not file then
    errors.raise("%s: the weights lack %s, which config.json calls for", self.model, name)
  elseif not shapes.equal(file.entries[stored].shape, shape) then
    local got = shapes.text(file.entries[stored].shape)
    errors.raise("%s: %s is %s, but config.json calls for %s", file.path, stored, got, shapes.text(shape))
  elseif not file.entries[stored].dtype:match("^B?F%d+$") then
    errors.raise("%s: %s is %s; quantized weights cannot be trained", file.path, stored, file.entries[stored].dtype)
  end
  self.taken[name] = meta.new(shape, self.dtype, self.device):requires_grad(true)
  self.sources[name] = { file = file, stored = stored }
  self.unread[stored] = nil
  return self.taken[name]
end

--- As `file:read`, for a weight.
---@param file rille.TensorFile
---@param name string
---@param place? rille.Device
---@param range? { skipped: integer, count: integer }
---@return rille.Tensor
function Weights.read_finite(file, name, place, range)
  local read = assert(file:read(name, place, range))
  local total = read:sum(nil, { dtype = "f32" }):item()
  if not check.is_finite(total) then
    errors.raise("%s: %s holds NaN or an infinity", file.path, name)
  end
  return read
end

--- The elements of a weight that was taken, in the model's dtype.
---@param name string
---@param range? { skipped: integer, count: integer } to read only these, as a vector
---@return rille.Tensor
function Weights:read(name, range)
  local source = self.sources[name]
  local stored = Weights.read_finite(source.file, source.stored, self.device, range)
  return rounding.to(stored, self.dtype, name, range and range.skipped)
end

---@param name string
---@param inputs integer
---@param outputs integer
---@param has_bias boolean
---@param in_out? boolean the weight is stored as [inputs, outputs]
---@return rille.Layer
function Weights:linear(name, inputs, outputs, has_bias, in_out)
  self.linears[name] = nn.wrap.Linear({
    weight = self:take(name .. ".weight", in_out and { inputs, outputs } or { outputs, inputs }),
    bias = has_bias and self:take(name .. ".bias", { outputs }) or nil,
    in_out = in_out,
  })
  return self.linears[name]
end

--- Marks the weights whose names match as a part of the checkpoint that the model has no use for.
---@param pattern string
function Weights:set_aside(pattern)
  for name in pairs(self.unread) do
    if name:match(pattern) then
      self.unread[name] = nil
    end
  end
end

--- Raises if a block's weight was left over: the config then describes another model than the files hold.
function Weights:check_all_taken()
  for _, name in ipairs(json.keys(self.unread)) do
    local is_buffer = name:match("%.attn%.bias$") or name:match("%.masked_bias$") or name:match("%.inv_freq$")
    if name:find("%.%d+%.") and not is_buffer then
      errors.raise("%s holds %s, for which config.json has no place", self.unread[name].path, name)
    end
  end
end

return Weights
