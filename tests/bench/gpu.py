"""Times Rille's CUDA back end and PyTorch, turn about, and prints a report in Markdown.

Warm-up is left out on both sides, and each side's fastest round counts. An op is timed only once its results agree with
PyTorch's. The exit status is 1 if a row fails. gpu_step.lua times whole steps, and needs no PyTorch.
"""

import argparse
import itertools
import json
import shutil
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import gpu_cases
import gpu_models
import torch
from bench import positive
from gpu_bench import GEMMS, GpuBench
from markdown import duration
from workload import Workload

STEP = Workload(prompts=8, group_size=8, prompt_tokens=128, new_tokens=512)  # as in gpu_step.lua
TINY_STEP = Workload(prompts=2, group_size=2, prompt_tokens=6, new_tokens=3)
# Rows, depth and outputs: SmolLM2's MLP and head, and the MLP of a model of 8B, in decoding and in training.
PRODUCTS = [(32, 576, 1536), (32, 576, 49152), (32, 4096, 14336), (2048, 576, 1536), (8192, 4096, 14336)]


def attention(bench: GpuBench) -> None:
    sizes = (2, 24, 2) if bench.is_tiny else (4, 4096, 32)
    note = (
        "TFLOP/s in bf16, on batch x tokens x heads x width. "
        "Causal attention counts as half of full, and backward as 2.5 forwards."
    )
    header = ["Work", "Rille", "SDPA, FlashAttention-2", "SDPA, cuDNN"]
    with bench.section("Attention", note, header):
        for width, causal in itertools.product([128, 64], [True, False]):
            with bench.attempt(f"attention with heads of {width}"):
                case = bench.prepare(gpu_cases.attention, *sizes, width, causal)
                rille, peer = bench.time_case(case)
                for key, title, forwards in [("forward", case.title, 1), ("with_backward", "with backward", 3.5)]:
                    flops, times = forwards * case.amount, [rille[key], peer[f"flash {key}"], peer.get(f"cudnn {key}")]
                    rates = [f"{flops / seconds / 1e12:.3g}" if seconds else "not available" for seconds in times]
                    bench.row(title, *rates)


