"""Starts a communicator from the store that PyTorch passes.

A store outlives its groups and even its job, so an id that is found there may be a dead process's. Restart counts
cannot tell, since each of torchrun's agents keeps its own. So a rank draws a number, and rank 0 answers that number
under a key that nobody has used before.

The first answer serves only rank 0's own host. A rank elsewhere draws again, and only then does rank 0 open a port.
"""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from tutti_ccl import _native
from tutti_ccl._errors import Error, InvalidArgumentError, PeerLostError, SettingError, TimedOutError

NEAR, FAR = "tutti/near", "tutti/far"
COLLECTED = "tutti/collected"
EXCUSE = b"error: "
SITE_BYTES = 8
# The runtime's timeout cannot be zero.
SHORTEST = 0.001
# For a start-up. A group's timeout is meant for its calls, and may be too short for that.
LEAST_PATIENCE = 10.0
# A store may count its timeouts in 32 bits of milliseconds.
LONGEST_WAIT = timedelta(days=20)
# How long a rank 0 that has failed goes on telling latecomers why.
EXCUSING_SECONDS = 5.0
# The shortest and the longest pause between two of rank 0's looks for new numbers.
PAUSES = 0.0005, 0.05

_has_met = False
_groups: "weakref.WeakSet[_native.Communicator]" = weakref.WeakSet()
"""A new group shares the addresses and the failure detector of these, if all its ranks are in one job with them.
It is shown as a part of that job."""


def _seconds(timeout: timedelta) -> float:
    """A group's timeout. The `timeout` setting counts only if the program has left PyTorch's default alone."""
    own = _native.setting("timeout") if timeout == dist.constants.default_pg_timeout else None
    return float(own) if own else max(timeout.total_seconds(), SHORTEST)


def meet(
    store: Store, rank: int, size: int, timeout: timedelta, is_alone: bool = False
) -> tuple[_native.Communicator, float]:
    """The communicator of a new group, and its timeout. A group that `is_alone` is not a part of PyTorch's job."""
    if not 0 <= rank < size:
        raise InvalidArgumentError(f"rank is {rank}, but there are {size} ranks")
    if _has_met:
        # The job is running, and a handler's exception would leave the other ranks here.
        return _native.uninterrupted(lambda: _meet(store, rank, size, timeout, is_alone))
    return _meet(store, rank, size, timeout, is_alone)


def _meet(store: Store, rank: int, size: int, timeout: timedelta, is_alone: bool) -> tuple[_native.Communicator, float]:
    global _has_met
    limit = _seconds(timeout)
    patience = max(limit, LEAST_PATIENCE)
    settings = {"timeout": str(patience)}
    if (
        os.environ.get("GLOO_SOCKET_IFNAME")
        and _native.setting("as_gloo") == "true"
        and not _native.setting("interfaces")
    ):
        settings["interfaces"] = os.environ["GLOO_SOCKET_IFNAME"]

    relatives = [] if is_alone else list(_groups)
    try:
        if rank == 0:
            core = _lead(store, size, settings, relatives)
        else:
            core = _native.Communicator.join(_collect(store, rank, patience), rank, size, settings, relatives)
    except TimedOutError as error:
        # With the words that PyTorch's store has for this, for which programs look.
        longer = f", and a start-up waits at least {patience:g} s" if patience > limit else ""
        raise TimedOutError(f"{error} (timeout after {limit * 1000:.0f}ms{longer})", error.rank) from None
    if not is_alone:
        _groups.add(core)
    core.set_timeout(limit)
    # A process's first group is the job's own, so one rank warns.
    if rank == 0 and not _has_met and core.spans_hosts():
        _native.warn_of_open_store()
    _has_met = True
    return core, limit


def _lead(
    store: Store, size: int, settings: dict[str, str], relatives: list[_native.Communicator]
) -> _native.Communicator:
    answers = _Answers(store, size)
    try:
        id = _native.generate_local_id(settings)
        answers.start(lambda: _native.site() + id, cache(lambda: _widened(id, settings)))
        return _native.Communicator.join(id, 0, size, settings, relatives)
    except Error as error:
        if not isinstance(error, TimedOutError | PeerLostError):
            excuse = EXCUSE + str(error).encode()
            answers.stop()
            answers.start(lambda: excuse, lambda: excuse).join(EXCUSING_SECONDS)
        raise
    finally:
        answers.stop()


def _widened(id: bytes, settings: dict[str, str]) -> bytes:
    try:
        return _native.widen_id(id, settings)
    except Error as error:
        return EXCUSE + str(error).encode()


class _Answers:
    """Rank 0's thread, which answers the numbers that are drawn until all other ranks have their ids."""

    def __init__(self, store: Store, size: int) -> None:
        self._store, self._goal = store, store.add(COLLECTED, 0) + size - 1
        self._stopping, self._thread = threading.Event(), threading.Thread()

    def start(self, near: Callable[[], bytes], far: Callable[[], bytes]) -> threading.Thread:
        self._stopping.clear()
        answers = {NEAR: near, FAR: far}
        self._thread = threading.Thread(target=self._serve, args=[answers], name="tutti-meeting", daemon=True)
        self._thread.start()
        return self._thread

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _serve(self, answers: dict[str, Callable[[], bytes]]) -> None:
        store, pause = self._store, PAUSES[0]
        answered = {queue: store.add(f"{queue}/answered", 0) for queue in answers}
        while not self._stopping.is_set():
            drawn = {queue: store.add(f"{queue}/drawn", 0) for queue in answers}
            # Read in this order, a number that was drawn for the next group on this store is left for that group.
            if store.add(COLLECTED, 0) >= self._goal:
                return
            pause = min(1.25 * pause, PAUSES[1])
            for queue, answer in answers.items():
                while answered[queue] < drawn[queue]:
                    answered[queue], pause = store.add(f"{queue}/answered", 1), PAUSES[0]
                    store.set(f"{queue}/{answered[queue]}", answer())  # type: ignore[arg-type]
            self._stopping.wait(pause)


def _collect(store: Store, rank: int, patience: float) -> bytes:
    answer = _ask(store, NEAR, rank, patience)
    if not answer.startswith(EXCUSE):
        is_near = answer[:SITE_BYTES] == _native.site()
        answer = answer[SITE_BYTES:] if is_near else _ask(store, FAR, rank, patience)
    store.add(COLLECTED, 1)
    if answer.startswith(EXCUSE):
        raise SettingError(f"rank 0: {answer.removeprefix(EXCUSE).decode()}", 0)
    return answer


def _ask(store: Store, queue: str, rank: int, patience: float) -> bytes:
    key = f"{queue}/{store.add(f'{queue}/drawn', 1)}"
    try:
        store.wait([key], timedelta(seconds=min(patience, LONGEST_WAIT.total_seconds())))
    except (RuntimeError, LookupError, TimeoutError) as error:
        raise TimedOutError(f"rank {rank} heard nothing from rank 0 through PyTorch's store: {error}", 0) from error
    answer = store.get(key)
    # A store that is written in Python need not have this. An id serves once, so one that stays does no harm.
    with suppress(RuntimeError):
        store.delete_key(key)
    return answer
