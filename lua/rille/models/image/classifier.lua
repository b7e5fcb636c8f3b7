--- An image classifier, with the way in which its preprocessor_config.json prepares pictures.
local Config = require("rille.models.config")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local handle = require("rille.tensor.handle")
local image = require("rille.formats.image")
local json = require("rille.base.json")
local lora = require("rille.models.lora")
local new_class = require("rille.models.base")
local scope = require("rille.tensor.scope")
local tensors = require("rille.tensor")
local transformers = require("rille.models.transformers")

--- An image classifier, such as a ViT.
---@class rille.Classifier: rille.BaseModel
---@field labels string[] the classes' names; class 0 comes first
---@field _network rille.ClassifierNetwork
---@field package preprocessor table
---@field package scale number
---@field package mean number[]
---@field package deviation number[]
local Classifier = new_class("classifier")

local PREPROCESSOR, BILINEAR = "preprocessor_config.json", 2
--- How much red, green and blue count in grey, by ITU-R BT.601.
local LUMA = { 0.299, 0.587, 0.114 }

function Classifier:_finish_loading()
  local network = self._network
  local config = self._source:config(PREPROCESSOR)
  config = config or Config.new({ image_processor_type = "ViTImageProcessor", size = network.side }, PREPROCESSOR)
  config:expect("resample", BILINEAR)
  config:expect("do_center_crop", false)
  config:expect("do_pad", false)
  local function per_colour(key, unused)
    local given = config:flag("do_normalize", true) and config:get(key, 0.5) or unused
    local list = {}
    for i = 1, network.colours do
      list[i] = check.number(type(given) == "table" and given[i] or given, config.place .. ": " .. key)
    end
    return list
  end
  self.labels = network.labels
  self.preprocessor = config.values
  self.scale = config:flag("do_rescale", true) and config:number("rescale_factor", 1 / 255) or 1
  self.mean, self.deviation = per_colour("image_mean", 0), per_colour("image_std", 1)
  config.values.image_mean, config.values.image_std = self.mean, self.deviation
end

--- The network's input [B, colours, side, side].
---@param self rille.Classifier
---@param images rille.Tensor
---@return rille.Tensor
local function prepared(self, images)
  local side = self._network.side
  local beside = { device = self.device }
  if images:size(1) == 0 then
    images = images:reshape({ 0, side, side, images:size(4) })
  elseif images:size(2) ~= side or images:size(3) ~= side then
    local resized = {}
    for i = 1, images:size(1) do
      resized[i] = image.resize(images[i], side, side)
    end
    images = tensors.stack(resized)
  end
  local values = images:to(self.device):to("f32")
  if values:size(4) > self._network.colours then
    values = (values * tensors.tensor(LUMA, beside)):sum(4, { keepdim = true })
  end
  values = (values * self.scale - tensors.tensor(self.mean, beside)) / tensors.tensor(self.deviation, beside)
  return values:permute({ 1, 4, 2, 3 }):to(self.dtype)
end

--- The f32 logits [B, labels] of pictures of any size, grey or in colour. Differentiable in the weights.
---@param pictures rille.Tensor u8 [B, H, W, 1 or 3]
---@return rille.Tensor
function Classifier:logits(pictures)
  check.self(self, Classifier, "logits")
  local shape = handle.checked(pictures, "logits: the pictures")._shape
  if pictures._dtype ~= "u8" or #shape ~= 4 or shape[4] ~= 1 and shape[4] ~= 3 then
    errors.raise("logits: the pictures must be u8[B, height, width, 1 or 3], got %s", handle.describe(pictures))
  end
  return self._lock:read(scope, function()
    return self._network.logits(prepared(self, pictures)):to("f32")
  end)
end

--- Writes a folder that Rille and transformers load.
---@param folder string
function Classifier:save(folder)
  check.self(self, Classifier, "save")
  fs.make_folder(check.type(folder, "string", "save: the folder"))
  transformers.save_weights(folder, lora.merged(self), self._stored)
  transformers.save_config(folder, self.config)
  json._write(folder .. "/" .. PREPROCESSOR, self.preprocessor)
end

return Classifier
