"""Times Rille and its peers, turn about and each in a process of its own, and prints a report in Markdown.

Warm-up is left out on both sides, and of the rounds that follow, each side's fastest counts. Progress and every
round's time go to stderr, so stdout can go into docs/benchmarks.md as it is.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path

import llama_batched
import peers
import random_rows
import servers
import trl_settings
from bench import HERE, Bench, Launch, option_parser, positive
from flow_workloads import WORKLOADS, FlowWorkload
from markdown import duration, gigabytes, table
from process import Process, Record, alternate, fastest, output_of
from workload import ROWS, STEP, Workload

sys.path.append(str(HERE.parent / "oracles"))
import real_families  # noqa: E402

PACKAGES = ["torch", "transformers", "trl", "accelerate", "stable-baselines3", "gymnasium", "diffusers"]
# AdamW's moments appear at the end of step 1, so on both sides step 2 still touches fresh pages, unless
# they are an adapter's.
WARM_STEPS = 2
HOST_BASELINE = "c240c4f"  # the first release
LORA = {"lora": 16}
INT8 = LORA | {"quantize": "int8"}


@dataclass
class Report:
    time_rows: list[list[str]] = field(default_factory=list)
    memory_rows: list[list[str]] = field(default_factory=list)
    rounds: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_times(self, work: str, rille: list[float], peer_name: str, peer: list[float]) -> None:
        ratio = min(peer) / min(rille)
        self.time_rows.append([work, duration(min(rille)), peer_name, duration(min(peer)), f"{ratio:.2f}x"])
        self.rounds.append([work, *(", ".join(map(duration, side)) for side in (rille, peer))])
        print(" | ".join(self.time_rows[-1]), file=sys.stderr)

    def add_memory(self, work: str, rille: float, peer_name: str, peer: float) -> None:
        self.memory_rows.append([work, gigabytes(rille), peer_name, gigabytes(peer), f"{rille / peer:.2f}x"])

    def parts(self) -> list[str]:
        """Time and memory have a table each, since a high ratio is good in one and bad in the other."""
        tables = [
            (["Time", "Rille", "Peer", "Peer's time", "Speed-up"], self.time_rows),
            (["Memory", "Rille", "Peer", "Peer's memory", "Rille / peer"], self.memory_rows),
        ]
        return [table(header, rows) for header, rows in tables if rows] + self.notes


def column(records: list[Record], key: str) -> list[float]:
    return [record[key] for record in records]


def time_op(bench: Bench, name: str, repeats: int) -> tuple[list[Record], list[Record], Record]:
    """Rille's records, PyTorch's, and the facts of the inputs. Checking the results is each side's warm-up."""
    arguments = [name, bench.folder / "op.safetensors", bench.options.threads, repeats]
    with peers.start(bench, "torch_ops.py", arguments, peers.KEEP_FREED_MEMORY) as peer:
        facts = peer.read()
        with Process(bench.script("rille_ops.lua", *arguments)) as rille:
            rille.read()
            return *alternate(bench.options.rounds, rille.work, peer.work), facts


def warm_steps(flags: Record | None) -> int:
    return 1 if flags and "lora" in flags else WARM_STEPS


def warm_step(bench: Bench, flags: Record | None = None, variables: dict[str, str] | None = None) -> Record:
    return bench.train(steps=warm_steps(flags) + 1, flags=flags, variables=variables).steps[-1]


def time_steps(
    bench: Bench, dtype: str, variants: list[Record], variables: dict[str, str]
) -> tuple[list[list[Record]], str]:
    """The steps of each of Rille's variants, which have the same adapter, and TRL's; and TRL's settings in words."""
    peer_variables, flags = peers.KEEP_FREED_MEMORY | variables, variants[0]
    settings = f"TRL has {dtype} weights, micro-batches of 8 and no checkpointing, and glibc keeps its freed memory"
    if dtype == "f32":
        peer_variables, trial = peers.fastest_blas(bench, peer_variables)
        settings += f". {trial}"
    peer_flags = ["--dtype", dtype, *(["--lora", flags["lora"]] if "lora" in flags else [])]
    with peers.start_trl(bench, warm_steps(flags) + bench.options.rounds, peer_flags, peer_variables) as trl:
        if trl.read()["aten"] != "AVX2" and variables == peers.AVX2:
            sys.exit("TRL is not held to AVX2")
        for _ in range(warm_steps(flags)):
            trl.work()
        own = [partial(warm_step, bench, variant, variables) for variant in variants]
        sides = alternate(bench.options.rounds, *own, trl.work)
    return sides, settings


