"""Threads that complete futures.

A future's callbacks run on the thread that completes it, and may make collectives and wait for them. So that is never
Tutti's progress thread. It is also never the thread that must complete the futures that they wait for.
"""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tutti_ccl import _leaving, _native

_current = threading.local()
_all: "weakref.WeakSet[Completers]" = weakref.WeakSet()


def is_completer() -> bool:
    """Whether this is one of these threads."""
    return hasattr(_current, "depth")


def pending(devices: list[Any]) -> tuple[Any, Any]:
    """A future to complete, and the one to hand out."""
    future: Any = torch.futures.Future(devices=devices)
    if hasattr(future, "_set_exception"):
        return future, future
    # An older future holds its exception as a value, which C++ would take for tensors. One that a callback raises is safe.
    return future, future.then(lambda done: done.value())


class Completers:
    """One group's threads. Each starts when it is first needed."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queues: dict[int, queue.SimpleQueue[Callable[[], None] | None]] = {}
        self._threads: list[threading.Thread] = []
        self._serving: list[threading.Thread] = []
        """Those of them that serve a queue."""
        _all.add(self)

    def in_order(self, complete: Callable[[], None]) -> None:
        """For collectives, which end in the order started, and so have their callbacks run in that order on all ranks."""
        depth = getattr(_current, "depth", 0)
        with self._lock:
            if depth not in self._queues:
                jobs = self._queues[depth] = queue.SimpleQueue()
                self._serving.append(self._spawn(lambda: _serve(jobs), depth))
            self._queues[depth].put(complete)

    def alone(self, complete: Callable[[], None]) -> None:
        """For messages, which end in any order."""
        with self._lock:
            self._spawn(complete, getattr(_current, "depth", 0))

    def stop(self) -> None:
        """Waits for the threads. The communicator must be closed, so that all work has ended."""
        self.end_queues()
        # Once the interpreter is ending, these threads never run again.
        if not (is_completer() or _native.is_exiting()):
            for thread in self._threads:
                thread.join()

    def end_queues(self) -> list[threading.Thread]:
        """Has the threads for collectives end when they have nothing more to do, and returns them."""
        with self._lock:
            for jobs in self._queues.values():
                jobs.put(None)
            serving, self._serving, self._queues = self._serving, [], {}
        return serving

    def __del__(self) -> None:
        # PyTorch does not shut down a group that was aborted.
        self.end_queues()

    def _spawn(self, body: Callable[[], None], depth: int) -> threading.Thread:
        def run() -> None:
            _current.depth = depth + 1
            body()

        # A daemon, or an exit would wait for it before anything could close the communicator.
        thread = threading.Thread(target=run, name="tutti-futures", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()
        return thread


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while complete := jobs.get():
        complete()
        # An idle thread must not keep tensors alive.
        del complete


def _let_callbacks_end() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    deadline = time.monotonic() + _leaving.PROMPT_SECONDS
    for thread in [thread for completers in list(_all) for thread in completers.end_queues()]:
        thread.join(max(deadline - time.monotonic(), 0))


_leaving.last_hooks.append(_let_callbacks_end)
