"""The flags of trl_step.py that make TRL's `sft`, `dpo` and `distill` fastest, and the search for them."""

import sys
from collections.abc import Callable

from markdown import duration
from process import Process

# By recipe and workload. `compare.py --search` finds them for another machine.
FASTEST = {
    ("sft", "chat"): ["--micro-batch=4"],
    ("sft", "even"): ["--micro-batch=8", "--attention=eager"],
    ("dpo", "chat"): ["--micro-batch=2", "--precompute"],
    ("dpo", "even"): ["--micro-batch=8", "--precompute"],
    ("distill", "chat"): ["--micro-batch=8", "--attention=eager"],
    ("distill", "even"): ["--micro-batch=4", "--cache=static"],
}
MICRO_BATCHES = [1, 2, 4, 8]
# TRL 1.20 has no padding-free DPO. Packing would change which rows a step has, and --padding-free packs those it has.
# A precomputed reference is the same work with one model less in memory, so DPO always has one.
ALWAYS = {"dpo": ["--precompute"]}
SWITCHES = {
    "sft": ["--attention=eager"],
    "dpo": ["--attention=eager"],
    "distill": ["--attention=eager", "--cache=static"],
}


def search(recipe: str, start: Callable[[list[str], int], Process]) -> list[str]:
    """Tries each way to batch the rows, and then each switch on the fastest so far. A trial is a run's second step."""
    seconds: dict[tuple[str, ...], float] = {}

    def trial(*flags: str) -> None:
        with start(list(flags), 2) as worker:
            worker.read()
            worker.work()
            seconds[flags] = worker.work()["time_step"]
        print(f"{recipe} with {' '.join(flags)}: {duration(seconds[flags])}", file=sys.stderr)

    for size in MICRO_BATCHES:
        flags = [f"--micro-batch={size}", *ALWAYS.get(recipe, [])]
        trial(*flags)
        if recipe == "sft" and size > 1:
            trial(*flags, "--padding-free")
    for switch in SWITCHES[recipe]:
        trial(*min(seconds, key=seconds.get), switch)
    return list(min(seconds, key=seconds.get))
