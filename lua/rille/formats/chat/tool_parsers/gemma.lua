--- A call as Gemma 4 writes it: `call:add{x:1,unit:<|"|>m<|"|>}<tool_call|>`. Keys are bare, and a string has no
--- escapes, since its quotes are a token of their own.
local json = require("rille.base.json")
local literals = require("rille.formats.chat.tool_parsers.literals")
local lpeg = require("lpeg")

local P, S, SPACE = lpeg.P, lpeg.S, literals.SPACE

local QUOTE = P('<|"|>')
local STRING = QUOTE * lpeg.C((1 - QUOTE) ^ 0) * QUOTE / json.encode + literals.quoted('"')
local WORD = (1 - S(' \t\r\n{}[],:<"')) ^ 1
local KEY = STRING + WORD * (P(" ") ^ 1 * WORD) ^ 0 / json.encode
local NAME = lpeg.C(WORD * (":" * WORD) ^ 0)
local ARGUMENTS = #P("{") * lpeg.Cs(literals.value(STRING, KEY))

return literals.parser(SPACE * "call:" * NAME * SPACE * ARGUMENTS * SPACE * (P("<tool_call|>") + -1))
