-- Runs recipes at real sizes on the counting mock of tests/cuda_counts, and reads its log.
local command = require("support.command")
local ffi = require("ffi")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local merged = require("support.merged")
local real_shapes = require("support.real_shapes")
local uv = require("luv")

local counts = {}

local function weights_of(config)
  local hidden, head_dim = config.hidden_size, config.head_dim or config.hidden_size / config.num_attention_heads
  local queries, keys = head_dim * config.num_attention_heads, head_dim * config.num_key_value_heads
  local block = {
    ["input_layernorm.weight"] = { hidden },
    ["post_attention_layernorm.weight"] = { hidden },
    ["self_attn.q_proj.weight"] = { queries, hidden },
    ["self_attn.k_proj.weight"] = { keys, hidden },
    ["self_attn.v_proj.weight"] = { keys, hidden },
    ["self_attn.o_proj.weight"] = { hidden, queries },
    ["mlp.gate_proj.weight"] = { config.intermediate_size, hidden },
    ["mlp.up_proj.weight"] = { config.intermediate_size, hidden },
    ["mlp.down_proj.weight"] = { hidden, config.intermediate_size },
  }
  local of_qwen = {
    ["self_attn.q_proj.bias"] = { queries },
    ["self_attn.k_proj.bias"] = { keys },
    ["self_attn.v_proj.bias"] = { keys },
  }
  local of_gemma = {
    ["self_attn.q_norm.weight"] = { head_dim },
    ["self_attn.k_norm.weight"] = { head_dim },
    ["pre_feedforward_layernorm.weight"] = { hidden },
    ["post_feedforward_layernorm.weight"] = { hidden },
  }
  local weights = { ["model.embed_tokens.weight"] = { config.vocab_size, hidden }, ["model.norm.weight"] = { hidden } }
  weights["lm_head.weight"] = not config.tie_word_embeddings and { config.vocab_size, hidden } or nil
  for layer = 0, config.num_hidden_layers - 1 do
    for name, sizes in pairs(merged(block, config.model_type == "qwen2" and of_qwen or of_gemma)) do
      weights[("model.layers.%d.%s"):format(layer, name)] = sizes
    end
  end
  return weights
end

-- Behind its header the file is one hole, which takes no room.
local function write_weights(path, weights)
  local entries, bytes = {}, 0
  for name, sizes in pairs(weights) do
    entries[name] = { dtype = "BF16", shape = sizes, data_offsets = { bytes, bytes + 2 * sizes[1] * (sizes[2] or 1) } }
    bytes = entries[name].data_offsets[2]
  end
  local header = json.encode(entries)
  fs.append(path, ffi.string(ffi.new("int64_t[1]", #header), 8) .. header)
  fs.with_descriptor(path, "r+", function(descriptor)
    assert(uv.fs_ftruncate(descriptor, 8 + #header + bytes))
  end)
end

-- A folder with a Qwen2.5 of this size or a Gemma 3, or with so many of its layers, and the tiny Llama's tokenizer.
function counts.model(size, layers)
  local config, folder = merged(real_shapes[size], { num_hidden_layers = layers }), files.folder()
  fs.append(folder .. "/config.json", json.encode(config))
  for _, name in ipairs({ "/tokenizer.json", "/tokenizer_config.json" }) do
    fs.append(folder .. name, fs.read("tests/fixtures/models/llama" .. name))
  end
  write_weights(folder .. "/model.safetensors", weights_of(config))
  return folder
end

-- Random digits, each of which is a token.
local function text_of(tokens)
  local digits = {}
  for i = 1, tokens do
    digits[i] = math.random(0, 9)
  end
  return table.concat(digits)
end

-- A file of 256 rows, with so many tokens in each column.
function counts.rows(tokens_by_column)
  local lines = {}
  math.randomseed(0)
  for i = 1, 256 do
    local row = {}
    for _, column in ipairs(json.keys(tokens_by_column)) do
      row[column] = text_of(tokens_by_column[column])
    end
    lines[i] = json.encode(row) .. "\n"
  end
  return files.write("rows.jsonl", table.concat(lines))
end

-- 8 prompts of 128 tokens, with 8 samples of 512 tokens for each. Every sample has an advantage.
function counts.workload(flags)
  local reward = files.write("reward.lua", "local calls = 0 return function() calls = calls + 1 return calls % 2 end")
  local sizes = { ["batch-size"] = 8, ["group-size"] = 8, ["max-new-tokens"] = 512, ["ignore-eos"] = true }
  return merged(merged(sizes, { data = counts.rows({ prompt = 128 }), reward = reward }), flags)
end

local function between(first, last)
  local change = {}
  for name, value in pairs(last) do
    change[name] = name ~= "event" and value - first[name] or nil
  end
  return change
end

-- A step has its counts in `all`, and from its first pass over the samples on in `training`. `tokens` has those from
-- each replay of a graph to the next, with the `nodes` of that.
local function steps_in(log)
  local steps, opening, training, replay = {}, nil, nil, nil
  for line in fs.read(log):gmatch("[^\n]+") do
    local entry, step = json.decode(line), steps[#steps]
    if entry.event == "step" then
      if step then
        step.all, step.training = between(opening, entry), training and between(training, entry)
        step.peak_bytes = entry.peak_bytes
      end
      table.insert(steps, { tokens = {}, phases = {} })
      opening, training, replay = entry, nil, nil
    elseif entry.event == "replay" and step then
      if replay then
        table.insert(step.tokens, merged(between(replay, entry), { nodes = entry.nodes }))
      end
      replay = entry
    elseif step then
      step.phases[entry.event] = (step.phases[entry.event] or 0) + 1
      training = training or (entry.event == "forward" or entry.event == "estimate") and entry or nil
    end
  end
  table.remove(steps)
  return steps
end

-- Runs two steps, or `options.steps`. The child also has `out`, and `steps` if it has succeeded. `options.release` is
-- a built checkout to run in place of this one.
function counts.run(recipe, flags, options)
  options = options or {}
  local folder, root = files.folder(), options.release or "."
  local arguments = { "run", "tests/cuda_counts/counted.lua", ("%s/recipes/%s.lua"):format(root, recipe) }
  for name, value in pairs(merged({ device = "cuda", chat = "off", out = folder .. "/run" }, flags)) do
    if value then
      table.insert(arguments, value == true and "--" .. name or ("--%s=%s"):format(name, value))
    end
  end
  local env = { RILLE_COUNTS_LOG = folder .. "/counts.jsonl", RILLE_COUNTS_STEPS = options.steps or 2 }
  env.RILLE_CUDA_PLUGIN = root .. "/build/cuda-counts/librille_cuda.so"
  local child = command.run(arguments, { env = env, program = options.release and root .. "/build/rille" })
  child.out = folder .. "/run"
  child.steps = child.status == 0 and steps_in(env.RILLE_COUNTS_LOG) or nil
  return child
end

return counts
