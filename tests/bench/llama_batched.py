"""The rollout's other peer: llama.cpp's own benchmark of parallel sequences, built for this processor."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench import HERE, Bench
from process import Record, output_of
from workload import Workload

FORMATS = ["q8_0", "bf16"]


def generate(program: Path, model: Path, workload: Workload, threads: int, flash_attention: str) -> Record:
    """Its time has the prompt, computed once, and the decode steps. It draws no tokens."""
    sizes = ["-npp", workload.prompt_tokens, "-ntg", workload.new_tokens - 1, "-npl", workload.group_size]
    cache = ["-pps", "--kv-unified", "--ctx-size", workload.rows + workload.group_size]
    speed = ["--threads", threads, "--threads-batch", threads, "--flash-attn", flash_attention]
    printed = output_of([program, "--model", model, *sizes, *cache, *speed, "--output-format", "jsonl"])
    return {"seconds": json.loads(next(line for line in printed.splitlines() if line.startswith("{")))["t"]}


def source_folder() -> Path:
    return Path(output_of([HERE.parent.parent / "scripts/llama-cpp"]))


def convert(bench: Bench, kind: str) -> Path:
    """The model as llama.cpp's own converter writes it."""
    model, converter = bench.folder / f"{kind}.gguf", source_folder() / "convert_hf_to_gguf.py"
    if not model.exists():
        output_of([sys.executable, converter, bench.model, "--outtype", kind, "--outfile", model])
    return model


def variants(bench: Bench, workload: Workload) -> dict[str, Callable[[], Record]]:
    """By name, each way in which it can run the workload's one prompt."""
    program, ways = source_folder() / "build/bin/llama-batched-bench", {}
    for kind in FORMATS:
        model = convert(bench, kind)
        for flash in ("on", "off"):
            ways[f"{kind}, flash attention {flash}"] = partial(
                generate, program, model, workload, bench.options.threads, flash
            )
    return ways
