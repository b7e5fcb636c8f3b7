"""Writes tests/fixtures/templates/expected.json: what Jinja renders in transformers' environment, or null if it raises.

template_cases.txt holds a template on each line, under headings that start with "==". In it, ⏎ is a line feed and ␍ a
carriage return. The chat templates beside expected.json are rendered over conversations.py.
"""

import json
from pathlib import Path

from conversations import CHATS, TOOLS, Json, reference, say

HERE = Path(__file__).resolve().parent
FOLDER = HERE.parent / "fixtures" / "templates"

VARIABLES: Json = {
    "n": 5,
    "whole": 2.0,
    "huge": 1e308,
    "nothing": None,
    "s": "aé漢😀z",
    "xs": [3, 1, 2],
    "d": {"z": 1, "a": [1.0, "é"], "f": False},
    "empties": [[], {}, ""],
    "numbers": [1, 1.0, -0.0, 1e17, 2.5e-9, 2**53 + 1, -(2**70)],
    "schema": {"items": "a key", "pop": "another"},
    "people": [{"name": "Mo", "age": 30, "pet": {"kind": "cat"}}, {"name": "al", "age": 7}, {"name": "Bo", "age": 30}],
}


def topics() -> dict[str, list[Json]]:
    result: dict[str, list[Json]] = {}
    for line in (HERE / "template_cases.txt").read_text().splitlines():
        if line.startswith("== "):
            cases = result.setdefault(line[3:], [])
        else:
            source = line.replace("⏎", "\n").replace("␍", "\r")
            cases.append({"template": source, "text": reference(source, VARIABLES)})
    return result


def chats() -> list[Json]:
    result = []
    for i, (name, messages) in enumerate(CHATS.items()):
        variables = {
            "messages": [say("system", " Be brief. ")] * (i % 2) + messages,
            "tools": TOOLS if name in ("one call", "two calls") else None,
            "add_generation_prompt": i % 3 != 1,
            "enable_thinking": i % 3 == 0,
            "bos_token": "<s>",
            "eos_token": "</s>",
        }
        texts = {path.name: reference(path.read_text(), variables) for path in sorted(FOLDER.glob("*.jinja"))}
        result.append({"name": name, "variables": variables, "texts": texts})
    return result


def rows(items: list[Json]) -> str:
    """A JSON list with an item on each line."""
    return "[\n" + ",\n".join(json.dumps(item, ensure_ascii=False) for item in items) + "\n]"


def main() -> None:
    by_topic = ",\n".join(f"{json.dumps(name)}: {rows(cases)}" for name, cases in topics().items())
    text = f'{{"variables": {json.dumps(VARIABLES)},\n"topics": {{\n{by_topic}}},\n"chats": {rows(chats())}}}\n'
    (FOLDER / "expected.json").write_text(text)


if __name__ == "__main__":
    main()
