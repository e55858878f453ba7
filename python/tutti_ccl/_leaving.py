"""How a rank leaves: by closing a communicator, or by ending its process.

At an exit the runtime closes the open communicators itself, after the interpreter has ended. Only then is the exit
status known, so a failure need not wait for anything. Until then every exit hook can make calls.
"""

import atexit
import os
import signal
import sys
import weakref
from collections.abc import Callable
from typing import NoReturn

from tutti_ccl import _native

# How long a rank that is failing waits for its work. Its peers may never do their part.
PROMPT_SECONDS = 1.0

with_gpus: "weakref.WeakSet[_native.Communicator]" = weakref.WeakSet()
"""These must give their GPUs up while CUDA is still there."""
last_hooks: list[Callable[[], None]] = []
"""What runs after all the program's exit hooks."""
_watched_process = 0


def close(core: _native.Communicator) -> bool:
    """Delivers what was started, and leaves. It raises if calls on the GPU failed and nobody has been told.

    While there is an exception, the process may be on its way to a failure, which must not wait. But the program may
    also have caught it, so the work goes on in the background. Returns whether all work has ended.
    """
    limit = PROMPT_SECONDS if _is_failing() else None
    try:
        core.finish_own_work()
    finally:
        has_ended = core.close(limit, True)
    return has_ended


def watch_exit() -> None:
    """Sees to it that this process's exit is an orderly one."""
    global _watched_process
    if _watched_process == os.getpid():
        return
    _watched_process = os.getpid()
    atexit.register(id, _AfterAllHooks())
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _intercept_exit, exitpriority=0)


def _is_failing() -> bool:
    """Whether an exception is on its way, or has ended the program."""
    error = sys.exception()
    if isinstance(error, SystemExit):
        return bool(error.code)
    # An interactive session lives on after an exception.
    return error is not None or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))


class _AfterAllHooks:
    """`atexit` drops the arguments of its hooks once all have run, whatever their order."""

    def __init__(self) -> None:
        self._process = os.getpid()

    def __del__(self) -> None:
        # A forked child may clear its parent's hooks as it starts.
        if self._process == os.getpid():
            _begin_exit(not _is_failing())


def _begin_exit(may_succeed: bool) -> None:
    try:
        for hook in last_hooks:
            hook()
        for core in list(with_gpus):
            core.detach_gpu(may_succeed)
    finally:
        _native.begin_exit()


def _intercept_exit() -> None:
    """A forked worker of `multiprocessing` is about to end by `os._exit`, which its peers would take for a kill."""
    original = os._exit

    def announce_and_exit(status: int) -> NoReturn:
        try:
            _begin_exit(status == 0)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            _native.announce_exit(status == 0)
        finally:
            original(status)

    os._exit = announce_and_exit
