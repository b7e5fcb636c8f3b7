"""Usage: torch_blas.py MODEL_FOLDER THREADS

A worker (see process.py) that times the f32 matrix products of TRL's step in a few layers, as a short trial of the BLAS
that PyTorch is using. It first has the libraries say which instructions they use.
"""

import ctypes
import json
import sys
from pathlib import Path

import torch
from process import answer, seconds_of, wait_for_turn
from workload import STEP

# Enough for the weights to leave the cache between one token and the next, as a whole model's do.
LAYERS = 4


def announce_libraries() -> None:
    x = torch.ones(64, 64)
    if torch.backends.mkl.is_available():
        with torch.backends.mkl.verbose(torch.backends.mkl.VERBOSE_ON):
            x @ x
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], "")
    ctypes.CDLL(None).fflush(None)


def openblas_core() -> str | None:
    """The kernels that a preloaded OpenBLAS chose."""
    name_of_core = getattr(ctypes.CDLL(None), "openblas_get_corename", None)
    if name_of_core:
        name_of_core.restype = ctypes.c_char_p
    return name_of_core and name_of_core().decode()


def main() -> None:
    config = json.loads(Path(sys.argv[1], "config.json").read_text(encoding="utf-8"))
    torch.set_num_threads(int(sys.argv[2]))
    width, inner = config["hidden_size"], config["intermediate_size"]
    shapes = [(width, width), (width, width), (inner, width), (inner, width), (width, inner)]
    weights = [torch.randn(shape) for shape in shapes * LAYERS]
    micro_batch_rows = STEP.group_size * (STEP.prompt_tokens + STEP.new_tokens)
    activations = {size: torch.randn(micro_batch_rows, size) for size in (width, inner)}

    def quarter_of_a_step() -> None:
        for _ in range(STEP.new_tokens // STEP.prompts):
            for weight in weights:
                activations[weight.shape[1]][: STEP.samples] @ weight.T
        for weight in weights:
            x, dy = activations[weight.shape[1]], activations[weight.shape[0]]
            x[: STEP.group_size * STEP.prompt_tokens] @ weight.T
            x @ weight.T
            dy @ weight
            dy.T @ x

    announce_libraries()
    quarter_of_a_step()
    answer({"aten": torch.backends.cpu.get_cpu_capability(), "openblas_core": openblas_core()})
    while True:
        wait_for_turn()
        answer({"seconds": seconds_of(quarter_of_a_step)})


if __name__ == "__main__":
    main()
