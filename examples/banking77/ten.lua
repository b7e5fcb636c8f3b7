-- The first ten intents of Banking77 (Casanueva et al. 2020, PolyAI; CC BY 4.0), for pipeline.sh and distill.sh.
return {
  system = [[
Reply with the one intent that fits the customer's message. The intents:
card_arrival, card_linking, exchange_rate, card_payment_wrong_exchange_rate, extra_charge_on_statement,
pending_cash_withdrawal, fiat_currency_support, card_delivery_estimate, automatic_top_up, card_not_working]],
  template = "{text}",
  answer = "category",
  max_new_tokens = 16,
}
