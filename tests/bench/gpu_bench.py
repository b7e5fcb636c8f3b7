"""What gpu.py's measurements share: clocks, Rille's workers, and a report that grows row by row."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from bench import Bench
from gpu_cases import Case, Work
from markdown import table
from process import Process, Record, alternate
from safetensors.torch import save_file

GEMMS = {"cublaslt": "cuBLASLt", "own": "own GEMM"}
# Of one function in one round: long enough to hide the wait at its end.
ROUND_SECONDS = 0.1
MOST_CALLS = 2000


def fastest_of(records: list[Record]) -> Record:
    return {key: min(record[key] for record in records) for key in records[0]}


class GpuBench(Bench):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.device, self.is_tiny = self.options.device, self.options.tiny
        # An emulated GPU is one to Rille, but not to PyTorch.
        self.peer_device = "cpu" if self.is_tiny and not torch.cuda.is_available() else self.device
        self.round_seconds = 0 if self.is_tiny else ROUND_SECONDS
        self.failures: list[str] = []

    def write(self, text: str) -> None:
        """At once, so that a run which is cut short leaves what it has measured."""
        print(text, flush=True)
        if self.options.report:
            with self.options.report.open("a", encoding="utf-8") as file:
                print(text, file=file)

    @contextmanager
    def section(self, title: str, note: str, header: list[str]) -> Iterator[None]:
        known = len(self.failures)
        self.write(f"## {title}\n\n{note}\n\n{table(header, [])}")
        yield
        self.write("".join(f"\n**Failed:** {failure}\n" for failure in self.failures[known:]))

    def row(self, *cells: str) -> None:
        self.write(f"| {' | '.join(cells)} |")

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A row that fails does not stop the others."""
        try:
            yield
        except (Exception, SystemExit) as error:
            traceback.print_exc(file=sys.stdout)
            self.failures.append(f"{name}: {' '.join(str(error).split())[:160]}")

    def prepare(self, make: Callable[..., Case], *arguments: Any) -> Case:
        # The default device slows every call of PyTorch's, so it is set only here.
        with torch.device(self.peer_device):
            return make(*arguments)

    def seconds_per_call(self, work: Work, calls: int = 1) -> float:
        wait = torch.cuda.synchronize if self.peer_device == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls

    def warmed_peer(self, works: dict[str, Work]) -> Callable[[], Record]:
        calls = {}
        for key, work in works.items():
            self.seconds_per_call(work)
            calls[key] = min(MOST_CALLS, 1 + int(self.round_seconds / self.seconds_per_call(work)))
        return lambda: {key: self.seconds_per_call(work, calls[key]) for key, work in works.items()}

    def in_turn(self, command: list[Any], gemms: list[str], peer: Callable[[], Record]) -> list[Record]:
        """The fastest times of a worker of Rille's for each GEMM, and last the peer's."""
        with ExitStack() as stack:
            workers = [stack.enter_context(Process(command, {"RILLE_CUDA_GEMM": gemm})) for gemm in gemms]
            for worker in workers:
                worker.read()
            sides = alternate(self.options.rounds, *(worker.work for worker in workers), peer)
        return [fastest_of(records) for records in sides]

    def time_case(self, case: Case, gemms: list[str] | None = None) -> list[Record]:
        path = self.folder / "op.safetensors"
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in case.tensors.items()}
        save_file(tensors | {"copies": torch.tensor(case.copies)}, path)
        command = self.script("gpu_ops.lua", case.op, path, self.device, self.round_seconds)
        return self.in_turn(command, gemms or ["cublaslt"], self.warmed_peer(case.peer))
