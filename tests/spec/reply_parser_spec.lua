local ReplyParser = require("rille.formats.chat.reply_parser")
local reasoning = require("rille.formats.chat.reasoning")
local tables = require("rille.base.tables")

local THINK, GEMMA = reasoning.TAGS[1], reasoning.TAGS[3]
local CALL = '<tool_call>\n{"name": "add", "arguments": {"x": "</think>"}}\n</tool_call>'

local function parse(case, size)
  local parser, thought, words = ReplyParser.new(case.tags, case.inside, case.tools), "", ""
  for at = 1, #case[1], size do
    local more_thought, more_words = parser:feed(case[1]:sub(at, at + size - 1), at + size > #case[1])
    thought, words = thought .. more_thought, words .. more_words
  end
  return { thought, words, tables.pluck(parser.calls, "name") }
end

describe("a reply is taken apart alike in pieces of any size", function()
  for name, case in pairs({
    ["plain words, as they are"] = { " <think>a</think> " .. CALL, "", " <think>a</think> " .. CALL, {} },
    ["reasoning"] = { "\n<think>\na < b\n\nc\n</think>\n\nyes \n", "a < b\n\nc", "yes \n", {}, tags = THINK },
    ["reasoning that the prompt opened"] = { "\nhm</think>no", "hm", "no", {}, tags = THINK, inside = true },
    ["reasoning that is cut off"] = { "<think>hm </thi", "hm </thi", "", {}, tags = THINK },
    ["words that start like a tag"] = { "<thin ice <think>", "", "<thin ice <think>", {}, tags = THINK },
    ["Gemma's reasoning"] = { "<|channel>thought\nhm<channel|>yes", "hm", "yes", {}, tags = GEMMA },
    ["words and calls"] = { "I add. \n" .. CALL .. "\n" .. CALL, "", "I add.", { "add", "add" }, tools = {} },
    ["a call after reasoning"] = { "<think>hm</think>\n" .. CALL, "hm", "", { "add" }, tags = THINK, tools = {} },
    ["a malformed call"] = { "a <tool_call>{oops", "", "a <tool_call>{oops", {}, tools = {} },
    ["a call with no tag"] = { '{"name": "add", "parameters": {}}', "", "", { "add" }, tools = {} },
    ["an answer in JSON"] = { '{"name": "Ann"} ', "", '{"name": "Ann"} ', {}, tools = {} },
    ["a bracket and then a call"] = { "[1] says: " .. CALL, "", "[1] says:", { "add" }, tools = {} },
    ["words that end like a tag"] = { "a [TOOL", "", "a [TOOL", {}, tools = {} },
  }) do
    it(name, function()
      for size = 1, #case[1] do
        assert.same({ case[2], case[3], case[4] }, parse(case, size))
      end
    end)
  end
end)
