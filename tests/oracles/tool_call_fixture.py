"""Writes tests/fixtures/tool_calls.json: replies as real chat templates write them, and what transformers reads there.

trl has no response template for Mistral, so there the calls are those that the chat template was given.
"""

import json
from pathlib import Path

from compare_conversations import Oracle
from compare_episodes import EPISODES, TOOLS, Script
from compare_templates import trl_templates
from conversations import Json
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.content_parsers import parse_content
from trl.chat_template_utils import add_response_schema, qwen3_5_template

PATH = Path(__file__).resolve().parent.parent / "fixtures" / "tool_calls.json"
TEMPLATES = ("gemma4_v10", "lfm2_2_5_v3", "mistral_medium_3_5", "qwen3", "qwen3_5_think")

SCHEMAS: list[Json] = [
    *({"type": kind} for kind in ("string", "integer", "number", "boolean", "array", "object")),
    {"type": ["integer", "null"]},
    {"type": "string", "nullable": True},
    {"anyOf": [{"type": "boolean"}, {"oneOf": [{"type": "number"}]}]},
    {},
]
VALUES = [
    "",
    "a b",
    "007",
    "1",
    "-2.0",
    "2.5e1",
    "0.5",
    "1e999",
    "nan",
    "0x10",
    "True",
    "None",
    "[1]",
    '{"a": 1}',
    "[1",
]

PYTHONIC = [
    "[]",
    " [ a.b-c ( x = -1.5e3 , y = [ True , None , false ] ) , d() ] ",
    r"""[f(s='it\'s "\u00e9"\n\\', t="a'b\"", d={'k': {"l": []}})]""",
    "[f(1)]",
    "[f(x=y)]",
    "[f(x=g(y=1))]",
    "[f(x=1+1)]",
    "[f(x=1,)]",
    "[f(x=Trueish)]",
    "[f(x={1: 2})]",
    r"[f(x='\d')]",
    "[f(x='a)]",
    "[f(x=1)] and more",
    "[__import__('os').system('true')]",
]


def replies(path: Path) -> list[Json]:
    oracle, cases = Oracle(path), []
    script = Script(oracle, EPISODES["two calls in a turn"], {"enable_thinking": True})
    for number in script.numbers:
        prompt, ids = script.text(script.messages[:number], True), script.reply(number)
        message = script.messages[number]
        if not path.name.startswith("mistral"):
            template = add_response_schema(oracle.tokenizer).response_template
            message = parse_response(oracle.tokenizer.decode(ids), template, prefix=prompt, tools=TOOLS)
        text = oracle.tokenizer.decode(ids[:-1])
        calls = [each["function"] for each in message.get("tool_calls", [])]
        if "<|tool_call_start|>" in text:  # trl's template reads False as a string
            calls = pythonic(text.partition("<|tool_call_start|>")[2].removesuffix("<|tool_call_end|>"))
        opens = prompt.rstrip().endswith(("<think>", "<|channel>thought"))
        case = {"template": path.stem, "text": text, "starts_in_reasoning": opens, "calls": calls}
        cases.append(case if calls else case | {"answer": message["content"].strip()})
    return cases


def pythonic(text: str) -> list[Json]:
    try:
        return parse_content(text, "python-call-list", {})
    except ValueError:
        return []


def cast(schema: Json, value: str) -> object:
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": schema}}}}]
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{value}\n</parameter>\n</function>\n</tool_call>"
    message = parse_response(text, qwen3_5_template, prefix="<|im_start|>assistant\n", tools=tools)
    return message["tool_calls"][0]["function"]["arguments"]["x"]


def main() -> None:
    paths = [path for path in trl_templates(everything=True) if path.stem in TEMPLATES]
    sections = {
        "tools": TOOLS,
        "replies": [case for path in paths for case in replies(path)],
        "pythonic": [{"text": text, "calls": pythonic(text)} for text in PYTHONIC],
        "values": VALUES,
        "casts": [{"schema": schema, "values": [cast(schema, value) for value in VALUES]} for schema in SCHEMAS],
    }
    parts = [
        f'"{name}": [\n' + ",\n".join(json.dumps(item, ensure_ascii=False) for item in items) + "\n]"
        for name, items in sections.items()
    ]
    PATH.write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    main()
