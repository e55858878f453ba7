"""Stands in for `ProcessGroupGloo`, which PyTorch, torchft and vLLM construct without asking the registry of backends."""

import weakref
from datetime import timedelta
from functools import cache, wraps
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import ProcessGroup, Store

from tutti_ccl._errors import UsageError
from tutti_ccl.torch import _backend, _meeting, _process_group
from tutti_ccl.torch._operations import Operations
from tutti_ccl.torch._overloads import Overloads
from tutti_ccl.torch._process_group import TuttiProcessGroup

_stand_ins: "weakref.WeakKeyDictionary[ProcessGroup, TuttiProcessGroup]" = weakref.WeakKeyDictionary()
"""For older versions of PyTorch: each group that a program has built around one of Tutti's."""


class GlooBackend(Overloads, _backend.TuttiBackend):
    """A backend whose methods a program may also call itself."""


def create(store: Store, rank: int, size: int, timeout: Any = None, **others: Any) -> Any:
    """Takes the arguments of `ProcessGroupGloo`, whose fourth is a timeout or its options."""
    options = others.pop("options", timeout)
    if refused := [name for name, value in others.items() if value]:
        raise UsageError(f"Tutti stands in for Gloo, since TUTTI_AS_GLOO is set, but has no {', '.join(refused)}")
    timeout = options if isinstance(options, timedelta) else getattr(options, "_timeout", dist.default_pg_timeout)
    if _backend.is_available():
        backend: Any = GlooBackend(*_meeting.meet(store, rank, size, timeout, is_alone=True), "gloo")
    elif _process_group.registering_call():
        return _process_group.create(store, rank, size, timeout, "gloo")
    else:
        backend = TuttiProcessGroup(*_meeting.meet(store, rank, size, timeout, is_alone=True), "gloo")._tutti_group(
            store
        )
    _intercept_registration()
    return backend


@cache
def _intercept_registration() -> None:
    """PyTorch casts a backend that is registered as Gloo's to Gloo's class, so Tutti's is registered as a custom one."""
    group_class: Any = ProcessGroup
    register, set_default = group_class._register_backend, group_class._set_default_backend
    kinds = ProcessGroup.BackendType

    def _register_backend(self: ProcessGroup, device: Any, backend_type: Any, backend: Any = None) -> None:
        if isinstance(backend, TuttiProcessGroup):
            _forward_methods()
            _stand_ins[self] = backend
        elif isinstance(backend, GlooBackend):
            register(self, device, kinds.CUSTOM, backend)
            if self._get_backend_name() in ("gloo", "undefined"):
                set_default(self, kinds.CUSTOM)
        else:
            register(self, device, backend_type, backend)

    def _set_default_backend(self: ProcessGroup, backend_type: Any) -> None:
        is_ours = any(isinstance(self._get_backend(device), GlooBackend) for device in self._device_types)
        set_default(self, kinds.CUSTOM if is_ours and backend_type == kinds.GLOO else backend_type)

    group_class._register_backend, group_class._set_default_backend = _register_backend, _set_default_backend


@cache
def _forward_methods() -> None:
    """Older versions take no backend that is written in Python. So such a group passes its calls on to Tutti's."""

    def forwarded(name: str, original: Any) -> Any:
        if isinstance(original, property):
            return property(lambda self: getattr(it, name) if (it := _stand_ins.get(self)) else original.__get__(self))

        @wraps(original)
        def call(self: ProcessGroup, *arguments: Any, **named: Any) -> Any:
            stand_in = _stand_ins.get(self)
            return getattr(stand_in, name)(*arguments, **named) if stand_in else original(self, *arguments, **named)

        return call

    names = {*vars(Operations), *vars(Overloads), *vars(TuttiProcessGroup), "_set_group_name", "_set_group_desc"}
    for name, original in list(vars(ProcessGroup).items()):
        if name in names and not name.startswith("__"):
            setattr(ProcessGroup, name, forwarded(name, original))
