"""Renders real chat templates with Rille and with transformers, over many conversations, and compares the text.

    python tests/oracles/compare_templates.py --rille build/rille [--all | FILE...]

A file is a Jinja template or a tokenizer_config.json. The default is trl's templates for the families that Rille runs.
"""

import argparse
import importlib.util
import itertools
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from conversations import CHATS, TOOLS, Json, reference, say

FAMILIES = ("smollm2", "llama3", "qwen2", "qwen3")

OPTIONS: list[Json] = [
    {"add_generation_prompt": False},
    {"add_generation_prompt": True},
    {"add_generation_prompt": True, "enable_thinking": False, "tools_in_user_message": False},
    {"add_generation_prompt": True, "enable_thinking": True, "builtin_tools": ["tide", "code_interpreter"]},
]

RENDER = """
local cases = rille.json.read(arg[2])
local is_compiled, template = pcall(rille.template.compile, require("rille.base.fs").read(arg[1]), "line")
for _, variables in ipairs(cases) do
  local ok, result = is_compiled, template
  if is_compiled then
    ok, result = pcall(template.render, template, variables)
  end
  print(rille.json.encode({ ok, result, ok or require("rille.base.errors").status(result) ~= nil }))
end
"""


def all_cases() -> dict[str, Json]:
    cases = {}
    for name, has_system, tools, options in itertools.product(CHATS, (False, True), (None, TOOLS), OPTIONS):
        messages = [say("system", " Be brief. ")] * has_system + CHATS[name]
        variables = {"messages": messages, "tools": tools, "documents": None, "bos_token": "<s>", "eos_token": "</s>"}
        cases[f"{name}, system={has_system}, tools={bool(tools)}, {options}"] = variables | options
    return cases


def trl_templates(everything: bool) -> list[Path]:
    spec = importlib.util.find_spec("trl")
    if spec is None or spec.origin is None:
        sys.exit("trl is not installed; name template files instead")
    paths = sorted((Path(spec.origin).parent / "chat_templates").glob("*.jinja"))
    return [path for path in paths if everything or path.name.startswith(FAMILIES)]


def compare(rille: Path, path: Path, cases: dict[str, Json], folder: Path) -> Counter[str]:
    """Counts the outcomes for one template, and prints its first difference."""
    source = path.read_bytes().decode()
    source = json.loads(source)["chat_template"] if path.suffix == ".json" else source
    (folder / "template").write_bytes(source.encode())
    command = [rille, "-e", RENDER, folder / "template", folder / "cases.json"]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    outcomes: Counter[str] = Counter()
    for (name, variables), line in zip(cases.items(), lines, strict=True):
        expected = reference(source, variables)
        is_rendered, result, is_orderly = json.loads(line)
        if is_orderly and expected == (result if is_rendered else None):
            outcomes["same text" if is_rendered else "refused by both"] += 1
            continue
        if not outcomes["different"]:
            print(f"{path.name}: {name}\n  transformers: {expected!r}\n  rille:        {result!r}")
        outcomes["different"] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rille", type=Path, required=True, help="the rille command")
    parser.add_argument("--all", action="store_true", help="every template of trl, whatever its family")
    parser.add_argument("files", type=Path, nargs="*")
    options = parser.parse_args()
    paths = options.files or trl_templates(options.all)
    cases = all_cases()
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "cases.json").write_text(json.dumps(list(cases.values())))
        outcomes = {path: compare(options.rille, path, cases, Path(folder)) for path in paths}
    # A template that renders nothing in either has not been compared.
    failed = [path.name for path, counts in outcomes.items() if counts["different"] or not counts["same text"]]
    print(f"{len(paths) - len(failed)} of {len(paths)} templates agree on {len(cases)} conversations each")
    print(dict(sum(outcomes.values(), Counter())))
    sys.exit(f"not the same: {', '.join(failed)}" if failed or not paths else 0)


if __name__ == "__main__":
    main()
