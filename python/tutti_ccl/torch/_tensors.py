"""Presents tensors to the native module, by way of a contiguous copy where they are anything else."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise

import torch
from torch import Tensor

from tutti_ccl._errors import InvalidArgumentError
from tutti_ccl._native import Element, Memory


class _Elements(dict[torch.dtype, Element]):
    def __missing__(self, dtype: torch.dtype) -> Element:
        return self.setdefault(dtype, Element(str(dtype).removeprefix("torch."), dtype.itemsize))


_ELEMENTS = _Elements()
_STRIDED = torch.strided


def memory(tensor: Tensor) -> Memory:
    """The memory of a tensor that `Staging` has returned."""
    # The storage is the owner, since a program may point the tensor elsewhere.
    return Memory(tensor.untyped_storage(), tensor.data_ptr(), tensor.numel(), _ELEMENTS[tensor.dtype], tensor.is_cuda)


def _is_plain(tensor: Tensor) -> bool:
    if tensor.layout is not _STRIDED:
        raise InvalidArgumentError(f"a tensor has the layout {tensor.layout}; only all_reduce takes sparse_coo")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InvalidArgumentError(f"Tutti takes CPU and CUDA tensors, but this one is on {tensor.device}")
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        # The pending result of a functional collective has no memory of its own, but can be copied.
        if hasattr(tensor, "trigger_wait"):
            return False
        raise InvalidArgumentError(f"Tutti takes tensors with memory of their own, not a {type(tensor).__name__}")
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _blank(like: Tensor, count: int) -> Tensor:
    return torch.empty(count, dtype=like.dtype, device=like.device)


def _copy(tensor: Tensor) -> Tensor:
    flat = _blank(tensor, tensor.numel())
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat


def _joined(tensors: Sequence[Tensor]) -> Tensor | None:
    """A flat view of `tensors`, if they follow each other in one storage."""
    first, plain = tensors[0], [_is_plain(tensor) for tensor in tensors]
    for before, after in pairwise(tensors):
        if after.dtype != first.dtype or after.device != first.device:
            kinds = f"{first.dtype} on {first.device} and {after.dtype} on {after.device}"
            raise InvalidArgumentError(f"the tensors of a list must be alike, but there are {kinds}")
        if all(plain):
            is_shared = before.untyped_storage().data_ptr() == after.untyped_storage().data_ptr()
            plain[0] = is_shared and before.data_ptr() + before.nbytes == after.data_ptr()
    count = sum(tensor.numel() for tensor in tensors)
    return first.detach().as_strided((count,), (1,)) if all(plain) else None


def _parts(flat: Tensor, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    parts = flat.split_with_sizes([tensor.numel() for tensor in tensors])
    return [(tensor, part.view(tensor.shape)) for tensor, part in zip(tensors, parts, strict=True)]


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any of the plain ones among `tensors` share memory."""
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors if _is_plain(tensor) and tensor.numel())
    return any(start + size > following for (start, size), (following, _) in pairwise(spans))


def apart(input: Tensor, output: Tensor, in_place: int | None) -> Tensor:
    """`input`, or a copy if it overlaps `output` other than by starting `in_place` bytes into it."""
    offset = input.data_ptr() - output.data_ptr()
    return input if offset == in_place or not -input.nbytes < offset < output.nbytes else _copy(input)


class Staging:
    """Stands in for the tensors of one piece of work, and copies results back to those that need it."""

    __slots__ = ("copies", "stream")

    def __init__(self) -> None:
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.stream: torch.cuda.Stream | None = None
        """Where results are copied back, if not on the stream that is current by then."""

    def read(self, tensor: Tensor) -> Tensor:
        """A plain tensor with the values of `tensor`."""
        return tensor if _is_plain(tensor) else _copy(tensor)

    def write(self, tensor: Tensor) -> Tensor:
        """A plain tensor whose values will end up in `tensor`."""
        return tensor if _is_plain(tensor) else self._stand_in(_blank(tensor, tensor.numel()), [tensor])

    def update(self, tensor: Tensor, is_shared: bool = False) -> Tensor:
        """Both `read` and `write`."""
        return tensor if _is_plain(tensor) and not is_shared else self._stand_in(_copy(tensor), [tensor])

    def read_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """`read` for the concatenation of `tensors`."""
        flat = _joined(tensors)
        if flat is None:
            flat = _blank(tensors[0], sum(tensor.numel() for tensor in tensors))
            for tensor, part in _parts(flat, tensors):
                part.copy_(tensor.detach())
        return flat

    def write_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """`write` for the concatenation of `tensors`."""
        flat = _joined(tensors)
        if flat is None:
            flat = self._stand_in(_blank(tensors[0], sum(tensor.numel() for tensor in tensors)), tensors)
        return flat

    def write_from_host(self, tensor: Tensor) -> Tensor:
        """`write`, with a stand-in in host memory."""
        _is_plain(tensor)
        self.stream = torch.cuda.current_stream(tensor.device)
        return self._stand_in(torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu"), [tensor])

    def copy_back(self) -> None:
        """Delivers the results."""
        # This mode writes any tensor, whatever mode it was made in, and `data` keeps autograd from noticing.
        with torch.inference_mode(), torch.cuda.stream(self.stream) if self.stream else nullcontext():
            for tensor, result in self.copies:
                tensor.data.copy_(result)
        self.copies = []

    def _stand_in(self, flat: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        for tensor in tensors:
            if tensor.numel() and any(
                n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            ):
                raise InvalidArgumentError("an output is an expanded tensor, whose elements share memory")
        self.copies += _parts(flat, tensors)
        return flat
