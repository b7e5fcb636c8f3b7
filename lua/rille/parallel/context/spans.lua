--- Ascending sets of rows as lists of spans, so that a long sequence costs no more to plan than a short one.
local spans = {}

--- The rows from `first`, which counts from 0, up to but without `stop`.
---@alias rille.Span { first: integer, stop: integer }

--- Adds rows that come after all in the list. Empty spans are dropped, and adjacent ones joined.
---@param list rille.Span[]
---@param first integer
---@param stop integer
function spans.append(list, first, stop)
  local last = list[#list]
  if first >= stop then
    return
  elseif last and last.stop == first then
    last.stop = stop
  else
    list[#list + 1] = { first = first, stop = stop }
  end
end

---@param list rille.Span[]
---@return integer
function spans.count(list)
  local count = 0
  for _, span in ipairs(list) do
    count = count + span.stop - span.first
  end
  return count
end

--- Every row, one by one.
---@param list rille.Span[]
---@param rows? integer[] to append them to
---@return integer[]
function spans.rows(list, rows)
  rows = rows or {}
  local count = #rows
  for _, span in ipairs(list) do
    for row = span.first, span.stop - 1 do
      count = count + 1
      rows[count] = row
    end
  end
  return rows
end

--- The rows that are at the places from `first` to `stop` in a tensor that holds `held`.
---@param held rille.Span[]
---@param first integer
---@param stop integer
---@return rille.Span[]
function spans.at_places(held, first, stop)
  local rows, place = {}, 0
  for _, span in ipairs(held) do
    local shift = span.first - place
    spans.append(rows, math.max(span.first, first + shift), math.min(span.stop, stop + shift))
    place = place + span.stop - span.first
  end
  return rows
end

--- The places, in a tensor that holds `held`, of those `wanted` rows that it has and that come before `limit`.
---@param held rille.Span[]
---@param wanted rille.Span[]
---@param limit number
---@return rille.Span[]
function spans.places_of(held, wanted, limit)
  local places, place = {}, 0
  for _, span in ipairs(held) do
    local shift = place - span.first
    for _, rows in ipairs(wanted) do
      spans.append(places, math.max(span.first, rows.first) + shift, math.min(span.stop, rows.stop, limit) + shift)
    end
    place = place + span.stop - span.first
  end
  return places
end

return spans
