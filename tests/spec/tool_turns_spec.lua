-- Episodes on templates that do with tools what real ones do. compare_episodes.py plays them on the real ones.
local chats = require("support.chats")
local reasoning = require("rille.formats.chat.reasoning")
local refuses = require("support.refuses")
local rille = require("rille")
local scripted = require("support.scripted")

local json = rille.json
local ASK = { role = "user", content = "u" }
local END = 2

-- As Gemma 4: results stand inside the model's turn, under their calls' names, and only after a call.
local INSIDE_TURN = [[
{%- for m in messages if m.role != "tool" -%}
  {{ "<|im_start|>" ~ m.role ~ " " }}{{ m.content.split("<channel|>")[-1] }}
  {%- for call in m.tool_calls or [] -%}
    <|tool_call>call:{{ call.function.name }}{a:<|"|>{{ call.function.arguments.a }}<|"|>}<tool_call|>
  {%- endfor -%}
  {%- for result in messages if m.tool_calls and result.role == "tool" -%}
    {%- set call = m.tool_calls | selectattr("id", "equalto", result.tool_call_id) | first -%}
    <|tool_response>{{ call.function.name }}={{ result.content }}<tool_response|>
  {%- else -%}
    {{ "<|tool_response>" if m.tool_calls else "<|im_end|>" }}
  {%- endfor -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{ "<|channel>thought\n" if messages[-1].role == "tool" else "<|im_start|>assistant " }}
{%- endif -%}]]

-- As Gemma 4 too: the words beside a call follow its result and close the turn, and the next answer opens none.
local MOVES_WORDS = [[
{%- for m in messages if m.role != "tool" -%}
  {{ "<|im_start|>" ~ m.role ~ " " if not (loop.index0 and loop.previtem.tool_calls) }}
  {%- set results = messages | selectattr("role", "equalto", "tool") | list if m.tool_calls else [] -%}
  {%- for call in m.tool_calls or [] %}<|tool_call>{{ call.function.name }}{{ call.function.arguments.a }}{% endfor -%}
  {%- for result in results %}<|tool_response>{{ m.tool_calls[0].function.name }}={{ result.content }};{% endfor -%}
  {{ m.content }}{{ "<|tool_response>" if m.tool_calls and not results else "<|im_end|>" if m.content }}
{%- endfor -%}
{{ "<|im_start|>assistant " if add_generation_prompt and messages[-1].role != "tool" }}]]

