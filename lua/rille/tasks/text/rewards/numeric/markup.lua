--- Rewrites LaTeX, Markdown and typography in one plain spelling, so that the grammar of numbers can be small. What is
--- not known to leave a value as it is, such as \sqrt, stays or becomes a command, and no number may touch one.
local lpeg = require("lpeg")

local markup = {}

local B, P, R, S, Cc, Cs = lpeg.B, lpeg.P, lpeg.R, lpeg.S, lpeg.Cc, lpeg.Cs

local digit = R("09")
local letter = R("az", "AZ")

---@param list string spellings, with spaces between them
---@return lpeg.Pattern
local function any_of(list)
  local pattern = P(false)
  for spelling in list:gmatch("[^ ]+") do
    pattern = pattern + (spelling:find("%a$") and spelling * -letter or P(spelling))
  end
  return pattern
end

local space = S(" \t\r~") + any_of("\u{a0} \u{2009} \u{202f} \\, \\; \\: \\quad \\qquad") + "\\ "

-- A plain space may also part two numbers, as in "Day 5 100", so it has a spelling of its own.
local group_separator = B(digit) * (P(" ") / "_" + (space - "\t") / ",") * #(digit * digit * digit * -(digit + "/"))

-- These part a word from the number after it, and are otherwise as if not there: -\$6.
local wrapper = any_of("$ \\$ € £ ¥ ₹ *** ** __ ` & \\( \\) \\[ \\] \\left \\right \\displaystyle \\boxed \\fbox")
local environment = (P("\\begin{") + "\\end{") * (P("align") + "equation" + "gather") * (letter + "*") ^ 0 * "}"
local font = any_of("\\text \\textrm \\textbf \\textit \\mathrm \\mathbf \\mathit \\boldsymbol \\mbox \\underline")

-- A list's bullet is no sign, but a formula has no bullets.
local bullet = "\n" * space ^ 0 * S("-+*") * " "
local display_break = (P("\\[") + "$$") * space ^ 0 * "\n"

-- Nor is a dash that stands free after a label: **Total** - 18.
local label_dash = (B(letter * (letter + ":") * "**") + B(S("Aa") * "nswer")) * " " * any_of("- –") * " "

-- The brackets of <answer>, <|im_end|> and GSM8K's <<8*9=72>> compare nothing.
local attribute = " " * letter ^ 1 * '="' * (1 - S('"<')) ^ 0 * '"'
local tag = "<" * S("/|") ^ -1 * (letter + "_") ^ 1 * digit ^ -1 * attribute ^ 0 * S(" /|") ^ -2 * ">" + B(digit) * ">>"

-- Stars that hug a phrase and touch nothing outside it do not multiply.
local ITALICS = "%f[%w*)]%*([^%s*][^*\n]*)%f[%s*]%*%f[^%w*(]"
local UNDERSCORED = "%f[%w_)}]_([^%s_][^_\n]*)_%f[^%w_]"

local SUPERSCRIPTS = { ["⁻"] = "-" }
local superscript = P("⁻")
for value, character in ipairs({ "⁰", "¹", "²", "³", "⁴", "⁵", "⁶", "⁷", "⁸", "⁹" }) do
  SUPERSCRIPTS[character] = tostring(value - 1)
  superscript = superscript + character
end

local FRACTIONS = { ["½"] = " 1/2", ["⅓"] = " 1/3", ["⅔"] = " 2/3", ["¼"] = " 1/4", ["¾"] = " 3/4" }
local PUNCTUATION = { ["⁄"] = "/", ["，"] = ",", ["．"] = ".", ["："] = ":", ["’"] = "'" }

-- Greek letters, other fractions, mathematical operators, and signs and words that scale a number.
local symbol = (S("\206\207") + "\226" * (P("\133") + R("\136\139"))) * R("\128\191")
  + any_of("± ÷ ‰ 百 千 万 亿")

-- Lua's patterns know only ASCII, and it matters only that "años" is one word.
local accented_letter = R("\195\197") * R("\128\191") - any_of("× ÷")