def phase_table(own: Record, peer: Record, names: tuple[str, str] = ("Rille", "TRL")) -> str:
    def with_rest(step: Record) -> dict[str, float]:
        seconds = {key.removeprefix("time_"): value for key, value in step.items() if key.startswith("time_")}
        total = seconds.pop("step")
        return seconds | {"other": total - sum(seconds.values()), "all": total}

    sides = [with_rest(own), with_rest(peer)]
    shared_order = list(sides[1])
    phases = shared_order[:-2] + [phase for phase in sides[0] if phase not in shared_order] + shared_order[-2:]
    rows = [
        [phase, *(f"{side[phase]:.2f} s ({side[phase] / side['all']:.0%})" if phase in side else "" for side in sides)]
        for phase in phases
    ]
    return table(["Phase", *names], rows)


def step(bench: Bench, report: Report) -> None:
    # Before the steps and after them, so that one busy moment does not lower the peak.
    before = time_op(bench, "matmul", 50)
    (rille, lean, trl), settings = time_steps(bench, peers.FASTEST_DTYPE, [{}, {"keep-activations": 0}], {})
    after = time_op(bench, "matmul", 50)
    report.add_times("The step", column(rille, "time_step"), "TRL", column(trl, "time_step"))
    report.add_times(
        "The same, with `--keep-activations 0`", column(lean, "time_step"), "TRL", column(trl, "time_step")
    )
    best, facts, flops = fastest(lean, "time_step"), after[2], STEP.flops(bench.config)
    own, peak = (facts["flops"] / min(column(before[side] + after[side], "product")) for side in (0, 1))
    rate = flops / best["time_step"]
    report.notes += [
        f"**The step.** {settings}.",
        phase_table(fastest(rille, "time_step"), fastest(trl, "time_step")),
        f"With each prompt counted once, a rollout, a forward and a backward pass need {flops / 1e12:.2f} TFLOP. "
        f"Without kept activations, Rille's step is then {rate / 1e9:.0f} GFLOP/s, "
        f"or {rate / peak:.0%} of the peak of {peak / 1e9:.0f} GFLOP/s "
        f"(oneDNN, {facts['dtype']}, packed weights, {facts['shape']}). "
        f"On that product Rille reaches {own / 1e9:.0f} GFLOP/s.",
    ]


def family(name: str, flags: Record, bench: Bench, report: Report, layers: int | None = None) -> None:
    """The step on a real model's shape, or its first layers, with random weights."""
    config = json.loads(real_families.config(name, eos_token_id=2).to_json_string())
    if layers:
        config |= {"num_hidden_layers": layers, "layer_types": config["layer_types"][:layers]}
    other = Bench(bench.options, bench.folder)
    other.model = bench.random_model(name, config)
    (rille, trl), settings = time_steps(other, peers.FASTEST_DTYPE, [flags], {})
    shutil.rmtree(other.model)
    work = f"The step on the shape of {name}" + (f", with LoRA {flags['lora']}" if flags else "")
    work += f" and {layers} layers" if layers else ""
    report.add_times(work, column(rille, "time_step"), "TRL", column(trl, "time_step"))
    report.notes += [f"**{name}.** {settings}.", phase_table(fastest(rille, "time_step"), fastest(trl, "time_step"))]


def lora(bench: Bench, report: Report) -> None:
    (int8, bf16, trl), settings = time_steps(bench, peers.FASTEST_DTYPE, [INT8, LORA], {})
    for work, steps in [("The step with LoRA 16 on int8", int8), ("The same in bf16", bf16)]:
        report.add_times(work, column(steps, "time_step"), "TRL with LoRA", column(trl, "time_step"))
    report.notes += [f"**LoRA.** {settings}.", phase_table(fastest(int8, "time_step"), fastest(trl, "time_step"))]


