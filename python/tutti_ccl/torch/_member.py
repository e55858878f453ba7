"""A rank's part in one process group: it carries out batches and messages."""

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace

import torch
from torch import Tensor

from tutti_ccl import _leaving, _native
from tutti_ccl._errors import InvalidArgumentError, PeerLostError, TimedOutError
from tutti_ccl.torch import _backward, _futures, _results
from tutti_ccl.torch._batch import SUM, Batch, reduction
from tutti_ccl.torch._cuda import HostReceive, Streams
from tutti_ccl.torch._futures import Completers
from tutti_ccl.torch._tensors import ELEMENTS, Staging, as_memory, is_plain, resolved
from tutti_ccl.torch._work import JointWork, Work, WorkContext

_ZERO = timedelta(0)
# What synchronous calls return in host memory and on a GPU.
_ENDED: Work | None = _results.ENDED
_QUEUED = _ENDED and Work(())
_TORCH = SimpleNamespace(
    types=[Tensor, torch.nn.Parameter],
    elements=ELEMENTS,
    sum=SUM,
    reduction=reduction,
    no_timeout=_ZERO,
    profiler=torch.autograd.profiler,
    overtaking=_futures.overtaking,
    ended=_ENDED,
)


class Member:
    """The state behind a backend."""

    def __init__(self, core: _native.Communicator, timeout: float) -> None:
        self.core = core
        self.completers = Completers()
        self._collectives = WorkContext(core, self.completers.in_order)
        self._messages = WorkContext(core, self.completers.alone)
        self.plain = _native.TensorCalls(core, _TORCH, self._collectives, self._messages)
        """The short way, for tensors that need no copy and options that are the usual ones."""
        self.set_timeout(timeout)
        self._streams: Streams | None = None
        _leaving.watch_exit()
        _backward.defer_signals()

    def set_timeout(self, seconds: float) -> None:
        self.core.set_timeout(seconds)
        self.timeout = self._collectives.timeout = self._messages.timeout = seconds

    def run(self, batch: Batch, outputs: Sequence[Tensor], is_async: bool, timeout: timedelta) -> Work | None:
        """Makes collectives. A `timeout` above zero replaces the group's."""
        if _futures.overtaking:
            _futures.await_earlier_callbacks()
        calls, own_timeout = batch.calls, timeout.total_seconds() if timeout > _ZERO else None
        if batch.on_device:
            self._streams = self._streams or Streams(self.core, batch.on_device[0].device)
            if is_async:
                work = self._streams.start(batch, outputs)
                if self._collectives.coalesced is not None:
                    self._collectives.coalesced.append(work)
                return work
            self._streams.run(batch)
            return _QUEUED
        if is_async:
            return self._collectives.work(outputs, _native.Request(self.core, calls, own_timeout))
        try:
            if own_timeout or len(calls) != 1:
                self.core.run_all(calls, own_timeout)
            else:
                self.core.run(calls[0])
        except (TimedOutError, PeerLostError) as error:
            raise self._collectives.reworded(error) from None
        return _ENDED

    def send(self, tensor: Tensor, to: int, tag: int) -> Work:
        call = _native.Call.send(self._to_send(tensor), to, _tag(tag))
        return self._messages.work((), _native.Request(self.core, [call]))

    def _to_send(self, tensor: Tensor) -> _native.Memory:
        """Messages pass through the host. On a stream they would have no tags, and wait for each other."""
        if tensor.is_cuda:
            is_plain(tensor)
            if self._streams:
                self._streams.join()
            tensor = resolved(tensor).detach().cpu()
        return as_memory(Staging().read(tensor))

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Work:
        """As with Gloo, a shorter message fills the start of the tensor."""
        through_host = HostReceive(tensor) if tensor.is_cuda else None
        room = as_memory(through_host.room if through_host else Staging().write(tensor))
        request = _native.Request(self.core, [_native.Call.receive(room, source, _tag(tag), False)])
        work = self._messages.work((tensor,), request)
        if through_host:
            work.deliver = through_host.deliver
            # The future's thread copies the message to the GPU, even if the program never waits.
            work.get_future()
        return work

    def start_coalescing(self) -> None:
        self._collectives.coalesced = self._messages.coalesced = []

    def end_coalescing(self) -> Work:
        parts = self._collectives.coalesced
        self._collectives.coalesced = self._messages.coalesced = None
        return JointWork(parts or [])

    def close(self) -> None:
        has_ended = True
        try:
            has_ended = _leaving.close(self.core)
        finally:
            self.completers.stop() if has_ended else self.completers.end_queues()

    def abort(self) -> None:
        self.core.abort()


def _tag(tag: int) -> int:
    # PyTorch's tags have a sign, and so leave the upper half of Tutti's to the backend itself.
    if not 0 <= tag < 1 << 31:
        raise InvalidArgumentError(f"tag is {tag}, but must be from 0 to 2**31 - 1")
    return tag
