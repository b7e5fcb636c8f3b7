-- A reply is right if it names its message's topic and none of the other three; each extra word costs 0.05.
-- Sentences must count at first: rewarded only for a bare word, this model settles on one word for every message.
-- But they must cost: rambling makes a lucky mention likelier.
local TOPICS = { card_arrival = "card", exchange_rate = "rate", change_pin = "pin", request_refund = "refund" }

return function(sample)
  local named, words = {}, 0
  for word in sample.text:lower():gmatch("%a+") do
    named[word:gsub("s$", "")], words = true, words + 1
  end
  for category, topic in pairs(TOPICS) do
    if (named[topic] or false) ~= (category == sample.row.category) then
      return 0
    end
  end
  return math.max(0, 1 - 0.05 * (words - 1))
end