def can_hold_to_avx2(bench: Bench, report: Report) -> bool:
    if " avx2 " not in Path("/proc/cpuinfo").read_text(encoding="utf-8"):
        report.notes.append("**AVX2** is left out: this processor lacks it.")
        return False
    if bench.isa(peers.AVX2) != "avx2":
        sys.exit("Rille is not held to AVX2")
    return True


def lora_avx2(bench: Bench, report: Report) -> None:
    if can_hold_to_avx2(bench, report):
        (rille, trl), _ = time_steps(bench, "f32", [INT8], peers.AVX2)
        work = "LoRA 16 on int8, held to AVX2"
        report.add_times(work, column(rille, "time_step"), "TRL with LoRA", column(trl, "time_step"))


def busy(bench: Bench, report: Report) -> None:
    sides = [partial(warm_step, bench, INT8 | {"threads": threads}) for threads in (None, 1)]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            default, one = alternate(bench.options.rounds, *sides)
        finally:
            other.kill()
    work = "The int8 step beside one busy process"
    report.add_times(work, column(default, "time_step"), "`--threads 1`", column(one, "time_step"))


def long_prompt(bench: Bench, report: Report) -> None:
    def step_with(tokens: int) -> Record:
        return bench.train(Workload(prompts=1, group_size=32, prompt_tokens=tokens), 1, INT8).steps[-1]

    long, short = alternate(bench.options.rounds, partial(step_with, 2050), partial(step_with, 1900))
    work = "An int8 step on 32 samples of a prompt of 2,050 tokens"
    report.add_times(work, column(long, "time_step"), "of 1,900", column(short, "time_step"))


def avx2(bench: Bench, report: Report) -> None:
    if not can_hold_to_avx2(bench, report):
        return
    (rille, trl), settings = time_steps(bench, "f32", [{"dtype": "f32"}], peers.AVX2)
    report.add_times("The step, held to AVX2, in f32", column(rille, "time_step"), "TRL", column(trl, "time_step"))
    report.notes += [f"**AVX2.** {settings}.", phase_table(fastest(rille, "time_step"), fastest(trl, "time_step"))]


def memory(bench: Bench, report: Report) -> None:
    # AdamW's moments appear at the end of step 1, so the peak comes in step 2.
    steps = 2
    rille = bench.train(steps=steps)
    with peers.start_trl(bench, steps, ["--dtype", "f32", "--autocast", "--checkpointing"], {}) as trl:
        trl.read()
        last = [trl.work() for _ in range(steps)][-1]
    report.add_memory("Peak of the step", rille.peak_bytes, "TRL", trl.peak_bytes)
    report.notes.append(
        f"**Memory** is the peak resident size of the whole process over {steps} steps. TRL has its defaults: f32 "
        "weights, bf16 autocast, checkpointing, micro-batches of 8, and glibc as it comes. "
        f"Its last step took {duration(last['time_step'])}."
    )


def step_on_rows(bench: Bench, report: Report, recipe: str, name: str) -> None:
    workload, variables = ROWS[name], peers.fastest_variables(bench)[0]
    rows = random_rows.make(bench.model, recipe, workload)
    common = ["--recipe", recipe, "--batch-size", len(rows), "--dtype", peers.FASTEST_DTYPE]
    if recipe == "distill":
        common += ["--teacher", bench.teacher, "--new-tokens", workload.new_tokens]

    def start_trl(flags: list[str], steps: int) -> Process:
        return peers.start_trl_on(bench, bench.write_rows(rows * steps), [*common, *flags], variables)

    def train_rille() -> Record:
        run = bench.train_on_rows(recipe, workload, rows, WARM_STEPS + 1)
        peaks.append(run.peak_bytes)
        return run.steps[-1]

    flags = trl_settings.search(recipe, start_trl) if bench.options.search else trl_settings.FASTEST[recipe, name]
    peaks: list[int] = []
    with start_trl(flags, WARM_STEPS + bench.options.rounds) as trl:
        trl.read()
        for _ in range(WARM_STEPS):
            trl.work()
        own, peer = alternate(bench.options.rounds, train_rille, trl.work)
    # TRL's SFT also trains the newline that a chat template writes after an answer's end token.
    tokens, peer_tokens = own[0]["trained_tokens"], int(peer[0]["trained_tokens"])
    if not 0 <= peer_tokens - tokens <= (len(rows) if (recipe, name) == ("sft", "chat") else 0):
        sys.exit(f"Rille trained on {tokens} tokens of {name}, and TRL on {peer_tokens}")
    work = f"A step of `{recipe}` on {workload.description}"
    report.add_times(work, column(own, "time_step"), "TRL", column(peer, "time_step"))
    report.add_memory(work, max(peaks), "TRL", trl.peak_bytes)
    report.notes += [
        f"**{work}** trains {tokens} tokens. TRL has `{' '.join(flags)}`.",
        phase_table(fastest(own, "time_step"), fastest(peer, "time_step")),
    ]


