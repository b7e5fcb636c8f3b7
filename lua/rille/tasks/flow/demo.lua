--- Where no --model is given, examples/fashion_mnist makes one, with its prompts and a reward. They go into demo/ in
--- the run folder, as the files that a user would bring.
local Folder = require("rille.train.run.folder")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local native = require("rille.base.native")
local scope = require("rille.tensor.scope")
local terminal = require("rille.base.terminal")

local demo = {}

local PRETRAIN_STEPS = 4000

---@param example table what its init.lua returns
---@param options table<string, any>
local function check_options(example, options)
  for _, flag in ipairs({ "data", "eval-data", "embeddings", "vae", "classifier" }) do
    if options[flag:gsub("-", "_")] then
      errors.usage("--%s needs --model; without one, this is the demonstration, which has its own", flag)
    end
  end
  if options.height ~= example.SIDE or options.width ~= example.SIDE then
    errors.usage("the demonstration's images are %d pixels a side; other sizes need --model", example.SIDE)
  elseif options.prompt ~= "prompt" or options.answer ~= "answer" then
    errors.usage("--prompt and --answer name the columns of --data, which needs --model")
  elseif example.HEADS % (options.ulysses or 1) ~= 0 then
    errors.usage("--ulysses %d does not divide the demonstration's %d heads", options.ulysses, example.HEADS)
  end
end

--- Leaves what an earlier process made from the same options.
---@param example table
---@param folder string
---@param options table<string, any>
local function make_unless_there(example, folder, options)
  local earlier = fs.kind(folder .. "/demo.json") and Folder.read_record(folder .. "/demo.json")
  if earlier and earlier.seed == options.seed and earlier.pretrain_steps == options.pretrain_steps then
    return
  elseif fs.kind(folder) and not earlier then
    errors.raise("%s is in the demonstration's way; choose another --out", folder)
  end
  local ok, data = pcall(example.load_data)
  if not ok then
    errors.repeat_here(data, errors.status(data)) -- as bad input, with no traceback, unless it was Ctrl-C
  end
  terminal.say("No --model, so this is the demonstration. It first makes its models from Fashion-MNIST, in %s", folder)
  local run_folder = Folder.open(options.out)
  fs.replace(folder, function(partial)
    fs.make_folder(partial)
    local record = example.write(fs.locate(partial), data, options.seed, options.pretrain_steps)
    Folder.write_record(partial .. "/demo.json", record)
  end)
  run_folder:close()
end

--- Every rank must call it. Rank 0 makes the files, so the others must see the run folder.
---@param options table<string, any>
---@param layout rille.Layout
---@return rille.FlowFiles
function demo.prepare(options, layout)
  local ok, example = fs.run_lua(native.plugin_path("share/fashion_mnist/init.lua"))
  assert(ok, example)
  check_options(example, options)
  options.pretrain_steps = options.pretrain_steps or PRETRAIN_STEPS
  local folder = options.out .. "/demo"
  layout:on_first_rank(function()
    scope(make_unless_there, example, folder, options)
  end)
  if not fs.kind(folder) then
    errors.raise("this rank cannot see %s; the demonstration needs a run folder that all hosts share", folder)
  end
  return example.open(folder)
end

return demo
