--- A model's pass object, `model._pass`: all that differs between a model on one rank and one that lies across several.
--- This file declares it and has the local one. `parallel/sharded_model.lua` has the other.
local blocks = require("rille.models.blocks")
local ops = require("rille.nn.ops")
local quantize = require("rille.models.quantize")

--- What this rank computes of a batch of tokens.
---@class rille.BatchShare
---@field rows? rille.BatchTensors nil if there is nothing to compute
---@field attention? rille.AttentionKernel where the keys are on other ranks too
---@field products? rille.ProductHook
---@field draws? rille.DrawFinder
--- Of some rows of the batch and their target ids: those that are here, and what makes a result for them whole.
---@field select fun(rows: integer[], targets?: integer[]): integer[], integer[], rille.Gather

--- From this rank's share of a pass's result to all of it. Differentiable.
---@alias rille.Gather fun(result: rille.Tensor): rille.Tensor

---@class rille.ModelPass
---@field network any that training runs: a `rille.Network` or a `rille.FluxNetwork`
---@field can_capture_graphs boolean a decode step waits for no other rank, so it can be recorded
--- Begins a language model's training pass. Kept activations may save it work.
---@field split_batch fun(self, batch: rille.Batch, activations?: rille.Activations): rille.BatchShare
--- Begins a flow model's: cuts the inputs down to this rank's tokens, and gives the attention over all tokens.
---@field split_latents fun(self, inputs: rille.FlowInputs): function, rille.Gather
--- Takes what `embed` gives through `run(layer, x)` for each block. A language model also says what they run on.
---@field walk fun(self, embed: function, run: function, rows?: rille.BatchTensors, options?: rille.PassOptions): any
--- Lets this rank sample. If that took a copy of the weights, it gives what drops the copy. Every rank must call it.
---@field gather_weights fun(self): fun()?
--- The pass that samples, which raises if it needs `gather_weights` first.
---@field for_sampling fun(self): rille.ModelPass
--- Among how many ranks a block is split when this one samples; nil for a block that runs elsewhere.
---@field sampling_ranks fun(self, layer: integer): integer?
--- A weight with all its elements, for rank 0 to save.
---@field full_weight fun(self, name: string): rille.Tensor
--- Raises if it is too late to give the model more weights.
---@field check_can_add_adapters fun(self)
--- Loads another model with this one's options, and its division among the ranks.
---@field load_alike fun(self, name: string): any

---@class rille.LocalPass: rille.ModelPass
---@field package model rille.BaseModel
local LocalPass = { can_capture_graphs = true }
LocalPass.__index = LocalPass

---@param model rille.BaseModel
---@return rille.LocalPass
function LocalPass.new(model)
  return setmetatable({ model = model, network = model._network }, LocalPass)
end

---@type rille.Gather
local function whole_already(result)
  return result
end

local function select_all(rows, targets)
  return rows, targets, whole_already
end

function LocalPass:split_batch(batch, activations)
  local share = { select = select_all }
  if #batch.ids > 0 then
    share.rows = blocks.rows_of(self.network, batch, self.model.device)
    if activations then
      share.products, share.draws = activations:finder(self.model --[[@as rille.Model]], batch)
    end
  end
  return share
end

function LocalPass.split_latents()
  return ops.attention, whole_already
end

function LocalPass:walk(embed, run_block)
  local x = embed()
  for layer = 1, #self.network.blocks do
    x = run_block(layer, x)
  end
  return x
end

function LocalPass.gather_weights() end

function LocalPass:for_sampling()
  return self
end

function LocalPass.sampling_ranks()
  return 1
end

function LocalPass:full_weight(name)
  local weight = self.model._weights[name]
  return weight._int8 and quantize.original(self.model, name) or weight
end

function LocalPass.check_can_add_adapters() end

function LocalPass:load_alike(name)
  local models = require("rille.models") -- which requires this module
  return models.load(name, self.model._load_options)
end

return LocalPass