def steps_on_rows(recipe: str, bench: Bench, report: Report) -> None:
    for name in ROWS:
        step_on_rows(bench, report, recipe, name)
    report.notes.append(
        f"**`{recipe}`.** TRL has {peers.FASTEST_DTYPE} weights and no checkpointing, and glibc keeps its freed "
        f"memory. The peaks are the resident sizes of the processes that were timed.{peers.fastest_variables(bench)[1]}"
    )


def rollout(bench: Bench, report: Report) -> None:
    variables, trials = peers.fastest_variables(bench)
    arguments = [bench.model, bench.prompts(STEP.prompts), peers.FASTEST_DTYPE, bench.options.threads]
    with peers.start(bench, "transformers_rollout.py", arguments, variables) as peer:
        seconds = peer.read()["trial"]
        peer.work()
        rille, generated = alternate(bench.options.rounds, lambda: warm_step(bench), peer.work)
    report.add_times("The step's rollout", column(rille, "time_rollout"), "transformers", column(generated, "seconds"))
    results = ", ".join(f"{name} {duration(value)}" for name, value in seconds.items())
    report.notes.append(
        f"**The rollout.** `generate` runs uncompiled in {peers.FASTEST_DTYPE}, using {min(seconds, key=seconds.get)} "
        f"(trial on a few layers: {results}).{trials}"
    )


def llama_cpp(bench: Bench, report: Report) -> None:
    workload = Workload(prompts=1, group_size=32)
    ways = llama_batched.variants(bench, workload)
    rille, *others = alternate(bench.options.rounds, lambda: bench.train(workload, 2, INT8).steps[-1], *ways.values())
    seconds = {name: column(records, "seconds") for name, records in zip(ways, others, strict=True)}
    work = "The int8 rollout of 32 samples of one prompt"
    report.add_times(work, column(rille, "time_rollout"), "llama.cpp", min(seconds.values(), key=min))
    results = "; ".join(f"{name}: {duration(min(times))}" for name, times in seconds.items())
    report.notes.append(
        f"**llama.cpp** has the fastest of four ways ({results}). Only Rille applies an adapter, draws tokens and "
        "keeps its activations."
    )


def serve(bench: Bench, report: Report) -> None:
    tokens, notes = servers.CLIENTS * servers.CALLS_EACH * servers.NEW_TOKENS, []
    for kind in llama_batched.FORMATS:
        ways = servers.llama_cpp(bench, kind)
        trials = {name: servers.measure(bench, command, calls=1)["seconds"] for name, command in ways.items()}
        best = min(trials, key=trials.get)
        sides = [partial(servers.measure, bench, command) for command in (servers.rille(bench, kind), ways[best])]
        rille, peer = (column(side, "seconds") for side in alternate(bench.options.rounds, *sides))
        report.add_times(f"Serving {servers.CLIENTS} clients in {kind}", rille, "llama.cpp's server", peer)
        notes.append(f"In {kind}, {tokens / min(rille):.0f} tokens a second against {tokens / min(peer):.0f} ({best}).")
    report.notes.append(
        f"**Serving.** Each client streams {servers.CALLS_EACH} greedy answers of {servers.NEW_TOKENS} tokens, "
        f"each to a new prompt of {servers.PROMPT_TOKENS}. llama.cpp has the fastest of four ways. " + " ".join(notes)
    )


