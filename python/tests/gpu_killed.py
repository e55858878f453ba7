"""Kills one of two ranks in the midst of a training step, with PyTorch's watchdog as it is by default. It passes if the
other never gets to save weights that were stepped on unreduced gradients."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FATAL_STEP = 3


def train(rank, arguments, folder):
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    dist.init_process_group(arguments.backend, f"file://{folder}/store", rank=rank, world_size=2)
    layer = torch.nn.Linear(1, 1, bias=False, device=device)
    torch.nn.init.zeros_(layer.weight)
    model, optimizer = DistributedDataParallel(layer), torch.optim.SGD(layer.parameters(), lr=1)
    for step in range(1, FATAL_STEP + 1):
        optimizer.zero_grad()
        # The ranks' gradients are -1 and -3, so each step adds 2.
        loss = -model(torch.full((1,), 1.0 + 2 * rank, device=device)).sum()
        if rank == 1 and step == FATAL_STEP:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
        weight = layer.weight.item()
        if rank == 0:
            with open(f"{folder}/saved", "a") as saved:
                print(weight, file=saved)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="tutti")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        context = torch.multiprocessing.get_context("spawn")
        ranks = [context.Process(target=train, args=(rank, arguments, folder)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        weights = [float(line) for line in Path(folder, "saved").read_text().split()]
    if weights != [2.0 * step for step in range(1, FATAL_STEP)] or ranks[0].exitcode == 0:
        sys.exit(f"FAILED: rank 0 saved the weights {weights}, and ended with {ranks[0].exitcode}")
    print(f"passed on {arguments.backend}")
