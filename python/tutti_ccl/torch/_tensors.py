"""Presents tensors to the native module, by way of a contiguous copy where they are anything else.

A copy is filled and delivered in its call's turn: by the engine in host memory, and on the call's stream on a GPU.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor

from tutti_ccl._errors import InvalidArgumentError
from tutti_ccl._native import Element, Memory

Operand: TypeAlias = Tensor | Memory
"""A contiguous tensor, or a copy that the engine looks after."""


class _Elements(dict[torch.dtype, Element]):
    def __missing__(self, dtype: torch.dtype) -> Element:
        return self.setdefault(dtype, Element(str(dtype).removeprefix("torch."), dtype.itemsize))


ELEMENTS = _Elements()
_STRIDED = torch.strided


def memory(tensor: Tensor, is_cuda: bool) -> Memory:
    """The memory of a contiguous tensor."""
    # The storage is the owner, since a program may point the tensor elsewhere.
    storage, count, dtype = tensor.untyped_storage(), tensor.numel(), tensor.dtype
    if storage.nbytes() < (tensor.storage_offset() + count) * dtype.itemsize and count:
        raise _freed(tensor)
    return Memory(storage, tensor.data_ptr(), count, ELEMENTS[dtype], is_cuda)


def as_memory(operand: Operand) -> Memory:
    """The memory of any operand."""
    return operand if isinstance(operand, Memory) else memory(operand, operand.is_cuda)


def _freed(tensor: Tensor) -> InvalidArgumentError:
    size = tensor.untyped_storage().nbytes()
    return InvalidArgumentError(f"the storage of a tensor of shape {[*tensor.shape]} has been resized to {size} bytes")


def is_plain(tensor: Tensor) -> bool:
    """Whether a call can use the tensor where it lies. It raises for a tensor that no call takes."""
    if tensor.layout is not _STRIDED:
        raise InvalidArgumentError(f"a tensor has the layout {tensor.layout}; only all_reduce takes sparse_coo")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InvalidArgumentError(f"Tutti takes CPU and CUDA tensors, but this one is on {tensor.device}")
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        # The pending result of a functional collective has no memory of its own, but leads to a tensor that has.
        if hasattr(tensor, "trigger_wait"):
            return False
        raise InvalidArgumentError(f"Tutti takes tensors with memory of their own, not a {type(tensor).__name__}")
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def resolved(tensor: Tensor) -> Tensor:
    """The tensor that holds the elements, once its storage is known to reach all of them."""
    tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and tensor.untyped_storage().nbytes() < (tensor.storage_offset() + last + 1) * tensor.itemsize:
        raise _freed(tensor)
    return tensor


def require_writable(tensor: Tensor) -> None:
    """Refuses an output that cannot hold a value for each element."""
    if tensor.numel() and any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise InvalidArgumentError("an output is an expanded tensor, whose elements share memory")


def _joined(tensors: Sequence[Tensor]) -> Tensor | None:
    """A flat view of `tensors`, if they follow each other in one storage."""
    first, plain = tensors[0], [is_plain(tensor) for tensor in tensors]
    for before, after in pairwise(tensors):
        if after.dtype != first.dtype or after.device != first.device:
            kinds = f"{first.dtype} on {first.device} and {after.dtype} on {after.device}"
            raise InvalidArgumentError(f"the tensors of a list must be alike, but there are {kinds}")
        if all(plain):
            is_shared = before.untyped_storage().data_ptr() == after.untyped_storage().data_ptr() != 0
            plain[0] = is_shared and before.data_ptr() + before.nbytes == after.data_ptr()
    count = sum(tensor.numel() for tensor in tensors)
    return resolved(first).detach().as_strided((count,), (1,)) if all(plain) else None


def placed(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> tuple[Memory, list[range]] | None:
    """Memory that spans `tensors`, and where each lies in it, if a call can use them where they are.

    They must be plain, in host memory, and share no memory with each other or with the call's `others`.
    """
    first = tensors[0]
    if not all(is_plain(it) and it.is_cpu and it.dtype == first.dtype for it in (*tensors, *others)):
        return None
    filled = [it.data_ptr() for it in tensors if resolved(it).numel()]
    base, size = min(filled, default=0), first.itemsize
    if not base or any((address - base) % size for address in filled) or overlap([*tensors, *others]):
        return None
    starts = [(it.data_ptr() - base) // size if it.numel() else 0 for it in tensors]
    blocks = [range(start, start + it.numel()) for start, it in zip(starts, tensors, strict=True)]
    storages = [it.untyped_storage() for it in tensors]
    return Memory(storages, base, max(block.stop for block in blocks), ELEMENTS[first.dtype], False), blocks


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any of the plain ones among `tensors` share memory."""
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors if is_plain(tensor) and tensor.numel())
    return any(start + size > following for (start, size), (following, _) in pairwise(spans))


