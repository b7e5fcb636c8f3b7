local json = require("rille.base.json")
local tool_calls = require("rille.formats.chat.tool_calls")

describe("tool calls", function()
  local ADD = '{"name": "add", "arguments": {"x": 1}}'
  local FIND = '{"name": "find", "parameters": {"y": "z"}}'
  local add = { name = "add", arguments = { x = 1 } }
  local find = { name = "find", arguments = { y = "z" } }

  local function tagged(call)
    return "<tool_call>\n" .. call .. "\n</tool_call>"
  end

  it("are found between tags, of which a closing one may be missing", function()
    assert.same({ add, find }, tool_calls("So " .. tagged(ADD) .. " and " .. tagged(FIND) .. " Done."))
    assert.same({ add, find }, tool_calls(tagged(ADD) .. "<tool_call>" .. FIND .. "\n"))
    assert.same({ add, find }, tool_calls("<tool_call>" .. ADD .. "<tool_call>" .. FIND))
  end)

  it("are found as Llama writes them", function()
    assert.same({ find }, tool_calls(" " .. FIND .. "\n"))
    assert.same({ find, add }, tool_calls(FIND .. "; " .. ADD))
    assert.same({ find, add }, tool_calls(FIND .. "\n" .. ADD .. ";"))
    assert.same({ find, add }, tool_calls("I will look.<|python_tag|>" .. FIND .. ";" .. ADD .. "<|eom_id|>"))
    assert.same({ find }, tool_calls('{"type": "function", "name": "find", "parameters": {"y": "z"}}'))
    assert.same({ find }, tool_calls(FIND .. '; {"name": "cut o'))
  end)

  it("are not answers that have a name, schemas, or objects that prose quotes", function()
    for _, text in ipairs({
      '{"name": "Alice"}',
      '{"name": "Alice", "age": 31}; {"name": "Bob"}',
      '{"name": "add", "description": "Adds.", "parameters": {"type": "object"}}',
      "You could send " .. ADD,
      ADD .. " is what a call looks like.",
      "Write <tool_call>" .. ADD .. " and then close the tag.",
    }) do
      assert.same({}, tool_calls(text), text)
    end
  end)

  it("do not count inside reasoning", function()
    assert.same({ find }, tool_calls("<think>" .. tagged(ADD) .. "</think>" .. tagged(FIND)))
    assert.same({ find }, tool_calls("<think>" .. ADD .. "</think>\n\n" .. FIND))
    assert.same({}, tool_calls("<think>Perhaps " .. tagged(ADD)))
    assert.same({ add, find }, tool_calls(tagged(ADD) .. "<think>one more</think>" .. tagged(FIND)))
  end)

  it("do not count inside reasoning that the prompt opened", function()
    assert.same({ find }, tool_calls(tagged(ADD) .. "</think>" .. tagged(FIND), true))
    assert.same({ find }, tool_calls(tagged(ADD) .. "</think>" .. tagged(FIND)))
    assert.same({}, tool_calls(tagged(ADD), true))
    assert.same({}, tool_calls(FIND, true))
  end)

  it("are not lost after a mention of the tag", function()
    assert.same({ add }, tool_calls("<think>I need a <tool_call> here.</think>" .. tagged(ADD)))
    assert.same({ add }, tool_calls('<think><tool_call>{"name": "a</think>' .. tagged(ADD)))
    assert.same({ add }, tool_calls("I use <tool_call> tags, or <tool_call></tool_call>: " .. tagged(ADD)))
  end)

  it("are not lost after a <think> in prose, unless it is closed", function()
    assert.same({ add }, tool_calls("I will not use <think> here. " .. tagged(ADD)))
    assert.same({ add }, tool_calls("<think>No.</think>I skip `<think>`.\n" .. tagged(ADD)))
    assert.same({ add, find }, tool_calls(tagged(ADD) .. "So <think>" .. tagged(ADD) .. "</think>" .. tagged(FIND)))
    assert.same({}, tool_calls("Well.\n  <think>Perhaps " .. tagged(ADD)))
    assert.same({}, tool_calls("<think>I am in <think> now. " .. tagged(ADD)))
    assert.same({ add }, tool_calls(tagged(ADD) .. " <think>Perhaps " .. tagged(FIND)))
  end)

  it("never lose arguments that stand under another key", function()
    assert.same({ add }, tool_calls(tagged('{"name": "add", "args": {"x": 1}}')))
    assert.same({ add }, tool_calls(tagged('{"name": "add", "arguments": {"x": 1}, "why": "to add"}')))
    for _, rest in ipairs({ '"input": {"x": 1}', '"x": 1', '"arguments": null, "params": {"x": 1}' }) do
      assert.same({}, tool_calls(tagged('{"name": "add", ' .. rest .. "}")), rest)
    end
  end)

  it("keep tags, braces and semicolons that are inside an argument", function()
    for _, note in ipairs({ "</tool_call>", "<tool_call>", "</think>", "<think>", '}; {"', "\\", tagged(ADD) }) do
      local call = { name = "write", arguments = { note = note } }
      local text = json.encode(call)
      assert.same({ add, call, find }, tool_calls(tagged(ADD) .. tagged(text) .. tagged(FIND)), note)
      assert.same({ call }, tool_calls("Well.</think>" .. tagged(text), true), note)
      assert.same({ call, find }, tool_calls(text .. "; " .. FIND), note)
    end
  end)

  it("may have their arguments as a JSON string, or have none", function()
    assert.same({ add }, tool_calls(tagged('{"name": "add", "arguments": "{\\"x\\": 1}"}')))
    for _, call in ipairs({ '{"name": "now"}', '{"name": "now", "arguments": null}' }) do
      assert.equal("{}", json.encode(tool_calls(tagged(call))[1].arguments))
    end
  end)

  it("leave out what is malformed, and only that", function()
    local malformed = { "", "{", '{"', "null", "[1]", '{"name": 1}', "os.exit()", "{'name': 'a'}" }
    for _, arguments in ipairs({ "[1]", "false", '"x"', '"[1]"', '"null"' }) do
      table.insert(malformed, '{"name": "a", "arguments": ' .. arguments .. "}")
    end
    for _, call in ipairs(malformed) do
      assert.same({ add }, tool_calls(tagged(call) .. tagged(ADD)), call)
    end
  end)

  -- At this length, time that grew with its square would be minutes.
  it("are found after any amount of rubbish", function()
    for _, piece in ipairs({ "{", " ", "a <think>", "<tool_call>{", '<tool_call>{"', '<tool_call>{\\"' }) do
      assert.same({ add }, tool_calls(piece:rep(100000) .. tagged(ADD)), piece)
    end
  end)
end)
