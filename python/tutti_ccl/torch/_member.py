"""A rank's part in one process group: it carries out batches and messages."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial

from torch import Tensor

from tutti_ccl import _leaving, _native
from tutti_ccl._errors import Error, InvalidArgumentError, TimedOutError
from tutti_ccl.torch import _backward, _futures
from tutti_ccl.torch._batch import Batch
from tutti_ccl.torch._cuda import HostReceive, Streams
from tutti_ccl.torch._futures import Completers
from tutti_ccl.torch._tensors import Staging, as_memory, is_plain, resolved
from tutti_ccl.torch._work import HostWork, JointWork, Work

_ZERO = timedelta(0)


class Member:
    """The state behind a backend."""

    def __init__(self, core: _native.Communicator, timeout: float) -> None:
        self.core = core
        self.set_timeout(timeout)
        self.completers = Completers()
        self._streams: Streams | None = None
        self._coalesced: list[Work] | None = None
        _leaving.watch_exit()
        _backward.defer_signals()

    def set_timeout(self, seconds: float) -> None:
        self.core.set_timeout(seconds)
        self.timeout = seconds

    def run(self, batch: Batch, outputs: Sequence[Tensor], is_async: bool, timeout: timedelta) -> Work | None:
        """Makes collectives. A `timeout` above zero replaces the group's."""
        if _futures.overtaking:
            _futures.await_earlier_callbacks()
        calls, own_timeout = batch.calls, timeout.total_seconds() if timeout > _ZERO else None
        if batch.on_device:
            self._streams = self._streams or Streams(self.core, batch.on_device[0].device)
            if is_async:
                return self._keep(self._streams.start(batch, outputs))
            self._streams.run(batch)
        elif is_async:
            request = _native.Request(self.core, calls, own_timeout)
            return self._keep(HostWork(outputs, request, self._result, self.completers.in_order))
        else:
            try:
                self.core.run(calls[0]) if len(calls) == 1 and not own_timeout else self.core.run_all(
                    calls, own_timeout
                )
            except TimedOutError as error:
                raise self._timed_out(error) from None
        return None

    def send(self, tensor: Tensor, to: int, tag: int) -> Work:
        """Messages pass through the host. On a stream they would have no tags, and wait for each other."""
        data = tensor
        if tensor.is_cuda:
            is_plain(tensor)
            if self._streams:
                self._streams.join()
            data = resolved(tensor).detach().cpu()
        request = _native.Request(self.core, [_native.Call.send(as_memory(Staging().read(data)), to, _tag(tag))])
        return self._keep(HostWork([tensor], request, self._result, self.completers.alone))

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Work:
        """As with Gloo, a shorter message fills the start of the tensor."""
        through_host = HostReceive(tensor) if tensor.is_cuda else None
        room = as_memory(through_host.room if through_host else Staging().write(tensor))
        request = _native.Request(self.core, [_native.Call.receive(room, source, _tag(tag), False)])
        finish = partial(self._deliver, through_host) if through_host else self._result
        work = HostWork([tensor], request, finish, self.completers.alone)
        if through_host:
            # The future's thread copies the message to the GPU, even if the program never waits.
            work.get_future()
        return self._keep(work)

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> Work:
        parts, self._coalesced = self._coalesced, None
        return JointWork(parts or [])

    def close(self) -> None:
        has_ended = True
        try:
            has_ended = _leaving.close(self.core)
        finally:
            self.completers.stop() if has_ended else self.completers.end_queues()

    def abort(self) -> None:
        self.core.abort()

    def _keep(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _result(self, request: _native.Request) -> tuple[int, int, int] | None:
        try:
            return request.result()
        except TimedOutError as error:
            raise self._timed_out(error) from None

    def _deliver(self, through_host: HostReceive, request: _native.Request) -> None:
        received = self._result(request)
        through_host.deliver(received[2] if received else 0)

    def _timed_out(self, error: Error) -> TimedOutError:
        seconds = self.core.expired_timeout() or self.timeout
        # Programs look for these words, which are Gloo's.
        return TimedOutError(f"Tutti: Timed out waiting {seconds * 1000:.0f}ms ({error})", error.rank)


def _tag(tag: int) -> int:
    # PyTorch's tags have a sign, and so leave the upper half of Tutti's to the backend itself.
    if not 0 <= tag < 1 << 31:
        raise InvalidArgumentError(f"tag is {tag}, but must be from 0 to 2**31 - 1")
    return tag
