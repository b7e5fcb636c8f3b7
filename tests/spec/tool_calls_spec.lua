local json = require("rille.base.json")
local reasoning = require("rille.formats.chat.reasoning")
local tool_calls = require("rille.formats.chat.tool_calls").find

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

describe("each family's tool calls", function()
  local expected = json.read("tests/fixtures/tool_calls.json")

  local function xml(value)
    return "<tool_call>\n<function=f>\n<parameter=x>\n" .. value .. "\n</parameter>\n</function>\n</tool_call>"
  end

  -- Each writes a call of f whose x is a string with no quotes or backslashes in it.
  local WRITERS = { xml }
  for _, text in ipairs({
    '<|tool_call>call:f{x:<|"|>%s<|"|>}<tool_call|>',
    "<|tool_call_start|>[f(x='%s')]<|tool_call_end|>",
    '[TOOL_CALLS]f[ARGS]{"x": "%s"}',
    '[TOOL_CALLS] [{"name": "f", "arguments": {"x": "%s"}}]',
    '<|tool_call|>[{"name": "f", "arguments": {"x": "%s"}}]<|/tool_call|>',
  }) do
    table.insert(WRITERS, function(value)
      return text:format(value)
    end)
  end

  local function f(value)
    return { name = "f", arguments = { x = value } }
  end

  it("are what transformers reads in what the real templates write, and so is the answer", function()
    for _, case in ipairs(expected.replies) do
      assert.same(case.calls, tool_calls(case.text, case.starts_in_reasoning, expected.tools), case.template)
      if case.answer then
        assert.equal(case.answer, reasoning.after(case.text, case.starts_in_reasoning):match("%S.*"))
      end
    end
  end)

  it("are read or refused as transformers does where they are like Python", function()
    for _, case in ipairs(expected.pythonic) do
      assert.same(case.calls, tool_calls("<|tool_call_start|>" .. case.text .. "<|tool_call_end|>"), case.text)
    end
  end)

  it("have the types that transformers gives their parameters", function()
    for _, case in ipairs(expected.casts) do
      local tools = { { name = "f", parameters = { properties = { x = case.schema } } } }
      for i, text in ipairs(expected.values) do
        assert.same({ f(case.values[i]) }, tool_calls(xml(text), false, tools), json.encode(case.schema) .. text)
      end
    end
  end)

  it("may have an object parameter as Python prints it", function()
    local tools = { { name = "f", parameters = { properties = { x = { type = "object" } } } } }
    assert.same({ f({ a = { true, "b" } }) }, tool_calls(xml("{'a': [True, 'b']}"), false, tools))
  end)

  it("keep a parameter's indentation, and stay text where the schemas make no sense", function()
    assert.same({ f("  a\n\n") }, tool_calls(xml("  a\n\n")))
    local tools = json.decode('[null, "f", {"function": 1}, {"name": "f", "parameters": {"properties": {"x": null}}}]')
    assert.same({ f("1") }, tool_calls(xml("1"), false, tools))
  end)

  it("have the id that Mistral's models give them", function()
    assert.equal("a1b2c3d4e", tool_calls("[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}")[1].id)
    assert.equal("a1b2c3d4e", tool_calls('[TOOL_CALLS][{"name": "f", "id": "a1b2c3d4e"}]')[1].id)
  end)

  it("do not count inside any family's reasoning, and keep its tags inside an argument", function()
    for _, write in ipairs(WRITERS) do
      for _, tags in ipairs(reasoning.TAGS) do
        assert.same({ f("b") }, tool_calls(tags.opening .. write("a") .. tags.closing .. write("b")))
        assert.same({}, tool_calls(tags.opening .. write("a")))
        assert.same({}, tool_calls(write("a"), true))
        assert.same({ f("a"), f(tags.closing) }, tool_calls(write("a") .. write(tags.closing)))
      end
    end
  end)

  it("are whole or absent wherever the reply is cut", function()
    for _, write in ipairs(WRITERS) do
      local text = write("abc")
      for length = 0, #text do
        assert.same(f("abc"), tool_calls(text:sub(1, length))[1] or f("abc"))
      end
      assert.same({}, tool_calls(text:match("^.*abc")))
    end
  end)

  it("leave out what is malformed, and only that", function()
    for _, text in ipairs({
      "<tool_call><function=f><parameter=x>1</function></tool_call>",
      "<tool_call><function=f>x=1</function></tool_call>",
      "<|tool_call>call:f{x:bare}<tool_call|>",
      "<|tool_call>call:f{x:1.2.3}<tool_call|>",
      "<|tool_call>call:f[1]<tool_call|>",
      '<|tool_call>call:f{x:<|"|>\255<|"|>}<tool_call|>',
      "<|tool_call>call:f{x:" .. ("["):rep(1e4) .. ("]"):rep(1e4) .. "}<tool_call|>",
      "[TOOL_CALLS]f[ARGS][1]",
      "[TOOL_CALLS]f[ARGS]{x}",
      "[TOOL_CALLS]f[ARGS]",
      '[TOOL_CALLS][ARGS]{"x": 1}',
    }) do
      for _, write in ipairs(WRITERS) do
        assert.same({ f("a") }, tool_calls(text .. write("a")), text:sub(1, 80))
      end
    end
  end)

  -- At this length, time that grew with its square would be minutes.
  it("are found after any number of unfinished ones", function()
    for _, write in ipairs(WRITERS) do
      local text = write("a")
      for _, piece in ipairs({ text:match("^.-f"), text:match("^.*x"), (write("#"):match("^[^#]*")) }) do
        local calls = tool_calls(piece:rep(20000) .. "\n" .. xml("b"))
        assert.same(f("b"), calls[#calls], piece)
      end
    end
    assert.same({ f("b") }, tool_calls(("[TOOL_CALLS]f[ARGS]{"):rep(30000) .. xml("b")))
  end)
end)
