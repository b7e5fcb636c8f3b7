--- Reading a roll call: what each rank said of itself, in words.
local roll_call = {}

--- The call in which a rank waits after its script, and may itself time out.
roll_call.LAST_CALL = "waiting for the other ranks to end"

--- A rille_mpi_state.
---@class rille.RankState
---@field rank integer
---@field has_answered boolean
---@field call? string that it waits for
---@field has_timed_out boolean
---@field is_interrupted boolean
---@field has_requests boolean some are under way
---@field status? integer once its script has ended
---@field mark string the same for ranks that end with the same message

--- "rank 1", or "ranks 0, 1, 4-7".
---@param ranks integer[] in order
---@return string
function roll_call.name(ranks)
  local parts, first = {}, 1
  for i, rank in ipairs(ranks) do
    if ranks[i + 1] ~= rank + 1 then
      parts[#parts + 1] = i - first > 1 and ("%d-%d"):format(ranks[first], rank) or table.concat(ranks, ", ", first, i)
      first = i + 1
    end
  end
  return (#ranks == 1 and "rank " or "ranks ") .. table.concat(parts, ", ")
end

--- What a rank does, said of one and of several. Those that others are likeliest to be waiting for come first.
local ACTIVITIES = {
  { "does not answer (stopped, or cut off)", "do not answer (stopped, or cut off)" },
  { "is busy outside any collective", "are busy outside any collective" },
  { "has failed", "have failed" },
  { "has reached the end of its script", "have reached the end of their script" },
  { "waits in ", "wait in " },
}
local SILENT, BUSY, FAILED, FINISHED, WAITING = 1, 2, 3, 4, 5

---@param state rille.RankState
---@return integer
local function activity_of(state)
  if not state.has_answered then
    return SILENT
  elseif state.status == 0 or state.has_timed_out and state.call == roll_call.LAST_CALL then
    return FINISHED
  elseif state.status and not state.has_timed_out then
    return FAILED
  end
  return state.call and WAITING or BUSY
end

--- Who holds the job up, as in "rank 2 is busy outside any collective; ranks 0, 1 wait in barrier()".
---@param states rille.RankState[] in order of rank
---@return string
function roll_call.describe(states)
  local sets, by_key = {}, {}
  for _, state in ipairs(states) do
    local activity = activity_of(state)
    local call = activity == WAITING and state.call or ""
    local key = activity .. call
    if not by_key[key] then
      by_key[key] = { activity = activity, call = call }
      sets[#sets + 1] = by_key[key]
    end
    table.insert(by_key[key], state.rank)
  end
  table.sort(sets, function(a, b)
    return a.activity < b.activity or a.activity == b.activity and a[1] < b[1]
  end)
  local clauses = {}
  for i, set in ipairs(sets) do
    clauses[i] = ("%s %s%s"):format(roll_call.name(set), ACTIVITIES[set.activity][math.min(#set, 2)], set.call)
  end
  local advice = sets[1].activity < FINISHED and "RILLE_DIST_TIMEOUT sets the limit"
    or "if their calls differ, RILLE_DIST_CHECK=1 shows where"
  return ("%s (%s)"):format(table.concat(clauses, "; "), advice)
end

return roll_call