local base_unit = any_of("m g s l L b B W Wh Hz J N V A Pa")
local other_unit = any_of("h C F K ft in mi yd lb lbs oz mph hr hrs min sec sq cu cc am pm AM PM")

--- The abbreviation of a unit. Other words of one or two letters are more likely variables, and "5 B" is billions.
markup.unit_symbol = (S("nmcdkKMGT") * base_unit + base_unit + other_unit) - any_of("b B")

-- Most single letters that touch a number change its value, as in 2x or 5K. So does an "m" after money.
local touching_unit = B(digit) * #(S("mgL") + letter * letter) * #markup.unit_symbol
local amount = digit * (digit + S(".,")) ^ 0
local scaled_money = any_of("$ \\$ € £ ¥ ₹") * amount * (space + font + "{") ^ 0 * any_of("m K") * -P("$")

local unit_power = (B(letter * letter) + B((S(" {/") + digit) * S("ms")) + B(letter * "}"))
    * (any_of("² ³ ^2 ^3 ^{2} ^{3}") * -(digit + superscript))
  + (B(S(" kcm") * "m") + B(digit * "m") + B(" ft")) * S("23") * -(digit + S(".,") * digit)

-- The digits of CO2 are no number. A lone C3 may be anything, unless it is what an amount is of.
local subscript = digit * digit ^ -1 + "_" * (digit + "{" * digit ^ 1 * "}")
local element = (P("Na") + "Ca" + "Cl" + "Fe" + S("CHNOS")) * (subscript / "") ^ -1
local formula = -B(letter + digit) * Cs(element ^ 2 + B(" of ") * element) + B(R("AZ") * "}") * #P("_") * subscript / ""

local rewritten = group_separator
  + label_dash / ": "
  + tag / "\n"
  + scaled_money / "0\\symbol " -- still a number, lest an earlier one be taken for the last
  + B(digit) * (any_of("{,}") + "," * P("\\!") * space ^ 0) / ","
  + B(digit) * space ^ 0 * "**" * space ^ 0 * #(P("-") ^ -1 * digit) / "^"
  + space ^ 1 / " "
  + (bullet + "\\\\") / "\n"
  + display_break / " "
  + B(digit + letter) * wrapper ^ 1 * (#(digit + letter) * Cc(" ") + Cc("")) / 1
  + (wrapper + environment + "\\!") / ""
  + touching_unit * letter / " %0"
  + unit_power / ""
  + formula
  + accented_letter / "a"
  + any_of("° ^\\circ ^{\\circ} \\degree") / " degrees "
  + Cs((superscript / SUPERSCRIPTS) ^ 1) / "^{%1}"
  + any_of("½ ⅓ ⅔ ¼ ¾") / FRACTIONS
  + (any_of("\\% ％ percent") + "per cent" * -letter) / "%%"
  + any_of("\\dfrac \\tfrac") / "\\frac"
  + any_of("\\times \\cdot × · ⋅") / "*"
  + any_of("\\approx \\Rightarrow \\rightarrow \\implies \\therefore ≈ ∴ -> =>") / "="
  + any_of("− – － \u{2010} \u{2011}") / "-"
  + any_of("⁄ ， ． ： ’") / PUNCTUATION
  + any_of("… \\ldots \\dots") / "..."
  + symbol / "\\symbol "

-- 5\text{cm} is "5 cm". Braces that hold more braces stay, as in \mathbf{\frac{1}{2}}.
local in_font = Cs((#letter * Cc(" ")) ^ -1 * (rewritten + (1 - S("{}"))) ^ 0)
local PLAIN = Cs((font * "{" * in_font * "}" / 1 + font / "" + rewritten + 1) ^ 0)

---@param text string
---@return string
function markup.plain(text)
  text = text:gsub(ITALICS, "%1"):gsub(UNDERSCORED, "%1")
  return (PLAIN:match(text):gsub("  +", " "))
end

return markup