def parquet(bench: Bench, report: Report) -> None:
    path = bench.folder / "rows.parquet"
    peer = [sys.executable, HERE / "pyarrow_rows.py", path]

    def load(command: list) -> Record:
        return json.loads(output_of(command))

    for count in (100_000, 1_000_000):
        output_of([*peer, count])
        sides = [partial(load, command) for command in (bench.script("load_rows.lua", path), peer)]
        rille, pyarrow = alternate(bench.options.rounds, *sides)
        work = f"Loading {count:,} rows of Parquet"
        report.add_times(work, column(rille, "elapsed"), "pyarrow's `to_pylist`", column(pyarrow, "seconds"))


def calls(bench: Bench, report: Report) -> None:
    rille, torch, facts = time_op(bench, "calls", 50)
    work = f"Forward and backward through {facts['layers']} tiny layers"
    report.add_times(work, column(rille, "train"), "PyTorch", column(torch, "train"))
    each = min(column(rille, "train")) / rille[0]["train_calls"]
    report.notes.append(
        f"**Tiny layers** are an RMS norm and a product of {facts['shape']}, so nearly all of the time is the host's. "
        f"With the tape's work, that is {each * 1e6:.1f} µs for each of Rille's {rille[0]['train_calls']} kernel calls."
    )


def attention(bench: Bench, report: Report) -> None:
    rille, torch, facts = time_op(bench, "attention", 3)
    for key, work in [
        ("forward", f"Attention, bf16 causal, {facts['shape']}"),
        ("with_backward", "The same, with backward"),
    ]:
        report.add_times(work, column(rille, key), "PyTorch SDPA", column(torch, key))


def top_p(bench: Bench, report: Report) -> None:
    rille, torch, facts = time_op(bench, "top_p", 20)
    for method in torch[0]:
        report.add_times(
            f"Top-p {facts['shape']}", column(rille, "sample"), f"PyTorch by {method}", column(torch, method)
        )
    report.notes.append(f"**Top-p.** The logits are {facts['logits']}. All three of PyTorch's versions are exact.")


def gae(bench: Bench, report: Report) -> None:
    rille, torch, facts = time_op(bench, "gae", 200)
    report.add_times(f"GAE, {facts['shape']}", column(rille, "estimate"), "PyTorch", column(torch, "estimate"))
    report.notes.append(
        f"**GAE.** The sequences hold {facts['steps']:,} steps. PyTorch has them padded, with time first, and loops "
        "over one in-place op; its masks, views and results are made ahead. Rille's time is all of `rille.ops.gae`."
    )


def cartpole(bench: Bench, report: Report) -> None:
    def train_sb3(settings: str, seed: int) -> Record:
        with peers.start(bench, "sb3_cartpole.py", [settings, seed], peers.KEEP_FREED_MEMORY) as peer:
            return peer.read()

    names = {"defaults": "SB3's defaults", "zoo": "SB3 with RL Zoo's settings"}
    rille, sb3 = [], {settings: [] for settings in names}
    for seed in range(1, bench.options.rounds + 1):
        rille.append(bench.cartpole(seed))
        for settings, records in sb3.items():
            records.append(train_sb3(settings, seed))
    notes = [f"Rille takes {rille[0]['steps']:,} steps"]
    for settings, records in sb3.items():
        report.add_times("A CartPole run", column(rille, "seconds"), names[settings], column(records, "seconds"))
        ends = (f"{record['steps']:,}" + ("" if record["is_reached"] else " (short of 475)") for record in records)
        notes.append(f"{names[settings]}: {', '.join(ends)}")
    report.notes.append(
        "**CartPole.** Round N has seed N, and both sides one thread. Rille's time is its whole process at its "
        f"defaults, and SB3's only `learn`, until the last 100 episodes average 475. {'; '.join(notes)}."
    )


