"""What asynchronous calls return."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tutti_ccl import _native
from tutti_ccl._errors import PeerLostError, TimedOutError, UsageError
from tutti_ccl.torch import _futures, _results

_init_work = dist.Work.__init__


class Work(dist.Work):
    """Work that is complete already, and the base of the other kinds."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        _init_work(self)
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._outputs)

    def get_future(self) -> Any:
        future: Any = torch.futures.Future(devices=_devices(self._outputs))
        future.set_result(list(self._outputs))
        return future

    def source_rank(self) -> int:
        raise UsageError("only a receive has a source rank")

    def _source_rank(self) -> int:
        return self.source_rank()


class Ended(Work):
    """Calls in host memory that have succeeded already."""

    def get_future_result(self) -> Any:
        return _results.SUCCEEDED


COMPLETE = Ended(())


def still_running(timeout: timedelta) -> TimedOutError:
    """The error of a wait that had a timeout of its own."""
    return TimedOutError(f"Timed out waiting {timeout.total_seconds() * 1000:.0f}ms for work, which goes on")


def _devices(tensors: Sequence[Tensor]) -> list[Any]:
    return list({tensor.device for tensor in tensors if tensor.is_cuda})


class WorkContext:
    """What a group's collectives in host memory share, or its messages."""

    def __init__(
        self, core: _native.Communicator, schedule: Callable[[Callable[[], None], Callable[[], None]], None]
    ) -> None:
        """`schedule` is a way to complete a future."""
        self._core, self.schedule = core, schedule
        self.timeout = 0.0
        self.coalesced: list[Work] | None = None
        """While calls are being coalesced, their work."""
        # A signal's handler may come here while its own thread holds this.
        self.lock = threading.RLock()

    def work(self, outputs: Sequence[Tensor], request: _native.Request) -> "HostWork":
        work = HostWork(outputs, request, self)
        if self.coalesced is not None:
            self.coalesced.append(work)
        return work

    def reworded(self, error: BaseException) -> BaseException:
        """Programs look for these words, which are Gloo's."""
        if isinstance(error, PeerLostError):
            return PeerLostError(f"{error} [Connection closed by peer]", error.rank)
        if not isinstance(error, TimedOutError):
            return error
        seconds = self._core.expired_timeout() or self.timeout
        return TimedOutError(f"Tutti: Timed out waiting {seconds * 1000:.0f}ms ({error})", error.rank)


class HostWork(Work):
    """Calls that the progress thread moves."""

    _has_succeeded = _has_ended = False
    _future: Any = None
    _uncompleted: Any = None
    """The future to complete, until a thread takes that on."""
    _completed: threading.Event | None = None
    _result_future: Any = None

    deliver: Callable[[int], None] | None = None
    """For a receive whose tensor is elsewhere: copies that many elements there."""

    def __init__(self, outputs: Sequence[Tensor], request: _native.Request, context: WorkContext) -> None:
        _init_work(self)
        self._outputs, self._request, self._context = outputs, request, context

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout and self._request.finish() and self._future is None:
            self._has_ended = True
            if self._result_future is not None:
                _results.complete(self._result_future, None)
            return True
        if timeout and timeout > timedelta(0):
            if not self._request.wait(timeout.total_seconds()):
                raise still_running(timeout)
        else:
            self._request.wait(None)
        if self._completed:
            # A callback must not wait for a thread that may be waiting for it.
            self._complete() if _futures.is_completer() else self._completed.wait()
        self._take_result()
        return True

    def is_completed(self) -> bool:
        if not self._request.wait(0):
            return False
        self.exception()
        return self._future is None or _futures.is_completer() or bool(self._future.done())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> RuntimeError | None:
        try:
            if self._request.wait(0):
                self._take_result()
        except RuntimeError as error:
            return error
        return None

    def source_rank(self) -> int:
        self.wait()
        received = self._request.result()
        return super().source_rank() if received is None else received[0]

    def get_future(self) -> Any:
        with self._context.lock:
            if self._future is None:
                uncompleted, future = _futures.pending(_devices(self._outputs))
                # A handler's exception may come at any call, so the future is kept only once it is sure to end.
                if self._has_ended:
                    self._settle(uncompleted)
                else:
                    completed = threading.Event()
                    self._context.schedule(self._request.follow, self._complete)
                    self._uncompleted, self._completed = uncompleted, completed
                self._future = future
            return self._future

    def get_future_result(self) -> Any:
        if self._result_future is not None:
            return self._result_future
        if self._request.has_succeeded() and not self.deliver:
            return _results.SUCCEEDED
        future = _results.new_future([])
        _results.unfinished[future] = self.exception
        self._result_future = future
        if _results.looker is None:
            _results.start_looking()
        return future

    def _take_result(self) -> None:
        try:
            self._check_and_deliver()
        except Exception as error:
            _results.complete(self._result_future, error)
            raise
        _results.complete(self._result_future, None)

    def _check_and_deliver(self) -> None:
        with self._context.lock:
            self._has_ended = True
            if not self._has_succeeded:
                try:
                    received = self._request.result()
                except (TimedOutError, PeerLostError) as error:
                    raise self._context.reworded(error) from None
                if self.deliver:
                    self.deliver(received[2] if received else 0)
                self._has_succeeded = True

    def _complete(self) -> None:
        """Completes the future of work that has ended, and so runs its callbacks, unless another thread has."""
        with self._context.lock:
            future, self._uncompleted = self._uncompleted, None
        if future is None or self._completed is None:
            return
        try:
            self._settle(future)
        finally:
            self._completed.set()

    def _settle(self, future: Any) -> None:
        try:
            self._take_result()
        except Exception as error:  # noqa: BLE001
            future.set_exception(error)
        else:
            future.set_result(list(self._outputs))


class JointWork(Work):
    """All that was started while calls were being coalesced."""

    def __init__(self, parts: list[Work]) -> None:
        super().__init__([output for part in parts for output in part._outputs])
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def get_future(self) -> Any:
        def outputs(done: Any) -> list[Tensor]:
            return [output for future in done.value() for output in future.wait()]

        return torch.futures.collect_all([part.get_future() for part in self._parts]).then(outputs)
