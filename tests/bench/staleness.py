"""Measures what --max-staleness 2 gains on the default task when rewards are slow, and prints a report in Markdown.

For each seed, a run with instant rewards gives the mean step. The reward is then delayed by that long, which leaves a
synchronous run idle half the time. Throughput is samples over the seconds of all steps.
"""

import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench import HERE, Bench, option_parser, positive
from markdown import duration, table
from process import output_of

STALENESS = 2


@dataclass
class Outcome:
    step_seconds: float
    idle_share: float
    trained_tokens: int
    accuracy: float


def train(bench: Bench, seed: int, delay: float, staleness: int) -> Outcome:
    with tempfile.TemporaryDirectory() as out:
        flags = {"model": bench.model, "reward": HERE / "slow_reward.lua", "out": out, "seed": seed, "save-every": 0}
        flags |= {"threads": bench.options.threads, "max-staleness": staleness, "eval-every": 2**30}
        # Every sample that may be under way gets to wait at once, as it would for a large pool of workers.
        flags |= {"reward-concurrency": 1024}
        command = [bench.options.rille, "run", "grpo", *(f"--{key}={value}" for key, value in flags.items())]
        output_of([*command, *bench.options.rille_args], {"REWARD_DELAY": str(delay)})
        lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    steps = [line for line in lines if "time_step" in line]
    seconds = sum(step["time_step"] for step in steps)
    idle = sum(step.get("time_reward", 0) for step in steps)
    tokens = sum(step["trained_tokens"] for step in steps)
    return Outcome(seconds / len(steps), idle / seconds, tokens, lines[-1]["eval_reward"])


def spread(outcomes: list[Outcome]) -> str:
    values = [outcome.accuracy for outcome in outcomes]
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values) if len(values) > 1 else 0:.3f}"


def main() -> None:
    parser = option_parser(__doc__, ["staleness"])
    parser.add_argument("--seeds", type=positive, default=3, help="from 1 (default: %(default)s)")
    options = parser.parse_args()
    rows, pairs = [], []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        for seed in range(1, options.seeds + 1):
            print(f"Measuring seed {seed}", file=sys.stderr)
            delay = train(bench, seed, 0, 0).step_seconds
            waiting, ahead = train(bench, seed, delay, 0), train(bench, seed, delay, STALENESS)
            pairs.append((waiting, ahead))
            cells = [str(seed), duration(delay), f"{waiting.step_seconds / ahead.step_seconds:.2f}x"]
            forms = ["{0.step_seconds:.2f} s", "{0.idle_share:.0%}", "{0.trained_tokens}", "{0.accuracy:.2f}"]
            rows.append(cells + [f"{form.format(waiting)} / {form.format(ahead)}" for form in forms])
        print(table(["Seed", "Delay", "Throughput", "Step", "Idle", "Trained tokens", "Held-out accuracy"], rows))
        synchronous, stale = map(list, zip(*pairs, strict=True))
        ratio = sum(each.step_seconds for each in synchronous) / sum(each.step_seconds for each in stale)
        print(f"\nPairs are synchronous / staleness {STALENESS}. Accuracy: {spread(synchronous)} / {spread(stale)}.")
        print(f"Throughput over all seeds: {ratio:.2f}x.")
        print(bench.describe())


if __name__ == "__main__":
    main()
