"""Starts a communicator from the store that PyTorch passes."""

import hashlib
import os
import secrets
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from tutti_ccl import _native
from tutti_ccl._errors import Error, SettingError, TimedOutError

EXCUSE = b"error: "
SALT_BYTES = 16
# The runtime's timeout cannot be zero.
SHORTEST = 0.001
# For a start-up. A group's timeout is meant for its calls, and may be too short for that.
LEAST_PATIENCE = 10.0


def _seconds(timeout: timedelta) -> float:
    """A group's timeout. The `timeout` setting counts only if the program has left PyTorch's default alone."""
    own = _native.setting("timeout") if timeout == dist.constants.default_pg_timeout else None
    return float(own) if own else max(timeout.total_seconds(), SHORTEST)


def meet(store: Store, rank: int, size: int, timeout: timedelta) -> tuple[_native.Communicator, float]:
    """The communicator of a new group, and its timeout."""
    limit = _seconds(timeout)
    patience = max(limit, LEAST_PATIENCE)
    settings = {"timeout": str(patience)}
    if (
        os.environ.get("GLOO_SOCKET_IFNAME")
        and _native.setting("as_gloo") == "true"
        and not _native.setting("interfaces")
    ):
        settings["interfaces"] = os.environ["GLOO_SOCKET_IFNAME"]

    # A store outlives its groups and even its job, whose successors reuse the keys. So each rank has a key of its own,
    # and removes it. That also leaves no secret behind.
    prefix = f"tutti/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/"
    if rank == 0:
        id = _publish(store, [f"{prefix}{peer}" for peer in range(1, size)], settings)
    else:
        id = _collect(store, f"{prefix}{rank}", rank, patience)
    core = _native.Communicator.join(id, rank, size, settings)
    core.set_timeout(limit)
    return core, limit


def _publish(store: Store, keys: list[str], settings: dict[str, str]) -> bytes:
    def post(value: bytes) -> None:
        for key in keys:
            store.set(key, value)  # type: ignore[arg-type]

    try:
        id = _native.generate_id(settings)
    except Error as error:
        post(EXCUSE + str(error).encode())
        raise
    salt = secrets.token_bytes(SALT_BYTES)
    post(salt + _masked(bytes(SALT_BYTES) + id, salt))
    return id


def _collect(store: Store, key: str, rank: int, patience: float) -> bytes:
    try:
        store.wait([key], timedelta(seconds=patience))
    except RuntimeError as error:
        raise TimedOutError(f"rank {rank} heard nothing from rank 0 through PyTorch's store: {error}", 0) from error
    value = store.get(key)
    store.delete_key(key)
    if value.startswith(EXCUSE):
        raise SettingError(f"rank 0: {value.removeprefix(EXCUSE).decode()}", 0)
    opened = _masked(value[SALT_BYTES:], value[:SALT_BYTES])
    if any(opened[:SALT_BYTES]):
        raise SettingError(f"TUTTI_SECRET differs between rank {rank} and rank 0", rank)
    return opened[SALT_BYTES:]


def _masked(data: bytes, salt: bytes) -> bytes:
    """Hides `data` from whoever can read the store but lacks TUTTI_SECRET, or uncovers it again."""
    pad = hashlib.shake_256(salt + os.environb.get(b"TUTTI_SECRET", b"")).digest(len(data))
    return bytes(one ^ other for one, other in zip(data, pad, strict=True))
