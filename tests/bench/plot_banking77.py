"""Plots the Banking77 curves of a Rille run and of trl_banking77.py, and prints their test accuracies."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib.pyplot as plt
from trl_banking77 import is_correct, load_rows


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def series(folder: Path, key: str) -> dict[int, float]:
    return {line["step"]: line[key] for line in read_lines(folder / "metrics.jsonl") if key in line}


def rille_accuracy(folder: Path, topics: list[str]) -> dict[int, float]:
    """Judged by the function that judges TRL's replies. Evaluations go through the test rows in order."""
    replies = defaultdict(list)
    for sample in read_lines(folder / "samples.jsonl"):
        if sample.get("evaluation"):
            replies[sample["step"]].append(sample["completion"])
    return {
        step: fmean(is_correct(*pair) for pair in zip(texts, topics, strict=True)) for step, texts in replies.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rille", type=Path, required=True, help="Rille's run folder")
    parser.add_argument("--trl", type=Path, required=True, help="the --out folder of trl_banking77.py")
    parser.add_argument("--test", type=Path, required=True, help="Banking77's test.csv")
    parser.add_argument("--out", type=Path, default=Path("docs/banking77.png"))
    options = parser.parse_args()

    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    runs = [
        ("Rille", options.rille, rille_accuracy(options.rille, list(load_rows(options.test)["topic"]))),
        ("TRL", options.trl, series(options.trl, "eval_accuracy")),
    ]
    for name, folder, accuracy in runs:
        print(name, {step: round(value, 3) for step, value in accuracy.items()})
        axes[0].plot(list(accuracy), list(accuracy.values()), marker="o", label=name)
        for axis, key in zip(axes[1:], ["reward", "completion_length"], strict=True):
            values = series(folder, key)
            axis.plot(list(values), list(values.values()), linewidth=1.2)
    for axis, title in zip(axes, ["Test accuracy (greedy)", "Training reward", "Completion tokens"], strict=True):
        axis.set(title=title, xlabel="step")
        axis.set_ylim(bottom=0)
        axis.grid(alpha=0.3)
    axes[0].set_ylim(top=1.05)
    axes[0].legend(loc="lower right")
    figure.savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