def start_up(bench: Bench, report: Report) -> None:
    def start_rille() -> Record:
        return {"seconds": bench.train(steps=1).seconds_to_last_step}

    def start_trl() -> Record:
        with peers.start_trl(bench, 1, ["--dtype", peers.FASTEST_DTYPE], peers.KEEP_FREED_MEMORY) as trl:
            return {"seconds": trl.read()["ready_at"] - trl.spawned_at}

    rille, trl = (column(side[1:], "seconds") for side in alternate(1 + bench.options.rounds, start_rille, start_trl))
    report.add_times("Process start to the start of step 1", rille, "TRL", trl)


def gpu_host(bench: Bench, report: Report) -> None:
    """What a GPU would wait for. The mock runs no kernel, and its calls cost nothing."""
    output_of(["make", "--silent", "cuda-counts"])
    release = output_of(["scripts/counted-release", HOST_BASELINE])

    def measure(*arguments: str) -> Record:
        return json.loads(output_of(bench.script("gpu_host.lua", *arguments)))

    for case, work in {
        "training-0.5B": "The host in a GPU's training, 0.5B",
        "training-7B": "The same, 7B with LoRA",
        "token-128": "The host for a token of 256 sequences, after prompts of 128",
        "token-4096": "The same, after prompts of 4,096",
    }.items():
        ours, theirs = alternate(bench.options.rounds, partial(measure, case), partial(measure, case, release))
        report.add_times(work, column(ours, "seconds"), HOST_BASELINE, column(theirs, "seconds"))


def all_reduce(bench: Bench, report: Report) -> None:
    ranks, byte_count, repeats = 2, 64_000_000, 20

    def sum_in_rille(variables: dict[str, str]) -> Record:
        command = [bench.options.rille, "run", "-n", ranks, HERE / "rille_all_reduce.lua", byte_count, repeats]
        with Process(command, {"OMP_NUM_THREADS": "1"} | variables) as rille:
            return rille.read()

    def sum_in_gloo() -> Record:
        with peers.start(bench, "torch_all_reduce.py", [ranks, byte_count, repeats], peers.KEEP_FREED_MEMORY) as peer:
            return peer.read()

    only_tcp = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    sides = [lambda: sum_in_rille({}), lambda: sum_in_rille(only_tcp), sum_in_gloo]
    shared, tcp, gloo = alternate(bench.options.rounds, *sides)
    best = [min(record.values()) for record in gloo]
    report.add_times("All-reduce of 64 MB between two ranks", column(shared, "seconds"), "Gloo", best)
    report.add_times("The same, held to TCP as Gloo is", column(tcp, "seconds"), "Gloo", best)
    trial = ", ".join(f"{calls}: {duration(min(column(gloo, calls)))}" for calls in gloo[0])
    report.notes.append(
        f"**All-reduce.** A round is the fastest of {repeats} sums of f32, each timed on its slower rank. Gloo's time "
        f"is its best over the number of calls into which the tensor is cut ({trial})."
    )


def two_ranks(bench: Bench, report: Report) -> None:
    flags = {"threads": 1, "keep-activations": 0}  # which only one rank could

    def step_on(ranks: int) -> Record:
        return bench.train(steps=WARM_STEPS + 1, flags=flags, launch=Launch(ranks)).steps[-1]

    two, one = alternate(bench.options.rounds, lambda: step_on(2), lambda: step_on(1))
    work = "The step on two ranks of one thread"
    report.add_times(work, column(two, "time_step"), "one such rank", column(one, "time_step"))
    report.notes += [
        "**Two ranks** share the same step, and each holds all weights. The phases are rank 0's.",
        phase_table(fastest(two, "time_step"), fastest(one, "time_step"), ("Two ranks", "One rank")),
    ]


