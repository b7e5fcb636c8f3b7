-- A bf16 weight has the bits that plain Lua gives its whole f32 weight, however the ranks cut it.
local files = require("support.files")
local fs = require("rille.base.fs")
local layouts = require("support.layouts")
local numbers = require("support.numbers")
local plain_rounding = require("support.rounding")
local rille = require("rille")

local FINAL = "final/model.safetensors"

-- GPT-2 has matrices that are cut in three sections, and Llama fewer key heads than four ranks.
for _, layout in ipairs({
  { "#slow sharding 3", "llama", 3, { shard = "full" } },
  { "tensor 2 and sharding 2", "gpt2", 4, { ["tensor-parallel"] = 2, shard = "full" } },
  { "#slow stages 1,4", "llama", 5, { stages = "1,4" } },
}) do
  local title, model, ranks, flags = unpack(layout)

  local function run(more)
    return layouts.complete(ranks, "sft", layouts.merged(flags, { model = layouts.model(model), dtype = "bf16" }, more))
  end

  describe("in bf16 under " .. title, function()
    it("the weights are their masters' rounding, and a run resumes to the bit", function()
      local whole = run({})
      local masters = layouts.state(whole, 2)
      for name, weight in pairs(layouts.tensors(whole, FINAL)) do
        numbers.close(plain_rounding(masters["weight." .. name], name), weight, 0, name)
      end
      local resumed = run({ out = run({ steps = 1 }).out, resume = true })
      assert.is_true(fs.read(whole.out .. "/" .. FINAL) == fs.read(resumed.out .. "/" .. FINAL))
    end)

    it("f32 files are loaded, and adapters trained and merged, as on one rank", function()
      local trained, folder = run({ lora = 3 }), files.folder()
      local masters = layouts.state(trained, 2)
      for key, matrix in pairs(layouts.tensors(trained, "final/adapter/adapter_model.safetensors")) do
        local name = key:gsub("^base_model%.model%.", "")
        numbers.close(plain_rounding(masters["weight." .. name], name), matrix, 0, name)
      end
      local alone = rille.models.load(layouts.model(model))
      alone:load_adapter(trained.out .. "/final/adapter")
      alone:save(folder)
      assert.is_true(fs.read(folder .. "/model.safetensors") == fs.read(trained.out .. "/" .. FINAL))
    end)
  end)
end
