"""Child processes that take turns at the processor, and their peak memory.

A worker prints one JSON line when it is ready. For each line that it then reads, it works once and prints another. It
ends when its input does. So a peer warms up once, and is idle while the other side is timed.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

Record = dict[str, Any]
RESIDENT_SIZE_ERROR = 2**24  # Linux counts pages for each processor, and sums them only now and then


def own_peak_bytes(pid: int) -> int:
    """Of resident memory since the process's exec; 0 once it has ended."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text(encoding="utf-8"))
    return int(found[1]) * 1024 if found else 0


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
        self.inherited_bytes = own_peak_bytes(os.getpid())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: Any) -> None:
        if error_type:
            self.child.kill()
            self.child.wait()
        else:
            self.finish()

    def lines(self) -> Iterator[str]:
        """What the process prints. Its peak so far is read after each line."""
        for line in self.child.stdout:
            self.peak_bytes = max(self.peak_bytes, own_peak_bytes(self.child.pid))
            yield line

    def read(self) -> Record:
        for line in self.lines():
            if line.startswith("{"):
                return json.loads(line)
            self.printed.append(line)
        sys.exit(f"ended without an answer, with status {self.child.wait()}: {shlex.join(self.command)}")

    def work(self) -> Record:
        print(file=self.child.stdin, flush=True)
        return self.read()

    def finish(self) -> None:
        self.child.stdin.close()
        self.printed += self.lines()
        _, status, usage = os.wait4(self.child.pid, 0)
        self.child.returncode = os.waitstatus_to_exitcode(status)
        # ru_maxrss also covers the time after the last line, but starts at the parent's peak, through fork and exec.
        if usage.ru_maxrss * 1024 > self.inherited_bytes + RESIDENT_SIZE_ERROR:
            self.peak_bytes = usage.ru_maxrss * 1024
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