def sharding(bench: Bench, report: Report) -> None:
    # What lasts from step to step is mostly the model's, so short steps will do.
    workload = Workload(group_size=2, prompt_tokens=16, new_tokens=8)

    def held(ranks: int, shard: str) -> Record:
        launch = Launch(ranks, HERE / "grpo_with_memory.lua")
        steps = bench.train(workload, 3, {"threads": 1, "shard": shard, "keep-activations": 0}, launch=launch).steps
        return {key: max(column(steps, key)) for key in ("live_bytes", "resident_bytes")}

    four, one = held(4, "full"), held(1, "none")
    for key, work in [
        ("live_bytes", "Tensors between steps, on the fullest of 4 ranks with `--shard full`"),
        ("resident_bytes", "The largest resident size then"),
    ]:
        report.add_memory(work, four[key], "one rank", one[key])
    report.notes.append(
        "**Sharding.** Each figure is the largest over the ranks and over the ends of 3 short steps. Tensors are all "
        "that are live then. The resident size also has the freed memory that a process keeps for its next step."
    )


def flow_row(bench: Bench, report: Report, name: str, workload: FlowWorkload, variables: dict[str, str]) -> str:
    folder = bench.folder / name
    with peers.start(bench, "diffusers_iteration.py", [name, folder], variables) as peer:
        settings = peer.read()["settings"]
        sides = [partial(bench.flow, folder, workload, dtype) for dtype in ("f32", "bf16")]
        f32, bf16, theirs = alternate(bench.options.rounds, *sides, peer.work)
    if {step["trained_timesteps"] for step in f32 + bf16} != {theirs[0]["trained_timesteps"]}:
        sys.exit("the two sides did not train on as many timesteps")
    times = {"f32": column(f32, "time_step"), "bf16": column(bf16, "time_step")}
    dtype = min(times, key=lambda key: min(times[key]))
    report.add_times(workload.title, times[dtype], "diffusers", column(theirs, "time_step"))
    report.add_times("The same", times[dtype], "diffusers with one sample a pass", column(theirs, "one_at_a_time"))
    return f"{name}: Rille in {dtype}; diffusers in {settings}"


def flow(bench: Bench, report: Report) -> None:
    variables, trial = peers.fastest_blas(bench, peers.KEEP_FREED_MEMORY)
    settings = [flow_row(bench, report, name, workload, variables) for name, workload in WORKLOADS.items()]
    report.notes.append(f"**flow_grpo.** Each side has its faster precision ({'. '.join(settings)}). {trial}.")


MEASUREMENTS = {
    "step": step,
    "lora": lora,
    "lora-avx2": lora_avx2,
    "busy": busy,
    "long-prompt": long_prompt,
    "gemma3": partial(family, "Gemma 3 270M", {}),
    "lfm2": partial(family, "LFM2-350M", {}),
    "qwen3.5": partial(family, "Qwen3.5-0.8B", LORA, layers=8),  # with all 24, TRL alone takes 15 GB
    "avx2": avx2,
    "memory": memory,
    "sft": partial(steps_on_rows, "sft"),
    "dpo": partial(steps_on_rows, "dpo"),
    "distill": partial(steps_on_rows, "distill"),
    "rollout": rollout,
    "llama-cpp": llama_cpp,
    "serve": serve,
    "parquet": parquet,
    "calls": calls,
    "attention": attention,
    "top-p": top_p,
    "gae": gae,
    "cartpole": cartpole,
    "start-up": start_up,
    "gpu-host": gpu_host,
    "all-reduce": all_reduce,
    "two-ranks": two_ranks,
    "sharding": sharding,
    "flow": flow,
}


def main() -> None:
    parser = option_parser(__doc__, MEASUREMENTS)
    parser.add_argument("--rounds", type=positive, default=2, help="timed turns of each side (default: %(default)s)")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub name or a folder")
    parser.add_argument("--search", action="store_true", help="find TRL's fastest settings for sft, dpo and distill")
    options, report, failures = parser.parse_args(), Report(), []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        for name in options.only:
            print(f"Measuring {name}", file=sys.stderr)
            try:
                MEASUREMENTS[name](bench, report)
            except SystemExit as failure:  # the other rows took minutes, and still hold
                failures.append(f"{name}: {failure}")
    if report.rounds:
        print(table(["Every round", "Rille", "Peer"], report.rounds), end="\n\n", file=sys.stderr)
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    print(*report.parts(), f"{bench.describe()} Peers: {versions}.", sep="\n\n", flush=True)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
