-- No key that transformers or diffusers obeys is ignored. tests/oracles/config_keys.py lists them. Each in turn gets a
-- value that means nothing: a loader that reads the key refuses it, and every other key must have its reason here.
local errors = require("rille.base.errors")
local files = require("support.files")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local rille = require("rille")
local schedule = require("rille.tasks.flow.schedule")

local KEYS = json.read("tests/fixtures/config_keys.json")
local NONSENSE = { { "?" } }

-- How transformers' `generate` samples. Here that is up to the run's options, and the saved files keep these.
local SAMPLING = [[assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight assistant_lookbehind
  bad_words_ids begin_suppress_tokens cache_config cache_implementation compile_config constraints
  continuous_batching_config decoder_start_token_id disable_compile diversity_penalty do_sample dola_layers
  early_stopping encoder_no_repeat_ngram_size encoder_repetition_penalty epsilon_cutoff eta_cutoff
  exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_eos_token_id guidance_scale is_assistant
  length_penalty low_memory max_cache_len max_length max_matching_ngram_size max_new_tokens max_time min_length
  min_new_tokens min_p no_repeat_ngram_size num_assistant_tokens num_assistant_tokens_schedule num_beam_groups num_beams
  num_return_sequences penalty_alpha prefill_chunk_size prompt_lookup_num_tokens remove_invalid_values
  renormalize_logits repetition_penalty sequence_bias speculation_type stop_strings suppress_tokens target_lookbehind
  temperature token_healing top_h top_k top_p typical_p use_mtp watermarking_config]]

-- What a call returns beside the logits, and how they are computed.
local PLUMBING =
  [[output_attentions output_cross_attentions output_hidden_states output_logits output_scores return_dict
  return_dict_in_generate use_cache attn_implementation experts_implementation gradient_checkpointing pretraining_tp
  chunk_size_feed_forward reorder_and_upcast_attn name_or_path transformers_version
  number_of_conv_states output_router_logits]]

local ANY_MODEL = {
  PLUMBING,
  "dtype torch_dtype", -- the option `dtype` decides
  "initializer_range", -- for weights that the files lack, which are refused
  "auto_map", -- only with trust_remote_code
  "label2id problem_type",
  "router_aux_loss_coef", -- experts have no load-balancing loss
  -- Dropout is always off.
  "attention_dropout attn_pdrop embd_pdrop resid_pdrop attention_probs_dropout_prob hidden_dropout_prob",
  -- Asked of every config, for the sake of other architectures.
  "mlp_layer_types mtp_layer_types num_heads vision_aspect_ratio vision_feature_layer vision_feature_select_strategy",
}

-- Prompts are never empty, and batches have no padding.
local UNUSED_TOKENS = "bos_token_id pad_token_id"
local ANY_LANGUAGE_MODEL = { SAMPLING, UNUSED_TOKENS, "id2label num_labels", unpack(ANY_MODEL) }
local WRAPPED = { "architectures", unpack(ANY_LANGUAGE_MODEL) } -- the wrapper's counts
local ROPE = "rope_parameters rope_scaling rope_theta partial_rotary_factor original_max_position_embeddings"

local function load_model(folder)
  return rille.models._outline(folder)
end

-- Under these, a loader has a use for each of its keys.
local LLAMA3_ROPE = { rope_type = "llama3", factor = 8, low_freq_factor = 1, high_freq_factor = 4 }
local LLAMA = { rope_parameters = LLAMA3_ROPE }
local QWEN = { rope_parameters = LLAMA3_ROPE, use_sliding_window = true, sliding_window = 64, max_window_layers = 0 }
QWEN.layer_types = json.null

