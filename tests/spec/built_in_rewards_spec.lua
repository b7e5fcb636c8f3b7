local data = require("rille.formats.data")
local files = require("support.files")
local json = require("rille.base.json")
local numbers = require("rille.tasks.text.rewards.numeric")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rewards = require("rille.train.rewards")
local text_rewards = require("rille.tasks.text.rewards")

-- The answer is JSON, so that numbers arrive as they would from a file.
local function score_json(name, text, answer, starts_in_reasoning)
  local row = json.decode('{"answer": ' .. answer .. "}")
  local reward = rewards.load(text_rewards, { name }, "answer")(data.from_list({ row }, "list"))[1]
  return reward.score({ text = text, row = row, starts_in_reasoning = starts_in_reasoning })
end

local function score(name, text, answer, starts_in_reasoning)
  return score_json(name, text, json.encode(answer), starts_in_reasoning)
end

-- The reply earns 1 for the answer, if there is one, and 0 for any other run of its digits.
local function assert_reads(answer, text)
  if answer then
    assert.equal(1, score("number", text, answer), text)
  end
  for digits in text:gmatch("%d+") do
    for _, part in ipairs({ digits, "-" .. digits }) do
      if tonumber(part) ~= tonumber(answer or "") then
        assert.equal(0, score("number", text, part), text .. " as " .. part)
      end
    end
  end
end

