--- A list of calls in Python's syntax, as LFM writes them: `[add(x=1, unit='m'), now()]<|tool_call_end|>`. Arguments
--- are literals with keywords.
local literals = require("rille.formats.chat.tool_parsers.literals")
local lpeg = require("lpeg")

local P, SPACE = lpeg.P, literals.SPACE

local LETTER = lpeg.R("az", "AZ", "\128\255") + "_"
local NAME = LETTER * (LETTER + lpeg.R("09") + lpeg.S(".-")) ^ 0
local ARGUMENT = NAME / '"%0"' * SPACE * (P("=") / ":") * SPACE * literals.PYTHON
local CALL = lpeg.C(NAME) * SPACE * lpeg.Cs(P("(") / "{" * literals.list_of(ARGUMENT) * (P(")") / "}"))

return literals.parser(SPACE * "[" * literals.list_of(CALL) * "]" * SPACE * (P("<|tool_call_end|>") + -1))
