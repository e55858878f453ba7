"""Tells PyTorch about the "tutti" backend.

This runs inside every `import torch`, so it is a package of its own that loads Tutti only when a group is made.
"""

import os
import warnings
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

OLDEST_TORCH = (2, 11)
DEVICES = ["cpu", "cuda"]
_needs_real_gloo = ContextVar("needs_real_gloo", default=False)


def autoload() -> None:
    """Like `register`, but an error does not break the import of PyTorch."""
    try:
        register()
    except Exception as error:  # noqa: BLE001
        warnings.warn(f"Tutti could not register with PyTorch: {error}", stacklevel=1)


def register() -> None:
    """Registers the backend as "tutti", and as "gloo" too if the `as_gloo` setting says so."""
    import torch.distributed as dist

    if not dist.is_available():
        return
    dist.Backend.register_backend("tutti", partial(_create, "tutti"), extended_api=True, devices=DEVICES)
    if _replaces_gloo():
        if hasattr(dist.Backend, "_ensure_backend_registered"):
            dist.Backend.register_backend("gloo", partial(_create, "gloo"), extended_api=True, devices=DEVICES)
        _replace_gloo_class()


def require_supported_torch() -> None:
    """Raises if PyTorch is too old."""
    import torch

    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise ImportError(f"Tutti needs PyTorch {oldest} or newer, but this is PyTorch {torch.__version__}")


def _replaces_gloo() -> bool:
    if not (os.environ.get("TUTTI_AS_GLOO") or os.environ.get("TUTTI_CONFIG")):
        return False
    from tutti_ccl import SettingError, _native

    try:
        return _native.setting("as_gloo") == "true"
    except SettingError:
        # Making a group then raises this error, where running on Gloo would hide it.
        return bool(os.environ.get("TUTTI_AS_GLOO"))


def _create(backend_name: str, options: Any, _: object) -> Any:
    from tutti_ccl.torch import _create

    return _create(options, backend_name)


def _replace_gloo_class() -> None:
    """Puts a class in the place of `ProcessGroupGloo` that makes Tutti's backends, and has Gloo's other attributes."""
    import torch
    import torch.distributed as dist

    original = getattr(dist, "ProcessGroupGloo", type("ProcessGroupGloo", (), {}))

    class StandIn(type):
        def __call__(cls, *arguments: Any, **named: Any) -> Any:
            if _needs_real_gloo.get():
                return original(*arguments, **named)
            from tutti_ccl.torch import _gloo

            return _gloo.create(*arguments, **named)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

        def __instancecheck__(cls, backend: object) -> bool:
            return isinstance(backend, original) or getattr(backend, "_backend_name", None) == "gloo"

    stand_in = StandIn("ProcessGroupGloo", (), {})
    for module in dist, dist.distributed_c10d, torch._C._distributed_c10d:
        vars(module)["ProcessGroupGloo"] = stand_in
    _keep_gloo_for_debugging()


def _keep_gloo_for_debugging() -> None:
    """With TORCH_DISTRIBUTED_DEBUG=DETAIL, PyTorch compares the ranks' calls through a second group of its own.

    That group stays Gloo's. PyTorch holds it only from C++, so a backend in Python would be collected while in use.
    """
    import torch.distributed as dist

    create = dist.distributed_c10d._create_process_group_wrapper

    @wraps(create)
    def create_with_gloo(*arguments: Any, **named: Any) -> Any:
        token = _needs_real_gloo.set(True)
        try:
            return create(*arguments, **named)
        finally:
            _needs_real_gloo.reset(token)

    vars(dist.distributed_c10d)["_create_process_group_wrapper"] = create_with_gloo
