"""The ops that gpu.py times: their inputs and PyTorch's results, for gpu_ops.lua, and PyTorch's way to run them.

A large tensor is one slab repeated, so that little goes through the file and yet the whole result is checked.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch_ops
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention, silu

Work = Callable[[], Any]
# Several times any GPU's L2 cache.
UNCACHED_BYTES = 2**28


@dataclass
class Case:
    op: str  # its name in gpu_ops.lua
    title: str
    tensors: dict[str, torch.Tensor]
    copies: int = 1
    amount: float = 0  # of one call: FLOP, or the fewest bytes that it must read and write
    peer: dict[str, Work] = field(default_factory=dict)


def bf16(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def size_of(*tensors: torch.Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def as_graph(work: Work, device: torch.device) -> Work:
    """Spares the peer its launches."""
    if device.type != "cuda":
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    # A graph does not keep its tensors alive, but `work` does.
    return partial(lambda _: graph.replay(), work)


def sdpa_works(backend: SDPBackend, slabs: list[torch.Tensor], copies: int, causal: bool) -> tuple[Work, Work]:
    # Tokens come before heads in memory, as both sides prefer.
    *leaves, dout = (slab.repeat(copies, 1, 1, 1).transpose(1, 2) for slab in slabs)
    leaves = [leaf.requires_grad_() for leaf in leaves]

    def attend() -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*leaves, is_causal=causal)

    return torch.no_grad()(attend), lambda: torch.autograd.grad(attend(), leaves, dout)


def attention(batch: int, length: int, heads: int, width: int, causal: bool) -> Case:
    slabs = [bf16(1, length, heads, width) for _ in range(4)]
    forward, with_backward = sdpa_works(SDPBackend.FLASH_ATTENTION, slabs, batch, causal)
    results = [result[:1].transpose(1, 2) for result in (forward(), *with_backward())]
    tensors = dict(zip(["q", "k", "v", "dout", "out", "dq", "dk", "dv"], slabs + results, strict=True))
    peer = {"flash forward": forward, "flash with_backward": with_backward}
    if slabs[0].is_cuda:
        with suppress(RuntimeError):  # not every GPU and build has this back end
            forward, with_backward = sdpa_works(SDPBackend.CUDNN_ATTENTION, slabs, batch, causal)
            with_backward()
            peer |= {"cudnn forward": forward, "cudnn with_backward": with_backward}
    title = f"{batch} x {length} x {heads} x {width}, {'causal' if causal else 'full'}"
    flops = (2 if causal else 4) * batch * heads * length**2 * width
    return Case("attention", title, tensors | {"causal": torch.tensor(int(causal))}, batch, flops, peer)


def matmul(rows: int, depth: int, outputs: int, most_copies: int) -> Case:
    x, weight, y = bf16(rows, depth), bf16(outputs, depth), bf16(rows, outputs)
    copies = min(most_copies, math.ceil(UNCACHED_BYTES / weight.nbytes))
    weights = [weight.clone().T for _ in range(copies)]

    def products() -> None:
        for each in weights:
            torch.mm(x, each, out=y)

    products()
    tensors, flops = {"x": x, "weight": weight, "y": y}, 2 * rows * depth * outputs * copies
    return Case(
        "matmul", f"{rows} x {depth} x {outputs}", tensors, copies, flops, {"call": as_graph(products, x.device)}
    )


def int8_matmul(rows: int, depth: int, outputs: int, most_copies: int) -> Case:
    """Rille quantizes the weight, and PyTorch keeps it in bf16."""
    return replace(matmul(rows, depth, outputs, most_copies), op="int8_matmul")


def top_p() -> Case:
    tensors, works, facts = torch_ops.top_p()

    def on_device(work: Work) -> None:
        with tensors["logits"].device:
            work()

    peer = {f"by {name}": partial(on_device, work) for name, work in works.items()}
    return Case("sample", f"Top-p {facts['shape']}", tensors, peer=peer)


def gae() -> Case:
    tensors, works, facts = torch_ops.gae()
    peer = {"as a loop over time": as_graph(works["estimate"], tensors["rewards"].device)}
    return Case("gae", f"GAE, {facts['shape']}", tensors, peer=peer)


# ---- Kernels that memory bounds. Each takes the rows and the width of a slab, and `amount` is that of one slab.


def copy(rows: int, width: int) -> Case:
    x = bf16(rows, width)
    return Case("copy", "copy", {"x": x}, amount=size_of(x, x))


def add(rows: int, width: int) -> Case:
    a, b = bf16(rows, width), bf16(rows, width)
    return Case("binary", "add", {"a": a, "b": b, "y": a + b}, amount=size_of(a, b, a))


def norm_tensors(rows: int, width: int) -> dict[str, torch.Tensor]:
    x, weight, dy, eps = bf16(rows, width), bf16(width), bf16(rows, width), torch.tensor(1e-5)
    exact_x, exact_weight = x.float().requires_grad_(), weight.float().requires_grad_()
    rstd = (exact_x.square().mean(1) + eps).rsqrt()
    y = exact_x * rstd[:, None] * exact_weight
    dx, dweight = torch.autograd.grad(y, [exact_x, exact_weight], dy.float())
    results = {"y": y.bfloat16(), "rstd": rstd, "dx": dx.bfloat16(), "dweight": dweight.bfloat16()}
    return {"x": x, "weight": weight, "dy": dy, "eps": eps} | results


def rms_norm(rows: int, width: int) -> Case:
    tensors = norm_tensors(rows, width)
    return Case("rms_norm", "rms_norm", tensors, amount=2 * tensors["x"].nbytes)


def rms_norm_backward(rows: int, width: int) -> Case:
    tensors = norm_tensors(rows, width)
    return Case("rms_norm_backward", "rms_norm_backward", tensors, amount=3 * tensors["x"].nbytes)


def swiglu(rows: int, width: int) -> Case:
    gate, up = bf16(rows, width), bf16(rows, width)
    return Case("swiglu", "swiglu", {"gate": gate, "up": up, "y": silu(gate) * up}, amount=size_of(gate, up, up))


def rope(rows: int, width: int) -> Case:
    x, angles = bf16(rows, width // 128, 128), torch.randn(rows, 1, 64)
    (first, second), cos, sin = x.chunk(2, 2), angles.cos(), angles.sin()
    y = torch.cat([first * cos - second * sin, second * cos + first * sin], 2).bfloat16()
    return Case("rope", "rope", {"x": x, "cos": cos[:, 0], "sin": sin[:, 0], "y": y}, amount=size_of(x, y, cos, sin))


def token_logprobs(rows: int, width: int) -> Case:
    rows, vocabulary = rows // 8, 12 * width
    logits, targets = 3 * torch.randn(rows, vocabulary), torch.randint(vocabulary, (rows,))
    logprobs = logits.double().log_softmax(1)
    tensors = {
        "logits": logits,
        "targets": targets.int(),
        "temperature": torch.ones(rows),
        "logprobs": logprobs.gather(1, targets[:, None]).float(),
        "entropy": -(logprobs.exp() * logprobs).sum(1).float(),
    }
    return Case("token_logprobs", f"token_logprobs, {vocabulary:,} wide", tensors, amount=logits.nbytes)


def adamw(rows: int, width: int) -> Case:
    master, mean, grad = (torch.randn(rows, width) for _ in range(3))
    variance = torch.rand(rows, width) + 0.1
    lr, beta1, beta2, eps, decay, step = 0.1, 0.9, 0.99, 1e-8, 0.1, 3
    new_mean, new_variance = mean.lerp(grad, 1 - beta1), variance.lerp(grad.square(), 1 - beta2)
    update = new_mean / (1 - beta1**step) / ((new_variance / (1 - beta2**step)).sqrt() + eps)
    new_master = master * (1 - lr * decay) - lr * update
    weight = new_master.bfloat16()
    tensors = {"master": master, "mean": mean, "variance": variance, "grad": grad}
    tensors |= {"new_master": new_master, "new_mean": new_mean, "new_variance": new_variance, "new_weight": weight}
    tensors["settings"] = torch.tensor([1, lr, beta1, beta2, eps, decay, step])
    return Case("adamw", "adamw", tensors, amount=2 * size_of(master, mean, variance) + size_of(grad))


MEMORY_BOUND = [copy, add, rms_norm, rms_norm_backward, swiglu, rope, token_logprobs, adamw]
