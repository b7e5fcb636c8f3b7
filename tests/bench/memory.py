"""The memory plan beside the measured peak, as a table in Markdown.

Each run takes a few steps, writes a checkpoint and final/, and has its folder deleted. The largest needs 10 GB.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import markdown

HERE = Path(__file__).parent
TOLERANCE = 0.15
UNITS = {"MB": 1e6, "GB": 1e9}
PLAN = re.compile(r"^Memory[a-z ]*: ([\d.]+) ([MG]B)(?: to ([\d.]+) ([MG]B))?(?: for (\d+) ranks)?", re.MULTILINE)

# GSM8K and FIXED stand for the flags in flags_of.
CASES = [
    ("135M", "sft --eval-size 16"),
    ("135M", "sft --eval-size 16 --lora 16"),
    ("135M", "grpo FIXED"),
    ("135M", "grpo FIXED --lora 16"),
    ("360M", "sft"),
    ("360M", "sft --lora 16"),
    ("360M", "grpo FIXED"),
    ("360M", "grpo FIXED --lora 16"),
    ("1.7B", "sft --lora 16"),
    ("1.7B", "grpo FIXED --lora 16"),
    ("135M", "sft GSM8K --lora 16"),
    ("135M", "sft GSM8K --lora 16 --recompute"),
    ("135M", "ppo FIXED --batch-size 8"),
    ("135M", "grpo FIXED --beta 0.04"),
    ("135M", "sft --dtype f32"),
    ("135M", "sft GSM8K"),
    ("135M", "rollout FIXED"),
    ("135M", "-n 2 sft --shard full"),
    ("135M", "grpo --eval-size 16"),
]


def flags_of(size: str, case: str, gsm8k: str) -> list[str]:
    words = {
        "GSM8K": ["--data", gsm8k, "--template", "{question}"],
        "FIXED": ["--ignore-eos", "--max-new-tokens", "8", "--reward", str(HERE / "alternating_reward.lua")],
    }
    flags = [flag for word in case.split() for flag in words.get(word, [word])]
    if "--eval-size" not in flags:
        flags += ["--eval-size", "4"]
    return [*flags, "--model", f"HuggingFaceTB/SmolLM2-{size}-Instruct", "--steps", "2"]


def measure(command: list[str]) -> tuple[float, float, float]:
    """The least and the most of the plan, and the largest resident size, all for one rank."""
    with tempfile.TemporaryDirectory() as folder:
        peak = Path(folder) / "peak"
        timed = ["time", "--format=%M", f"--output={peak}", *command, "--out", f"{folder}/run"]
        child = subprocess.run(timed, capture_output=True, text=True, check=False)
        if child.returncode != 0:
            sys.exit(child.stderr)
        least, least_unit, most, most_unit, ranks = PLAN.search(child.stderr).groups()
        bounds = [float(least) * UNITS[least_unit], float(most or least) * UNITS[most_unit or least_unit]]
        return bounds[0] / int(ranks or 1), bounds[1] / int(ranks or 1), int(peak.read_text()) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rille", default="build/rille")
    parser.add_argument("--gsm8k", help="its train.jsonl; without it those runs are left out")
    parser.add_argument("--only", default="", help="a regular expression for the size and flags, such as '135M sft'")
    parser.add_argument("--threads", default="1")
    options = parser.parse_args()
    rows, is_off = [], False
    for size, case in CASES:
        if not re.search(options.only, f"{size} {case}") or ("GSM8K" in case and not options.gsm8k):
            continue
        flags = flags_of(size, case, options.gsm8k)
        least, most, peak = measure([options.rille, "run", *flags, "--threads", options.threads])
        plan = " to ".join(dict.fromkeys(f"{bound / 1e9:.2f}" for bound in (least, most)))
        errors = " to ".join(dict.fromkeys(f"{bound / peak - 1:+.0%}" for bound in (least, most)))
        is_off |= least > peak * (1 + TOLERANCE) or most < peak * (1 - TOLERANCE)
        rows.append([size, f"`{case}`", plan, f"{peak / 1e9:.2f}", errors])
        print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    print(markdown.table(["Model", "Run", "Plan, GB", "Peak, GB", "Error"], rows))
    sys.exit(is_off)


if __name__ == "__main__":
    main()
