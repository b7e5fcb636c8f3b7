-- The first twenty intents of Banking77 (Casanueva et al. 2020, PolyAI; CC BY 4.0), for a 1.7B model on int8:
--
--   rille run grpo --config examples/banking77/twenty.lua --data train.csv --eval-data test.csv
local INTENTS = [[
card_arrival, card_linking, exchange_rate, card_payment_wrong_exchange_rate, extra_charge_on_statement,
pending_cash_withdrawal, fiat_currency_support, card_delivery_estimate, automatic_top_up, card_not_working,
exchange_via_app, lost_or_stolen_card, age_limit, pin_blocked, contactless_not_working, top_up_by_bank_transfer_charge,
pending_top_up, cancel_transfer, top_up_limits, wrong_amount_of_cash_received]]

return {
  model = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
  lora = 16,
  quantize = "int8",
  where = "category=" .. INTENTS:gsub("%s", ""),
  system = "Reply with the one intent that fits the customer's message, and nothing else. The intents:\n" .. INTENTS,
  template = 'Message: "{text}"\nIntent:',
  answer = "category",
  reward = "exact",
  max_new_tokens = 12,
  batch_size = 8,
  steps = 40,
  eval_size = 200,
}
