---@meta lpeg

---@class lpeg.Pattern
---@operator add(lpeg.Value): lpeg.Pattern
---@operator sub(lpeg.Value): lpeg.Pattern
---@operator mul(lpeg.Value): lpeg.Pattern
---@operator div(string|integer|table|function): lpeg.Pattern
---@operator pow(integer): lpeg.Pattern
---@operator unm: lpeg.Pattern
---@operator len: lpeg.Pattern
---@field match fun(self: lpeg.Pattern, subject: string, start?: integer, ...: any): ...: any

--- Whatever `lpeg.P` turns into a pattern.
---@alias lpeg.Value lpeg.Pattern|string|integer|boolean|table|function

---@class lpeg
---@field P fun(value: lpeg.Value): lpeg.Pattern
---@field B fun(pattern: lpeg.Value): lpeg.Pattern
---@field R fun(...: string): lpeg.Pattern
---@field S fun(set: string): lpeg.Pattern
---@field V fun(rule: string|integer): lpeg.Pattern
---@field C fun(pattern: lpeg.Value): lpeg.Pattern
---@field Carg fun(position: integer): lpeg.Pattern
---@field Cb fun(name: any): lpeg.Pattern
---@field Cc fun(...: any): lpeg.Pattern
---@field Cf fun(pattern: lpeg.Value, fold: function): lpeg.Pattern
---@field Cg fun(pattern: lpeg.Value, name?: any): lpeg.Pattern
---@field Cmt fun(pattern: lpeg.Value, decide: function): lpeg.Pattern
---@field Cp fun(): lpeg.Pattern
---@field Cs fun(pattern: lpeg.Value): lpeg.Pattern
---@field Ct fun(pattern: lpeg.Value): lpeg.Pattern
---@field match fun(pattern: lpeg.Value, subject: string, start?: integer, ...: any): ...: any
---@field setmaxstack fun(size: integer)
local lpeg = {}

return lpeg