describe("the reward number", function()
  it("reads a value whole, wherever it stands", function()
    for answer, spellings in pairs({
      ["7250"] = {
        "7,250",
        "7{,}250",
        "7\\text{,}250",
        "7,\\!250",
        "7\\,250",
        "7 250",
        "7\u{202f}250",
        "07250",
        "+7250.00",
        "€7,250",
      },
      ["-6"] = {
        "-\\$6",
        "-$6",
        "$-6$",
        "−6",
        "**-6**",
        "***-6***",
        "*-6*",
        "\\(-6\\)",
        "-12/2",
        "-\\textbf{6}",
        "*-$6 each*",
        "\\mathbf{-6}",
        "negative 6",
        "Negative 6",
        "NEGATIVE $6",
        "_-6_",
      },
      ["0.5"] = { ".5", "2/4", "1 / 2", "\\frac12", "\\dfrac{3}{6}", "\\tfrac 1{2}", "\\frac{1.5}{3}", "½", "5E-1" },
      ["-0.75"] = { "-\\frac{3}{4}", "\\frac{-3}{4}", "3/-4", "-\\frac{-3}{-4}", "\\mathbf{-\\frac{3}{4}}" },
      ["-2.5"] = { "-2 1/2", "-2\\frac{1}{2}", "-2 \\dfrac12", "-2½", "-2 and 1/2" },
      ["2500"] = { "2.5e3", "25e+02", "2.5 \\times 10^{3}", "2.5\\cdot10^3", "2.5 x 10^3", "2.5×10³", "2.5 thousand" },
      ["0.001"] = { "10^{-3}", "10⁻³", "1e-03", "0.1\\%" },
      ["5000000"] = { "5 million", "\\$5\\text{ million}", "5 Million dollars", "5,000,000" },
      ["18"] = { "18 eggs", "18\\text{ cm}^2", "18 \\, \\mathrm{m/s^2}", "18kg", "18 m²", "$18/hour", "18^\\circ" },
      ["4"] = { "4~\\text{N}", "\\text{4}", "\\textbf{4 cats}", "4°C" },
    }) do
      for _, spelling in ipairs(spellings) do
        for _, frame in ipairs({ "%s", "Of 99, it is %s.", "\\boxed{%s} of 99", "99\n#### %s", "<a>%s</a>" }) do
          assert_reads(answer, frame:format(spelling))
        end
        assert.equal(1, score("number", answer, spelling), spelling)
      end
    end
  end)

  it("never takes a part for the whole, in a reply or in an answer", function()
    for text in
      ([[
      3\sqrt{7} | \sqrt7 | \sqrt[3]{8} | √7 | sqrt(7) | the square root of 7 | 2\pi | 2π | 2 pi
      9:00 | 3 : 5 | 1.2.3 | 3,5 | 1,2,3 | 0,500 | 1234,567 | 1.250,50 | 12 34 | 5'11 | 2024-01-15 | 1/2/3 | (3, 5)
      2^3 | 2^{3} | 2**3 | 2³ | e^2 | 2^x | x_1 | x+1 | 1+x | 1 - p | x - 1 | x -1 | 1/n | 10-4 | 3 + 4 | 3 x 4 | 2–3
      3 \times 4 | 8 ÷ 2 | 2(3) | (1+2)-3 | -(5) | --5 | \pm 5 | ±5 | x > 5 | \log 2 | 3 times 4 | 3 out of 4 | 2x | 2 y
      5k | 5万 | 3 dozen | 2 thirds | 4 squared | 2 and a half | 2 hundred thousand | 2nd | B2 | 0x1F | 1/0 | #DIV/0!
      0.333... | 0.\overline{3} | 2 5/3 | \frac123 | 2⅕ | 10^3.5 | 1e1234567890123456789
      x>5 | x<5 | x>=5 | x <5 | 5<x | 0<x and x>5 | 1 half | 1\text{ third} | 3 sixteenths | 3 quarters of it
      5\text{ times six} | six times 5 | 5 over two | 5 point five | 5 divided by x | 5 to the power of two | 2 x-y
      5K | 5M | 5B | $5m | £5.5 m | \$5\text{K} | 5m dollars | 1990s | 5 less than x | 5 millones | 1 quarter
      20% of 50 | 1/6 of 24 | 7 mod 3 | 7 % 3 | 3 plus x | 9：00 | 1’000 | \{3, 5\} | \frac{\pi}{2} | \frac{2}{x}
    ]]):gmatch("[^|\n ][^|\n]*")
    do
      for _, frame in ipairs({ "%s", "So we get %s", "\\boxed{%s}", "#### %s" }) do
        assert_reads(nil, frame:format(text))
      end
      refuses("is not one value", score, "number", "1", text)
    end
    for _, box in ipairs({ "3, 5", "5!", "2 ab", "3 \\text{ or } 5", "x=3, y=5", "2x = 10", "\\text{none}" }) do
      assert_reads(nil, "7 \\boxed{" .. box .. "} 8")
    end
  end)

  it("drops a unit, however it is written", function()
    for unit in
      ([[
      18 GB | 18GB | 18\text{ kW} | 18 Hz | 18 ms | 18\text{ K} | 18 sq. ft. | 18 años | 18 días | 18m | 18kg | 18km/h
      18 cm2 | 18cm2 | 18 cm^2 | 18 m² | 18m² | 18 m3 | 18 g of CO2 | 18\text{ g of CO}_2 | 18 mol H2O | 18 L of O2
      18 t-shirts | 18 T-shirts | 18 e-mails | 18 quarters | 18 third graders | 18 five-dollar bills | 18 times a day
    ]]):gmatch("[^|\n ][^|\n]*[^|\n ]")
    do
      for _, frame in ipairs({ "%s", "Of 99, it is %s.", "\\boxed{%s} of 99", "99\n#### %s" }) do
        assert_reads("18", frame:format(unit))
      end
      assert.equal(1, score("number", "18", unit), unit)
    end
    assert_reads("18", "It is $18 m$, or $18 a dozen.")
  end)

  it("reads what a name or a sum in a box comes to", function()
    for _, left in ipairs({
      "9 \\times 2 =",
      "\\text{Total cost} =",
      "x_1 =",
      "P(A) =",
      "x_{12}=",
      "y = 36 \\div 2 =",
      "\\text{Sum: }",
    }) do
      assert_reads("18", "\\boxed{" .. left .. " 18}")
    end
    for _, left in ipairs({
      "x^2 =",
      "x + 1 =",
      "\\log x =",
      "log x =",
      "x = 3 \\text{ or } x =",
      "x >=",
      "x !=",
      "3:",
    }) do
      assert_reads(nil, "\\boxed{" .. left .. " 18}")
    end
  end)

  it("tells punctuation from signs", function()
    for _, text in ipairs({
      "**Answer** - 18",
      "Answer – 18",
      "**Total:** - $18",
      "_18_",
      "> 18",
      "<18>",
      "18<|im_end|>",
    }) do
      assert_reads("18", text)
    end
    assert_reads("-18", "**Answer** -18")
    assert_reads(nil, "It is price - 18")
    assert_reads(nil, "**x** - 18")
  end)

  it("does not join a label's number to the next", function()
    for _, text in ipairs({ "Day 5 100", "on day 5 100 came", "5\t100", "5 100,000" }) do
      assert_reads(nil, text)
      assert.equal(0, score("number", text, "5100"), text)
    end
    assert_reads("5000", "She has 5 000 eggs")
  end)

  it("tells a Markdown heading from a line that gives the answer", function()
    for _, text in ipairs({
      "#### 2 steps to solve\nThe answer is 18",
      "#### 3 key facts\nShe has 18.",
      "#### 2 steps\nThe answer is 18",
      "#### 2 steps\nAdd 9 and 9.\n#### 18\nThat is 1 way.",
      "#### 1.\nAdd them.\n#### 2.\nShe has 18.",
      "#### 3 key facts\nAdd 9.\n#### 18 eggs\n",
      "Add 9.\n#### 18 Dollars",
      "Add 9.\n#### 18.",
      "#### 18 eggs\nI hope that helps.",
      "#### 18\nThat took 2 steps.",
      "#### 18 kg\nThat took 2 steps.",
      "9 + 9 = 18 #### 18 eggs\nThat took 2 steps.",
    }) do
      assert_reads("18", text)
    end
    for _, text in ipairs({
      "#### 18 eggs\nThat took 2 steps.",
      "#### 18.\nThat took 2.",
      "#### 2 days\n#### 3 days",
    }) do
      assert_reads(nil, text)
    end
  end)

  it("refuses an answer that is a time, a date or a name", function()
    for _, answer in ipairs({
      "9 am",
      "9PM",
      "9 a.m.",
      "9 o'clock",
      "3 March",
      "3 march",
      "7 Main Street",
      "#### 9 pm",
    }) do
      refuses("is not one value", score, "number", "9", answer)
    end
    assert.equal(1, score("number", "She leaves at 9 am.", "9"))
  end)

  it("compares exactly", function()
    assert.equal(0, score("number", "0.33", "1/3"))
    assert.equal(0, score("number", "0.33333333333333333333", "1/3"))
    assert.equal(1, score("number", "-0.0", "0"))
    assert.equal(1, score_json("number", "9,007,199,254,740,993", "9007199254740993"))
    assert.equal(0, score_json("number", "9007199254740992", "9007199254740993"))
    assert.equal(1, score_json("number", "0.00001", "1e-05"))
    assert.equal(1, score("number", "10e999999998", "1e999999999"))
    assert.equal(0, score("number", "1e999999998", "1e999999999"))
    assert.equal(0, score("number", "1e-999999999", "0"))
  end)

  it("finds two fractions equal just when integer arithmetic does", function()
    for a = -6, 12 do
      for b = 1, 12 do
        for _, other in ipairs({ { 2, 3 }, { -1, 2 }, { 10, 1 }, { 0, 7 }, { 1, 10 } }) do
          local c, d = other[1] * 987654321, other[2] * 987654321
          local reply = ("\\frac{%d}{%d}"):format(a, b)
          assert.equal(a * d == b * c and 1 or 0, score("number", reply, ("%.0f/%.0f"):format(c, d)), reply)
        end
      end
    end
  end)

  it("takes 50% for 0.5 and for 50, but 0.5% only for 0.005", function()
    for _, case in ipairs({
      { "50%", "0.5", 1 },
      { "50 percent", "50", 1 },
      { "12.5\\%", "12.5", 1 },
      { "33 1/3%", "1/3", 1 },
      { "0.5%", "0.005", 1 },
      { "0.5%", "0.5", 0 },
      { "50%", "5000", 0 },
      { "50%", "5000%", 0 },
      { "50%", "0.5%", 0 },
    }) do
      assert.equal(case[3], score("number", case[1], case[2]), case[1])
      assert.equal(case[3], score("number", case[2], case[1]), case[1])
    end
  end)

  it("takes the last box, else the first line of #### and a number, else the last number", function()
    for _, text in ipairs({
      "\\boxed{5}, no: \\boxed{72}\n#### 6\n7",
      "\\boxed{72}, in \\boxed{} as asked",
      "#### 72\nQuestion: 3 + 4?\n#### 7",
      "8 * 9 = 72 #### 72\r\nThat took 2 steps.",
      "#### 1. First step\n#### Step 2\n#### 3 Ways to check\n#### 4) Sum\n#### 72\n5",
      "#### 1. First step\nIt is 72.",
      "#### Cost = 5\n#### x = 72",
      "\\boxed{x = 72} of 99",
      "7, or maybe 72!",
      "We are done.72",
      "8 * 9 = <<8*9=72>>72",
      "Totals:\n- 5\n- 72 eggs",
      "She is a 72-year-old (I think).",
      "Step 3: 72 (in all)",
      '{"answer": 72}',
      "*The answer is 72*",
      "答案是72。",
    }) do
      assert_reads("72", text)
    end
    assert_reads(nil, "\\boxed{5}, no: \\boxed{72")
    assert_reads(nil, "It is |-5|")
    assert_reads(nil, "\\[\n- 5\n\\]")
    assert.equal(0, score("number", "seven", "7"))
  end)

  it("reads the end of a worked solution as the answer", function()
    assert.equal(1, score("number", "3 and 4 make 7.", "3 + 4 = <<3+4=7>>7\n#### 7\n"))
    assert.equal(1, score("number", "It costs $1,250.50", "#### 1,250.5"))
    assert.equal(1, score("number", "0.625", "#### 1. Add\nOf 8, 5 are red: $\\boxed{\\frac{5}{8}}$. See 2."))
    for _, answer in ipairs({ "seven", "", "It is 7", "At 8 + 1.\n#### 9:00", "So \\boxed{2\\pi}", true, { 7 } }) do
      refuses('finds no answer in "answer"', score, "number", "7", answer)
    end
  end)

  it("stops a run before its first step at an answer that is no value", function()
    local path = files.write("times.csv", "prompt,answer\na,1\nb,2\nc,3\nd,4\ne,5\nf,9:00\n")
    local child = recipes.run("grpo", { data = path, reward = "number" })
    assert.equal(1, child.status)
    assert.matches('times.csv:7: .*"9:00" is not one value.*%-%-reward exact', child.stderr)
    assert.is_nil((child.stdout .. child.stderr):find("step 1", 1, true))
  end)

  -- At this length, time that grew with its square would be minutes.
  it("gets through any amount of rubbish", function()
    local pieces = "{|9|0|1,|,111|1 |1/|\\frac{|\\boxed{|\\text{|\\text{a|####| |\\,"
      .. "|$|*|-|²|a|\n|1e9|*a |\n |\\left|_a |<a|C|$1|=|a "
    for piece in pieces:gmatch("[^|]+") do
      local rubbish = piece:rep(100000)
      for _, frame in ipairs({ "%s", "1%s.", "\\boxed{1 %s}", "#### 1 ab%s;" }) do
        assert.equal(0, score("number", frame:format(rubbish), "2/3"), piece)
      end
    end
  end)
end)

