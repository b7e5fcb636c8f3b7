local KeyTable = require("rille.engine.key_table")
local rille = require("rille")

-- One pass: sends the changes, checks that each list can be read back, and gives the number of changes.
local function send(keys, lists)
  local segments, places, slots = {}, {}, {}
  for i, list in ipairs(lists) do
    segments[i] = { keys = list, length = #list }
  end
  local changes = keys:place(segments)
  keys:write_changes(places, slots)
  local function column(values)
    return rille.tensor(table.move(values, 0, changes - 1, 1, {}), { dtype = "i32" }):reshape({ 1, changes, 1 })
  end
  local rows = keys:apply("full", column(places), column(slots))
  for _, segment in ipairs(segments) do
    assert.is_true(keys:first_of(segment) + #segment.keys <= keys.used)
    local stored = rows:narrow(1, keys:first_of(segment) + 1, #segment.keys):totable()
    assert.equal(table.concat(segment.keys, " "), table.concat(stored, " "))
  end
  return changes
end

local function grow(list, count)
  for _ = 1, count do
    table.insert(list, math.random(0, 1e6))
  end
  return list
end

describe("the key table", function()
  it("is sent a sequence's keys once, and then only its new ones", function()
    local keys, first, second = KeyTable.new("cpu"), grow({}, 100), grow({}, 7)
    assert.equal(107, send(keys, { first, second, second }))
    assert.equal(4, send(keys, { grow(first, 1), grow(second, 3) }))
    keys:clear()
    assert.equal(111, send(keys, { first, second }))
  end)

  it("holds every sequence's keys as they come, grow and go, at a bounded cost", function()
    math.randomseed(1)
    local keys, lists, added, sent, most = KeyTable.new("cpu"), {}, 0, 0, 0
    for _ = 1, 1500 do
      if #lists < 6 and (#lists == 0 or math.random() < 0.02) then
        table.insert(lists, grow({}, math.random(200)))
        added = added + #lists[#lists]
      elseif math.random() < 0.01 and lists[2] then
        table.remove(lists, math.random(#lists))
      end
      local held = 0
      for _, list in ipairs(lists) do
        held = held + #grow(list, 1)
      end
      added, most = added + #lists, math.max(most, held)
      sent = sent + send(keys, lists)
    end
    assert.is_true(sent > added and sent < 4 * added)
    assert.is_true(keys.size <= 4 * (2 * most + 6 * 256))
  end)
end)
