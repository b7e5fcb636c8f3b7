--- A language model as GGUF's hyperparameters and tensors. Its weights are read from their files one at a time.
local Plan = require("rille.models.gguf.plan")
local architectures = require("rille.models.gguf.architectures")
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local gguf = require("rille.formats.gguf")
local lora = require("rille.models.lora")
local rounding = require("rille.tensor.rounding")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")

local export = {}

local ELEMENTS_AT_ONCE = 2 ^ 22

--- The matrices that llama.cpp takes only as f32, or that it leaves so: a router's rounding would change its picks.
local KEPT_WIDE = tables.set("position_embd.weight ffn_gate_inp.weight ssm_conv1d.weight shortconv.conv.weight")

--- Gives the tensors llama.cpp's shapes: [outputs, inputs] for any matrix, and [channels, taps] for a convolution.
---@param plan rille.GgufPlan
local function settle_shapes(plan)
  for _, tensor in ipairs(plan.tensors) do
    local layer = plan.model._linears[tensor.parameter:match("^(.*)%.weight$")]
    if layer and layer.in_out then
      tensor.shape = { tensor.shape[2], tensor.shape[1] }
      table.insert(tensor.edits, function(weight)
        return weight:transpose(1, 2)
      end)
    elseif #tensor.shape == 3 and KEPT_WIDE[tensor.name] then
      tensor.shape = shapes.without(tensor.shape, 2)
    end
  end
end

--- The keys that all architectures have.
---@param plan rille.GgufPlan
local function set_sizes(plan)
  local network, attention = plan.network, plan:attention()
  plan:set("block_count", "u32", #network.states)
  plan:set("vocab_size", "u32", plan.model.vocab_size)
  plan:set("embedding_length", "u32", network.hidden_size)
  plan:set("attention.head_count", "u32", network.heads)
  plan:set("attention.key_length", "u32", attention.head_dim)
  plan:set("attention.value_length", "u32", attention.head_dim)
  plan:set("attention.layer_norm_rms_epsilon", "f32", network.eps)
  local kv_heads, mlp_sizes = {}, {}
  for layer, state in ipairs(network.states) do
    -- A layer without attention has none, which is how llama.cpp finds LFM's convolutions.
    kv_heads[layer] = (state.attention or state.matrix and attention or { kv_heads = 0 }).kv_heads
    mlp_sizes[layer] = 0
  end
  for _, tensor in ipairs(plan:find("^ffn_down%.weight")) do
    mlp_sizes[tensor.layer] = tensor.shape[2]
  end
  plan:set_by_layer("attention.head_count_kv", kv_heads)
  plan:set_by_layer("feed_forward_length", mlp_sizes)
end

--- Raises if llama.cpp would compute anything else than Rille does.
---@param model rille.Model an outline on the CPU
---@return rille.GgufPlan
function export.plan(model)
  local architecture, window = architectures[model._network.model_type], model._network.window
  local plan = Plan.new(model, architecture)
  plan.metadata["general.architecture"] = { "string", architecture.name }
  settle_shapes(plan)
  set_sizes(plan)
  architecture.describe(plan)
  if window and not architecture.has_windows then -- the two agree as long as it hides nothing
    plan.context = math.min(plan.context, window)
    local text = "llama.cpp's %s has no sliding window, so the file's context is the window's %d tokens"
    table.insert(plan.notes, text:format(architecture.name, plan.context))
  end
  plan:set("context_length", "u32", plan.context)
  return plan
end

--- Some of a weight's elements, in f32.
---@param model rille.Model
---@param parameter string
---@param range { skipped: integer, count: integer }
---@return rille.Tensor
local function read(model, parameter, range)
  local constant = model._stored.constants[parameter]
  if constant then
    return constant:reshape({ -1 }):narrow(1, range.skipped + 1, range.count):to("f32")
  end
  return model._stored:read(parameter, range):to("f32")
end

--- Gives `visit` the elements of a tensor: in parts if they are the weight's own, and else at once.
---@param model rille.Model
---@param tensor rille.PlannedTensor
---@param type string
---@param visit fun(part: rille.Tensor)
local function each_part(model, tensor, type, visit)
  local parameter = tensor.parameter
  if not parameter then
    return visit(tensors.tensor(tensor.values, { device = "cpu" }))
  end
  local weight = model._weights[parameter] or model._stored.constants[parameter]
  local layer = model._linears[parameter:gsub("%.weight$", "")]
  local adapter = layer and layer.adapter
  local function convert(range)
    local values = read(model, parameter, range)
    if adapter then
      values = values:reshape(weight._shape) + lora.change(layer, adapter.a:to("f32"), adapter.b:to("f32"))
    end
    if type == "bf16" then -- before any reordering, since the random bits go by an element's place
      values = rounding.to(values, "bf16", parameter, range.skipped)
    end
    for i, edit in ipairs(tensor.edits) do
      values = edit(i == 1 and values:reshape(weight._shape) or values, tensor.layer)
    end
    visit(values)
  end
  local row = weight:size(-1)
  local step = (adapter or tensor.edits[1]) and weight._count or math.ceil(ELEMENTS_AT_ONCE / row) * row
  for skipped = 0, weight._count - 1, step do
    autograd.no_grad(scope, convert, { skipped = skipped, count = math.min(step, weight._count - skipped) })
    async.breathe()
  end
end

---@param tensor rille.PlannedTensor
---@param wanted string
---@return string
local function type_of(tensor, wanted)
  if #tensor.shape == 1 or KEPT_WIDE[tensor.name] then
    return "f32"
  end
  return tensor.shape[#tensor.shape] % gguf.TYPES[wanted].elements == 0 and wanted or "bf16"
end

--- The tensors, layer by layer. A matrix whose rows are not whole blocks of that type is bf16.
---@param plan rille.GgufPlan
---@param wanted "bf16"|"q8_0"
---@param on_start fun(name: string)
---@return rille.GgufTensor[]
function export.tensors(plan, wanted, on_start)
  table.sort(plan.tensors, function(a, b)
    return (a.layer or 0) < (b.layer or 0) or a.layer == b.layer and a.name < b.name
  end)
  return tables.map(plan.tensors, function(tensor)
    local name = tensor.layer and ("blk.%d.%s"):format(tensor.layer - 1, tensor.name) or tensor.name
    local type = type_of(tensor, wanted)
    local function parts(visit)
      on_start(name)
      each_part(plan.model, tensor, type, visit)
    end
    return { name = name, shape = tensor.shape, type = type, each_part = parts }
  end)
end

return export
