"""Continues a text with GPT-2, whose attention heads and hidden units are divided among the ranks.

It needs transformers. Run it with `torchrun --standalone --nproc-per-node 2 tensor_parallel.py`.
"""

import argparse
import time
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="tutti")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--prompt", default="When the whole orchestra plays at once,")
parser.add_argument("--tokens", type=int, default=64)
arguments = parser.parse_args()

dist.init_process_group(arguments.backend)
rank, ranks = dist.get_rank(), dist.get_world_size()


class Columns(nn.Module):
    """This rank's share of a layer's outputs, in each of its `parts`."""

    def __init__(self, layer: Any, parts: int) -> None:
        super().__init__()
        self.weight = layer.weight.unflatten(1, (parts, ranks, -1))[:, :, rank].flatten(1).contiguous()
        self.bias = layer.bias.view(parts, ranks, -1)[:, rank].flatten()

    def forward(self, x: Tensor) -> Any:
        return x @ self.weight + self.bias


class Rows(nn.Module):
    """A layer that has only this rank's share of its inputs, and so adds up the ranks' results."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight.chunk(ranks)[rank].clone(), layer.bias

    def forward(self, x: Tensor) -> Any:
        dist.all_reduce(total := x @ self.weight)
        return total + self.bias


tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model: Any = AutoModelForCausalLM.from_pretrained(arguments.model).requires_grad_(False)
if model.config.n_head % ranks:
    parser.error(f"{ranks} ranks cannot share {model.config.n_head} attention heads")
for block in model.transformer.h:
    block.attn.c_attn, block.attn.c_proj = Columns(block.attn.c_attn, parts=3), Rows(block.attn.c_proj)
    block.attn.split_size //= ranks
    block.mlp.c_fc, block.mlp.c_proj = Columns(block.mlp.c_fc, parts=1), Rows(block.mlp.c_proj)

prompt = tokenizer(arguments.prompt, return_tensors="pt")
dist.barrier()
started = time.perf_counter()
tokens = model.generate(
    **prompt, min_new_tokens=arguments.tokens, max_new_tokens=arguments.tokens, repetition_penalty=1.2, pad_token_id=0
)
if rank == 0:
    print(f"{(time.perf_counter() - started) / arguments.tokens * 1000:.1f} ms a token")
    print(f"text: {tokenizer.decode(tokens[0])!r}")
dist.destroy_process_group()
