"""Child processes that take turns at the processor, and their peak memory.

A worker prints one JSON line when it is ready. For each line that it then reads, it works once and prints another. It
ends when its input does. So a peer warms up once, and is idle while the other side is timed.

Linux counts a parent's memory in its child's peak, so whatever starts a child must not import PyTorch.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, Self

Record = dict[str, Any]


class Process:
    def __init__(self, command: list[Any], variables: dict[str, str] | None = None) -> None:
        self.command = [str(word) for word in command]
        self.printed: list[str] = []  # what was not JSON
        self.peak_bytes = 0  # of resident memory; known once the process has ended
        self.spawned_at = time.time()
        environment = os.environ | (variables or {})
        self.child = subprocess.Popen(
            self.command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: Any) -> None:
        if error_type:
            self.child.kill()
            self.child.wait()
        else:
            self.finish()

    def read(self) -> Record:
        for line in self.child.stdout:
            if line.startswith("{"):
                return json.loads(line)
            self.printed.append(line)
        sys.exit(f"ended without an answer, with status {self.child.wait()}: {shlex.join(self.command)}")

    def work(self) -> Record:
        print(file=self.child.stdin, flush=True)
        return self.read()

    def finish(self) -> None:
        self.child.stdin.close()
        self.printed += self.child.stdout
        _, status, usage = os.wait4(self.child.pid, 0)
        self.child.returncode, self.peak_bytes = os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024
        if self.child.returncode != 0:
            sys.exit(f"failed with status {self.child.returncode}: {shlex.join(self.command)}")


def output_of(command: list[Any], variables: dict[str, str] | None = None) -> str:
    with Process(command, variables) as process:
        pass
    return "".join(process.printed).strip()


def alternate(rounds: int, *sides: Callable[[], Record]) -> list[list[Record]]:
    """Each side's records, from taking turns."""
    turns = [[side() for side in sides] for _ in range(rounds)]
    return [list(records) for records in zip(*turns, strict=True)]


def fastest(records: list[Record], key: str = "seconds") -> Record:
    """How every side is summarised: other load on the machine can only add time."""
    return min(records, key=lambda record: record[key])


def answer(record: Record) -> None:
    print(json.dumps(record), flush=True)


def wait_for_turn() -> None:
    if not sys.stdin.readline():
        sys.exit()


def seconds_of(work: Callable[[], Any], repeats: int = 1) -> float:
    """The fastest of some calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
