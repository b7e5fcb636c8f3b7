"""Usage: torch_all_reduce.py RANKS BYTES REPEATS

As rille_all_reduce.lua, with Gloo on the loopback interface. It prints the seconds for the tensor as one call, and as
several calls under way at once, which Gloo's threads overlap.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from process import answer, seconds_of

CALLS = [1, 4, 16, 64]


def all_reduce(parts: tuple[torch.Tensor, ...]) -> None:
    for work in [dist.all_reduce(part, async_op=True) for part in parts]:
        work.wait()


def run_rank(rank: int, size: int, count: int, repeats: int, store: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=size)
    tensor, seconds = torch.zeros(count), torch.zeros(len(CALLS), repeats)
    for row, calls in zip(seconds, CALLS, strict=True):
        for i in range(repeats):
            tensor.fill_(rank + 1)
            dist.barrier()
            row[i] = seconds_of(partial(all_reduce, tensor.chunk(calls)))
        if not tensor.eq(size * (size + 1) / 2).all():
            sys.exit("the sum is wrong")
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if rank == 0:
        answer(dict(zip(CALLS, seconds.amin(1).tolist(), strict=True)))
    dist.destroy_process_group()


def main() -> None:
    size, byte_count, repeats = map(int, sys.argv[1:])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (size, byte_count // 4, repeats, Path(folder) / "store"), size)


if __name__ == "__main__":
    main()
