"""Trains with DistributedDataParallel while one rank is slower, and prints whom Tutti names.

Run it with `torchrun --nproc-per-node 8 straggler.py --slow-rank 5`. The ranks pretend to be on two hosts.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
import tutti_ccl.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--slow-rank", type=int, help="without it, the job is healthy")
parser.add_argument("--slower", type=float, default=0.1, help="it pauses for this share of a step in each")
parser.add_argument("--seconds", type=float, default=20)
parser.add_argument("--batch", type=int, default=200)
parser.add_argument("--load", type=float, default=0, help="seconds of each step that loading its batch takes")
args = parser.parse_args()

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ["TUTTI_HOST_ID"] = f"host{2 * rank // ranks}"
torch.set_num_threads(1)
dist.init_process_group("tutti")

layers = [torch.nn.Linear(256, 256) if index % 2 == 0 else torch.nn.ReLU() for index in range(7)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.randn(args.batch, 256)

end = time.monotonic() + args.seconds
is_over = torch.zeros(1)
steps, pause = 0, 0.0
while not is_over:
    began = time.monotonic()
    for _ in range(10):
        time.sleep(args.load + pause)
        optimiser.zero_grad()
        model(batch).square().mean().backward()
        optimiser.step()
        steps += 1
    if rank == args.slow_rank:
        pause = args.slower * (time.monotonic() - began) / 10
    dist.all_reduce(is_over.fill_(time.monotonic() >= end), dist.ReduceOp.MAX)

if rank == 0:
    ranking = tutti_ccl.torch.stragglers()
    delays = ", ".join(f"rank {it.rank} {it.delayed_others_s:.2f} s" for it in ranking)
    print(f"{steps} steps; slow: {[it.rank for it in ranking if it.is_slow]}; kept others waiting: {delays}")
dist.barrier()
dist.destroy_process_group()
