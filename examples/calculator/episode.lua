-- An episode with one tool. The model may call the calculator up to three times, and then answers.
-- docs/data-and-rewards.md has the commands.
local lpeg = require("lpeg")
local rille = require("rille")

-- Decoded from JSON, because a Lua table has no order of keys and the chat template prints them in order.
local TOOLS = rille.json.decode([[
[{"type": "function", "function": {
  "name": "calculator",
  "description": "Works out an expression of numbers, + - * / and brackets.",
  "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}}}]
]])

---@param left number
---@param sign string
---@param right number
---@return number
local function apply(left, sign, right)
  return ({ ["+"] = left + right, ["-"] = left - right, ["*"] = left * right, ["/"] = left / right })[sign]
end

-- What the model writes is parsed, and never given to `load`.
local V, space, digits = lpeg.V, lpeg.S(" \t") ^ 0, lpeg.R("09") ^ 1
local ARITHMETIC = lpeg.P({
  V("sum") * -1,
  sum = lpeg.Cf(V("product") * lpeg.Cg(lpeg.C(lpeg.S("+-")) * V("product")) ^ 0, apply),
  product = lpeg.Cf(V("factor") * lpeg.Cg(lpeg.C(lpeg.S("*/")) * V("factor")) ^ 0, apply),
  factor = space * (V("number") + "(" * V("sum") * ")") * space,
  number = lpeg.P("-") ^ -1 * digits * ("." * digits) ^ -1 / tonumber,
})

---@param call rille.ToolCall
---@return string
local function answer(call)
  if call.name ~= "calculator" or type(call.arguments.expression) ~= "string" then
    return 'error: the only tool is "calculator", and it takes an "expression"'
  end
  local parsed, value = pcall(lpeg.match, ARITHMETIC, call.arguments.expression) -- raises if it nests too deeply
  return parsed and value and value - value == 0 and ("%.15g"):format(value) or "error: cannot work that out"
end

---@param episode rille.Episode
local function play(episode)
  for _ = 1, 4 do
    local calls = rille.rollout.tool_calls(episode:generate())
    if #calls == 0 then
      return
    end
    for _, call in ipairs(calls) do
      episode:add_message({ role = "tool", content = answer(call) })
    end
  end
end

return { tools = TOOLS, play = play }
