"""The backend for versions of PyTorch in which Python can only replace the whole `ProcessGroup`."""

import inspect
from datetime import timedelta
from functools import cache, wraps
from types import FrameType, SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist
from _tutti_ccl_torch_hook import DEVICES
from torch._C._distributed_c10d import Store
from torch.distributed import distributed_c10d

from tutti_ccl import _native
from tutti_ccl._errors import UsageError
from tutti_ccl.torch import _meeting
from tutti_ccl.torch._operations import Operations
from tutti_ccl.torch._overloads import Overloads
from tutti_ccl.torch._work import Work


class TuttiProcessGroup(Overloads, dist.ProcessGroup):  # type: ignore[misc]
    """A group that is its own backend, for every device."""

    supports_splitting = False
    supports_time_estimate = False

    def __init__(self, core: _native.Communicator, timeout: float, backend_name: str) -> None:
        dist.ProcessGroup.__init__(self, core.rank, core.size)
        Operations.__init__(self, core, timeout, backend_name)
        self._name = self._description = ""
        self.options = SimpleNamespace(backend="tutti", _timeout=timedelta(seconds=timeout))
        _open_monitored_barrier()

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
        self._set_name(name, self._description)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._set_name(self._name, description)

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


def create(store: Store, rank: int, size: int, timeout: timedelta, backend_name: str) -> TuttiProcessGroup:
    """A new group of the job."""
    _refuse_mixture()
    return TuttiProcessGroup(*_meeting.meet(store, rank, size, timeout), backend_name)._tutti_group(store)


def registering_call() -> FrameType | None:
    """The frame of PyTorch's function that makes the job's groups, if that is among the callers."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return frame


def _refuse_mixture() -> None:
    """PyTorch would silently drop the other backends of a mixed string, and tells a backend nothing of them."""
    frame = registering_call()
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
