"""Writes sums with fractions as conversational prompts: train.parquet and test.parquet, in the folder that is given."""

import random
import sys
from fractions import Fraction
from pathlib import Path

from datasets import Dataset

SYSTEM = "Answer in one sentence, and put the result in \\boxed{}."


def latex(number: Fraction) -> str:
    return str(number) if number.denominator == 1 else f"\\frac{{{number.numerator}}}{{{number.denominator}}}"


def row(left: Fraction, right: Fraction) -> dict:
    question = f"What is ${latex(left)} + {latex(right)}$?"
    prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    return {"prompt": prompt, "solution": f"${latex(left + right)}$"}


folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
folder.mkdir(parents=True, exist_ok=True)
numbers = sorted({Fraction(top, bottom) for top in range(1, 16) for bottom in (1, 2)})
rows = [row(left, right) for left in numbers for right in numbers]
random.Random(0).shuffle(rows)
Dataset.from_list(rows[64:]).to_parquet(folder / "train.parquet")
Dataset.from_list(rows[:64]).to_parquet(folder / "test.parquet")
