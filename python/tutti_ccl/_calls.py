"""The calls, written once for all ways of making them: blocking, in the background, in a group, and on a CUDA stream."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final, Generic, Literal, TypeAlias, TypeVar

from tutti_ccl import _collectives as c
from tutti_ccl import _native
from tutti_ccl._errors import UsageError


@dataclass(frozen=True)
class PremulSum:
    """The sum, after each rank has multiplied its input by its own `factor`."""

    factor: float


Op: TypeAlias = Literal["sum", "product", "min", "max", "average", "and", "or", "xor", "minloc", "maxloc"] | PremulSum
"""How a reduction combines the ranks' elements."""

Array: TypeAlias = Any
"""Anything that exports a buffer or DLPack. Its elements count in C order, however they lie in memory."""

Blocks: TypeAlias = Iterable[int] | Iterable[range]
"""A block for each rank, in elements: counts that fill the array in rank order, or ranges anywhere in it."""


Compression: TypeAlias = Literal["lossless", "int8"] | None
"""How floats travel between hosts. None follows the `compression` setting. All ranks must ask for the same."""


class Wildcard(enum.Enum):
    """The type of `ANY`."""

    ANY = enum.auto()


ANY: Final = Wildcard.ANY
"""As the source or tag of a receive, takes any."""


def outside_group() -> UsageError:
    """The error for a call on a group that is not open."""
    return UsageError("a group takes calls only within its `with` block")


Result = TypeVar("Result")
Receipt = TypeVar("Receipt")


