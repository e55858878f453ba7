"""A rank's part in one process group: it carries out batches, and looks after them until they end."""

import atexit
import weakref
from collections.abc import Sequence
from datetime import timedelta
from functools import partial

from torch import Tensor

from tutti_ccl import _native
from tutti_ccl._errors import Error, TimedOutError
from tutti_ccl.torch._batch import Batch
from tutti_ccl.torch._cuda import Streams
from tutti_ccl.torch._futures import Completers
from tutti_ccl.torch._work import HostWork, JointWork, Work

_ZERO = timedelta(0)
_members: "weakref.WeakSet[Member]" = weakref.WeakSet()


class Member:
    """The state behind a backend."""

    def __init__(self, core: _native.Communicator, timeout: float) -> None:
        self.core = core
        self.set_timeout(timeout)
        self.completers = Completers()
        self._streams: Streams | None = None
        self._last_collective: _native.Request | None = None
        self._undelivered: dict[Work, None] = {}
        self._coalesced: list[Work] | None = None
        _members.add(self)

    def set_timeout(self, seconds: float) -> None:
        self.core.set_timeout(seconds)
        self.timeout = seconds

    def run(self, batch: Batch, outputs: Sequence[Tensor], is_async: bool, timeout: timedelta) -> Work | None:
        """Makes collectives. A `timeout` above zero replaces the group's."""
        if batch.on_device:
            self._streams = self._streams or Streams(self.core, batch.on_device[0].device)
            if is_async:
                return self._keep(self._streams.start(batch, outputs), batch)
            self._streams.run(batch)
        elif is_async or timeout > _ZERO:
            self._last_collective = request = self.core.start(batch.calls)
            finish = partial(self._finish, timeout=timeout.total_seconds())
            work = self._keep(HostWork(outputs, request, batch, finish, self.completers.in_order), batch)
            if is_async:
                return work
            work.wait()
        else:
            try:
                calls = batch.calls
                self.core.run(calls[0]) if len(calls) == 1 else self.core.run_all(calls)
            except TimedOutError as error:
                raise _timed_out(error, self.timeout) from None
            if batch.copies:
                batch.copy_back()
        if self._undelivered:
            self._deliver()
        return None

    def post(self, batch: Batch, outputs: Sequence[Tensor]) -> Work:
        """Starts a send or a receive."""
        request = self.core.start(batch.calls)
        return self._keep(HostWork(outputs, request, batch, self._finish, self.completers.alone), batch)

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> Work:
        parts, self._coalesced = self._coalesced, None
        return JointWork(parts or [])

    def close(self) -> None:
        """Lets collectives finish, and leaves. It raises if calls on the GPU failed and nobody has been told."""
        try:
            if self._last_collective:
                self._last_collective.wait(None)
            self._deliver()
            self.core.finish_own_work()
        finally:
            self.core.close()
            self.completers.stop()

    def abort(self) -> None:
        self.core.abort()

    def _keep(self, work: Work, batch: Batch) -> Work:
        if batch.copies:
            self._deliver()
            self._undelivered[work] = None
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _deliver(self) -> None:
        """Copies back the results of work that has ended, since a program may wait for a later call in its stead."""
        for work in list(self._undelivered):
            if work.is_completed():
                self._undelivered.pop(work, None)

    def _finish(self, request: _native.Request, timeout: float = 0) -> None:
        if timeout > 0 and not request.wait(0):
            try:
                self.core.set_timeout(timeout)
                request.wait(None)
            finally:
                if self.core.error() is None:
                    self.core.set_timeout(self.timeout)
        request.wait(None)
        try:
            request.result()
        except TimedOutError as error:
            raise _timed_out(error, timeout if timeout > 0 else self.timeout) from None


def _timed_out(error: Error, seconds: float) -> TimedOutError:
    # Programs look for these words, which are Gloo's.
    return TimedOutError(f"Tutti: Timed out waiting {seconds * 1000:.0f}ms ({error})", error.rank)


@atexit.register
def _close_all() -> None:
    # A thread that is inside PyTorch when the interpreter ends would abort the process.
    for member in list(_members):
        member.core.close()
        member.completers.stop()
