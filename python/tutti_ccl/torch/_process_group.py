"""The backend for versions of PyTorch in which Python can only replace the whole `ProcessGroup`."""

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist
from _tutti_ccl_torch_hook import DEVICES
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import Store
from torch.distributed import distributed_c10d

from tutti_ccl import _native
from tutti_ccl._errors import UsageError
from tutti_ccl.torch import _meeting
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


class TuttiProcessGroup(Operations, dist.ProcessGroup):  # type: ignore[misc]
    """A group that is its own backend, for every device."""

    supports_splitting = False
    supports_time_estimate = False

    def __init__(self, core: _native.Communicator, timeout: float) -> None:
        dist.ProcessGroup.__init__(self, core.rank, core.size)
        Operations.__init__(self, core, timeout)
        self._name = self._description = ""
        self.options = SimpleNamespace(backend="tutti", _timeout=timedelta(seconds=timeout))
        _open_monitored_barrier()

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

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(timedelta(-1) if timeout is None else timeout, wait_all_ranks)

    def split_group(self, *_: Any, **__: Any) -> None:
        raise UsageError(f"split_group needs a newer PyTorch than {torch.__version__} with Tutti; use new_group")

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self.end_coalescing()

    # The base class keeps what follows in its backends, and has none.

    def getBackendName(self) -> str:
        return "tutti"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def group_desc(self) -> str:
        return self._description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(device) for device in DEVICES]

    def _tutti_group(self, store: Store) -> Self:
        self._store = store
        return self


def create(store: Store, rank: int, size: int, timeout: timedelta) -> TuttiProcessGroup:
    """A new group."""
    _refuse_mixture()
    return TuttiProcessGroup(*_meeting.meet(store, rank, size, timeout))._tutti_group(store)


def replace_gloo() -> None:
    """Has PyTorch make Tutti's groups where it would make Gloo's, which it does without asking its registry."""

    class StandIn(type):
        def __call__(cls, store: Store, rank: int, size: int, timeout: timedelta) -> TuttiProcessGroup:
            return create(store, rank, size, timeout)

        def __instancecheck__(cls, group: object) -> bool:
            return isinstance(group, TuttiProcessGroup | c10d.ProcessGroupGloo)

    vars(distributed_c10d)["ProcessGroupGloo"] = StandIn("ProcessGroupGloo", (), {})


def _refuse_mixture() -> None:
    """PyTorch would silently drop the other backends of a mixed string, and tells a backend nothing of them."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    config = frame.f_locals.get("backend_config") if frame else None
    if config and len(set(config.get_device_backend_map().values())) > 1:
        raise UsageError(
            f'Tutti can be one part of "{config}" only in a newer PyTorch than {torch.__version__}; '
            "make a group for each backend with new_group"
        )


@cache
def _open_monitored_barrier() -> None:
    """PyTorch's function admits only Gloo's groups. This one also admits Tutti's."""
    gloo_barrier = distributed_c10d.monitored_barrier

    @wraps(gloo_barrier)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        target = group or dist.group.WORLD
        if not isinstance(target, TuttiProcessGroup):
            return gloo_barrier(group, timeout, wait_all_ranks)
        target.monitored_barrier(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout, wait_all_ranks)

    vars(distributed_c10d)["monitored_barrier"] = vars(dist)["monitored_barrier"] = monitored_barrier
