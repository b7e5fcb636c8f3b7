-- GPT-2 learns to go on from a review's opening in a positive way. A model wrote the openings. From the root:
--
--   export RILLE_PYTHON="$(scripts/python-env)"
--   build/rille run ppo --config examples/sentiment/config.lua --out runs/sentiment
return {
  model = "openai-community/gpt2",
  data = "examples/sentiment/train.jsonl",
  eval_data = "examples/sentiment/test.jsonl",
  reward = "examples/sentiment/reward.py",
  max_new_tokens = 20,
  ignore_eos = true,
  bootstrap = "off", -- the task is these 20 tokens, so no value follows them
  lora = 8,
  lr = 4e-4,
  beta = 0.03,
  steps = 40,
  eval_every = 20,
}
