--- Rewrites LaTeX, Markdown and typography in one plain spelling, so that the grammar of numbers can be small. What is
--- not known to leave a value as it is, such as \sqrt, stays or becomes a command, and no number may touch one.
local lpeg = require("lpeg")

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
local group_separator = B(digit) * space * #(digit * digit * digit * -(digit + "/"))

-- These part a word from the number after it, and are otherwise as if not there: -\$6.
local wrapper = any_of("$ \\$ € £ ¥ ₹ *** ** __ ` & \\( \\) \\[ \\] \\left \\right \\displaystyle \\boxed \\fbox")
local environment = (P("\\begin{") + "\\end{") * (P("align") + "equation" + "gather") * (letter + "*") ^ 0 * "}"
local font = any_of("\\text \\textrm \\textbf \\textit \\mathrm \\mathbf \\mathit \\boldsymbol \\mbox \\underline")

-- A list's bullet is no sign, but a formula has no bullets.
local bullet = "\n" * space ^ 0 * S("-+*") * " "
local display_break = (P("\\[") + "$$") * space ^ 0 * "\n"

-- Stars that hug a phrase and touch nothing outside it do not multiply.
local ITALICS = "%f[%w*)]%*([^%s*][^*\n]*)%f[%s*]%*%f[^%w*(]"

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

-- Other letters that touch a number, as in 2x or 5k, change its value.
local short_unit = any_of("kg mg km cm mm ml mL ft lb lbs oz mph hr hrs min sec")
local unit_power = (B(letter * letter) + B(S(" {/") * S("ms")) + B(letter * "}"))
  * (any_of("² ³ ^2 ^3 ^{2} ^{3}") * -(digit + superscript))

local rewritten = group_separator / ","
  + B(digit) * (any_of("{,}") + "," * P("\\!") * space ^ 0) / ","
  + B(digit) * space ^ 0 * "**" * space ^ 0 * #(P("-") ^ -1 * digit) / "^"
  + space ^ 1 / " "
  + (bullet + "\\\\") / "\n"
  + display_break / " "
  + B(digit + letter) * wrapper ^ 1 * (#(digit + letter) * Cc(" ") + Cc("")) / 1
  + (wrapper + environment + "\\!") / ""
  + B(digit) * short_unit / " %0"
  + unit_power / ""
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
return function(text)
  text = text:gsub(ITALICS, "%1")
  return (PLAIN:match(text):gsub("  +", " "))
end
