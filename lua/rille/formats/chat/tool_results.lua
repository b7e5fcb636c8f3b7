--- Ties tools' results to the calls that they answer, since templates may write a call's name or id with its result.
local json = require("rille.base.json")
local tables = require("rille.base.tables")

local tool_results = {}

--- Takes out the first call that a result can be for.
---@param calls rille.ToolCall[]
---@param result rille.Message
---@return rille.ToolCall?
local function take_call(calls, result)
  for i, call in ipairs(calls) do
    local has_other_id = result.tool_call_id and call.id and result.tool_call_id ~= call.id
    if not has_other_id and (result.name or call.name) == call.name then
      return table.remove(calls, i)
    end
  end
end

--- Gives each result among the messages the `name` and the `tool_call_id` that it lacks, from the calls in their order.
---@param list rille.Message[] which are changed
---@param calls rille.ToolCall[] which are used up
function tool_results.label(list, calls)
  for number, message in ipairs(list) do
    if message.role == "tool" then
      local call = take_call(calls, message) or {}
      message.name = message.name or call.name
      message.tool_call_id = message.tool_call_id or call.id or ("call%05d"):format(number)
    end
  end
end

--- An assistant's turn with a call for each result that the messages start with.
---@param list rille.Message[] labelled
---@param argument string the only one of each call
---@return rille.Message
function tool_results.asking_turn(list, argument)
  local calls = {}
  while list[#calls + 1] and list[#calls + 1].role == "tool" do
    table.insert(calls, list[#calls + 1])
  end
  local function call_for(result)
    local called = json.object({ name = result.name or "unknown", arguments = { a = argument } }, { "name" })
    return { id = result.tool_call_id, type = "function", ["function"] = called }
  end
  return { role = "assistant", content = "", tool_calls = tables.map(calls, call_for) }
end

return tool_results
