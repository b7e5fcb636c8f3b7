"""Measures how Rille's time and memory grow with the work, and prints a report in Markdown. It needs no peer.

A time is that of the second step, after one of warm-up. Memory is the resident size of the whole process. For
data files, both are what the file adds, and times are processor seconds.
"""

import csv
import json
import random
import re
import resource
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from bench import Bench, Run, option_parser, positive
from markdown import duration, gigabytes, table
from process import Record, output_of
from workload import STEP, Workload

GROWTH = 10
MICRO_TOKENS = [256, 512, 1024, 2048, 4096]
QWEN_HALF_BILLION = {
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "rope_theta": 1000000,
}
# So small that a run's time and memory are those of its data.
TINY = QWEN_HALF_BILLION | {"hidden_size": 28, "intermediate_size": 32, "num_hidden_layers": 1}
DATA_ROWS = [10_000, 100_000, 1_000_000]
FEW_ROWS = 100


@cache
def base_run(bench: Bench) -> Run:
    return bench.train()


def beside_the_step(bench: Bench, title: str, workload: Workload) -> str:
    base_seconds, rows = base_run(bench).steps[1]["time_step"], []
    for name, each, run in [("The step", STEP, base_run(bench)), (title, workload, bench.train(workload))]:
        seconds, flops = run.steps[1]["time_step"], each.flops(bench.config)
        predicted = base_seconds * flops / STEP.flops(bench.config)
        times = [duration(predicted), duration(seconds), f"{seconds / predicted:.2f}"]
        memory = [gigabytes(run.peak_bytes), gigabytes(each.cache_bytes(bench.config))]
        rows.append([name, f"{flops / 1e12:.2f}", *times, *memory])
    header = ["Work", "TFLOP", "Predicted", "Measured", "Measured / predicted", "Peak memory", "Keys and values"]
    return table(header, rows)


def length(bench: Bench) -> str:
    return beside_the_step(
        bench, f"{GROWTH}x the completion length", replace(STEP, new_tokens=GROWTH * STEP.new_tokens)
    )


def prompt(bench: Bench) -> str:
    return beside_the_step(bench, f"{GROWTH}x the prompt", replace(STEP, prompt_tokens=GROWTH * STEP.prompt_tokens))


def batch(bench: Bench) -> str:
    return beside_the_step(bench, f"{GROWTH}x the batch", replace(STEP, prompts=GROWTH * STEP.prompts))


def micro_tokens(bench: Bench) -> str:
    runs = {size: bench.train(flags={"micro-tokens": size}) for size in MICRO_TOKENS}
    rows = [[str(size), gigabytes(run.peak_bytes), duration(run.steps[1]["time_step"])] for size, run in runs.items()]
    tokens = STEP.prompts * STEP.prompt_tokens + STEP.samples * STEP.new_tokens
    return table([f"`--micro-tokens`, of the step's {tokens}", "Peak memory", "Step"], rows)


def qwen(bench: Bench) -> str:
    model = bench.random_model("qwen", QWEN_HALF_BILLION)
    run = bench.train(flags={"model": model})
    shutil.rmtree(model)
    flops = STEP.flops(QWEN_HALF_BILLION)
    predicted = base_run(bench).steps[1]["time_step"] * flops / STEP.flops(bench.config)
    times = [f"{flops / 1e12:.2f}", duration(predicted), duration(run.steps[1]["time_step"])]
    header = ["Work", "TFLOP", "Predicted", "Measured", "Peak memory"]
    return table(header, [["The step on Qwen2.5-0.5B's shape", *times, gigabytes(run.peak_bytes)]])


