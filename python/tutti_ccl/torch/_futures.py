"""Threads that complete futures.

A future's callbacks run on the thread that completes it, and may make collectives and wait for them. So that is never
Tutti's progress thread. It is also never the thread that must complete the futures that they wait for.

The callbacks of a group's collectives run in order, on one thread. If one of them takes very long, it may be waiting
for a later future, so another thread goes on with the rest. Collectives that those make still keep their order.
"""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tutti_ccl import _leaving, _native

# How long a callback may hold up the futures after its own.
BLOCKED_SECONDS = 1.0

overtaking: set[threading.Thread] = set()
"""The threads that are in a callback which later ones have overtaken."""
_current = threading.local()
_all: "weakref.WeakSet[Completers]" = weakref.WeakSet()


def is_completer() -> bool:
    """Whether this is one of these threads."""
    return hasattr(_current, "depth")


def await_earlier_callbacks() -> None:
    """A callback calls this before it makes a collective."""
    for thread in getattr(_current, "overtaken", ()):
        thread.join()


def pending(devices: list[Any]) -> tuple[Any, Any]:
    """A future to complete, and the one to hand out."""
    future: Any = torch.futures.Future(devices=devices)
    if hasattr(future, "_set_exception"):
        return future, future
    # An older future holds its exception as a value, which C++ would take for tensors. One that a callback raises is safe.
    return future, future.then(lambda done: done.value())


def _spawn(body: Callable[[], None], depth: int) -> threading.Thread:
    def run() -> None:
        _current.depth = depth + 1
        body()

    # A daemon, or an exit would wait for it before anything could close the communicator.
    thread = threading.Thread(target=run, name="tutti-futures", daemon=True)
    thread.start()
    return thread


class _Queue:
    """Futures that are completed in order."""

    def __init__(self, depth: int) -> None:
        self.jobs: queue.SimpleQueue[tuple[Callable[[], None], Callable[[], None]] | None] = queue.SimpleQueue()
        self._depth, self._lock, self._ended = depth, threading.Lock(), threading.Event()
        self._in_callbacks_since: float | None = None
        self._servers = [_spawn(lambda: self._serve([]), depth)]
        """The last one takes the jobs. The others are blocked in callbacks, or were."""
        self.watcher = _spawn(self._watch, depth)
        """It ends after all the others."""

    def _serve(self, overtaken: list[threading.Thread]) -> None:
        _current.overtaken, own = overtaken, threading.current_thread()
        while job := self.jobs.get():
            wait, complete = job
            wait()
            self._in_callbacks_since = time.monotonic()
            complete()
            # An idle thread must not keep tensors alive.
            del job, wait, complete
            with self._lock:
                if own in overtaking:
                    overtaking.remove(own)
                    return
                self._in_callbacks_since = None
        self._ended.set()

    def _watch(self) -> None:
        while not self._ended.wait(BLOCKED_SECONDS):
            with self._lock:
                since = self._in_callbacks_since
                if since is not None and time.monotonic() - since >= BLOCKED_SECONDS and not self.jobs.empty():
                    overtaking.add(self._servers[-1])
                    self._in_callbacks_since = None
                    blocked = [*filter(threading.Thread.is_alive, self._servers)]
                    self._servers = [*blocked, _spawn(partial(self._serve, blocked), self._depth)]
        for thread in self._servers:
            thread.join()


class Completers:
    """One group's threads. Each starts when it is first needed.

    A job is two functions. The first waits for the work, and the second completes its future.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queues: dict[int, _Queue] = {}
        self._threads: list[threading.Thread] = []
        _all.add(self)

    def in_order(self, wait: Callable[[], None], complete: Callable[[], None]) -> None:
        """For collectives, which end in the order started, and so have their callbacks run in that order on all ranks."""
        depth = getattr(_current, "depth", 0)
        with self._lock:
            if depth not in self._queues:
                self._queues[depth] = _Queue(depth)
                self._keep(self._queues[depth].watcher)
            self._queues[depth].jobs.put((wait, complete))

    def alone(self, wait: Callable[[], None], complete: Callable[[], None]) -> None:
        """For messages, which end in any order."""

        def run() -> None:
            wait()
            complete()

        with self._lock:
            self._keep(_spawn(run, getattr(_current, "depth", 0)))

    def stop(self) -> None:
        """Waits for the threads. The communicator must be closed, so that all work has ended."""
        self.end_queues()
        # Once the interpreter is ending, these threads never run again.
        if not (is_completer() or _native.is_exiting()):
            for thread in self._threads:
                thread.join()

    def end_queues(self) -> list[threading.Thread]:
        """Has the threads for collectives end when they have nothing more to do, and returns those that end last."""
        with self._lock:
            queues, self._queues = self._queues.values(), {}
        for ending in queues:
            ending.jobs.put(None)
        return [ending.watcher for ending in queues]

    def __del__(self) -> None:
        # PyTorch does not shut down a group that was aborted.
        self.end_queues()

    def _keep(self, thread: threading.Thread) -> None:
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]


def _let_callbacks_end() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    deadline = time.monotonic() + _leaving.PROMPT_SECONDS
    for thread in [thread for completers in list(_all) for thread in completers.end_queues()]:
        thread.join(max(deadline - time.monotonic(), 0))


_leaving.last_hooks.append(_let_callbacks_end)