class Calls(ABC, Generic[Result, Receipt]):
    """Every rank makes the same collectives in the same order.

    A call is in place when `input` is `output`, or is this rank's block of it. An array that a rank does not use may
    be None.
    """

    _core: _native.Communicator

    @abstractmethod
    def _collective(
        self,
        collective: int,
        input: Array,
        output: Array,
        op: Op | None,
        root: int,
        input_blocks: Blocks | None = None,
        output_blocks: Blocks | None = None,
        compression: Compression = None,
        residual: Array = None,
    ) -> Result: ...

    @abstractmethod
    def _messages(self, calls: list[_native.Call]) -> Receipt: ...

    def allreduce(
        self,
        input: Array,
        output: Array = None,
        op: Op = "sum",
        *,
        compression: Compression = None,
        residual: Array = None,
    ) -> Result:
        """Gives every rank the reduction of all inputs, element by element.

        For error feedback in int8, give each call the same float32 `residual`. It is as long as `input`, and starts as
        zeros.
        """
        return self._collective(c.ALLREDUCE, input, output, op, 0, None, None, compression, residual)

    def reduce(self, input: Array, output: Array = None, op: Op = "sum", root: int = 0) -> Result:
        """Gives `root` the reduction of all inputs. Only the root uses `output`."""
        return self._collective(c.REDUCE, input, output, op, root)

    def broadcast(
        self, input: Array, output: Array = None, root: int = 0, *, compression: Compression = None
    ) -> Result:
        """Gives every rank the input of `root`. Only the root uses `input`."""
        return self._collective(c.BROADCAST, input, output, None, root, None, None, compression)

    def allgather(self, input: Array, output: Array = None, *, compression: Compression = None) -> Result:
        """Gives every rank all inputs in rank order."""
        return self._collective(c.ALLGATHER, input, output, None, 0, None, None, compression)

    def reduce_scatter(self, input: Array, output: Array, op: Op = "sum", *, compression: Compression = None) -> Result:
        """Reduces the inputs, and gives rank r block r of the result."""
        return self._collective(c.REDUCE_SCATTER, input, output, op, 0, None, None, compression)

    def alltoall(self, input: Array, output: Array, *, compression: Compression = None) -> Result:
        """Block j of rank i's input becomes block i of rank j's output."""
        return self._collective(c.ALLTOALL, input, output, None, 0, None, None, compression)

    def gather(self, input: Array, output: Array = None, root: int = 0) -> Result:
        """Gives `root` all inputs in rank order. Only the root uses `output`."""
        return self._collective(c.GATHER, input, output, None, root)

    def scatter(self, input: Array, output: Array, root: int = 0) -> Result:
        """Gives rank r block r of the input of `root`. Only the root uses `input`."""
        return self._collective(c.SCATTER, input, output, None, root)

    def allgatherv(self, input: Array, output: Array, blocks: Blocks, *, compression: Compression = None) -> Result:
        """`allgather` with `output` laid out by `blocks`, whose lengths are the same on all ranks."""
        return self._collective(c.ALLGATHERV, input, output, None, 0, None, blocks, compression)

    def reduce_scatterv(
        self, input: Array, output: Array, blocks: Blocks, op: Op = "sum", *, compression: Compression = None
    ) -> Result:
        """`reduce_scatter` with `input` laid out by `blocks`, whose lengths are the same on all ranks."""
        return self._collective(c.REDUCE_SCATTERV, input, output, op, 0, blocks, None, compression)

    def alltoallv(self, input: Array, input_blocks: Blocks, output: Array, output_blocks: Blocks) -> Result:
        """`alltoall` with a layout for each array. Only the two ranks of a pair need know their blocks' lengths."""
        return self._collective(c.ALLTOALLV, input, output, None, 0, input_blocks, output_blocks)

    def gatherv(self, input: Array, output: Array, blocks: Blocks, root: int = 0) -> Result:
        """`gather` with `output` laid out by `blocks`, which every rank gives, with the same lengths."""
        return self._collective(c.GATHERV, input, output, None, root, None, blocks)

    def scatterv(self, input: Array, output: Array, blocks: Blocks, root: int = 0) -> Result:
        """`scatter` with `input` laid out by `blocks`, which every rank gives, with the same lengths."""
        return self._collective(c.SCATTERV, input, output, None, root, blocks)

    def scan(self, input: Array, output: Array = None, op: Op = "sum") -> Result:
        """Gives rank r the reduction of the inputs of ranks 0 to r."""
        return self._collective(c.SCAN, input, output, op, 0)

    def exclusive_scan(self, input: Array, output: Array = None, op: Op = "sum") -> Result:
        """Gives rank r the reduction of the inputs of the ranks below r. Rank 0 does not use `output`."""
        return self._collective(c.EXCLUSIVE_SCAN, input, output, op, 0)

    def barrier(self) -> Result:
        """Is complete once every rank has called it."""
        return self._collective(c.BARRIER, None, None, None, 0)

    def send(self, data: Array, to: int | None, tag: int = 0) -> Receipt:
        """Sends `data` to rank `to`, or does nothing if that is None. It may not be complete until it is received.

        Messages with the same sender and tag arrive in order.
        """
        return self._messages(self._send(data, to, tag))

    def receive(self, data: Array, source: int | Wildcard | None = ANY, tag: int | Wildcard = ANY) -> Receipt:
        """Receives a message into the start of `data`, or does nothing if `source` is None."""
        return self._messages(self._receive(data, source, tag))

    def sendrecv(
        self, input: Array, to: int | None, output: Array, source: int | Wildcard | None, tag: int = 0
    ) -> Receipt:
        """Sends and receives at once, so that a shift cannot deadlock. At a domain's edge, the peer is None."""
        calls = self._send(input, to, tag) + self._receive(output, source, tag)
        if len(calls) == 2:
            calls[0].require_apart(calls[1])
        return self._messages(calls)

    def _send(self, data: Array, to: int | None, tag: int) -> list[_native.Call]:
        return [] if to is None else [_native.Call.send(data, to, tag)]

    def _receive(self, data: Array, source: int | Wildcard | None, tag: int | Wildcard) -> list[_native.Call]:
        if source is None:
            return []
        return [_native.Call.receive(data, None if source is ANY else source, None if tag is ANY else tag, False)]
