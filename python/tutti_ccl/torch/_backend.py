"""The backend for versions of PyTorch whose `Backend` class can be derived from in Python."""

from datetime import timedelta
from functools import cache
from typing import Any, Self

import torch
from _tutti_ccl_torch_hook import DEVICES
from torch._C._distributed_c10d import Backend, ErrorType, ProcessGroup, Store

from tutti_ccl import _native
from tutti_ccl._errors import TimedOutError
from tutti_ccl.torch import _meeting
from tutti_ccl.torch._operations import Operations


@cache
def is_available() -> bool:
    """Whether this PyTorch is such a version."""
    try:
        type("Probe", (Backend,), {})(0, 1)
    except TypeError:
        return False
    return True


class TuttiBackend(Operations, Backend):
    """What PyTorch's own `ProcessGroup` calls."""

    supports_splitting = True

    def __init__(self, core: _native.Communicator, timeout: float, backend_name: str) -> None:
        Backend.__init__(self, core.rank, core.size)
        Operations.__init__(self, core, timeout, backend_name)
        self._options = Backend.Options("tutti", timedelta(seconds=timeout))

    @property
    def options(self) -> Backend.Options:
        return self._options

    def getBackendName(self) -> str:
        return self._backend_name

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self._monitored_barrier(opts.timeout, wait_all_ranks)

    def split(self, store: Store, ranks: list[int], options: Backend.Options) -> Self | None:
        # PyTorch may ask a rank that is left out more than once, so the parent's ranks cannot do this together.
        if self._core.rank not in ranks:
            return None
        joined = _meeting.meet(store, ranks.index(self._core.rank), len(ranks), options._timeout)
        backend = type(self)(*joined, self._backend_name)
        backend._set_name(options.group_name)
        return backend

    def get_error(self) -> ErrorType:
        error = self._core.error()
        if error is None:
            return ErrorType.SUCCESS
        if isinstance(error, TimedOutError):
            return ErrorType.TIMEOUT
        return ErrorType.COMM_ERROR if error.rank in (None, self._core.rank) else ErrorType.REMOTE_ERROR

    def eager_connect_single_device(self, device: object) -> None:
        """A GPU is attached by the first collective that uses it."""

    def perform_nocolor_split(self, device: object) -> None:
        """`new_group` involves only its members."""

    def _tutti_group(self, store: Store) -> ProcessGroup:
        group = ProcessGroup(store, self._core.rank, self._core.size)
        group._set_default_backend(ProcessGroup.BackendType.CUSTOM)
        for device in DEVICES:
            group._register_backend(torch.device(device), ProcessGroup.BackendType.CUSTOM, self)
        return group
