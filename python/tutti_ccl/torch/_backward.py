"""Keeps signal handlers out of `backward()`, where they would see gradients that are not all reduced."""

from functools import cache, partial

import torch

from tutti_ccl import _native


@cache
def defer_signals() -> None:
    """Wraps the function through which `backward` and `grad` enter PyTorch's engine."""
    functions = vars(torch.autograd)
    functions["_engine_run_backward"] = partial(_native.with_signals_deferred, functions["_engine_run_backward"])
