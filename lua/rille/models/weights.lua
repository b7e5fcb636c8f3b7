--- Hands an architecture its weights by name, from single or sharded safetensors, and remembers what it took. They are
--- meta tensors until they are read, so that a rank can read its shard alone.
local Naming = require("rille.models.naming")
local check = require("rille.base.check")
local checkpoint = require("rille.models.checkpoint")
local errors = require("rille.base.errors")
local experts = require("rille.nn.ops.experts")
local meta = require("rille.tensor.meta")
local json = require("rille.base.json")
local model_files = require("rille.formats.hub.files")
local nn = require("rille.nn")
local rounding = require("rille.tensor.rounding")
local safetensors = require("rille.formats.safetensors")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")
local transfer = require("rille.tensor.transfer")

---@class rille.Tensor
---@field _is_per_head? boolean a weight that acts on each head, so ranks that share out the heads add up its gradient

--- One of the tensors that files hold in place of a weight. One after another, they are its elements.
---@alias rille.WeightPiece { name: string, shape: integer[] }

---@class rille.WeightOptions
---@field pieces? rille.WeightPiece[] if that is how transformers saves it
---@field is_per_head? boolean
---@field fill? number what a new model starts it at
---@field fan_in? integer or by which that scales it

--- How tensor parallelism divides a linear layer: by its outputs, or by its inputs.
---@class rille.LinearSplit
---@field style "column"|"row"
---@field sections? integer equal ones that lie side by side, and are each divided, such as fused q, k and v
---@field heads? integer of keys or values. With more ranks than that, neighbours hold the same one

---@class rille.LinearOptions
---@field bias? boolean
---@field in_out? boolean the weight is stored as [inputs, outputs]
---@field split? rille.LinearSplit every rank has it whole, by default
---@field is_left_alone? boolean by new adapters; one that is loaded may lie on it
---@field is_bare? boolean transformers has no module for it, so PEFT adapts it as a parameter

---@class rille.Weights
---@field taken table<string, rille.Tensor>
---@field linears table<string, rille.Layer> the linear layers that it made, by name
---@field constants table<string, rille.Tensor> that the network reads, but that are no parameters
---@field carried table<string, rille.Tensor> what is saved again as it came, by the name in the file
---@field pieces table<string, rille.WeightPiece[]>
---@field naming rille.Naming
---@field device rille.Device
---@field paths string[] of its files
---@field package model string
---@field dtype rille.Dtype
---@field unread table<string, rille.TensorFile> by the name in the file
---@field aliases table<string, string> the name in the files, for a weight that is stored under another's
---@field package sources table<string, { file: rille.TensorFile, stored: string }[]> of those taken
---@field package makers table<string, fun(shape: integer[]): rille.Tensor> of the weights that are not read from files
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
function Weights.of_files(model, files, dtype, device)
  local fields = { model = model, dtype = dtype, device = device, makers = {} }
  fields.paths = tables.pluck(files, "path")
  for _, key in ipairs({ "unread", "taken", "linears", "sources", "aliases", "constants", "carried", "pieces" }) do
    rawset(fields, key, {})
  end
  fields.naming = Naming.new()
  for _, file in ipairs(files) do
    for tensor in pairs(file.entries) do
      fields.unread[tensor] = file
    end
  end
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
    local self = Weights.of_files(model, { checkpoint.weights(source.checkpoint) }, dtype, device)
    local base, names = checkpoint.untrained(source)
    local base_files = base and base:config("config.json"):get("transformers_weights")
    local others = base and Weights.open(base, stem, dtype, device, base_files).unread or {}
    for _, name in ipairs(names) do
      self.unread[name] = others[name] or errors.raise("%s needs %s of %s, which has none", model, name, base.name)
    end
    return self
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
  return Weights.of_files(model, opened, dtype, device)
end

--- Lets the weights be found under any of their spellings.
---@param naming rille.Naming
function Weights:use_naming(naming)
  self.naming = naming
  for stored in pairs(self.unread) do
    if naming:parameter(stored) ~= stored then
      self.aliases[naming:parameter(stored)] = stored
    end
  end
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

--- Lets a weight that the files lack be read from another.
---@param name string
---@param other string
function Weights:alias(name, other)
  self.aliases[name] = stored_name(self, other)
end

--- Has a weight come from `make`, whether or not the files hold one of that name.
---@param name string
---@param make fun(shape: integer[]): rille.Tensor
function Weights:provide(name, make)
  self.makers[name] = make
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

--- Finds a tensor in the files, and marks it as used.
---@param self rille.Weights
---@param name string
---@param shape integer[]
---@return { file: rille.TensorFile, stored: string }
local function claim(self, name, shape)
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
  self.unread[stored] = nil
  return { file = file, stored = stored }
end

--- Notes where a weight's elements will come from.
---@param name string
---@param shape integer[]
---@param options rille.WeightOptions
function Weights:find(name, shape, options)
  if self.makers[name] then
    return
  end
  local pieces = not self:has(name) and options.pieces or { { name = name, shape = shape } }
  self.sources[name] = tables.map(pieces, function(piece)
    return claim(self, piece.name, piece.shape)
  end)
