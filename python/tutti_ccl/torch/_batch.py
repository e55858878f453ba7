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
from tutti_ccl.torch._tensors import Operand, Staging, memory, placed

_Kind: Any = dist.ReduceOp.RedOpType
SUM: Any = _Kind.SUM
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
    # Comparing takes a third of the time that reading the kind does.
    if op == SUM:
        return "sum"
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

    __slots__ = ("calls", "core", "is_coalesced", "on_device")

    def __init__(self, core: _native.Communicator, is_coalesced: bool = False) -> None:
        self.copies_in, self.copies_out = [], []
        self.core, self.is_coalesced = core, is_coalesced
        self.calls: list[_native.Call] = []
        self.on_device: list[Tensor] = []
        """The CUDA tensors that the calls use."""

    def add(
        self,
        collective: int,
        input: Operand | None,
        output: Operand | None,
        op: Op | None = None,
        root: int = 0,
        *blocks: Sequence[int | range] | None,
    ) -> None:
        """Adds a collective."""
        source = None if input is None else self._memory(input)
        target = source if output is input else None if output is None else self._memory(output)
        self.calls.append(self.core.collective(collective, source, target, op, root, *blocks))

    def allreduce(self, tensor: Tensor, op: Op, is_shared: bool = False) -> None:
        data = self.update(tensor, is_shared)
        self.add(c.ALLREDUCE, data, data, op)

    def average_in_int8(self, tensor: Tensor, residual: Tensor | None) -> None:
        data = self._memory(self.update(tensor))
        lost = None if residual is None else self._memory(residual)
        self.calls.append(self.core.collective(c.ALLREDUCE, data, data, "average", 0, None, None, "int8", lost))

    def reduce(self, tensor: Tensor, op: Op, root: int) -> None:
        data = self.update(tensor) if root == self.core.rank else self.read(tensor)
        self.add(c.REDUCE, data, data, op, root)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        data = self.read(tensor) if root == self.core.rank else self.write(tensor)
        self.add(c.BROADCAST, data, data, None, root)

    def allgather(self, output: Tensor, input: Tensor) -> None:
        self._add_apart(c.ALLGATHER, self.read(input), self.write(output), self.core.rank)

    def allgather_list(self, outputs: Sequence[Tensor], input: Tensor) -> None:
        counts = self._counts("output", outputs)
        is_even = min(counts) == max(counts)
        if apart := self._placed(outputs, [input]):
            return self.add(c.ALLGATHER if is_even else c.ALLGATHERV, input, apart[0], None, 0, None, apart[1])
        source, target = self.read(input), self.write_all(outputs)
        if is_even:
            return self._add_apart(c.ALLGATHER, source, target, self.core.rank)
        self._add_apart(c.ALLGATHERV, source, target, None, None, 0, None, counts)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: Op) -> None:
        self._add_apart(c.REDUCE_SCATTER, self.read(input), self.write(output), self.core.rank, op)

    def reduce_scatter_list(self, output: Tensor, inputs: Sequence[Tensor], op: Op) -> None:
        counts = self._counts("input", inputs)
        is_even = min(counts) == max(counts)
        if apart := self._placed(inputs, [output]):
            return self.add(c.REDUCE_SCATTER if is_even else c.REDUCE_SCATTERV, apart[0], output, op, 0, apart[1])
        source, target = self.read_all(inputs), self.write(output)
        if is_even:
            return self._add_apart(c.REDUCE_SCATTER, source, target, self.core.rank, op)
        self._add_apart(c.REDUCE_SCATTERV, source, target, None, op, 0, counts)

    def gather(self, output: Tensor | None, input: Tensor, root: int) -> None:
        if root != self.core.rank or output is None:
            return self.add(c.GATHER, self.read(input), None, None, root)
        self._add_apart(c.GATHER, self.read(input), self.write(output), root, None, root)

    def gather_list(self, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
        if root != self.core.rank:
            return self.gather(None, input, root)
        if apart := self._placed(self._even("output", outputs), [input]):
            return self.add(c.GATHER, input, apart[0], None, root, None, apart[1])
        self._add_apart(c.GATHER, self.read(input), self.write_all(outputs), root, None, root)

    def scatter_list(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        if root != self.core.rank:
            return self.add(c.SCATTER, None, self.write(output), None, root)
        if apart := self._placed(self._even("input", inputs), [output]):
            return self.add(c.SCATTER, apart[0], output, None, root, apart[1])
        self._add_apart(c.SCATTER, self.read_all(inputs), self.write(output), root, None, root)

    def alltoall(self, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]) -> None:
        blocks = self._blocks("input", input, input_rows), self._blocks("output", output, output_rows)
        if output_rows or input_rows:
            self._add_apart(c.ALLTOALLV, self.read(input), self.write(output), None, None, 0, *blocks)
        else:
            self._add_apart(c.ALLTOALL, self.read(input), self.write(output), None)

    def alltoall_list(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        # No rank can tell that all ranks' tensors are equally long, so this is always the form with counts.
        blocks = self._counts("input", inputs), self._counts("output", outputs)
        if (source := self._placed(inputs, outputs)) and (target := self._placed(outputs, [])):
            return self.add(c.ALLTOALLV, source[0], target[0], None, 0, source[1], target[1])
        self._add_apart(c.ALLTOALLV, self.read_all(inputs), self.write_all(outputs), None, None, 0, *blocks)

    def _placed(self, tensors: Sequence[Tensor], others: Sequence[Tensor]) -> tuple[_native.Memory, list[range]] | None:
        # One of several calls may write what another reads. Only copies then keep their inputs from before the first.
        return None if self.is_coalesced else placed(tensors, others)

    def _add_apart(self, collective: int, input: Operand, output: Operand, block: int | None, *rest: Any) -> None:
        """`add`, for operands that may overlap. The call is in place if the smaller is that `block` of the larger."""
        self.add(collective, self.apart(input, output, block), output, *rest)

    def _memory(self, operand: Operand) -> _native.Memory:
        if type(operand) is _native.Memory:
            return operand
        is_cuda = operand.is_cuda
        if is_cuda:
            self.on_device.append(operand)
        return memory(operand, is_cuda)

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
