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
        self._sending = threading.Lock()

    def broadcast(self, value: Any = None, root: int = 0) -> Any:
        """The `value` of `root`."""
        is_root = self._core.rank == root
        data = bytearray(_dumps(value) if is_root else b"")
        size = _sizes([data])
        self._run(c.BROADCAST, size, size, root)
        if not is_root:
            data = bytearray(size[0])
        self._run(c.BROADCAST, data, data, root)
        return pickle.loads(data)

    def allgather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order."""
        data = _dumps(value)
        sizes = self._all_sizes(data)
        self._run(c.ALLGATHERV, data, joined := bytearray(sizes.sum()), 0, None, sizes)
        return _load_each(joined, sizes)

    def gather(self, value: Any, root: int = 0) -> list[Any] | None:
        """Every rank's `value` in rank order on `root`, and None elsewhere."""
        if not 0 <= root < self._core.size:
            raise InvalidArgumentError(f"gather: root is {root}, but there are {self._core.size} ranks")
        data = _dumps(value)
        sizes = self._all_sizes(data)
        joined = bytearray(sizes.sum()) if self._core.rank == root else None
        self._run(c.GATHERV, data, joined, root, None, sizes)
        return None if joined is None else _load_each(joined, sizes)

    def scatter(self, values: Sequence[Any] | None = None, root: int = 0) -> Any:
        """This rank's item of the `values` of `root`."""
        parts = self._dump_each(values) if self._core.rank == root else [b""] * self._core.size
        sizes = _sizes(parts)
        self._run(c.BROADCAST, sizes, sizes, root)
        self._run(c.SCATTERV, b"".join(parts), data := bytearray(sizes[self._core.rank]), root, sizes)
        return pickle.loads(data)

    def alltoall(self, values: Sequence[Any]) -> list[Any]:
        """This rank's item of every rank's `values`, in rank order."""
        parts = self._dump_each(values)
        sent = _sizes(parts)
        self._run(c.ALLTOALL, sent, sizes := np.empty_like(sent), 0)
        self._run(c.ALLTOALLV, b"".join(parts), joined := bytearray(sizes.sum()), 0, sent, sizes)
        return _load_each(joined, sizes)

    def send(self, value: Any, to: int | None, tag: int = 0) -> None:
        """Sends `value` to rank `to`, or does nothing if that is None."""
        if to is not None:
            data = _dumps(value)
            # The size and the data are two messages, which another thread's must not come between.
            with self._sending:
                sent = self._core.start([_native.Call.send(part, to, tag) for part in (_sizes([data]), data)])
            sent.wait(None)
            sent.result()

    def receive(self, source: int | Wildcard | None = ANY, tag: int | Wildcard = ANY) -> Any:
        """What `send` sent, or None if `source` is None. Two threads may not wait for the same message."""
        if source is None:
            return None
        size = _sizes([b""])
        call = _native.Call.receive(size, None if source is ANY else source, None if tag is ANY else tag, True)
        status = self._core.run(call)
        assert status is not None
        self._core.run(_native.Call.receive(data := bytearray(size[0]), status[0], status[1], True))
        return pickle.loads(data)

    def _run(self, collective: int, input: Any, output: Any, root: int, *blocks: Any) -> None:
        self._core.run(self._core.collective(collective, input, output, None, root, *blocks))

    def _all_sizes(self, data: bytes) -> Any:
        self._run(c.ALLGATHER, _sizes([data]), sizes := np.empty(self._core.size, np.int64), 0)
        return sizes

    def _dump_each(self, values: Sequence[Any] | None) -> list[bytes]:
        if values is None or len(values) != self._core.size:
            raise InvalidArgumentError(f"values must have an item for each of the {self._core.size} ranks")
        return [_dumps(value) for value in values]


def _dumps(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def _sizes(parts: Sequence[bytes | bytearray]) -> Any:
    return np.array([len(part) for part in parts], np.int64)


def _load_each(joined: bytearray, sizes: Any) -> list[Any]:
    view = memoryview(joined)
    return [pickle.loads(view[end - size : end]) for size, end in zip(sizes, accumulate(sizes), strict=True)]
