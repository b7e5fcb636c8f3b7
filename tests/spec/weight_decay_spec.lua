local Critic = require("rille.tasks.text.training.critic")
local fixtures = require("support.models")
local json = require("rille.base.json")
local rille = require("rille")

local DECAYED = json.read("tests/fixtures/optimizer.json").decayed

local function load(name, dtype)
  return rille.models.load(fixtures.path(name), { dtype = dtype or "f32" })
end

-- The sorted names of the weights that an update halves. Its gradients are 0, so the others must not change.
local function halved(network, given)
  local weights = {}
  for name, weight in network.parameters and network:parameters() or rille.nn.parameters(network) do
    weight:detach():fill_(1)
    if weight:requires_grad() then
      weight:backward(rille.zeros(weight:shape(), { dtype = weight:dtype() }))
    end
    weights[name] = weight
  end
  rille.optim.adamw(given or network, { lr = 0.25, weight_decay = 2 }):step()
  local names = {}
  for _, name in ipairs(json.keys(weights)) do
    local weight = weights[name]:detach()
    if weight:eq(0.5):all():item() == 1 then
      names[#names + 1] = name
    else
      assert.equal(1, weight:eq(1):all():item(), name)
    end
  end
  return names
end

local function names_of(model, is_wanted)
  local names = {}
  for name in model:parameters() do
    if not is_wanted or is_wanted(name) then
      names[#names + 1] = name
    end
  end
  table.sort(names)
  return names
end

describe("weight decay shrinks", function()
  for _, name in ipairs(json.keys(DECAYED)) do
    it("the weights of " .. name .. " that transformers' Trainer does", function()
      assert.same(DECAYED[name], halved(load(name)))
      assert.same(DECAYED[name], halved(load(name, "bf16")))
    end)
  end

  it("no bias or norm of an image model", function()
    local model = rille.models.load("tests/fixtures/flux/transformer", { dtype = "f32" })
    local expected = names_of(model, function(name)
      return not (name:match("%.bias$") or name:match("%.attn%.norm_"))
    end)
    assert.same(expected, halved(model))
  end)

  it("both matrices of each adapter, even of rank 1", function()
    local model = load("qwen2")
    model:add_lora({ rank = 1 })
    local expected = names_of(model, function(name)
      return name:match("lora_[AB]")
    end)
    assert.equal(2 * 2 * 7, #expected)
    assert.same(expected, halved(model))
  end)

  it("a critic's matrices, with that of its head", function()
    local expected = { unpack(DECAYED.gpt2) }
    table.insert(expected, "value_head.weight")
    assert.same(expected, halved(Critic.new(load("llama"), fixtures.path("gpt2"))))
    assert.same({ "value_head.weight" }, halved(Critic.new(load("llama"))))
  end)

  it("all that is given as layers, tensors or an iterator, as PyTorch's AdamW does", function()
    local layers = { rille.nn.Linear(2, 2), rille.nn.RMSNorm(2), rille.ones({ 2 }, { requires_grad = true }) }
    assert.same({ "1.bias", "1.weight", "2.weight", "3" }, halved(layers))
    local model = load("gpt2")
    assert.same(names_of(model), halved(model, model:parameters()))
  end)
end)
