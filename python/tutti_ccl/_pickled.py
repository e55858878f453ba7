"""Calls that carry any Python object."""

import pickle
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tutti_ccl import _collectives as c
from tutti_ccl import _native
from tutti_ccl._calls import ANY, Wildcard
from tutti_ccl._errors import InvalidArgumentError


class Pickled:
    """Blocking calls that pickle their arguments and return what arrives. Unpickling runs code that a peer chose."""

    def __init__(self, core: _native.Communicator) -> None:
        self._core = core
        self._sending = threading.RLock()

    def broadcast(self, value: Any = None, root: int = 0) -> Any:
        """The `value` of `root`."""
        return self._exchange(c.BROADCAST, [_dumps(value) if self._core.rank == root else b""], root)[0]

    def allgather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order."""
        return self._exchange(c.ALLGATHERV, [_dumps(value)], 0)

    def gather(self, value: Any, root: int = 0) -> list[Any] | None:
        """Every rank's `value` in rank order on `root`, and None elsewhere."""
        return self._exchange(c.GATHERV, [_dumps(value)], root) or None

    def scatter(self, values: Sequence[Any] | None = None, root: int = 0) -> Any:
        """This rank's item of the `values` of `root`."""
        parts = self._dump_each(values) if self._core.rank == root else [b""] * self._core.size
        return self._exchange(c.SCATTERV, parts, root)[0]

    def alltoall(self, values: Sequence[Any]) -> list[Any]:
        """This rank's item of every rank's `values`, in rank order."""
        return self._exchange(c.ALLTOALLV, self._dump_each(values), 0)

    def send(self, value: Any, to: int | None, tag: int = 0) -> None:
        """Sends `value` to rank `to`, or does nothing if that is None."""
        if to is not None:
            data = _dumps(value)
            size = np.array([len(data)], np.int64)
            # The size and the data are two messages, which another thread's must not come between.
            with self._sending:
                sent = _native.Request(self._core, [_native.Call.send(part, to, tag) for part in (size, data)])
            sent.wait(None)
            sent.result()

    def receive(self, source: int | Wildcard | None = ANY, tag: int | Wildcard = ANY) -> Any:
        """What `send` sent, or None if `source` is None. Two threads may not wait for the same message."""
        if source is None:
            return None
        return pickle.loads(self._core.receive_bytes(None if source is ANY else source, None if tag is ANY else tag))

    def _exchange(self, collective: int, parts: list[bytes], root: int) -> list[Any]:
        joined, sizes = self._core.exchange_bytes(collective, b"".join(parts), [len(part) for part in parts], root)
        view = memoryview(joined)
        return [pickle.loads(view[end - size : end]) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def _dump_each(self, values: Sequence[Any] | None) -> list[bytes]:
        if values is None or len(values) != self._core.size:
            raise InvalidArgumentError(f"values must have an item for each of the {self._core.size} ranks")
        return [_dumps(value) for value in values]


def _dumps(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
