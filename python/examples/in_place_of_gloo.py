"""Answers a question with transformers' own tensor parallelism. Nothing here knows of Tutti.

Run it with `TUTTI_AS_GLOO=1 torchrun --standalone --nproc-per-node 3 in_place_of_gloo.py`.
"""

import argparse
import os
import time
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--prompt", default="What does tutti mean in music?")
parser.add_argument("--tokens", type=int, default=32)
arguments = parser.parse_args()

shards = DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, distributed_config=shards)
tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
prompt = tokenizer.apply_chat_template(
    [{"role": "user", "content": arguments.prompt}], add_generation_prompt=True, return_tensors="pt"
).to(model.device)

dist.barrier()
started = time.perf_counter()
tokens = model.generate(**prompt, min_new_tokens=arguments.tokens, max_new_tokens=arguments.tokens, do_sample=False)
if dist.get_rank() == 0:
    print(f"{(time.perf_counter() - started) / arguments.tokens * 1000:.1f} ms a token")
    print(f"text: {tokenizer.decode(tokens[0, -arguments.tokens :])!r}")
dist.destroy_process_group()
