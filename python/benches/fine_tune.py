"""Fine-tunes distilgpt2 with DistributedDataParallel, and prints the time of a step and the loss.

Run it with `benches/hosts.py -- python python/benches/fine_tune.py --model FOLDER tutti int8`. It needs Transformers.
The text is the documentation of Python's own `pydoc`. Each rank trains on other sentences of it.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from transformers import AutoModelForCausalLM, AutoTokenizer
from tutti_ccl.torch.hooks import Int8State, int8_hook

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("backend", choices=["gloo", "tutti"])
parser.add_argument("hook", choices=["none", "fp16", "int8"])
parser.add_argument("--model", required=True, help="a folder with the files of distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--tokens", type=int, default=64, help="of each rank in each step")
arguments = parser.parse_args()

torch.set_num_threads(1)
dist.init_process_group(arguments.backend)
rank, ranks = dist.get_rank(), dist.get_world_size()

text = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids)
lines = tokens[: len(tokens) // arguments.tokens * arguments.tokens].view(-1, 1, arguments.tokens)
lines = lines[torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))]
held_out, training = lines[:16, 0], lines[16:][rank::ranks]

# Without dropout, runs differ only by their gradients' arithmetic.
network = AutoModelForCausalLM.from_pretrained(arguments.model).eval()
model = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
if arguments.hook == "fp16":
    model.register_comm_hook(None, fp16_compress_hook)
elif arguments.hook == "int8":
    model.register_comm_hook(Int8State(), int8_hook)
optimiser = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)


def held_out_loss() -> float:
    with torch.no_grad():
        return float(network(held_out, labels=held_out).loss)


before = held_out_loss()
times = []
for step in range(arguments.steps):
    started = time.perf_counter()
    line = training[step % len(training)]
    model(line, labels=line).loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    times.append(time.perf_counter() - started)
if rank == 0:
    losses = f"held-out loss {before:.4f} -> {held_out_loss():.4f}"
    print(f"{arguments.backend}, hook {arguments.hook}: {statistics.median(times):.2f} s a step; {losses}")
dist.destroy_process_group()
