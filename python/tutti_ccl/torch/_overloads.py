"""The shorter forms in which Python code may call the methods of a group, or of a backend that it has built itself."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

from tutti_ccl.torch._operations import Operations
from tutti_ccl.torch._work import COMPLETE, Work


def _overloaded(method: Callable[..., Work | None], options: Any, depths: tuple[int, ...], *fields: str) -> Any:
    """Accepts what `ProcessGroup`'s own overloads of `method` do: no options, or bare tensors and the options' `fields`.

    `depths` says in how many lists `method` wants each of its other arguments.
    """
    count = len(depths)
    keywords = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}

    def call(self: Operations, *arguments: Any, **named: Any) -> Work:
        if len(arguments) == count + 1 and isinstance(arguments[-1], options):
            return method(self, *arguments) or COMPLETE
        opts = named.pop("opts", None) or options()
        for name, value in [*zip((*fields, "timeout"), arguments[count:], strict=False), *named.items()]:
            if value is not None:
                setattr(opts, keywords.get(name, name), value)
        return method(self, *map(_nested, arguments, depths), opts) or COMPLETE

    return call


def _nested(argument: Any, depth: int) -> Any:
    inner = argument
    while depth and isinstance(inner, list | tuple):
        if not inner:
            return argument
        inner, depth = inner[0], depth - 1
    for _ in range(depth):
        argument = [argument]
    return argument


class Overloads(Operations):
    """Its collectives always return work."""

    allreduce = _overloaded(Operations.allreduce, c10d.AllreduceOptions, (1,), "op")
    allreduce_coalesced = _overloaded(Operations.allreduce_coalesced, c10d.AllreduceCoalescedOptions, (1,))
    reduce = _overloaded(Operations.reduce, c10d.ReduceOptions, (1,), "root", "op")
    broadcast = _overloaded(Operations.broadcast, c10d.BroadcastOptions, (1,), "root")
    allgather = _overloaded(Operations.allgather, c10d.AllgatherOptions, (2, 1))
    allgather_coalesced = _overloaded(Operations.allgather_coalesced, c10d.AllgatherOptions, (2, 1))
    gather = _overloaded(Operations.gather, c10d.GatherOptions, (2, 1), "root")
    scatter = _overloaded(Operations.scatter, c10d.ScatterOptions, (1, 2), "root")
    reduce_scatter = _overloaded(Operations.reduce_scatter, c10d.ReduceScatterOptions, (1, 2), "op")
    alltoall = _overloaded(Operations.alltoall, c10d.AllToAllOptions, (1, 1))
    barrier = _overloaded(Operations.barrier, c10d.BarrierOptions, ())
    # These have been renamed since 2.11.
    all_gather_single = _allgather_base = _overloaded(Operations.all_gather_single, c10d.AllgatherOptions, (0, 0))
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _overloaded(
        Operations.all_gather_single_coalesced, c10d.AllgatherOptions, (1, 1)
    )
    reduce_scatter_single = _reduce_scatter_base = _overloaded(
        Operations.reduce_scatter_single, c10d.ReduceScatterOptions, (0, 0)
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _overloaded(
        Operations.reduce_scatter_single_coalesced, c10d.ReduceScatterOptions, (1, 1)
    )
    all_to_all_single = alltoall_base = _overloaded(Operations.all_to_all_single, c10d.AllToAllOptions, (0, 0, 0, 0))

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """From C++, the first argument is a barrier's options."""
        self._monitored_barrier(
            timedelta(-1) if timeout is None else getattr(timeout, "timeout", timeout), wait_all_ranks
        )
