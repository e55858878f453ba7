"""The torch.distributed backend. PyTorch finds it unaided, unless TORCH_DEVICE_BACKEND_AUTOLOAD=0; then import this."""

from datetime import timedelta
from typing import Any

import _tutti_ccl_torch_hook

_tutti_ccl_torch_hook.require_supported_torch()


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    from tutti_ccl.torch import _backend, _meeting, _process_group

    if _backend.is_available():
        return _backend.TuttiBackend(*_meeting.meet(store, rank, size, timeout))
    return _process_group.create(store, rank, size, timeout)


def _register() -> None:
    import torch.distributed as dist

    if "tutti" not in dist.Backend.backend_list:
        _tutti_ccl_torch_hook.register()


_register()
