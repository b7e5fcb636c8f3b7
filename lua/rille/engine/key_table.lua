--- The slots that each sequence attends to, which vLLM calls the block table. It stays on the device, where a sequence
--- has a stretch with room to grow. So a pass sends only its new tokens' slots, however long the contexts are.
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")

local scatter = kernels.get("scatter")

---@class rille.Stretch
---@field first integer its place in the table, from 0
---@field room integer
---@field length integer keys
---@field sent integer of those, that the device has

--- Entries that no segment lists are zeros or old slots, and never other memory, since a pipeline sends them on.
---@class rille.KeyTable
---@field size integer
---@field used integer entries up to the end of the last stretch
---@field package device rille.Device
---@field package rows table<string, rille.Tensor> for each pool of keys
---@field package stretches table<integer[], rille.Stretch> of the last pass, by a list of slots, which only ever grows
local KeyTable = {}
KeyTable.__index = KeyTable

---@param device rille.Device
---@return rille.KeyTable
function KeyTable.new(device)
  return setmetatable({ device = device, size = 0, used = 0, rows = {}, stretches = {} }, KeyTable)
end

--- A stretch that is outgrown moves to the end of the table, so room that doubles keeps a token's cost constant.
---@param length integer
---@return integer
local function room_for(length)
  return 2 * length + 256
end

--- Has the next pass send all its keys.
function KeyTable:clear()
  self.stretches = {}
end

--- Gives each segment a stretch, perhaps beyond the table's size.
---@param self rille.KeyTable
---@param segments rille.BatchSegment[]
---@return integer changes
local function lay_out(self, segments)
  local stretches, changes, is_continued = {}, 0, false
  for _, segment in ipairs(segments) do
    is_continued = is_continued or self.stretches[segment.keys] ~= nil
  end
  self.used = is_continued and self.used or 0
  for _, segment in ipairs(segments) do
    local keys, stretch = segment.keys, self.stretches[segment.keys]
    if not stretches[keys] then
      if not stretch or stretch.room < segment.length then
        stretch = { first = self.used, room = room_for(segment.length), length = 0, sent = 0 }
        self.used = self.used + stretch.room
      end
      stretches[keys] = stretch
      stretch.length = segment.length
      changes = changes + stretch.length - stretch.sent
    end
  end
  self.stretches = stretches
  return changes
end

--- Makes room for a pass. If `size` then differs, the table's tensors are new ones.
---@param segments rille.BatchSegment[]
---@return integer changes entries that `write_changes` will give
function KeyTable:place(segments)
  local changes = lay_out(self, segments)
  if self.used <= self.size then
    return changes
  end
  self:clear()
  changes = lay_out(self, segments)
  if 2 * self.used > self.size then
    for _, tensor in pairs(self.rows) do
      tensor:free()
    end
    self.rows = {}
    self.size = 4 * self.used
  end
  return changes
end

--- Where the keys of one of those segments start.
---@param segment rille.BatchSegment
---@return integer
function KeyTable:first_of(segment)
  return self.stretches[segment.keys].first
end

--- Writes the entries that the device lacks.
---@param places any for their places in the table
---@param slots any for their slots
function KeyTable:write_changes(places, slots)
  local count = 0
  for keys, stretch in pairs(self.stretches) do
    for position = stretch.sent + 1, stretch.length do
      places[count], slots[count] = stretch.first + position - 1, keys[position]
      count = count + 1
    end
    stretch.sent = stretch.length
  end
end

--- Applies those changes to a pool's table, and returns that.
---@param pool "full"|"window"
---@param places rille.Tensor [1, changes, 1]
---@param slots rille.Tensor likewise, of that pool
---@return rille.Tensor key_rows
function KeyTable:apply(pool, places, slots)
  self.rows[pool] = self.rows[pool] or raw.full(0, { self.size }, "i32", self.device):keep()
  scatter(handle.view(self.rows[pool], { 1, self.size, 1 }), places, slots, "set")
  return self.rows[pool]
end

return KeyTable
