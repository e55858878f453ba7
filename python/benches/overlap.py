"""Times what an asynchronous allreduce adds to a backward pass that runs beside it, on Tutti and on Gloo.

Run it with `torchrun --standalone --nproc-per-node 2 overlap.py`. The cases alternate. Each time is the slowest rank's,
and each figure the median over the rounds.
"""

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

# A pass varies by more than a 25 MiB allreduce costs, so the median needs many.
ROUNDS = 81

torch.set_num_threads(1)
dist.init_process_group("tutti")
groups = [None, dist.new_group(backend="gloo"), dist.group.WORLD]
model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(1024, 1024), nn.GELU())))
batch = torch.randn(256, 1024)


def milliseconds(group: Any, data: torch.Tensor) -> float:
    loss = model(batch).square().mean()
    data.fill_(1)
    dist.barrier()
    started = time.perf_counter()
    work = dist.all_reduce(data, group=group, async_op=True) if group else None
    loss.backward()
    if work:
        work.wait()
    elapsed = torch.tensor(time.perf_counter() - started)
    assert not work or data.min() == data.max() == dist.get_world_size()
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed) * 1000


for mebibytes in 25, 150:
    data = torch.empty(mebibytes << 18)
    rounds = [[milliseconds(group, data) for group in groups] for _ in range(ROUNDS)]
    alone = statistics.median(times[0] for times in rounds)
    gloo, tutti = (statistics.median(times[case] - times[0] for times in rounds) for case in (1, 2))
    if dist.get_rank() == 0:
        added = f"gloo adds {gloo:.1f} ms, tutti {tutti:.1f} ms, which is {tutti / gloo:.2f} of that"
        print(f"{mebibytes:>3} MiB beside a pass of {alone:.0f} ms: {added}")
dist.destroy_process_group()
