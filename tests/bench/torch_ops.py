"""Usage: torch_ops.py OP FILE THREADS REPEATS

A worker (see process.py) that times one op in PyTorch. It first writes the op's inputs and results to a safetensors
file, for rille_ops.lua.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_top_p
from peers import FASTEST_DTYPE
from process import Record, answer, seconds_of, wait_for_turn
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

# The tensors for the file, the functions to time by name, and facts for the report.
Prepared = tuple[dict[str, torch.Tensor], dict[str, Callable[[], Any]], Record]


def matmul() -> Prepared:
    rows, depth, columns = 2048, 576, 3072
    dtype = torch.bfloat16 if FASTEST_DTYPE == "bf16" else torch.float32
    x, weight = torch.randn(rows, depth, dtype=dtype), torch.randn(columns, depth, dtype=dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    product = partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], "")
    facts = {
        "dtype": FASTEST_DTYPE,
        "shape": f"{rows} x {depth} by {depth} x {columns}",
        "flops": 2 * rows * depth * columns,
    }
    return {"x": x, "weight": weight, "y": product()}, {"product": product}, facts


def calls() -> Prepared:
    layers, rows, width = 100, 4, 16
    x, dout = torch.randn(rows, width), torch.randn(rows, width)
    scale, weight = torch.ones(width, requires_grad=True), torch.linalg.qr(torch.randn(width, width)).Q.contiguous()
    weight.requires_grad_()

    def train() -> torch.Tensor:
        y = x
        for _ in range(layers):
            y = linear(rms_norm(y, (width,), scale, 1e-6), weight)
        y.backward(dout)
        return y

    tensors = {"x": x, "dout": dout, "scale": scale, "weight": weight, "y": train(), "dweight": weight.grad}
    tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()} | {"layers": torch.tensor([layers])}
    return tensors, {"train": train}, {"layers": layers, "shape": f"{rows} x {width} by {width} x {width}"}


def attention() -> Prepared:
    batch, length, heads, width = 1, 4096, 32, 128
    # Heads come first in PyTorch's layout and second in Rille's, and each side has its own contiguous.
    q, k, v, dout = (torch.randn(batch, heads, length, width, dtype=torch.bfloat16) for _ in range(4))
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]

    def attend() -> torch.Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=True)

    def with_backward() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(attend(), leaves, dout)

    forward = torch.no_grad()(attend)
    dq, dk, dv = with_backward()
    tensors = {"q": q, "k": k, "v": v, "dout": dout, "out": forward(), "dq": dq, "dk": dk, "dv": dv}
    tensors = {name: tensor.detach().transpose(1, 2).contiguous() for name, tensor in tensors.items()}
    facts = {"shape": f"{batch} x {length} x {heads} x {width}"}
    return tensors, {"forward": forward, "with_backward": with_backward}, facts


def top_p() -> Prepared:
    rows, vocabulary, spread, mass = 32, 49152, 3, 0.9
    logits = spread * torch.randn(rows, vocabulary)
    nucleus = torch_top_p.nucleus(logits, mass)
    works = {name: partial(sampler, logits, mass) for name, sampler in torch_top_p.SAMPLERS.items()}
    for name, sample in works.items():
        assert all(nucleus.gather(1, sample()).all() for _ in range(5)), f"{name}: a token is from outside the nucleus"
    sizes = nucleus.sum(1)
    facts = {
        "shape": f"{mass} on {rows} x {vocabulary:,}",
        "logits": f"normal with deviation {spread}, so that a nucleus has {sizes.min():,} to {sizes.max():,} tokens",
    }
    return {"logits": logits, "top_p": torch.tensor([mass]), "nucleus": nucleus}, works, facts


def gae() -> Prepared:
    count, longest, gamma, decay = 256, 512, 0.99, 0.95
    lengths, bootstrap = torch.randint(1, longest + 1, (count,)), torch.rand(count) < 0.5
    lengths[0] = longest
    # Time comes first, so that each turn of the loop reads and writes adjacent elements.
    rewards, values = torch.randn(longest, count), torch.randn(longest + 1, count)
    time = torch.arange(longest + 1)[:, None]
    is_step, is_state = time[:-1] < lengths, time <= lengths
    mask, next_weight = is_step.float(), gamma * (time[1:] < lengths + bootstrap).float()
    advantages, returns = torch.empty_like(rewards), torch.empty_like(rewards)
    rows = advantages.unbind()
    pairs = list(zip(rows[-2::-1], rows[:0:-1], strict=True))

    # The masks, the results' memory and the rows' views are made ahead, which leaves one in-place op for each step.
    @torch.inference_mode()
    def padded() -> None:
        torch.addcmul(rewards, next_weight, values[1:], out=advantages).sub_(values[:-1]).mul_(mask)
        for row, following in pairs:
            row.add_(following, alpha=gamma * decay)
        torch.add(advantages, values[:-1], out=returns)

    padded()
    padded_tensors = {"rewards": rewards, "advantages": advantages, "returns": returns}
    tensors = {name: tensor.T[is_step.T] for name, tensor in padded_tensors.items()}
    tensors |= {"values": values.T[is_state.T], "bootstrap": bootstrap, "factors": torch.tensor([gamma, decay])}
    tensors["cu_seqlens"] = torch.cat([torch.zeros(1), lengths.cumsum(0)]).int()
    return (
        tensors,
        {"estimate": padded},
        {"shape": f"{count} sequences of up to {longest}", "steps": int(lengths.sum())},
    )


def main() -> None:
    name, path, threads, repeats = sys.argv[1:]
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    tensors, works, facts = {op.__name__: op for op in (matmul, calls, attention, top_p, gae)}[name]()
    save_file(tensors, path)
    answer(facts)
    while True:
        wait_for_turn()
        answer({key: seconds_of(work, int(repeats)) for key, work in works.items()})


if __name__ == "__main__":
    main()
