"""The torch.distributed backend. PyTorch finds it unaided, unless TORCH_DEVICE_BACKEND_AUTOLOAD=0; then import this."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

import _tutti_ccl_torch_hook

from tutti_ccl._errors import InvalidArgumentError
from tutti_ccl._stragglers import Straggler, ranking

if TYPE_CHECKING:
    from torch._C._distributed_c10d import ProcessGroup, Store

__all__ = ["create_group", "stragglers"]

_tutti_ccl_torch_hook.require_supported_torch()


def create_group(
    store: "Store", rank: int, size: int, timeout: timedelta = timedelta(minutes=30), name: str | None = None
) -> "ProcessGroup":
    """A process group of the `size` ranks that give the same `store`. It needs no `init_process_group`.

    Groups that are made at the same time need different stores, such as `PrefixStore`s. `name` is for errors, metrics
    and `tutti status`.
    """
    from tutti_ccl.torch import _backend, _meeting, _process_group

    if name is not None and not (isinstance(name, str) and name):
        raise InvalidArgumentError(f"name is {name!r}, but must be a text that is not empty")
    if not isinstance(timeout, timedelta):
        raise InvalidArgumentError(f"timeout is {timeout!r}, but must be a timedelta")
    kind = _backend.TuttiBackend if _backend.is_available() else _process_group.TuttiProcessGroup
    backend = kind(*_meeting.meet(store, rank, size, timeout, is_alone=True), "tutti")
    backend._set_name(name or "")
    return backend._tutti_group(store)


def stragglers(group: "ProcessGroup | None" = None) -> list[Straggler]:
    """As `Communicator.stragglers`, for the ranks of `group`, or else of the default group."""
    return ranking(_backend_of(group)._core)


def _backend_of(group: "ProcessGroup | None") -> Any:
    import torch.distributed as dist

    group = dist.distributed_c10d._get_default_group() if group is None else group
    backends = (
        [group._get_backend(device) for device in group._device_types]
        if isinstance(group, dist.ProcessGroup)
        else [group]
    )
    for backend in backends:
        unwrapped = getattr(backend, "wrapped_pg", backend)
        if hasattr(unwrapped, "_core"):
            return unwrapped
    raise InvalidArgumentError("group is not one of Tutti's, or this rank is not in it")


def _create(options: Any, backend_name: str) -> Any:
    from tutti_ccl.torch import _backend, _meeting, _process_group

    arguments = options.store, options.group_rank, options.group_size, options.timeout
    if not _backend.is_available():
        return _process_group.create(*arguments, backend_name)
    backend = _backend.TuttiBackend(*_meeting.meet(*arguments), backend_name)
    backend._set_name(options.group_id, getattr(options, "group_desc", ""))
    return backend


def _register() -> None:
    import torch.distributed as dist

    if "tutti" not in dist.Backend.backend_list:
        _tutti_ccl_torch_hook.register()


_register()