def long_run(bench: Bench) -> str:
    steps, resident, peaks = bench.options.long_steps, [], []

    def sample(process_id: int) -> None:
        # The run's one further step keeps its end, when it saves the model, out of the samples.
        if len(resident) < steps:
            status = Path(f"/proc/{process_id}/status").read_text(encoding="utf-8")
            for key, values in [("VmRSS", resident), ("VmHWM", peaks)]:
                values.append(1024 * int(re.search(rf"{key}:\s*(\d+)", status)[1]))

    # Stopping at a common letter makes the completions' lengths vary, as the prompts' do.
    sizes = {"batch-size": 1, "group-size": 4, "max-new-tokens": 12, "stop": "e", "steps": steps + 1}
    run = bench.recipe({"data": bench.prompts(steps + 1, 8, 48), "lr": 1e-6, **sizes}, after_step=sample)
    marks = sorted({max(1, steps * percent // 100) for percent in (0, 2, 10, 20, 40, 60, 80, 100)})
    rows = [[str(mark), *(f"{values[mark - 1] / 1e6:.0f} MB" for values in (resident, peaks))] for mark in marks]
    tokens = [step["tokens"] for step in run.steps]
    mean_seconds = sum(step["time_step"] for step in run.steps) / len(run.steps)
    note = f"Those steps sampled {min(tokens)} to {max(tokens)} tokens, and took {duration(mean_seconds)} on average."
    return f"{table(['After step', 'Resident', 'Peak so far'], rows)}\n\n{note}"


def write_rows(path: Path, count: int) -> None:
    """Prompts of about 20 words, of which some need quotes, escapes or more than ASCII."""
    words = ["the", "card", "was", "declined,", "why", "is", "my", "transfer", "pending?", '"now"', "café", "and\nthen"]
    draw = random.Random(0)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        if path.suffix == ".csv":
            writer.writerow(["prompt", "answer"])
        for number in range(count):
            prompt = f"{number}: {' '.join(draw.choices(words, k=draw.randint(10, 30)))}"
            if path.suffix == ".csv":
                writer.writerow([prompt, number])
            else:
                print(json.dumps({"prompt": prompt, "answer": number}, ensure_ascii=False), file=file)


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def data(bench: Bench) -> str:
    model, rows = bench.random_model("tiny", TINY), []

    def one_step(path: Path) -> Record:
        """The recipe loads the file, checks each row through the chat template and the tokenizer, and shuffles."""
        sizes = {"batch-size": 1, "group-size": 2, "max-new-tokens": 1, "steps": 1}
        before = children_seconds()
        run = bench.recipe({"model": model, "data": path, "chat": "auto", **sizes})
        return {"seconds": children_seconds() - before, "bytes": run.peak_bytes}

    for suffix in ["csv", "jsonl"]:
        path = bench.folder / f"rows.{suffix}"
        write_rows(path, FEW_ROWS)
        base = one_step(path)
        for count in bench.options.data_rows:
            write_rows(path, count)
            size, loaded = path.stat().st_size, json.loads(output_of(bench.script("load_rows.lua", path)))
            if loaded["rows"] != count:
                sys.exit(f"Rille read {loaded['rows']} of {count} rows")
            prepared = {key: value - base[key] for key, value in one_step(path).items()}
            rows.append([f"{count:,} rows of {suffix.upper()}", f"{size / 1e6:.1f} MB"])
            for cost in (loaded, prepared):
                seconds = cost["seconds"]
                rows[-1] += [duration(seconds), f"{seconds / size * 1e9:.0f}", f"{cost['bytes'] / size:.2f}"]
    costs = ["ns a byte", "Peak bytes a byte"]
    return table(["File", "Size", "`data.load`", *costs, "Added to a run", *costs], rows)


MEASUREMENTS = {
    "length": length,
    "prompt": prompt,
    "batch": batch,
    "micro-tokens": micro_tokens,
    "qwen": qwen,
    "long-run": long_run,
    "data": data,
}


def main() -> None:
    parser = option_parser(__doc__, MEASUREMENTS)
    parser.add_argument("--long-steps", type=positive, default=500, help="of the long run (default: %(default)s)")
    parser.add_argument("--data-rows", type=positive, nargs="+", default=DATA_ROWS, help="(default: %(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        for name in options.only:
            print(f"Measuring {name}", file=sys.stderr)
            print(MEASUREMENTS[name](bench), end="\n\n", flush=True)
    print(bench.describe())


if __name__ == "__main__":
    main()
