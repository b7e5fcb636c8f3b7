"""Scores pairs of a reply and an answer with the reward `number` and with math-verify, and counts where they agree.

    python tests/oracles/compare_numbers.py --rille build/rille [--show] RUN/samples.jsonl DATA.jsonl

The data's answers are worked solutions that end in `#### N`, as GSM8K's do. A small model is mostly wrong, and any two
checkers agree on most zeros, so each reply is also paired with the value that each checker reads in it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import sympy
from math_verify import parse, verify

LEAST_AGREEMENT = 0.99

READ = """
local numbers = require("rille.tasks.text.rewards.numeric")
for _, reply in ipairs(rille.json.read(arg[1])) do
  print(rille.json.encode(numbers.in_reply(reply) or rille.json.null))
end
"""

SCORE = """
local rows = rille.json.read(arg[1])
local reward = require("rille.tasks.text.rewards").makers.number(rille.data.from_list(rows, "pairs"), "answer")
for _, row in ipairs(rows) do
  print(reward.score({ text = row.reply, row = row }))
end
"""


class Pair(NamedTuple):
    reply: str
    answer: str


def json_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in text.split("\n") if line]


def run_lua(rille: Path, script: str, inputs: list[Any]) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "inputs.json"
        path.write_text(json.dumps(inputs))
        return json_lines(subprocess.check_output([rille, "-e", script, path], text=True))


def rille_value(read: dict[str, Any] | None) -> Fraction | None:
    if read is None:
        return None
    return read["sign"] * Fraction(int(read["numerator"]), int(read["denominator"])) * Fraction(10) ** read["exponent"]


def oracle_value(reply: str) -> Fraction | None:
    """What math-verify reads in a reply, if that is a plain value and no expression."""
    found = next(iter(parse(reply)), None)
    if isinstance(found, sympy.Equality):
        found = found.rhs
    if isinstance(found, sympy.Mul) and found.args[1:] == (sympy.UnevaluatedExpr(sympy.Rational(1, 100)),):
        found = found.doit()
    return Fraction(str(found)) if isinstance(found, sympy.Rational | sympy.Float) else None


def final_answer(solution: str) -> str:
    return solution.rpartition("####")[2].strip()


def pairs_with(replies: list[str], values: dict[str, Fraction | None]) -> list[Pair]:
    return [Pair(reply, str(values[reply])) for reply in replies if values[reply] is not None]


def kind_of(reply: str, ours: Fraction | None, theirs: Fraction | None) -> str:
    marker = "\\boxed" if "\\boxed" in reply else "####" if "####" in reply else "no marker"
    if ours is None:
        return f"{marker}: number reads no value"
    if theirs is None:
        return f"{marker}: math-verify reads no plain value"
    return f"{marker}: they read {'the same value' if ours == theirs else 'different values'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rille", type=Path, required=True, help="the rille command")
    parser.add_argument("--show", action="store_true", help="print each disagreement")
    parser.add_argument("samples", type=Path)
    parser.add_argument("data", type=Path)
    options = parser.parse_args()

    solutions = [row["answer"] for row in json_lines(options.data.read_text())]
    samples = json_lines(options.samples.read_text())
    replies = [sample["completion"] for sample in samples]
    answers = [final_answer(solutions[int(sample["place"].rpartition(":")[2]) - 1]) for sample in samples]
    texts = replies + solutions
    ours = dict(zip(texts, map(rille_value, run_lua(options.rille, READ, texts)), strict=True))
    theirs = {text: oracle_value(text) for text in texts}
    with_data = {
        "replies, with the data's answer": list(map(Pair, replies, answers)),
        "solutions, with their own answer": [Pair(text, final_answer(text)) for text in solutions],
        "solutions, with the next row's answer": list(map(Pair, solutions, map(final_answer, solutions[1:]))),
    }
    with_own = {
        "replies, with the value that math-verify reads": pairs_with(replies, theirs),
        "replies, with the value that number reads": pairs_with(replies, ours),
    }

    too_low = []
    for name, pairs in (with_data | with_own).items():
        scores = run_lua(options.rille, SCORE, [pair._asdict() for pair in pairs])
        kinds: Counter[str] = Counter()
        for (reply, answer), score in zip(pairs, scores, strict=True):
            if score != verify(parse(f"${answer}$"), parse(reply)):
                kinds[f"number gives {score}; {kind_of(reply, ours[reply], theirs[reply])}"] += 1
                if options.show:
                    print(json.dumps([answer, score, str(ours[reply]), str(theirs[reply]), reply]))
        agreed = len(pairs) - kinds.total()
        print(f"{name}: {agreed} of {len(pairs)} agree ({agreed / len(pairs):.1%}); number gives 1 to {sum(scores)}")
        for kind, count in kinds.most_common():
            print(f"  {count:4} {kind}")
        if name in with_data and agreed < LEAST_AGREEMENT * len(pairs):
            too_low.append(name)
    sys.exit(f"less than {LEAST_AGREEMENT:.0%} agree: {'; '.join(too_low)}" if too_low else 0)


if __name__ == "__main__":
    main()
