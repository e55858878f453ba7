"""Fine-tunes a language model on Python's own manual, with a share of each batch on each rank.

It needs transformers. Run it with `torchrun --standalone --nproc-per-node 2 data_parallel.py`.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="tutti")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=10)
arguments = parser.parse_args()

dist.init_process_group(arguments.backend)
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)

text = AutoTokenizer.from_pretrained(arguments.model)(topics["specialnames"], verbose=False).input_ids
samples = torch.tensor(text).unfold(0, TOKENS, TOKENS)
model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(arguments.model).train())
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

times = []
for step in range(arguments.steps):
    started = time.perf_counter()
    batch = samples[(step * ranks + rank) % len(samples)][None]
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(total := loss.detach())
    times.append(time.perf_counter() - started)
    if rank == 0:
        print(f"step {step}: loss {total / ranks:.6f}")
if rank == 0:
    print(f"{statistics.median(times) * 1000:.0f} ms a step")
dist.destroy_process_group()