-- As Mistral's: a result has its call's id, of nine characters.
local WITH_IDS = [[
{%- for m in messages -%}
  {%- if m.role == "tool" -%}
    {{ raise_exception("a bad id") if m.tool_call_id | length != 9 }}[{{ m.tool_call_id }}={{ m.content }}]
  {%- elif m.role == "user" -%}
    {{ " Q: " ~ m.content ~ " A: " }}
  {%- else -%}
    {{ m.content }}{{ "[TOOL_CALLS]" ~ m.tool_calls | map(attribute="function") | list | tojson if m.tool_calls }}
    {{- "<|im_end|>" }}
  {%- endif -%}
{%- endfor -%}{# It knows [THINK]. #}]]

-- As Phi-4-mini's: schemas are a field of the system message.
local SYSTEM_TOOLS = [[
{%- for m in messages -%}
  <|im_start|>{{ m.role }} {{ m.content }}{{ m.tools }}<|im_end|>{{ "\n" }}
{%- endfor -%}]]

-- stylua: ignore
local SPECIAL = {
  "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<tool_response|>", "<|channel>", "<channel|>",
  "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|tool_call_start|>", "<|tool_call_end|>",
  "<|tool_call|>", "<|/tool_call|>", "<|python_tag|>",
}

local function tokenizer_with(template, edit_tokenizer)
  return rille.tokenizer.load(chats.model(template, {
    ["tokenizer.json"] = edit_tokenizer,
    ["tokenizer_config.json"] = function(config)
      config.additional_special_tokens = SPECIAL
    end,
  }))
end

local function result(content, name)
  return { role = "tool", content = content, name = name }
end

-- The model's reply, the ids that the messages add after it, and its next reply.
local function play(tokenizer, text, messages, conversation)
  local turns = { { ids = tokenizer:encode(text), messages = messages }, { ids = tokenizer:encode("7<|im_end|>") } }
  local first, second = unpack(scripted.play(tokenizer, { END }, conversation or { messages = { ASK } }, turns))
  return first.reply, { unpack(second.context, #first.context + #first.reply.tokens + 1) }, second.reply
end

local function added(tokenizer, text, messages)
  return tokenizer:decode((select(2, play(tokenizer, text, messages))))
end

describe("a reply whose tags are special tokens", function()
  local tokenizer = tokenizer_with(chats.STRICT)

  it("keeps its calls and its reasoning", function()
    for _, text in ipairs({
      '<|channel>thought\nr<channel|><|tool_call>call:f{a:<|"|>1<|"|>}<tool_call|>',
      '[THINK]r[/THINK][TOOL_CALLS]f[CALL_ID]x[ARGS]{"a": "1"}',
      "So <|tool_call_start|>[f(a='1')]<|tool_call_end|> it is.",
      'So <|tool_call|>[{"name": "f", "arguments": {"a": "1"}}]<|/tool_call|>',
      'So <|python_tag|>{"name": "f", "parameters": {"a": "1"}}',
    }) do
      local reply = play(tokenizer, text .. "<|endoftext|><|im_end|>", {})
      assert.equal(text, reply.text)
      assert.same({ { name = "f", arguments = { a = "1" } } }, rille.rollout.tool_calls(reply))
    end
  end)

  it("has its arguments typed by the episode's tools", function()
    local tools = json.decode('[{"function": {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}}]')
    local text = "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>"
    local reply = play(tokenizer, text, {}, { messages = { ASK }, tools = tools })
    assert.equal(1, rille.rollout.tool_calls(reply)[1].arguments.a)
    assert.equal("1", rille.rollout.tool_calls(reply.text)[1].arguments.a)
  end)
end)

describe("results inside the model's turn", function()
  local tokenizer = tokenizer_with(INSIDE_TURN)
  local CALLS = "<|tool_call>call:f{}<tool_call|><|tool_call>call:g{}<tool_call|>"
  local REST = "f=1<tool_response|><|tool_response>g=2<tool_response|><|channel>thought\n"

  it("stop the model where the first begins, though its files do not name that token", function()
    local reply = play(tokenizer, CALLS .. "<|tool_response>made up<|im_end|>", {})
    assert.same({ CALLS, "stop" }, { reply.text, reply.finish })
  end)

  it("have their calls' names, and one opening each however the model has ended", function()
    local results = { result("1"), result("2") }
    assert.equal(REST, added(tokenizer, CALLS .. "<|tool_response>", results))
    assert.equal("<|tool_response>" .. REST, added(tokenizer, CALLS, results))
    assert.equal("<|tool_response>" .. REST, added(tokenizer, CALLS .. "<|im_end|>", results))
  end)

  it("are trained as an episode adds them, where the template moves the words beside a call behind them", function()
    local call = { id = "1", type = "function", ["function"] = { name = "f", arguments = { a = "1" } } }
    local answer = { role = "tool", content = "2", tool_call_id = "1" }
    local turns = { ASK, { role = "assistant", content = "Wait.", tool_calls = { call } }, answer }
    table.insert(turns, { role = "assistant", content = "So 2." })
    local trained = chats.trained({ messages = turns }, tokenizer_with(MOVES_WORDS))
    assert.equal("^user u$^assistant [<|tool_call>f1Wait.<|tool_response>]f=2;[So 2.$]", trained)
  end)

  it("may come in another order if they have names, and may answer a malformed call", function()
    assert.matches("g=2.*f=1", added(tokenizer, CALLS, { result("2", "g"), result("1") }))
    assert.matches("^unknown=no", added(tokenizer, "<|tool_call>call:f{<|tool_response>", { result("no") }))
  end)

  it("cannot close themselves", function()
    local _, ids = play(tokenizer, CALLS, { result("<tool_response|>") })
    assert.equal(1, chats.count(ids, tokenizer:token_id("<tool_response|>")))
  end)

  it("leave the model inside the reasoning that the template opens after them", function()
    local first, _, second = play(tokenizer, CALLS, { result("1") })
    assert.is_nil(first.starts_in_reasoning)
    assert.equal("", reasoning.after(second.text, second.starts_in_reasoning))
  end)
end)

describe("results that need an id", function()
  local tokenizer = tokenizer_with(WITH_IDS)

  local function calling(first_id, second_id)
    return ('[TOOL_CALLS][{"name": "f", "id": "%s"}, {"name": "f", "id": "%s"}]<|im_end|>'):format(first_id, second_id)
  end

  it("get their calls', or a valid one", function()
    local results = { result("1"), result("2") }
    assert.equal("[aaaaaaaa1=1][aaaaaaaa2=2]", added(tokenizer, calling("aaaaaaaa1", "aaaaaaaa2"), results))
    assert.equal("[call00001=1][call00002=2]", added(tokenizer, calling("short", "has space"), results))
    assert.equal("<|im_end|>[call00001=1][call00002=2]", added(tokenizer, "no call", results))
  end)

  it("keep their own", function()
    local results = { { role = "tool", content = "2", tool_call_id = "aaaaaaaa2" }, result("1") }
    assert.equal("[aaaaaaaa2=2][aaaaaaaa1=1]", added(tokenizer, calling("aaaaaaaa1", "aaaaaaaa2"), results))
    results[1].tool_call_id = "short"
    refuses("a bad id", added, tokenizer, "a", results)
  end)
end)

describe("a message after an end token that takes the white space behind it", function()
  it("has the ids that it has in the whole conversation", function()
    local tokenizer = tokenizer_with(SYSTEM_TOOLS, function(file)
      file.added_tokens[END + 1].rstrip = true
    end)
    local _, ids = play(tokenizer, "a<|im_end|>", { ASK })
    local whole = tokenizer:encode_chat({ ASK, { role = "assistant", content = "a" }, ASK })
    assert.equal("<|im_start|>user u<|im_end|>", tokenizer:decode(ids))
    assert.same({ END, unpack(ids) }, { unpack(whole, #whole - #ids) })
  end)
end)

describe("tool schemas", function()
  it("go into the system message where the template looks for them there", function()
    local tokenizer, tools = tokenizer_with(SYSTEM_TOOLS), { { type = "function", ["function"] = { name = "f" } } }
    local row = { prompt = "u", tools = tools }
    assert.equal('^system [{"name": "f"}]$ ^user u$ ', chats.asked(row, tokenizer))
    assert.equal('^system s[{"name": "f"}]$ ^user u$ ', chats.asked(row, tokenizer, { system = "s" }))
    assert.equal("^user u$ ", chats.asked({ prompt = "u" }, tokenizer))
  end)
end)

describe("reasoning that the template would drop", function()
  local function trained(template, turn)
    return chats.trained({ messages = { ASK, turn } }, tokenizer_with(template))
  end

  it("is trained between the template's own tags", function()
    local apart = { role = "assistant", content = "a", reasoning_content = "r" }
    local inline = { role = "assistant", content = "<|channel>thought\nr\n<channel|>a" }
    assert.equal(" Q: u A: [[THINK]r[/THINK]a$]", trained(WITH_IDS, apart))
    assert.equal("^user u$^assistant [<|channel>thought r <channel|>a$]", trained(INSIDE_TURN, apart))
    assert.equal("^user u$^assistant [<|channel>thought r <channel|>a$]", trained(INSIDE_TURN, inline))
  end)
end)