def copy_all(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copies the second of each pair to the first, on the current stream."""
    # This mode writes any tensor, whatever mode it was made in, and `data` keeps autograd from noticing.
    with torch.inference_mode():
        for target, source in pairs:
            target.data.copy_(source)


def _staged_on_host(tensors: Sequence[Tensor]) -> Memory:
    if any(it.is_neg() and not (it.is_floating_point() or it.is_complex()) for it in tensors):
        raise InvalidArgumentError("an integer tensor is a negated view; resolve_neg makes a plain one")
    described = [(it.data_ptr(), it.shape, it.stride(), it.is_conj(), it.is_neg()) for it in tensors]
    return Memory.staged([it.untyped_storage() for it in tensors], described, ELEMENTS[tensors[0].dtype])


class Staging:
    """Makes operands of the tensors of one piece of work."""

    __slots__ = ("copies_in", "copies_out")

    def __init__(self) -> None:
        self.copies_in: list[tuple[Tensor, Tensor]] = []
        """The copies on the GPU that come before the calls, each as its target and its source."""
        self.copies_out: list[tuple[Tensor, Tensor]] = []
        """Those that follow the calls."""

    def read(self, tensor: Tensor) -> Operand:
        """An operand with the values of `tensor`."""
        return tensor if is_plain(tensor) else self._stage([tensor], is_read=True)

    def write(self, tensor: Tensor) -> Operand:
        """An operand whose values will end up in `tensor`."""
        return tensor if is_plain(tensor) else self._stage([tensor], is_written=True)

    def update(self, tensor: Tensor, is_shared: bool = False) -> Operand:
        """Both `read` and `write`."""
        return tensor if is_plain(tensor) and not is_shared else self._stage([tensor], is_read=True, is_written=True)

    def read_all(self, tensors: Sequence[Tensor]) -> Operand:
        """`read` for the concatenation of `tensors`."""
        flat = _joined(tensors)
        return self._stage(tensors, is_read=True) if flat is None else flat

    def write_all(self, tensors: Sequence[Tensor]) -> Operand:
        """`write` for the concatenation of `tensors`."""
        flat = _joined(tensors)
        return self._stage(tensors, is_written=True) if flat is None else flat

    def apart(self, input: Operand, output: Operand, block: int | None) -> Operand:
        """`input`, or a copy if it overlaps `output` other than by the smaller being that `block` of the larger."""
        if type(input) is Memory or type(output) is Memory:
            return input
        offset, read, written = input.data_ptr() - output.data_ptr(), input.nbytes, output.nbytes
        is_in_place = block is not None and offset == (block * read if read <= written else -block * written)
        return input if is_in_place or not -read < offset < written else self._stage([input], is_read=True)

    def _stage(self, tensors: Sequence[Tensor], is_read: bool = False, is_written: bool = False) -> Operand:
        tensors = [resolved(tensor) for tensor in tensors]
        if is_written:
            for tensor in tensors:
                require_writable(tensor)
        if tensors[0].is_cpu:
            return _staged_on_host(tensors)
        counts = [tensor.numel() for tensor in tensors]
        flat = torch.empty(sum(counts), dtype=tensors[0].dtype, device=tensors[0].device)
        parts = [part.view(tensor.shape) for tensor, part in zip(tensors, flat.split_with_sizes(counts), strict=True)]
        if is_read:
            self.copies_in += zip(parts, tensors, strict=True)
        if is_written:
            self.copies_out += zip(tensors, parts, strict=True)
        return flat
