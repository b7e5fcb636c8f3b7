-- Four intents of Banking77 (Casanueva et al. 2020, PolyAI; CC BY 4.0), at the default settings. From the root:
--
--   rille run grpo --config examples/banking77/config.lua --data train.csv --eval-data test.csv
return {
  where = "category=card_arrival,exchange_rate,change_pin,request_refund",
  template = "A bank sorts messages by topic: card, rate, pin or refund.\n\n"
    .. 'Message: "{text}"\n\n'
    .. "What is the topic of this message? Answer in one word.",
  reward = "examples/banking77/reward.lua",
  steps = 80,
  eval_every = 20,
}
