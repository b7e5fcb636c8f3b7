--- The task that recipes train on when there is no --data: pick, out of four words, the one of a given kind.
--- Every fourth word of each kind is held out, so evaluation asks only about words that training never showed.
local data = require("rille.formats.data")
local tensors = require("rille.tensor")

local task = {}

local KINDS = {
  { "animal", "dog cat horse cow sheep lion tiger bear rabbit monkey zebra wolf fox pig goat elephant" },
  {
    "fruit",
    "apple pear banana grape lemon mango peach plum cherry melon strawberry pineapple apricot coconut papaya fig",
  },
  { "color", "red blue green yellow black white pink brown purple gray violet beige crimson silver maroon turquoise" },
  {
    "city",
    "Paris London Rome Berlin Madrid Tokyo Boston Sydney Chicago Moscow Cairo Dublin Vienna Toronto Lisbon Seattle",
  },
  { "vehicle", "car bus truck train bike boat van taxi ship tractor airplane scooter tram helicopter motorcycle jeep" },
}
local WORDS_SHOWN = 4

--- Distinct rows. They are the same for every --seed, so that runs can be compared.
---@param count integer
---@param held_out boolean
---@param as_pairs? boolean the next word is the rejected answer
---@return rille.Rows
local function generate(count, held_out, as_pairs)
  local pools, rows, seen = {}, {}, {}
  for k, kind in ipairs(KINDS) do
    pools[k] = { name = kind[1] }
    local index = 0
    for word in kind[2]:gmatch("%S+") do
      index = index + 1
      if (index % 4 == 0) == held_out then
        table.insert(pools[k], word)
      end
    end
  end
  local draws = tensors
    .rand({ 2 * count, 2 * WORDS_SHOWN + 1 }, { seed = held_out and 2 or 1, device = "cpu" })
    :totable()
  for _, uniforms in ipairs(draws) do
    local function pick(list)
      return math.floor(table.remove(uniforms) * #list) + 1
    end
    local unused, names, words = { unpack(pools) }, {}, {}
    for i = 1, WORDS_SHOWN do
      local pool = table.remove(unused, pick(unused))
      names[i], words[i] = pool.name, pool[pick(pool)]
    end
    local asked = pick(words)
    local prompt = ("Words: %s\nPick the %s. Output only one word."):format(table.concat(words, ", "), names[asked])
    if #rows < count and not seen[prompt] then
      local pair = { prompt = prompt, chosen = words[asked], rejected = words[asked % WORDS_SHOWN + 1] }
      table.insert(rows, as_pairs and pair or { prompt = prompt, answer = words[asked] })
      seen[prompt] = true
    end
  end
  return data.from_list(rows, held_out and "the default task (held out)" or "the default task")
end

---@param as_pairs? boolean
---@return rille.Rows
function task.training(as_pairs)
  return generate(1000, false, as_pairs)
end

---@param as_pairs? boolean
---@return rille.Rows
function task.held_out(as_pairs)
  return generate(100, true, as_pairs)
end

--- The most generous reading, to show that training teaches more than format: the right word is anywhere in the reply,
--- in any case, even beside wrong ones.
---@param sample rille.ScoredSample
---@return number
function task.lenient(sample)
  return sample.text:lower():find(sample.row.answer:lower(), 1, true) and 1 or 0
end

return task