describe("the reward exact", function()
  it("compares text, and ignores only outer white space", function()
    assert.equal(1, score("exact", " New York\n", "New York"))
    assert.equal(0, score("exact", "new york", "New York"))
    assert.equal(0, score("exact", "7", "007"))
    assert.equal(0, score("exact", "31", "31.0"))
    refuses('finds no answer in "answer"', score, "exact", "", " ")
  end)

  it("compares a number in JSON by value", function()
    for _, text in ipairs({ "31", " 31.0\n", "3.1e1" }) do
      assert.equal(1, score_json("exact", text, "31.0"), text)
      assert.equal(1, score_json("exact", text, "31"), text)
    end
    for _, text in ipairs({ "31.5", "-31", "31%", "31 days", "It is 31", "0x1F", "" }) do
      assert.equal(0, score_json("exact", text, "31.0"), text)
    end
    assert.equal(1, score_json("exact", "0.1", "0.10"))
    assert.equal(0, score_json("exact", "9007199254740992", "9007199254740993"))
  end)
end)

describe("built-in rewards", function()
  it("look only at what follows reasoning", function()
    for _, name in ipairs({ "exact", "number" }) do
      assert.equal(1, score(name, "<think>\\boxed{5}\n#### 5\n</think>\n\n7", "7"))
      assert.equal(1, score(name, "\\boxed{5}</think>7", "7", true))
      assert.equal(1, score(name, "7", "<think>3 + 4</think>7"))
      assert.equal(0, score(name, "<think>7</think>I give up.", "7"))
      assert.equal(0, score(name, "<think>\\boxed{7}", "7"))
      assert.equal(0, score(name, "7", "7", true))
    end
  end)

  it("tell answers that are numbers from labels", function()
    for _, text in ipairs({ "025", "31.0", "2/3", "$18", "1e-05", "3 + 4 = 7\n#### 7", "So \\boxed{5\\text{ cm}}." }) do
      assert.is_true(numbers.is_number(text), text)
    end
    for _, text in ipairs({ "3 stars", "2nd", "B2", "1.2.3", "9:00", "18-25", "65+", "nan", "" }) do
      assert.is_false(numbers.is_number(text), text)
    end
  end)
end)

describe("an answer from a column of f32", function()
  it("is the decimal that was meant, and any other number stays as it is", function()
    for _, name in ipairs({ "number", "exact" }) do
      assert.equal(1, score_json(name, "0.1", "0.10000000149011612"))
      assert.equal(1, score_json(name, "-1234.56", "-1234.56005859375"))
      assert.equal(1, score_json(name, "0.0001220703125", "0.0001220703125"))
      assert.equal(0, score_json(name, "0.1", "0.10000000149"))
      assert.equal(0, score(name, "0.1", "0.10000000149011612"))
    end
  end)
end)
