"""Trains LoRA 16 on a bf16 and on an int8 base, and prints the held-out accuracy of each final/, loaded in bf16."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

BASES = {"bf16": [], "int8": ["--quantize", "int8"]}


def accuracy(rille: str, task: list[str], training: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trained, judged = Path(folder, "trained"), Path(folder, "judged")
        for flags in (
            ["--out", trained, "--lora", "16", "--eval-every", "0", *training],
            ["--out", judged, "--model", trained / "final", "--steps", "0"],
        ):
            subprocess.run(
                [rille, "run", "grpo", "--save-every", "0", *task, *flags], check=True, stdout=subprocess.PIPE
            )
        samples = [json.loads(line) for line in (judged / "samples.jsonl").read_text(encoding="utf-8").splitlines()]
    return sum(sample["reward"] > 0 for sample in samples) / len(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are the recipe's, for both runs.")
    parser.add_argument("--rille", default="build/rille")
    parser.add_argument("--seeds", type=int, default=3)
    options, task = parser.parse_known_args()
    for seed in range(1, options.seeds + 1):
        for base, flags in BASES.items():
            print(
                f"seed {seed}, {base}: {accuracy(options.rille, task, ['--seed', str(seed), *flags]):.3f}", flush=True
            )


if __name__ == "__main__":
    main()
