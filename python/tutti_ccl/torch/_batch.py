"""Translates PyTorch's forms of the collectives into Tutti's calls."""

import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tutti_ccl import _collectives as c
from tutti_ccl import _native
from tutti_ccl._calls import Op, PremulSum
from tutti_ccl._errors import InvalidArgumentError
from tutti_ccl.torch._tensors import Staging, apart, memory

_Kind: Any = dist.ReduceOp.RedOpType
# By number, since hashing and comparing PyTorch's enum costs a short call 4 % of its time.
_OPS: dict[int, Op] = {
    _Kind.SUM.value: "sum",
    _Kind.AVG.value: "average",
    _Kind.PRODUCT.value: "product",
    _Kind.MIN.value: "min",
    _Kind.MAX.value: "max",
    _Kind.BAND.value: "and",
    _Kind.BOR.value: "or",
    _Kind.BXOR.value: "xor",
}


def reduction(op: Any) -> Op:
    """Tutti's name for PyTorch's `ReduceOp`."""
    known = _OPS.get(op.op.value)
    if known is not None:
        return known
    factor = op.__getstate__()[1] if op.op == _Kind.PREMUL_SUM else None
    if factor is None:
        raise InvalidArgumentError(f"{op.op} is not a reduction, or has no factor")
    factor = factor.item() if isinstance(factor, Tensor) else factor
    # PyTorch makes a float of every factor, but integer tensors need an integer.
    return PremulSum(int(factor) if factor and float(factor).is_integer() and abs(factor) < 2**63 else factor)


class Batch(Staging):
    """Calls that make up one piece of work. Building it checks the arguments and sends nothing."""

    __slots__ = ("calls", "core", "on_device")

    def __init__(self, core: _native.Communicator) -> None:
        self.copies, self.stream = [], None
        self.core = core
        self.calls: list[_native.Call] = []
        self.on_device: list[Tensor] = []
        """The CUDA tensors that the calls use."""

    def add(
        self,
        collective: int,
        input: Tensor | None,
        output: Tensor | None,
        op: Op | None = None,
        root: int = 0,
        *blocks: Sequence[int] | None,
    ) -> None:
        """Adds a collective of plain tensors."""
        source = None if input is None else self._memory(input)
        target = source if output is input else None if output is None else self._memory(output)
        self.calls.append(self.core.collective(collective, source, target, op, root, *blocks))

    def allreduce(self, tensor: Tensor, op: Op, is_shared: bool = False) -> None:
        data = self.update(tensor, is_shared)
        self.add(c.ALLREDUCE, data, data, op)

    def reduce(self, tensor: Tensor, op: Op, root: int) -> None:
        data = self.update(tensor) if root == self.core.rank else self.read(tensor)
        self.add(c.REDUCE, data, data, op, root)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        data = self.read(tensor) if root == self.core.rank else self.write(tensor)
        self.add(c.BROADCAST, data, data, None, root)

    def allgather(self, output: Tensor, input: Tensor) -> None:
        input, output = self.read(input), self.write(output)
        self.add(c.ALLGATHER, apart(input, output, self.core.rank * input.nbytes), output)

    def allgather_list(self, outputs: Sequence[Tensor], input: Tensor) -> None:
        counts = self._counts("output", outputs)
        if min(counts) == max(counts):
            return self.allgather(self.write_all(outputs), input)
        input, output = self.read(input), self.write_all(outputs)
        self.add(c.ALLGATHERV, apart(input, output, None), output, None, 0, None, counts)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: Op) -> None:
        input, output = self.read(input), self.write(output)
        self.add(c.REDUCE_SCATTER, apart(input, output, -self.core.rank * output.nbytes), output, op)

    def reduce_scatter_list(self, output: Tensor, inputs: Sequence[Tensor], op: Op) -> None:
        counts = self._counts("input", inputs)
        if min(counts) == max(counts):
            return self.reduce_scatter(output, self.read_all(inputs), op)
        input, output = self.read_all(inputs), self.write(output)
        self.add(c.REDUCE_SCATTERV, apart(input, output, None), output, op, 0, counts)

    def gather(self, output: Tensor | None, input: Tensor, root: int) -> None:
        input = self.read(input)
        if root != self.core.rank or output is None:
            return self.add(c.GATHER, input, None, None, root)
        output = self.write(output)
        self.add(c.GATHER, apart(input, output, root * input.nbytes), output, None, root)

    def gather_list(self, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
        is_root = root == self.core.rank
        self.gather(self.write_all(self._even("output", outputs)) if is_root else None, input, root)

    def scatter_list(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        output = self.write(output)
        if root != self.core.rank:
            return self.add(c.SCATTER, None, output, None, root)
        input = self.read_all(self._even("input", inputs))
        self.add(c.SCATTER, apart(input, output, -root * output.nbytes), output, None, root)

    def alltoall(self, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]) -> None:
        blocks = self._blocks("input", input, input_rows), self._blocks("output", output, output_rows)
        input, output = self.read(input), self.write(output)
        if output_rows or input_rows:
            self.add(c.ALLTOALLV, apart(input, output, None), output, None, 0, *blocks)
        else:
            self.add(c.ALLTOALL, apart(input, output, None), output)

    def alltoall_list(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        # No rank can tell that all ranks' tensors are equally long, so this is always the form with counts.
        blocks = self._counts("input", inputs), self._counts("output", outputs)
        input, output = self.read_all(inputs), self.write_all(outputs)
        self.add(c.ALLTOALLV, apart(input, output, None), output, None, 0, *blocks)

    def send(self, tensor: Tensor, to: int, tag: int) -> None:
        """Messages pass through the host. On a stream they would have no tags, and wait for each other."""
        self.calls.append(_native.Call.send(memory(self.read(tensor).cpu()), to, _tag(tag)))

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> None:
        data = self.write_from_host(tensor) if tensor.is_cuda else self.write(tensor)
        self.calls.append(_native.Call.receive(memory(data), source, _tag(tag), True))

    def _memory(self, tensor: Tensor) -> _native.Memory:
        if tensor.is_cuda:
            self.on_device.append(tensor)
        return memory(tensor)

    def _counts(self, name: str, tensors: Sequence[Tensor]) -> list[int]:
        if len(tensors) != self.core.size:
            raise InvalidArgumentError(f"the {name} list has {len(tensors)} tensors for {self.core.size} ranks")
        return [tensor.numel() for tensor in tensors]

    def _even(self, name: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        counts = self._counts(name, tensors)
        if min(counts) != max(counts):
            raise InvalidArgumentError(
                f"the tensors of the {name} list must be equally large, but have {counts} elements"
            )
        return tensors

    def _blocks(self, name: str, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        length, ranks = tensor.shape[0] if tensor.dim() else 1, self.core.size
        split = rows or [length // ranks] * ranks
        if len(split) != ranks or min(split) < 0 or sum(split) != length:
            how = f"into {list(rows)}" if rows else "equally"
            raise InvalidArgumentError(f"the {name} has {length} rows, which {ranks} ranks cannot split {how}")
        return [count * math.prod(tensor.shape[1:]) for count in split]


def _tag(tag: int) -> int:
    # PyTorch's tags have a sign, and so leave the upper half of Tutti's to the backend itself.
    if not 0 <= tag < 1 << 31:
        raise InvalidArgumentError(f"tag is {tag}, but must be from 0 to 2**31 - 1")
    return tag
