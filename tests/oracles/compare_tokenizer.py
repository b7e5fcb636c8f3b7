"""Compares ids, decoded text and chat strings with transformers on a real model. Exits with 1 if any differ.

The pre-tokenizer of GPT-2's and Qwen2's classes is first set to the one in tokenizer.json. What Rille saves is then
compared again, as a plain AutoTokenizer loads it."""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path
from typing import Any

from tokenizer_cases import AWKWARD, CHATS, SPACES_AND_CASES, answer, load_reference
from transformers import AutoTokenizer, PreTrainedTokenizerBase

Case = dict[str, Any]
SHOWN = 3


def read_gsm8k(folder: Path) -> list[dict[str, str]]:
    lines = [line for name in ["train.jsonl", "test.jsonl"] for line in (folder / name).read_bytes().splitlines()]
    return [json.loads(line) for line in lines]


def sweep() -> list[str]:
    """Each code point of the planes in use, and a sample of the others, where its class decides the cuts."""
    points = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200), *range(0x34000, 0x110000, 251)]
    probes = [f"a{c}'s  {c}{c}1'{c}e\u0345{c}\u0323\n" for c in map(chr, points)]
    return ["".join(probes[i : i + 64]) for i in range(0, len(probes), 64)]


def mixtures(reference: PreTrainedTokenizerBase) -> list[str]:
    """Random runs of added tokens, scraps of the awkward texts, marks and characters that decompose."""
    draw = random.Random(0)
    characters = [chr(point) for point in range(0x80, 0x20000) if not 0xAC40 <= point < 0xE000]
    composed = [c for c in characters if unicodedata.normalize("NFD", c) != c]
    pools = [
        sorted(reference.get_added_vocab()),
        [text[i : i + size] for text in AWKWARD + SPACES_AND_CASES for i in range(len(text)) for size in [1, 4]],
        [" ", "  ", "\n", "\r\n", "\t", "'", "7"],
        [c for c in characters if unicodedata.combining(c)],
        composed + [unicodedata.normalize("NFD", c) for c in composed],
    ]
    return ["".join(draw.choice(draw.choice(pools)) for _ in range(draw.randrange(30))) for _ in range(10000)]


def make_groups(reference: PreTrainedTokenizerBase, rows: list[dict[str, str]]) -> dict[str, list[Case]]:
    texts = {
        "GSM8K questions and answers": [row[key] for row in rows for key in ["question", "answer"]],
        "awkward texts": AWKWARD + SPACES_AND_CASES,
        "long runs": [unit * 20000 + "x" for unit in ["a", "ab", " ", "\n", " \n", "7", "!", "\u6708", "\u0301\u0323"]],
        "code point sweep, 64 to a text": sweep(),
        "random mixtures": mixtures(reference),
    }
    groups: dict[str, list[Case]] = {name: [{"text": text} for text in group] for name, group in texts.items()}
    ids = list(range(len(reference) + 100))
    random.Random(0).shuffle(ids)
    groups["every id, 16 to a list"] = [{"ids": ids[i : i + 16]} for i in range(0, len(ids), 16)]
    if reference.chat_template:
        questions = [[{"role": "user", "content": row["question"]}] for row in rows]
        groups["chats"] = CHATS + [{"messages": one, "options": {"add_generation_prompt": True}} for one in questions]
    return groups


def ask_rille(rille: Path, model: Path, saved: Path, cases: list[Case]) -> list[Case]:
    command = [rille, "run", Path(__file__).with_name("tokenizer_answers.lua"), model, saved]
    lines = "".join(json.dumps(case) + "\n" for case in cases).encode()
    output = subprocess.run(command, input=lines, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def count_differences(name: str, reference: PreTrainedTokenizerBase, cases: list[Case], answers: list[Case]) -> int:
    different = [case for case, ours in zip(cases, answers, strict=True) if answer(reference, case) != ours]
    print(f"{name}: {len(different)} of {len(cases)} differ", flush=True)
    for case in sorted(map(ascii, different), key=len)[:SHOWN]:
        print(f"    {case[:200]}")
    return len(different)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rille", type=Path, required=True, help="the rille command")
    parser.add_argument("--model", type=Path, required=True, help="a folder with tokenizer.json")
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl")
    arguments = parser.parse_args()

    reference = load_reference(arguments.model)
    groups = make_groups(reference, read_gsm8k(arguments.gsm8k) if arguments.gsm8k else [])
    with tempfile.TemporaryDirectory() as temporary:
        saved = Path(temporary)
        answers = {name: ask_rille(arguments.rille, arguments.model, saved, cases) for name, cases in groups.items()}
        # The model's type has a say in which class AutoTokenizer picks.
        if (arguments.model / "config.json").exists():
            shutil.copy(arguments.model / "config.json", saved)
        reloaded = AutoTokenizer.from_pretrained(saved)

    failures = sum(count_differences(name, reference, cases, answers[name]) for name, cases in groups.items())
    for name in [name for name in groups if not name.startswith(("long", "code"))]:
        failures += count_differences(f"after save, {name}", reloaded, groups[name], answers[name])
    if reloaded.special_tokens_map != reference.special_tokens_map:
        print(f"after save, the special tokens are {reloaded.special_tokens_map}, not {reference.special_tokens_map}")
        failures += 1

    unaided = AutoTokenizer.from_pretrained(arguments.model)
    if str(unaided.backend_tokenizer.pre_tokenizer) != str(reference.backend_tokenizer.pre_tokenizer):
        print("Left to itself, AutoTokenizer departs from the stages in tokenizer.json. This is not a failure:")
        for name in ["GSM8K questions and answers", "awkward texts"]:
            count_differences(f"  {name}", unaided, groups[name], answers[name])
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