local KINDS = {
  llama = { folder = "models/llama", with = LLAMA, harmless = ANY_LANGUAGE_MODEL },
  qwen2 = { folder = "models/qwen2", with = QWEN, harmless = ANY_LANGUAGE_MODEL },
  qwen3 = { folder = "models/qwen3", with = QWEN, harmless = ANY_LANGUAGE_MODEL },
  gemma3_text = { folder = "models/gemma3_text", with = { layer_types = json.null }, harmless = ANY_LANGUAGE_MODEL },
  gemma4_text = {
    folder = "models/gemma4_text",
    with = { per_layer_config = json.null, global_head_dim = 16, num_global_key_value_heads = 1 },
    harmless = {
      "allow_global_per_layer_attribute_access serialize_explicit_per_layer_config",
      unpack(ANY_LANGUAGE_MODEL),
    },
  },
  lfm2 = { folder = "models/lfm2", harmless = ANY_LANGUAGE_MODEL },
  lfm3 = { folder = "models/lfm3", harmless = ANY_LANGUAGE_MODEL },
  mistral = { folder = "models/mistral", with = LLAMA, harmless = ANY_LANGUAGE_MODEL },
  mistral3 = { folder = "models/mistral3", section = "text_config", harmless = WRAPPED },
  phi3 = { folder = "models/phi3", harmless = ANY_LANGUAGE_MODEL },
  qwen3_5 = { folder = "models/qwen3_5", section = "text_config", harmless = WRAPPED },
  qwen3_moe = { folder = "models/qwen3_moe", with = QWEN, harmless = ANY_LANGUAGE_MODEL },
  smollm3 = { folder = "models/smollm3", with = LLAMA, harmless = ANY_LANGUAGE_MODEL },
  gpt2 = {
    folder = "models/gpt2",
    harmless = {
      ROPE .. " head_dim", -- its layers use none of these
      "summary_activation summary_first_dropout summary_proj_to_labels summary_type summary_use_proj", -- another head
      unpack(ANY_LANGUAGE_MODEL),
    },
  },
  vit = {
    folder = "flux/classifier",
    harmless = {
      ROPE .. " layer_types tie_word_embeddings vocab_size", -- its layers use none of these
      "encoder_stride pooler_act pooler_output_size", -- other heads
      unpack(ANY_MODEL),
    },
  },
  FluxTransformer2DModel = { folder = "flux/transformer", harmless = {} },
  AutoencoderKL = {
    folder = "flux/vae",
    harmless = {
      "down_block_types in_channels use_quant_conv", -- the encoder
      "sample_size force_upcast", -- for tiling, and for f16
    },
  },
  scheduler = {
    folder = "flux/vae",
    file = "scheduler/scheduler_config.json",
    load = schedule.check_pipeline,
    harmless = { -- how a pipeline spaces and takes its steps, which is up to the run's options
      [[shift use_dynamic_shifting base_shift max_shift base_image_seq_len max_image_seq_len shift_terminal
      time_shift_type use_beta_sigmas use_exponential_sigmas use_karras_sigmas stochastic_sampling]],
    },
  },
  preprocessor = {
    folder = "flux/classifier",
    file = "preprocessor_config.json",
    harmless = {
      "do_resize size default_to_square do_convert_rgb", -- the model takes only its own size and colours
      "crop_size pad_size", -- cropping and padding are refused
      "data_format input_data_format device disable_grouping return_tensors image_seq_length",
    },
  },
  generation = {
    folder = "models/llama",
    file = "generation_config.json",
    harmless = { SAMPLING, PLUMBING, UNUSED_TOKENS },
  },
  tokenizer = {
    folder = "tokenizers/qwen2",
    file = "tokenizer_config.json",
    load = rille.tokenizer.load,
    harmless = {
      -- tokenizer.json has the last word.
      "add_bos_token add_eos_token vocab vocab_file merges unk_id errors tokenizer_file",
      -- Python objects, which a file cannot hold, and notes of how the tokenizer was loaded.
      "post_processor tokenizer tokenizer_object backend files_loaded is_local local_files_only name_or_path verbose",
      -- Only for a call that asks to pad, to cut or to parse.
      [[max_len model_max_length padding_side truncation_side tokenizer_padding tokenizer_truncation model_input_names
      response_schema response_template processor_class]],
      "auto_map", -- only with trust_remote_code
      "clean_up_tokenization_spaces", -- not for BPE
      "fix_mistral_regex", -- refused for Mistral's models where it would change the pattern
      "sanitize_control_tokens chat_control_tokens", -- their names in a message always stay text
    },
  },
}

-- A function that loads a copy of the kind's folder with one key set, and tells whether that is refused.
local function prober(kind)
  local folder, file = files.folder(), kind.file or "config.json"
  for _, name in ipairs(fs.list("tests/fixtures/" .. kind.folder)) do
    if name ~= "generation_config.json" then -- it would be asked for the end tokens first
      fs.append(folder .. "/" .. name, fs.read("tests/fixtures/" .. kind.folder .. "/" .. name))
    end
  end
  local path = folder .. "/" .. file
  local text = fs.kind(path) and fs.read(path) or "{}"
  fs.make_folder(path:match("(.*)/"))
  return function(key)
    local config = json.decode(text)
    for name, value in pairs(kind.with or {}) do
      config[name] = value
    end
    local owner = kind.section and config[kind.section] or config
    owner[key] = NONSENSE
    fs.remove(path)
    fs.append(path, json.encode(config))
    local ok, message = pcall(kind.load or load_model, folder)
    assert(ok or errors.status(message) == 1, message)
    return not ok
  end
end

describe("flow_grpo", function()
  it("refuses a pipeline whose scheduler counts time the other way", function()
    local folder = files.folder()
    for _, name in ipairs({ "model_index.json", "transformer/config.json" }) do
      fs.make_folder((folder .. "/" .. name):match("(.*)/"))
      fs.write(folder .. "/" .. name, fs.read(flux.FOLDER .. "/" .. name))
    end
    fs.make_folder(folder .. "/scheduler")
    fs.write(folder .. "/scheduler/scheduler_config.json", '{"invert_sigmas": true}')
    assert.matches("scheduler_config.json: invert_sigmas = true", flux.run({ model = folder }).stderr, 1, true)
  end)
end)

describe("every key is read, refused or harmless, of", function()
  for _, name in ipairs(json.keys(KEYS)) do
    it(name, function()
      local kind, is_harmless = KINDS[name], {}
      for key in table.concat(kind.harmless, " "):gmatch("%S+") do
        is_harmless[key] = true
      end
      local is_refused, ignored = prober(kind), {}
      assert.is_false(is_refused("a_key_of_no_library"))
      for _, key in ipairs(KEYS[name]) do
        if not is_harmless[key] and not is_refused(key) then
          table.insert(ignored, key)
        end
      end
      assert.same({}, ignored)
    end)
  end
end)
