"""Shows calls in PyTorch's profiler, under the names that Gloo gives its own."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import profiler

Method = TypeVar("Method", bound=Callable[..., Any])
_autograd: Any = torch.autograd


def _tensors(argument: Any) -> list[Tensor]:
    return [argument] if isinstance(argument, Tensor) else [tensor for item in argument for tensor in _tensors(item)]


def profiled(name: str, inputs_at: int | None) -> Callable[[Method], Method]:
    """For a backend's method. `inputs_at` is the position of the argument whose shapes are recorded."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def call(self: Any, *arguments: Any) -> Any:
            if not profiler._is_profiler_enabled:
                return method(self, *arguments)
            inputs = [] if inputs_at is None else _tensors(arguments[inputs_at])
            return record(f"{self._backend_name}:{name}", inputs, lambda: method(self, *arguments))

        return cast(Method, call)

    return decorate


def record(name: str, inputs: list[Tensor], call: Callable[[], Any]) -> Any:
    """Makes the call. Its event ends when its work does."""
    event = _autograd._record_function_with_args_enter(name, *inputs)
    work = None
    try:
        work = call()
        return work
    finally:
        if work is None or work.is_completed():
            _autograd._record_function_with_args_exit(event)
        else:
            torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, work.get_future())
