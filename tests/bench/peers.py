"""Starts the peers' processes, with the variables that make them fastest or that hold them to AVX2."""

import re
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from bench import HERE, Bench
from markdown import duration
from process import Process, alternate, fastest
from workload import STEP

QUIET_AND_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
}
# PyTorch frees large buffers all the time, and glibc would hand them back, to fault them in again page by page.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
AVX2 = {
    "RILLE_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def has_bf16() -> bool:
    """Whether the processor multiplies bf16. Where PyTorch must emulate that, f32 is faster."""
    return re.search(r"\b(avx512_)?bf16\b", Path("/proc/cpuinfo").read_text(encoding="utf-8")) is not None


FASTEST_DTYPE = "bf16" if has_bf16() else "f32"


def start(bench: Bench, script: str, arguments: list[Any], variables: dict[str, str]) -> Process:
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"], str(bench.options.threads))
    return Process([sys.executable, HERE / script, *arguments], QUIET_AND_OFFLINE | threads | variables)


def start_trl_on(bench: Bench, data: Path, flags: list[Any], variables: dict[str, str]) -> Process:
    arguments = ["--model", bench.model, "--data", data, "--threads", bench.options.threads, *flags]
    return start(bench, "trl_step.py", arguments, variables)


def start_trl(bench: Bench, steps: int, flags: list[str], variables: dict[str, str]) -> Process:
    """On the step of GRPO."""
    return start_trl_on(bench, bench.prompts(STEP.prompts * steps), flags, variables)


def check_libraries(route: str, worker: Process, is_held: bool) -> None:
    """Reads what the libraries in a torch_blas.py worker say of themselves."""
    facts, printed = worker.read(), "".join(worker.printed)
    problems = {"PyTorch still calls MKL": route == "OpenBLAS" and "MKL_VERBOSE SGEMM" in printed}
    if is_held:
        problems |= {
            "ATen is not held to AVX2": facts["aten"] != "AVX2",
            "oneDNN is not held to AVX2": "cpu,isa:Intel AVX2\n" not in printed,
            # On AMD's processors MKL ignores its variable and names no ISA; its Zen kernels are AVX2.
            "MKL is not held to AVX2": re.search("MKL_VERBOSE.*AVX-512", printed),
            "OpenBLAS is not held to AVX2": route == "OpenBLAS" and facts["openblas_core"] != "Haswell",
        }
    if found := [problem for problem, is_present in problems.items() if is_present]:
        sys.exit(f"with {route}: {'; '.join(found)}")


def fastest_blas(bench: Bench, variables: dict[str, str]) -> tuple[dict[str, str], str]:
    """Adds the variables of the faster route for PyTorch's f32 products, and describes the trial."""
    routes = {"its own BLAS": variables}
    # The OpenMP build shares PyTorch's threads; the others would compete with them.
    library = next(Path("/usr/lib").glob("*/openblas-openmp/libopenblas.so.0"), None)
    if library:
        routes["OpenBLAS"] = variables | {"LD_PRELOAD": str(library)}
    with ExitStack() as stack:
        workers = []
        for route, settings in routes.items():
            worker = stack.enter_context(start(bench, "torch_blas.py", [bench.model, bench.options.threads], settings))
            check_libraries(route, worker, AVX2.items() <= variables.items())
            workers.append(worker)
        trials = alternate(3, *(worker.work for worker in workers))
    seconds = {route: fastest(records)["seconds"] for route, records in zip(routes, trials, strict=True)}
    winner = min(seconds, key=seconds.get)
    results = ", ".join(f"{route} {duration(value)}" for route, value in seconds.items())
    missing = "" if library else "; OpenBLAS may be faster, but libopenblas0-openmp is not installed"
    return routes[winner], f"PyTorch's f32 products use {winner} (trial: {results}{missing})"


@cache
def fastest_variables(bench: Bench) -> tuple[dict[str, str], str]:
    """For FASTEST_DTYPE, and the trial in a sentence if there was one."""
    if FASTEST_DTYPE != "f32":
        return KEEP_FREED_MEMORY, ""
    variables, trial = fastest_blas(bench, KEEP_FREED_MEMORY)
    return variables, f" {trial}."