end

--- A parameter.
---@param name string
---@param shape integer[]
---@param options? rille.WeightOptions
---@return rille.Tensor
function Weights:take(name, shape, options)
  options = options or {}
  self:find(name, shape, options)
  self.taken[name] = meta.new(shape, self.dtype, self.device):requires_grad(true)
  self.taken[name]._is_per_head = options.is_per_head
  self.pieces[name] = options.pieces
  return self.taken[name]
end

--- A weight that is never trained. It keeps the file's dtype, and a large one takes memory only for the rows in use.
---@param name string
---@param shape integer[]
---@return rille.Tensor
function Weights:constant(name, shape)
  local source = claim(self, name, shape)
  self.carried[source.stored] = source.file:map(source.stored):keep()
  self.constants[name] = transfer.to(self.carried[source.stored], self.device):keep()
  return self.constants[name]
end

--- Has the weights that no layer took saved again with the model, if their names start with this.
---@param start string
---@param except? string or with this
function Weights:carry(start, except)
  for stored, file in pairs(self.unread) do
    local name = self.naming:parameter(stored)
    if
      name:sub(1, #start) == start
      and not (except and name:sub(1, #except) == except)
      and name ~= "lm_head.weight"
      and name ~= "score.weight"
    then
      self.carried[stored] = file:map(stored):keep()
      self.unread[stored] = nil
    end
  end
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

--- As `read_finite`, for an adapter's matrix, which must be there as floats of this shape.
---@param file rille.TensorFile
---@param name string
---@param shape integer[]
---@return rille.Tensor
function Weights.read_matrix(file, name, shape)
  local entry = file.entries[name]
  if not entry then
    errors.raise("%s lacks %s", file.path, name)
  elseif not (shapes.equal(entry.shape, shape) and entry.dtype:match("^B?F%d+$")) then
    local text = "%s: %s is %s%s, but this model and rank call for floats %s; was it made for another model?"
    errors.raise(text, file.path, name, entry.dtype, shapes.text(entry.shape), shapes.text(shape))
  end
  return Weights.read_finite(file, name)
end

--- Keeps a weight's files open, so that it can be read again even if they are moved or removed.
---@param name string
function Weights:hold(name)
  for _, source in ipairs(self.sources[name]) do
    source.file:hold()
  end
end

--- The elements of a weight that was taken, in the model's dtype.
---@param name string
---@param range? { skipped: integer, count: integer } to read only these, as a vector
---@return rille.Tensor
function Weights:read(name, range)
  if self.makers[name] then
    local made = rounding.to(transfer.to(self.makers[name](self.taken[name]._shape), self.device), self.dtype, name)
    return range and made:reshape({ -1 }):narrow(1, range.skipped + 1, range.count):clone() or made
  end
  local sources = self.sources[name]
  if #sources == 1 then
    local stored = Weights.read_finite(sources[1].file, sources[1].stored, self.device, range)
    return rounding.to(stored, self.dtype, name, range and range.skipped)
  end
  local first, count = range and range.skipped or 0, range and range.count or self.taken[name]._count
  local parts, start = { tensors.zeros({ 0 }, { dtype = self.dtype, device = self.device }) }, 0
  for _, source in ipairs(sources) do
    local stop = start + shapes.count(source.file.entries[source.stored].shape)
    local from, to = math.max(start, first), math.min(stop, first + count)
    if from < to then
      local stored =
        Weights.read_finite(source.file, source.stored, self.device, { skipped = from - start, count = to - from })
      table.insert(parts, rounding.to(stored, self.dtype, name, from))
    end
    start = stop
  end
  return tensors.cat(parts)
end

---@param name string
---@param inputs integer
---@param outputs integer
---@param options rille.LinearOptions
---@return rille.Layer
function Weights:linear(name, inputs, outputs, options)
  self.linears[name] = nn.wrap.Linear({
    weight = self:take(name .. ".weight", options.in_out and { inputs, outputs } or { outputs, inputs }),
    bias = options.bias and self:take(name .. ".bias", { outputs }) or nil,
    in_out = options.in_out,
    split = options.split,
    is_left_alone = options.is_left_alone,
    is_bare = options.is_bare,
  })
  return self.linears[name]
end

local Stack = nn.layer(function(layer, x, picks)
  local y = experts.linear(x, picks, layer.weight)
  if not layer.adapter then
    return y
  end
  local a, b, scale = layer.adapter()
  return a and y + experts.linear(experts.linear(x, picks, a) * scale, picks, b) or y
end)

--- A linear layer for each expert, as one that also takes the picks. Its weight has the layer's own name.
---@param name string
---@param shape integer[] experts, outputs and inputs
---@param options rille.WeightOptions
---@param peft_name string by which an adapter's file knows it
---@return rille.Layer
function Weights:stack(name, shape, options, peft_name)
  local weight = self:take(name, shape, options)
  self.linears[name] = Stack({ weight = weight, experts = shape[1], peft_name = peft_name, is_bare = true })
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
