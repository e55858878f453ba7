"""Times PyTorch's calls on Tutti beside Gloo, and beside PyTorch's backend that does nothing.

Run it with `torchrun --nproc-per-node 2 torch_calls.py`. The backends take turns, and results are checked.
Each figure is the slowest rank's median.
"""

import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

ROUNDS = 5
SIZES = 64, 4 << 10, 256 << 10, 16 << 20
BACKENDS = "fake", "gloo", "tutti"

importlib.import_module("torch.testing._internal.distributed.fake_pg")
torch.set_num_threads(1)
dist.init_process_group("tutti")
rank, ranks = dist.get_rank(), dist.get_world_size()
groups = {backend: dist.new_group(backend=backend) for backend in BACKENDS}
TOTAL = ranks * (ranks + 1) // 2


def pass_round(whole: torch.Tensor, part: torch.Tensor, group: Any) -> None:
    """Passes rank 0's tensor round all ranks and back."""
    if rank > 0:
        dist.recv(whole, rank - 1, group)
    dist.send(whole, (rank + 1) % ranks, group)
    if rank == 0:
        dist.recv(whole, ranks - 1, group)


Call = Callable[[torch.Tensor, torch.Tensor, Any], object]
# Each has the tensor that it writes, and the last element there when rank r gives r + 1.
CALLS: dict[str, tuple[Call, str, int]] = {
    "all_reduce": (lambda whole, part, group: dist.all_reduce(whole, group=group), "whole", TOTAL),
    "all_gather": (lambda whole, part, group: dist.all_gather_into_tensor(whole, part, group), "whole", ranks),
    "reduce_scatter": (lambda whole, part, group: dist.reduce_scatter_tensor(part, whole, group=group), "part", TOTAL),
    "broadcast": (lambda whole, part, group: dist.broadcast(whole, 0, group), "whole", 1),
    "send and recv": (pass_round, "whole", 1),
}


def microseconds(name: str, backend: str, size: int) -> float:
    """The slowest rank's median time of a call."""
    call, written, expected = CALLS[name]
    count = max(size // 4 // ranks, 1)
    tensors = {"whole": torch.empty(count * ranks), "part": torch.empty(count)}
    times = []
    for _ in range(max(5, min(100, (1 << 24) // size))):
        whole, part = (tensor.fill_(rank + 1) for tensor in tensors.values())
        dist.barrier()
        started = time.perf_counter()
        call(whole, part, groups[backend])
        times.append(time.perf_counter() - started)
    assert backend == "fake" or tensors[written][-1] == expected, f"{backend} got a wrong {name}"
    slowest = torch.tensor(statistics.median(times) * 1e6)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


speedups = []
for name in CALLS:
    for size in SIZES:
        rounds = [[microseconds(name, backend, size) for backend in BACKENDS] for _ in range(ROUNDS)]
        nothing, gloo, tutti = map(statistics.median, zip(*rounds, strict=True))
        speedups.append(gloo / tutti)
        if rank == 0:
            times = f"nothing {nothing:>7.1f} us  gloo {gloo:>9.1f} us  tutti {tutti:>8.1f} us"
            print(f"{name:15}{size:>9} B  {times}  {gloo / tutti:>6.1f}x", flush=True)
if rank == 0:
    print(f"Tutti is {statistics.geometric_mean(speedups):.1f}x as fast as Gloo, and at least {min(speedups):.1f}x.")
dist.destroy_process_group()