def memory(bench: GpuBench) -> None:
    rows, width, copies, copied_bytes = (8, 128, 2, 2**12) if bench.is_tiny else (1024, 4096, 32, 2**30)
    note = (
        f"GB/s of the fewest bytes that a kernel must read and write, on {rows * copies:,} rows of {width:,}, beside "
        "PyTorch's copy from device to device in the same rounds."
    )
    source = torch.randn(copied_bytes // 4, device=bench.peer_device)
    copy = partial(torch.empty_like(source).copy_, source)
    with bench.section("Kernels that memory bounds", note, ["Kernel", "Time", "Rille", "Copy", "Share"]):
        for make in gpu_cases.MEMORY_BOUND:
            with bench.attempt(make.__name__):
                case = bench.prepare(make, rows, width)
                case.copies, case.peer = copies, {"call": copy}
                rille, peer = (side["call"] for side in bench.time_case(case))
                rate, ceiling = copies * case.amount / rille, 2 * copied_bytes / peer
                figures = [duration(rille), f"{rate / 1e9:.0f}", f"{ceiling / 1e9:.0f}", f"{rate / ceiling:.0%}"]
                bench.row(case.title, *figures)


def matmul(bench: GpuBench) -> None:
    products, most_copies = ([(4, 64, 72)], 2) if bench.is_tiny else (PRODUCTS, 128)
    note = "One bf16 product and its TFLOP/s. Each side replays a graph over more weights than the cache holds."
    with bench.section("Matmul", note, ["Rows x depth x outputs", *GEMMS.values(), "PyTorch"]):
        for sizes in products:
            with bench.attempt(f"matmul {sizes}"):
                case = bench.prepare(gpu_cases.matmul, *sizes, most_copies)
                times = [side["call"] for side in bench.time_case(case, list(GEMMS))]
                cells = [f"{duration(each / case.copies)}, {case.amount / each / 1e12:.3g}" for each in times]
                bench.row(case.title, *cells)


def int8(bench: GpuBench) -> None:
    products, most_copies = ([(4, 64, 72)], 2) if bench.is_tiny else (PRODUCTS, 128)
    note = "The same products on an int8 weight, with the quantizing of their rows."
    with bench.section("int8", note, ["Rows x depth x outputs", "Forward", "Backward", "PyTorch in bf16"]):
        for sizes in products:
            with bench.attempt(f"int8 {sizes}"):
                case = bench.prepare(gpu_cases.int8_matmul, *sizes, most_copies)
                rille, peer = bench.time_case(case)
                times = [rille["forward"], rille["backward"], peer["call"]]
                bench.row(case.title, *(duration(each / case.copies) for each in times))


def small_ops(bench: GpuBench) -> None:
    note = "PyTorch has the fastest of three exact samplers, and on a GPU its loop for GAE is one graph."
    with bench.section("Sampling and GAE", note, ["Work", "Rille", "PyTorch", "Ratio"]):
        for make in [gpu_cases.top_p, gpu_cases.gae]:
            with bench.attempt(make.__name__):
                case = bench.prepare(make)
                rille, peer = bench.time_case(case)
                way = min(peer, key=peer.get)
                ratio = f"{peer[way] / rille['call']:.2f}x"
                bench.row(case.title, duration(rille["call"]), f"{duration(peer[way])}, {way}", ratio)


def workload_of(bench: GpuBench) -> tuple[Workload, str]:
    work = TINY_STEP if bench.is_tiny else STEP
    prompts = f"{work.prompts} prompts of {work.prompt_tokens} tokens"
    return work, f"{prompts}, {work.group_size} samples of {work.new_tokens} tokens for each, and random bf16 weights"


def write_model(bench: GpuBench, name: str) -> gpu_models.PreTrainedModel:
    """Replaces the one that `bench.options.model` names."""
    shutil.rmtree(bench.options.model, ignore_errors=True)
    shape = gpu_models.SHAPES[name] | (gpu_models.TINY if bench.is_tiny else {})
    return gpu_models.write_random(shape, bench.options.model, bench.peer_device)


def decode_row(bench: GpuBench, name: str, work: Workload, is_compiled: bool) -> None:
    model = write_model(bench, name)
    prompts = torch.randint(3, model.config.vocab_size, (work.prompts, work.prompt_tokens), device=bench.peer_device)
    generate, trial = partial(gpu_models.generate, model, prompts, work, is_compiled), {}
    for way in ["sdpa"] if is_compiled else ["sdpa", "eager"]:
        model.set_attn_implementation(way)
        trial[way] = min(bench.seconds_per_call(generate) for _ in range(2))
    way = min(trial, key=trial.get)
    model.set_attn_implementation(way)
    sizes = [json.dumps(prompts.tolist()), work.group_size, work.new_tokens]
    command = bench.script("gpu_decode.lua", bench.options.model, bench.device, *sizes)
    sides = bench.in_turn(command, list(GEMMS), lambda: {"seconds": bench.seconds_per_call(generate)})
    *ours, peer = (side["seconds"] for side in sides)
    cells = [f"{duration(seconds)}, {peer / seconds:.2f}x" for seconds in ours]
    bench.row(name, *cells, f"{duration(peer)}, {way}")


def decode(bench: GpuBench, is_compiled: bool = False) -> None:
    work, sizes = workload_of(bench)
    peer = "is compiled, with a static cache" if is_compiled else "is not compiled, and has the faster attention"
    note = f"{sizes}. `generate` {peer}."
    title = "Decoding beside a compiled peer" if is_compiled else "Decoding"
    # cuDNN would plan anew for each length of the cache.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with bench.section(title, note, ["Shape", *GEMMS.values(), "transformers"]):
        for name in gpu_models.SHAPES:
            with bench.attempt(f"decoding {name}"):
                decode_row(bench, name, work, is_compiled)


USUAL = {
    "decode": decode,
    "attention": attention,
    "memory": memory,
    "matmul": matmul,
    "int8": int8,
    "small-ops": small_ops,
}
# Compiling takes minutes.
MEASUREMENTS = USUAL | {"compiled": partial(decode, is_compiled=True)}


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", choices=MEASUREMENTS, default=list(USUAL), help="default: all but compiled"
    )
    parser.add_argument("--rille", default="build/rille", help="the command (default: %(default)s)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="of both sides")
    parser.add_argument("--tiny", action="store_true", help="sizes that only try the scripts")
    parser.add_argument("--rounds", type=positive, default=3, help="timed turns of each side (default: %(default)s)")
    parser.add_argument("--report", type=Path, help="a file that the report is also added to")
    return parser.parse_args()


def main() -> None:
    options = read_options()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        options.model = Path(folder) / "model"
        bench = GpuBench(options, Path(folder))
        if bench.peer_device == "cuda" and not torch.cuda.is_available():
            sys.exit(f"PyTorch {torch.__version__} finds no GPU")
        place = torch.cuda.get_device_name() if bench.peer_device == "cuda" else "the CPU"
        warning = " **The sizes are tiny, so the figures mean nothing.**" if options.tiny else ""
        bench.write(f"PyTorch {torch.__version__} and transformers {version('transformers')} on {place}.{warning}\n")
        for name in options.only:
            with bench.attempt(name):
                MEASUREMENTS[name](bench)
    print(f"{len(bench.failures)} rows failed")
    sys.exit(1 if bench.failures else 0)


if __name__ == "__main__":
    main()
