"""The methods that PyTorch calls, whichever class the backend derives from."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar

from torch import Tensor

from tutti_ccl import _collectives as c
from tutti_ccl import _native
from tutti_ccl._errors import InvalidArgumentError
from tutti_ccl.torch import _futures, _meeting, _monitored, _shrinking, _sparse
from tutti_ccl.torch._batch import Batch, reduction
from tutti_ccl.torch._member import Member
from tutti_ccl.torch._profiling import profiled
from tutti_ccl.torch._tensors import overlap
from tutti_ccl.torch._work import COMPLETE, Ended, Work

Item = TypeVar("Item")
Tensors = Sequence[Tensor]
# The flag of `shrink_group` that ends the parent's work first.
SHRINK_ABORT = 1
MOST_NAME_BYTES = 1000


def _only(items: Sequence[Item]) -> Item:
    if len(items) != 1:
        raise InvalidArgumentError(f"Tutti takes one tensor or list for each rank, but there are {len(items)}")
    return items[0]


def _pairs(outputs: Sequence[Item], inputs: Tensors) -> "zip[tuple[Item, Tensor]]":
    if len(outputs) != len(inputs):
        raise InvalidArgumentError(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")
    return zip(outputs, inputs, strict=True)


class Operations:
    """A collective returns work. It may return None if its options say that it is synchronous.

    The most common calls first try the short way through the native module.
    """

    supports_shrinking = True
    # Sends and receives move independently, so a batch of them needs no coalescing and keeps a request for each.
    supports_coalescing = False

    def __init__(self, core: _native.Communicator, timeout: float, backend_name: str) -> None:
        """`backend_name` is the one under which the program has asked for the group."""
        self._core, self._member, self._backend_name = core, Member(core, timeout), backend_name
        self._plain = self._member.plain

    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        work: Work | Literal[False] | None = self._plain.collective(c.ALLREDUCE, tensors, tensors, opts)
        if work is not False:
            return work
        return (Operations.allreduce_sparse if _only(tensors).is_sparse else Operations._allreduce)(self, tensors, opts)

    @profiled("all_reduce", 0)
    def _allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        tensor = _only(tensors)
        batch = Batch(self._core)
        batch.allreduce(tensor, reduction(opts.reduceOp))
        return self._member.run(batch, tensors, opts.asyncOp, opts.timeout)

    @profiled("all_reduce", 0)
    def _average_in_int8(self, tensors: Tensors, residual: Tensor | None) -> Work | None:
        batch = Batch(self._core)
        batch.average_in_int8(_only(tensors), residual)
        return self._member.run(batch, tensors, True, timedelta(0))

    @profiled("sparse_all_reduce", 0)
    def allreduce_sparse(self, tensors: Tensors, opts: Any) -> Work | None:
        _futures.await_earlier_callbacks()
        _sparse.allreduce(self._core, _only(tensors), reduction(opts.reduceOp))
        return Ended(tensors)

    @profiled("all_reduce", 0)
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work | None:
        op, batch = reduction(opts.reduceOp), Batch(self._core)
        is_shared = len(tensors) > 1 and overlap(tensors)
        for tensor in tensors:
            batch.allreduce(tensor, op, is_shared)
        return self._member.run(batch, tensors, opts.asyncOp, opts.timeout)

    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        work = self._plain.collective(c.REDUCE, tensors, tensors, opts)
        return self._reduce(tensors, opts) if work is False else work

    @profiled("reduce", 0)
    def _reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        tensor = _only(tensors)
        batch = Batch(self._core)
        batch.reduce(tensor, reduction(opts.reduceOp), opts.rootRank)
        return self._member.run(batch, tensors, opts.asyncOp, opts.timeout)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        work = self._plain.collective(c.BROADCAST, tensors, tensors, opts)
        return self._broadcast(tensors, opts) if work is False else work

    @profiled("broadcast", 0)
    def _broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        tensor = _only(tensors)
        batch = Batch(self._core)
        batch.broadcast(tensor, opts.rootRank)
        return self._member.run(batch, tensors, opts.asyncOp, opts.timeout)

    @profiled("all_gather", 1)
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        batch = Batch(self._core)
        batch.allgather_list(_only(outputs), _only(inputs))
        return self._member.run(batch, outputs[0], opts.asyncOp, opts.timeout)

    @profiled("all_gather", 1)
    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        # Here the outer list is over the ranks.
        if not outputs or any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise InvalidArgumentError(f"there must be a list of {len(inputs)} outputs for each rank")
        batch = Batch(self._core, is_coalesced=True)
        for index, input in enumerate(inputs):
            batch.allgather_list([of_rank[index] for of_rank in outputs], input)
        flat = [output for of_rank in outputs for output in of_rank]
        return self._member.run(batch, flat, opts.asyncOp, opts.timeout)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        work = self._plain.collective(c.ALLGATHER, input, output, opts)
        return self._all_gather_flat(output, input, opts) if work is False else work

    @profiled("all_gather", 1)
    def _all_gather_flat(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        batch = Batch(self._core)
        batch.allgather(output, input)
        return self._member.run(batch, (output,), opts.asyncOp, opts.timeout)

    @profiled("all_gather", 1)
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        batch = Batch(self._core)
        for output, input in _pairs(outputs, inputs):
            batch.allgather(output, input)
        return self._member.run(batch, outputs, opts.asyncOp, opts.timeout)

    @profiled("reduce_scatter", 1)
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work | None:
        batch = Batch(self._core)
        batch.reduce_scatter_list(_only(outputs), _only(inputs), reduction(opts.reduceOp))
        return self._member.run(batch, outputs, opts.asyncOp, opts.timeout)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        work = self._plain.collective(c.REDUCE_SCATTER, input, output, opts)
        return self._reduce_scatter_flat(output, input, opts) if work is False else work

    @profiled("reduce_scatter", 1)
    def _reduce_scatter_flat(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        batch = Batch(self._core)
        batch.reduce_scatter(output, input, reduction(opts.reduceOp))
        return self._member.run(batch, (output,), opts.asyncOp, opts.timeout)

    @profiled("reduce_scatter", 1)
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        op, batch = reduction(opts.reduceOp), Batch(self._core)
        for output, input in _pairs(outputs, inputs):
            batch.reduce_scatter(output, input, op)
        return self._member.run(batch, outputs, opts.asyncOp, opts.timeout)

    @profiled("gather", 1)
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        gathered, batch = _only(outputs or [[]]), Batch(self._core)
        batch.gather_list(gathered, _only(inputs), opts.rootRank)
        return self._member.run(batch, gathered, opts.asyncOp, opts.timeout)

    @profiled("gather", 1)
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        batch = Batch(self._core)
        batch.gather(output, input, opts.rootRank)
        return self._member.run(batch, (output,), opts.asyncOp, opts.timeout)

    @profiled("scatter", 1)
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work | None:
        batch = Batch(self._core)
        batch.scatter_list(_only(outputs), _only(inputs or [[]]), opts.rootRank)
        return self._member.run(batch, outputs, opts.asyncOp, opts.timeout)

    @profiled("all_to_all", 1)
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any
    ) -> Work | None:
        batch = Batch(self._core)
        batch.alltoall(output, input, output_rows, input_rows)
        return self._member.run(batch, (output,), opts.asyncOp, opts.timeout)

    @profiled("all_to_all", 1)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        batch = Batch(self._core)
        batch.alltoall_list(outputs, inputs)
        return self._member.run(batch, outputs, opts.asyncOp, opts.timeout)

    @profiled("barrier", None)
    def barrier(self, opts: Any) -> Work | None:
        batch = Batch(self._core)
        self._core.finish()
        batch.add(c.BARRIER, None, None)
        return self._member.run(batch, (), opts.asyncOp, opts.timeout)

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        work = self._plain.send(tensors, to, tag)
        return self._send(tensors, to, tag) if work is False else COMPLETE if work is True else work

    @profiled("send", 0)
    def _send(self, tensors: Tensors, to: int, tag: int) -> Work:
        return self._member.send(_only(tensors), to, tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        work = self._plain.receive(tensors, source, tag)
        return self._recv(tensors, source, tag) if work is False else work

    @profiled("recv", 0)
    def _recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        return self._member.receive(_only(tensors), source, tag)

    @profiled("recvAnySource", 0)
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._member.receive(_only(tensors), None, tag)

    def start_coalescing(self) -> None:
        self._member.start_coalescing()

    def end_coalescing(self) -> Work:
        return self._member.end_coalescing()

    def shrink(self, excluded: list[int], flags: int = 0, _options: object = None) -> Self:
        if flags & SHRINK_ABORT:
            self._member.abort()
        _shrinking.intercept()
        return type(self)(self._core.shrink(excluded), self._member.timeout, self._backend_name)

    def set_timeout(self, timeout: timedelta) -> None:
        self._member.set_timeout(max(timeout.total_seconds(), _meeting.SHORTEST))

    def abort(self) -> None:
        self._member.abort()

    def shutdown(self) -> None:
        self._member.close()

    def _set_name(self, name: str, description: str = "") -> None:
        """Names the communicator after PyTorch's name and description of the group."""
        label = f"{description} ({name})" if description not in ("", "undefined") else name
        if label:
            self._core.set_name(label.encode(errors="replace")[:MOST_NAME_BYTES].decode(errors="ignore"))

    def _get_sequence_number_for_group(self) -> int:
        return self._core.calls

    def _set_sequence_number_for_group(self) -> None:
        """Ranks count from zero, so there is nothing to agree on."""

    def _monitored_barrier(self, timeout: timedelta, names_all: bool) -> None:
        seconds = timeout.total_seconds()
        general = self._member.timeout
        _monitored.barrier(self._core, seconds if seconds >= 0 else general, general, names_all)
