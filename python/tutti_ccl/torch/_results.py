"""The futures of `Work.get_future_result`, from which PyTorch's flight recorder learns that a call has ended.

The recorder asks for one in every call, so they must be cheap. A wait for the work completes its future. For work that
nobody waits for, one thread looks ten times a second.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from tutti_ccl import _leaving
from tutti_ccl._errors import TimedOutError

# The values of PyTorch's `WorkResult`.
SUCCESS, TIMEOUT, COMM_ERROR = range(3)
LOOK_SECONDS = 0.1

new_future: Any = torch._C.Future
SUCCEEDED = new_future([])
SUCCEEDED.set_result(SUCCESS)

ENDED: Any = vars(c10d)["FakeWork"]() if hasattr(c10d, "FlightRecorderHook") else None
"""What a synchronous call in host memory returns. The recorder takes a call that returns nothing for unfinished."""

unfinished: dict[Any, Callable[[], object]] = {}
"""Each future, and a function that completes it if its work has ended."""
looker: threading.Thread | None = None
_is_ending = threading.Event()


def complete(future: Any, error: Exception | None) -> None:
    """Only the first call for a future counts."""
    if unfinished.pop(future, None):
        future.set_result(SUCCESS if error is None else TIMEOUT if isinstance(error, TimedOutError) else COMM_ERROR)


def start_looking() -> None:
    """Called after a future has been added, if there is no `looker`."""
    global looker
    if not _is_ending.is_set():
        looker = threading.Thread(target=_look, name="tutti-results", daemon=True)
        looker.start()


def _look() -> None:
    global looker
    while not _is_ending.wait(LOOK_SECONDS):
        for look in list(unfinished.values()):
            look()
            # An idle thread must not keep tensors alive.
            del look
        if not unfinished:
            looker = None
            # A future that was added meanwhile may have found this thread still there.
            if not unfinished or looker is not None:
                return
            looker = threading.current_thread()


def _stop_looking() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    _is_ending.set()
    if (thread := looker) and thread.is_alive():
        thread.join(_leaving.PROMPT_SECONDS)


def _forget_parent() -> None:
    global looker
    looker = None
    unfinished.clear()


_leaving.last_hooks.append(_stop_looking)
os.register_at_fork(after_in_child=_forget_parent)
